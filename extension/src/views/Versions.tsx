import type { VNode } from 'preact';
import { useContext, useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { diffKeyed, keyed, type Row } from '../model/diff';
import { clamp, classes, plural } from '../model/format';
import { gunzip } from '../model/packing';
import { diffMarked, textOf } from '../model/renaming';
import type { ViewState } from '../model/state';
import { useStore, type Store } from '../model/store';
import { differs, GROUPS, partsOf, type Part } from '../model/versions';
import type { ComparedData, Line, ListingGroup, ReportData, SnapshotData, VersionsData } from '../report';
import { Changes } from './Changes';
import { handleKey, reveal, SceneContext, useScene, type Scene } from './context';
import { Diff, type DiffListing } from './Diff';
import { Toggle } from './parts';
import { jump, KEY_EVENT } from './Passes';

/** The width of view that has room for two listings side by side. */
const SPLIT_WIDTH = 760;
const TITLES: Partial<Record<ListingGroup, string>> = { source: 'Source', ir: 'IR' };

const KEYS = `1 to 5: source, IR and code    ] and [: next and previous pass or file
, and .: an older and a newer version to compare with    s: swap
n, p: next and previous change    r: show renumbered names
u: unified or side by side    w: whole listing`;

interface Props {
  report: ReportData;
  view: Store<ViewState>;
  width: number;
}

/** Where a listing's lines came from, if it is of the kernel whose source the page has. */
function originsOf(listing: ComparedData, { program }: Scene): Line[] {
  if (listing.group === 'ir') return program.steps.find(step => step.key === listing.name)?.listing.origins ?? [];
  if (listing.group === 'source') return [];
  const isOwn = (code: (typeof program.code)[0]): boolean => code.language === listing.language;
  return program.code.find(isOwn)?.origins ?? [];
}

/** Why a part cannot be compared, if so. */
function obstacle(part: Part | undefined, pair: SnapshotData[], isCell: boolean): string | undefined {
  if (!part) {
    return isCell
      ? 'Choose SASS under “Add code”, or write --code sass. Every version of the cell then has its machine code.'
      : 'The machine code was not listed. That takes a disassembler, and sass=True.';
  }
  const dropped = part.sides.findIndex(side => side?.text === null);
  if (dropped < 0) return undefined;
  return `The report had no room for this listing of ${pair[dropped].label}. workbench.diff(…).to_html(path) has more.`;
}

function Tally({ rows, sides, exact }: { rows: Row[]; sides: DiffListing[]; exact: boolean }): VNode {
  const count = (wanted: (row: Row) => unknown): number => rows.filter(wanted).length;
  const [added, removed] = [count(row => row.changed && row.after), count(row => row.changed && row.before)];
  const text = (row: Row, side: number): string =>
    sides[side].lines[(side ? row.after : row.before)?.index ?? 0].trim();
  const renamed = exact ? 0 : count(row => !row.changed && text(row, 0) !== text(row, 1));
  return (
    <span class="tw-tally">
      {added || removed ? (
        <>
          <span class="tw-good">+{added}</span> <span class="tw-bad">−{removed}</span>
        </>
      ) : (
        <b>{renamed ? 'The same but for names' : 'Identical'}</b>
      )}
      {renamed > 0 && <span class="tw-faint"> · {plural(renamed, 'line')} only renumbered</span>}
    </span>
  );
}

function Comparison({ report, view, width, data, focused }: Props & { data: VersionsData; focused: boolean }): VNode {
  const scene = useContext(SceneContext);
  const state = useStore(view);
  const root = useRef<HTMLDivElement>(null);
  const box = useRef<HTMLDivElement>(null);
  const { snapshots } = data;

  const shown = snapshots.findIndex(each => scene && report.kernels[each.kernel ?? -1] === scene.kernel);
  const find = (key: string | null, suffix = ''): number => snapshots.findIndex(each => each.key + suffix === key);
  const latest = shown < 0 ? snapshots.length - 1 : shown;
  // A chosen baseline outlasts a new version, but the other side moves on to that.
  const until = ` until ${snapshots[latest].key}`;
  const after = find(state.after, until) < 0 ? latest : find(state.after, until);
  const before = find(state.before) < 0 ? snapshots[after].against : find(state.before);
  const pair = useMemo(() => [snapshots[before], snapshots[after]], [snapshots, before, after]);
  const choose = (first: number, second: number): void =>
    view.update({
      before: first === snapshots[second].against ? null : snapshots[first].key,
      after: second === latest ? null : snapshots[second].key + until,
    });

  const groups = useMemo(() => {
    const all = GROUPS.map(name => ({ name, parts: partsOf(pair, name) }));
    const hasMachineCode = pair.some(side => side.listings.some(({ language }) => /cuda|hip/.test(language)));
    return all.filter(({ name, parts }) => parts.length || (name === 'machine' && hasMachineCode));
  }, [pair]);
  const isChanged = (parts: Part[]): boolean => parts.some(part => differs(data, part));
  const group =
    groups.find(each => each.name === state.group) ?? groups.find(each => isChanged(each.parts)) ?? groups[0];
  const parts = group?.parts ?? [];
  const part =
    parts.find(each => each.name === state.part) ??
    (group?.name === 'ir' ? parts[parts.length - 1] : (parts.find(each => differs(data, each)) ?? parts[0]));
  const blocked = group ? obstacle(part, pair, Boolean(scene)) : 'These versions have no source or code to compare.';

  const [marked, texts] = useMemo(() => {
    const marked = [0, 1].map(side => data.texts[part?.sides[side]?.text ?? -1]?.lines.map(at => data.lines[at]) ?? []);
    return [marked, marked.map(lines => lines.map(textOf))];
  }, [data, part]);
  const rows = useMemo(
    () =>
      state.exact
        ? diffKeyed(keyed(texts[0]), keyed(texts[1]))
        : diffMarked(marked[0], marked[1], Boolean(part?.sides.some(side => side?.language === 'python'))),
    [marked, state.exact],
  );
  const sides = useMemo(
    () =>
      [before, after].map((at, side): DiffListing => {
        const listing = part?.sides[side];
        const origins = listing && scene && at === shown ? originsOf(listing, scene) : [];
        return { lines: texts[side], origins, language: listing?.language, numbers: listing?.numbers };
      }),
    [texts, shown, scene?.program],
  );
  const isSame = !rows.some(row => row.changed);
  const isOneSided = Boolean(part?.sides.includes(undefined));
  const unified = state.unified ?? width < SPLIT_WIDTH;

  const move = (by: number) => () => {
    if (parts.length > 1) view.update({ part: parts[clamp(parts.indexOf(part) + by, 0, parts.length - 1)].name });
  };
  const shift = (by: number) => () => {
    const next = before + by === after ? before + 2 * by : before + by;
    if (snapshots[next]) choose(next, after);
  };
  const actions: Record<string, () => void> = {
    n: () => jump(box.current, '.tw-changed', 1),
    p: () => jump(box.current, '.tw-changed', -1),
    u: () => view.update({ unified: !unified }),
    w: () => view.update({ wholeProgram: !state.wholeProgram }),
    r: () => view.update({ exact: !state.exact }),
    s: () => choose(after, before),
    ',': shift(-1),
    '.': shift(1),
  };
  for (const key of [']', 'j']) actions[key] = move(1);
  for (const key of ['[', 'k']) actions[key] = move(-1);
  groups.forEach(({ name }, at) => (actions[at + 1] = () => view.update({ group: name })));

  useLayoutEffect(() => {
    const element = root.current;
    const listener = (event: Event): void => actions[(event as CustomEvent<string>).detail]?.();
    element?.addEventListener(KEY_EVENT, listener);
    return () => element?.removeEventListener(KEY_EVENT, listener);
  });
  useLayoutEffect(() => {
    if (focused) root.current?.focus({ preventScroll: true });
  }, []);
  useLayoutEffect(() => reveal(box.current, box.current?.querySelector('.tw-changed > *')), [rows, unified]);
  useLayoutEffect(() => {
    if (scene?.selectedBy !== box) reveal(box.current, box.current?.querySelector('.tw-lit'));
  }, [scene?.line]);

  const menu = (label: string, value: number, onChange: (at: number) => void): VNode => (
    <select
      aria-label={label}
      title={snapshots[value].label}
      value={value}
      onChange={event => onChange(Number(event.currentTarget.value))}
    >
      {snapshots.map((each, at) => (
        <option value={at}>{each.label}</option>
      ))}
    </select>
  );
  const aside =
    isOneSided || part?.onlyIn !== undefined
      ? `Only ${pair[part.onlyIn ?? Number(!part.sides[0])].label} ${group.name === 'ir' ? 'ran this pass' : 'has this'}.`
      : parts.length === 1 && group.name === 'source' && part.name;

  return (
    <div
      class="tw-view tw-main tw-versions"
      tabIndex={0}
      ref={root}
      onKeyDown={event => (event.target as Element).matches('select') || handleKey(event, actions)}
    >
      <div class="tw-toolbar tw-pair">
        {menu('Before', before, at => choose(at, after))}
        <button class="tw-button" aria-label="Swap" title={KEYS} onClick={actions.s}>
          ⇄
        </button>
        {menu('After', after, at => choose(at === before ? after : before, at))}
      </div>
      <Changes comparison={data.comparisons[before][after]} />
      <div class="tw-toolbar">
        <span class="tw-choice" role="group" aria-label="Listing">
          {groups.map(({ name, parts }) => (
            <button
              class={classes('tw-button', isChanged(parts) && 'tw-differs', !parts.length && 'tw-vacant')}
              aria-pressed={name === group.name}
              title={KEYS}
              onClick={() => view.update({ group: name })}
            >
              {TITLES[name] ?? parts[0]?.name ?? 'SASS'}
            </button>
          ))}
        </span>
        {parts.length > 1 && (
          <select
            aria-label={group.name === 'ir' ? 'After the pass' : 'File'}
            value={parts.indexOf(part)}
            onChange={event => view.update({ part: parts[Number(event.currentTarget.value)].name })}
          >
            {parts.map((each, at) => (
              <option value={at}>{each.name + (differs(data, each) === false ? ' (same)' : '')}</option>
            ))}
          </select>
        )}
        <span class="tw-grow" />
        <span class="tw-choice">
          <Toggle on={state.exact} title="Count renumbered names as changes (r)" onChange={actions.r}>
            Names
          </Toggle>
          <Toggle on={unified} title="One column, not two (u)" onChange={actions.u}>
            Unified
          </Toggle>
          <Toggle on={state.wholeProgram} title="Show unchanged lines too (w)" onChange={actions.w}>
            Whole
          </Toggle>
        </span>
      </div>
      {blocked ? (
        <div class="tw-empty">{blocked}</div>
      ) : (
        <>
          <div class="tw-caption">
            {!isOneSided && <Tally rows={rows} sides={sides} exact={state.exact} />}
            <span class="tw-grow tw-faint">{aside}</span>
          </div>
          <Diff
            key={`${before} ${after} ${group.name} ${part.name} ${state.exact}`}
            {...{ rows, box }}
            before={sides[0]}
            after={sides[1]}
            unified={unified || isOneSided || (isSame && texts[0].join() === texts[1].join())}
            whole={state.wholeProgram || isSame}
          />
        </>
      )}
    </div>
  );
}

/** Any two versions of a cell, or the two sides of `workbench.diff`. The last stay up while the next are unpacked. */
export function Versions(props: Props): VNode {
  const { report } = props;
  const [loaded, setLoaded] = useState<{ report: ReportData; data?: VersionsData; error?: Error }>();
  useLayoutEffect(() => {
    let current = true;
    gunzip(report.versions?.gzip ?? '')
      .json()
      .then(
        (data: VersionsData) => current && setLoaded({ report, data }),
        (error: Error) => current && setLoaded({ report, error }),
      );
    return () => void (current = false);
  }, [report]);
  // A click on the tab gives the keyboard to whichever is there, and the empty view hands it on.
  const empty = useRef<HTMLDivElement>(null);
  if (loaded?.error) throw loaded.error;
  if (!loaded?.data) return <div class="tw-view" tabIndex={-1} ref={empty} />;
  const focused = Boolean(empty.current?.matches(':focus'));
  return <Comparison {...props} report={loaded.report} data={loaded.data} focused={focused} />;
}

export function VersionsTab(): VNode {
  const { report, view, width } = useScene();
  return <Versions {...{ report, view, width }} />;
}
