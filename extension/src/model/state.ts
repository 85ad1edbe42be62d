import { Store } from './store';

export type Tab = 'Summary' | 'Passes' | 'Layouts' | 'Code' | 'Pipeline' | 'Timing';

/** What the reader has chosen. Things are held by name, so that the choice outlives a recompile. */
export interface ViewState {
  tab: Tab;
  /** Null for the first that went wrong, or else the last. */
  kernel: number | null;
  pass: string | null;
  /** The pass to compare with, or null for the one before. */
  base: string | null;
  /** Null leaves it to the width of the view. */
  unified: boolean | null;
  wholeProgram: boolean;
  showUnchanged: boolean;
  showSource: boolean;
  query: string;
  code: string | null;
  layout: string | null;
}

export type View = Store<ViewState>;

export function createView(choices: Partial<ViewState> = {}): View {
  return new Store<ViewState>({
    tab: 'Summary',
    kernel: null,
    pass: null,
    base: null,
    unified: null,
    wholeProgram: false,
    showUnchanged: false,
    showSource: true,
    query: '',
    code: null,
    layout: null,
    ...choices,
  });
}
