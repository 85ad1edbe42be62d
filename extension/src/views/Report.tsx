import type { ComponentChildren, VNode } from 'preact';
import { useErrorBoundary, useLayoutEffect, useRef, useState } from 'preact/hooks';
import { classes } from '../model/format';
import { loadProgram, selectedLine, type Program } from '../model/program';
import { selection } from '../model/selection';
import { FIRST_STATE, type ViewState } from '../model/state';
import { Store, useStore } from '../model/store';
import { verdict, wentWrong, type Standing } from '../model/verdict';
import { VERSION, type KernelData, type ReportData } from '../report';
import { Code } from './Code';
import { handleKey, SceneContext, scrollKeys, useDark, useScene, useSize, type Host, type Scene } from './context';
import { Layouts } from './Layouts';
import { Quote, Toggle } from './parts';
import { Passes } from './Passes';
import { Pipeline } from './Pipeline';
import { Profile } from './Profile';
import { FailureText, Figures, Summary } from './Summary';
import { Tiles } from './Tiles';
import { Timing } from './Timing';
import { Versions, VersionsTab } from './Versions';

interface TabEntry {
  View: () => VNode;
  /** Why a program has nothing to show here, if so. */
  lacks: (program: Program, report: ReportData) => string | false;
}

const ANY_GPU = '--target sm_90a needs no GPU.';

const TABS = {
  Summary: { View: Summary, lacks: () => false },
  Tiles: {
    View: Tiles,
    lacks: program =>
      !program.tiles &&
      'No tile was watched. Name some after %%tile, as in --watch acc, to see their values at every write. That needs no GPU. A wrong result brings its own.',
  },
  Passes: { View: Passes, lacks: program => !program.steps.length && 'No pass ran.' },
  Layouts: {
    View: Layouts,
    lacks: program => !program.layouts.length && `No layouts were chosen. They belong to GPU targets. ${ANY_GPU}`,
  },
  Code: { View: Code, lacks: program => !program.code.length && 'No code was generated.' },
  Pipeline: {
    View: Pipeline,
    lacks: program =>
      !program.pipelines.length && `No loop was pipelined. That takes T.Pipelined and a GPU target. ${ANY_GPU}`,
  },
  Timing: {
    View: Timing,
    lacks: program =>
      !program.charts.length && program.history.length < 2 && 'Nothing was timed. Only a run on a device is.',
  },
  Profile: {
    View: Profile,
    lacks: ({ profile, estimate, unprofiled }) =>
      !(profile ?? estimate ?? unprofiled) &&
      'Add --profile after %%tile to see where the time goes, line by line. With no GPU it gives an estimate.',
  },
  Versions: {
    View: VersionsTab,
    lacks: (_, report) =>
      !report.versions && 'There is one version so far. Edit the cell and run it, or move a control.',
  },
} satisfies Record<string, TabEntry>;
type Tab = keyof typeof TABS;
const TAB_NAMES = Object.keys(TABS) as Tab[];

/** An operator has no program of its own. Its kernels have, and are entries beside it. */
const tabsOf = (report: ReportData, kernel: KernelData, program: Program): Tab[] =>
  TAB_NAMES.filter(tab => !kernel.operator || tab === 'Timing' || !TABS[tab].lacks(program, report));

export type View = Store<ViewState & { tab: Tab }>;
export const createView = (choices: Partial<View['value']> = {}): View =>
  new Store({ tab: 'Summary', ...FIRST_STATE, ...choices });

/** After a click the view's own keys should work at once. */
function enter(view: View, tab: Tab, click: Event): void {
  const root = (click.target as Element).closest('.tw-root');
  view.update({ tab });
  requestAnimationFrame(() => root?.querySelector<HTMLElement>('.tw-view, .tw-page')?.focus({ preventScroll: true }));
}

function Tabs({ view, state }: { view: View; state: View['value'] }): VNode {
  const { report, kernel, program, host } = useScene();
  const names = tabsOf(report, kernel, program);
  const list = useRef<HTMLDivElement>(null);
  const move = (by: number) => () => {
    const index = (names.indexOf(state.tab) + by + names.length) % names.length;
    view.update({ tab: names[index] });
    (list.current?.children[index] as HTMLElement).focus();
  };
  return (
    <div class="tw-tabs">
      <div
        role="tablist"
        ref={list}
        onKeyDown={event => handleKey(event, { ArrowLeft: move(-1), ArrowRight: move(1) })}
      >
        {names.map(tab => (
          <button
            role="tab"
            class={classes(TABS[tab].lacks(program, report) && 'tw-vacant')}
            aria-selected={tab === state.tab}
            tabIndex={tab === state.tab ? 0 : -1}
            onClick={event => enter(view, tab, event)}
          >
            {tab}
          </button>
        ))}
      </div>
      {['Tiles', 'Passes', 'Code'].includes(state.tab) && (
        <Toggle
          on={state.showSource}
          title="Show the source, linked line by line"
          onChange={showSource => view.update({ showSource })}
        >
          Source
        </Toggle>
      )}
      {host.openPanel && (
        <button
          class="tw-button"
          title="Open the IR diff panel, which follows the active cell"
          onClick={host.openPanel}
        >
          Open panel
        </button>
      )}
    </div>
  );
}

function Headline(props: { kernels: KernelData[]; kernel: KernelData; standing: Standing; view: View }): VNode {
  const { kernels, kernel, standing, view } = props;
  const { text, tone } = verdict(kernel, standing);
  const failed = standing.outdated || wentWrong(kernel) ? undefined : kernels.find(wentWrong);
  const settings = ({ parameters }: KernelData): string => parameters.map(pair => pair.join('=')).join(' ');
  return (
    <div class="tw-headline">
      <span class={`tw-verdict ${tone}`}>{text}</span>
      {kernel.culprit && !standing.outdated && (
        <button class="tw-link" onClick={() => view.update({ tab: 'Passes', pass: kernel.culprit, base: null })}>
          in the pass {kernel.culprit}
        </button>
      )}
      {failed && (
        <button class="tw-verdict tw-bad" onClick={() => view.update({ kernel: kernels.indexOf(failed) })}>
          ✕ {failed.operator ? 'The operator' : 'Another kernel'} failed
        </button>
      )}
      {kernels.length > 1 ? (
        <select
          aria-label="Kernel"
          value={kernels.indexOf(kernel)}
          onChange={event => view.update({ kernel: Number(event.currentTarget.value) })}
        >
          {kernels.map((each, index) => (
            <option value={index}>
              {`${wentWrong(each) ? '✕ ' : ''}${each.name} (${index + 1} of ${kernels.length}), ${each.target} ${settings(each)}`}
            </option>
          ))}
        </select>
      ) : (
        <b class="tw-mono">{kernel.name}</b>
      )}
      <span class="tw-tag">{kernel.target}</span>
      <Figures kernel={kernel} />
      {kernel.parameters.length > 0 && (
        <span class="tw-settings tw-mono" title={settings(kernel)}>
          {settings(kernel)}
        </span>
      )}
    </div>
  );
}

/** Keeps a report that cannot be drawn from taking the rest of the page with it. */
function Guard({ watch, children }: { watch: unknown[]; children: ComponentChildren }): VNode {
  const [error, reset] = useErrorBoundary(error => console.error(error)) as [unknown, () => void];
  useLayoutEffect(() => {
    if (error) reset();
  }, watch);
  return error ? <Unreadable error={error} /> : <>{children}</>;
}

function Unreadable({ error }: { error: unknown }): VNode {
  return <div class="tw-empty">This report is damaged ({String(error)}). Run the cell again.</div>;
}

interface Props {
  report: ReportData;
  standing: Standing;
  view: View;
  host: Host;
}

/** A control that adds a listing to the report was moved in order to read it. */
function useAddedCode(kernel: KernelData, program: Program | undefined, view: View): void {
  const last = useRef({ identity: '', labels: [] as string[] });
  useLayoutEffect(() => {
    if (!program) return;
    const identity = JSON.stringify([kernel.name, kernel.target, kernel.parameters, program.sources]);
    const labels = program.code.map(code => code.label);
    const added = labels.find(label => !last.current.labels.includes(label));
    if (added && identity === last.current.identity) {
      const group = ({ PTX: 'ptx', SASS: 'machine', AMDGCN: 'machine' } as Record<string, string>)[added];
      view.update(view.value.tab === 'Versions' && group ? { group } : { tab: 'Code', code: added });
    }
    last.current = { identity, labels };
  }, [program]);
}

function KernelReport(props: Props & { dark: boolean; width: number }): VNode {
  const { report, standing, view, host, dark, width } = props;
  const state = useStore(view);
  const selected = useStore(selection);
  const { kernels } = report;
  const wanted = kernels[state.kernel ?? -1] ?? kernels.find(wentWrong) ?? kernels[kernels.length - 1];
  // The last kernel stays up while the next is unpacked, so that moving a control does not make the page jump.
  const [loaded, setLoaded] = useState<{ kernel: KernelData; program?: Program; error?: unknown }>({ kernel: wanted });
  useLayoutEffect(() => {
    let current = true;
    loadProgram(wanted).then(
      program => current && setLoaded({ kernel: wanted, program }),
      (error: unknown) => current && setLoaded({ kernel: wanted, error }),
    );
    return () => void (current = false);
  }, [wanted]);

  const { kernel, program, error } = loaded;
  useAddedCode(kernel, program, view);
  useLayoutEffect(() => program && host.onProgram?.(program), [program]);
  const headline = <Headline kernels={kernels} kernel={wanted} standing={standing} view={view} />;
  if (!program) return <>{[headline, Boolean(error) && <Unreadable error={error} />]}</>;

  const line = selectedLine(program, selected);
  const select: Scene['select'] = (next, by = null) => {
    const at = next === line ? undefined : program.lines[next - 1];
    selection.set(at ? { lines: at.source, index: at.index, by } : null);
    if (at) host.onSelect?.();
  };
  const showTab: Scene['showTab'] = (tab, click, choices = {}) => {
    view.update(choices);
    enter(view, tab, click);
  };
  const selectedBy = selected?.by ?? null;
  const scene = { report, kernel, program, view, state, host, dark, width, line, selectedBy, select, showTab };
  const tab = tabsOf(report, kernel, program).includes(state.tab) ? state.tab : 'Summary';
  const { View, lacks } = TABS[tab];
  const lacking = lacks(program, report);
  return (
    <SceneContext.Provider value={scene}>
      {headline}
      {kernel.error && (
        <FailureText failure={kernel.error}>
          {(kernel.error.lines ?? []).map(at => (
            <Quote line={at} />
          ))}
        </FailureText>
      )}
      {kernel.pending && <div class="tw-partly">{kernel.pending}</div>}
      {kernel.partly && !wentWrong(kernel) && <div class="tw-partly">{kernel.partly}</div>}
      <Tabs view={view} state={{ ...state, tab }} />
      <div class="tw-body" role="tabpanel" aria-label={tab}>
        <Guard watch={[program, tab]}>{lacking ? <div class="tw-empty">{lacking}</div> : <View />}</Guard>
      </div>
    </SceneContext.Provider>
  );
}

function Contents(props: Props & { dark: boolean; width: number }): VNode {
  const { version, error, kernels, notices, versions } = props.report;
  if (version !== VERSION) {
    return (
      <div class="tw-empty">
        This report has format version {String(version)}, and this Tile Workbench reads version {VERSION}. Upgrade it,
        or run the cell again.
      </div>
    );
  }
  return (
    <>
      {error && <FailureText failure={error} />}
      {kernels.length > 0 && <KernelReport {...props} />}
      {Boolean(notices?.length) && (
        <div class="tw-notices tw-mono">
          {notices?.map(notice => (
            <div>{notice}</div>
          ))}
        </div>
      )}
      {props.standing.controls === 'gone' && <div class="tw-footnote">Run the cell to bring back its controls.</div>}
      {!kernels.length && versions && <Versions {...props} />}
      {!error && !kernels.length && !versions && <div class="tw-empty">This cell compiled no kernel.</div>}
    </>
  );
}

/** The box that keys scroll while an element has the focus. */
function scrolledBy(focused: Element): HTMLElement | null | undefined {
  if (focused.matches('input, select')) return null;
  const around = focused.closest<HTMLElement>('.tw-source, .tw-page');
  return around ?? focused.closest('.tw-view')?.querySelector<HTMLElement>('.tw-code, .tw-diff');
}

export function Report(props: Props): VNode {
  const root = useRef<HTMLDivElement>(null);
  const dark = useDark(root);
  const { width } = useSize(root);
  const onKeyDown = (event: KeyboardEvent): void => {
    if (selection.value) handleKey(event, { Escape: () => selection.set(null) });
    const box = scrolledBy(event.target as Element);
    if (box) handleKey(event, scrollKeys(box));
    // Outside a text field a letter would reach the notebook, where "x" cuts the cell and "m" makes it Markdown.
    if (event.key.length === 1 && !event.ctrlKey && !event.metaKey && !event.altKey) event.stopPropagation();
  };
  return (
    <div class={classes('tw-root', dark && 'tw-dark', width < 640 && 'tw-narrow')} ref={root} onKeyDown={onKeyDown}>
      <Guard watch={[props.report]}>
        <Contents {...props} dark={dark} width={width} />
      </Guard>
    </div>
  );
}
