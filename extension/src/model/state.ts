import type { WriteData } from '../report';

/** What the reader has chosen within the tabs. Things are held by name, so that the choice outlives a recompile. */
export interface ViewState {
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
  /** The keys of the versions to compare, or null for the latest and the one before it. */
  before: string | null;
  after: string | null;
  /** The kind of listing that is compared, and which file or pass. */
  group: string | null;
  part: string | null;
  /** Whether a renumbered name counts as a change. */
  exact: boolean;
  /** Held as itself, so that a new run opens on its own first wrong write. */
  write: WriteData | null;
  /** In a profile: the launch, the role whose shares are shown, and the reason for which the block was followed. */
  launch: string | null;
  role: string | null;
  followed: string | null;
}

export const FIRST_STATE: ViewState = {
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
  before: null,
  after: null,
  group: null,
  part: null,
  exact: false,
  write: null,
  launch: null,
  role: null,
  followed: null,
};
