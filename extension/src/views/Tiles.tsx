/** Steps through the writes of tiles in a run. */
import type { VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { clamp, integer, plural } from '../model/format';
import { heatMaps, type Quantity } from '../model/heat';
import { loadValues, spellIndices, Walk, type Stride, type Values } from '../model/writes';
import type { Line, TilesData, WriteData } from '../report';
import { handleKey, SceneContext, useScene } from './context';
import { WHOLE, Zoom, zoomed } from './Grid';
import { HeatLegend, HeatMaps, Reading } from './Heat';
import { Choice, Quote } from './parts';
import { Source } from './Source';

/** With less room than this, one map is shown at a time. */
const THREE_MAPS_WIDTH = 640;
/** The keys that step back, and those that step on. */
const KEYS: Record<Stride, [string[], string[]]> = {
  line: [
    ['k', '[', 'ArrowUp'],
    ['j', ']', 'ArrowDown'],
  ],
  iteration: [
    ['h', 'ArrowLeft'],
    ['l', 'ArrowRight'],
  ],
  block: [['B'], ['b']],
  wrong: [['p'], ['n']],
};

type Go = (write: WriteData | undefined) => void;

function Stepper({ walk, stride, go, text }: { walk: Walk; stride: Stride; go: Go; text: string }): VNode {
  const button = (by: 1 | -1): VNode => {
    const [label, to] = [`${by > 0 ? 'Next' : 'Previous'} ${stride}`, walk.step(stride, by)];
    const title = `${label} (${KEYS[stride][Number(by > 0)][0]})`;
    return (
      <button class="tw-button" aria-label={label} title={title} aria-disabled={!to} onClick={() => go(to)}>
        {by > 0 ? '›' : '‹'}
      </button>
    );
  };
  return (
    <span class="tw-stepper">
      <span class="tw-choice">{[button(-1), button(1)]}</span>
      <span class="tw-faint">{stride}</span> <span class="tw-mono">{text}</span>
    </span>
  );
}

/** A bar for each write of the block. A wrong one is tall as well as red. */
function Timeline({ writes, write, go }: { writes: WriteData[]; write: WriteData; go: Go }): VNode {
  const bars = (test: (write: WriteData) => unknown, top: number, bottom = 12): string =>
    writes.map((each, at) => (test(each) ? `M${at + 0.1} ${top}h.8V${bottom}h-.8z` : '')).join('');
  const onClick = ({ currentTarget, clientX }: MouseEvent): void => {
    const { left, width } = (currentTarget as Element).getBoundingClientRect();
    go(writes[clamp(Math.floor(((clientX - left) / width) * writes.length), 0, writes.length - 1)]);
  };
  return (
    <span class="tw-timeline" style={{ maxWidth: `${14 * writes.length}px` }}>
      <svg viewBox={`0 0 ${writes.length} 17`} preserveAspectRatio="none" role="img" onClick={onClick}>
        <title>The writes of this block. Tall ones are wrong, and pale ones have no values in the report.</title>
        {[true, false].map(isKept => (
          <g opacity={isKept ? 1 : 0.35}>
            <path class="tw-faint" d={bars(each => !each.wrong && !each.values !== isKept, 8)} />
            <path class="tw-bad" d={bars(each => each.wrong && !each.values !== isKept, 1)} />
          </g>
        ))}
        <path class="tw-link" d={bars(each => each === write, 14, 16)} />
      </svg>
    </span>
  );
}

/** The last write stays up while the next is unpacked, so that stepping does not flicker. */
function useValues(tiles: TilesData, write: WriteData): Values | undefined {
  const [loaded, setLoaded] = useState<{ values?: Values; error?: Error }>({});
  useLayoutEffect(() => {
    let current = true;
    loadValues(tiles, write).then(
      values => current && setLoaded({ values }),
      (error: Error) => current && setLoaded({ error }),
    );
    return () => void (current = false);
  }, [write]);
  if (loaded.error) throw loaded.error;
  return loaded.values;
}

function Standing({ values }: { values: Values }): VNode {
  const { write, size, count, first } = values;
  const part = [first, first + count - 1].map(element => values.place(element));
  return (
    <div class="tw-caption">
      <span>
        <b class="tw-mono">{write.name}</b> {write.shape.join('×')} {write.dtype} after
      </span>
      {write.line ? <Quote line={write.line} /> : 'a write'}
      {write.wrong ? (
        <b class="tw-bad">{`✕ ${integer(write.wrong)} of ${integer(size)} wrong`}</b>
      ) : (
        <span class={write.wrong === 0 ? 'tw-good' : 'tw-faint'}>
          {write.wrong === 0 ? '✓ as expected' : 'not compared'}
        </span>
      )}
      {count > 0 && count < size && <span class="tw-warn">The report has room only for {part.join(' to ')}.</span>}
    </div>
  );
}

function Debugger({ tiles }: { tiles: TilesData }): VNode {
  const scene = useScene();
  const { program, view, state, width, line, select } = scene;
  const { writes } = tiles;
  const write = state.write && writes.includes(state.write) ? state.write : writes[tiles.opening];
  const walk = useMemo(() => new Walk(writes, write), [writes, write]);
  const values = useValues(tiles, write);
  const maps = useMemo(() => (values?.count ? heatMaps(values) : []), [values]);

  const go: Go = to => {
    if (!to) return;
    view.update({ write: to });
    if (to.line !== line) select(to.line);
  };
  const writeOf = (at: Line): WriteData | undefined => walk.nearest(each => each.line === at);
  // A line that is chosen elsewhere, as in the editor, brings up its write.
  const followed = useRef(line);
  useLayoutEffect(() => {
    if (line && line !== followed.current && line !== write.line) go(writeOf(line));
    followed.current = line;
  }, [line]);

  // The element and the zoom hold for as long as the shape does, so that one element can be followed through a loop.
  const shape = String(values?.shape);
  const [pointed, setPointed] = useState({ shape: '-', element: 0 });
  const [chosenZoom, setChosenZoom] = useState({ shape: '-', zoom: WHOLE });
  const worst = useMemo(() => values?.worst() ?? 0, [values]);
  const element = pointed.shape === shape ? pointed.element : worst;
  const isStrip =
    values && Math.max(values.rows, values.columns) > Math.max(256, 8 * Math.min(values.rows, values.columns));
  const zoom = chosenZoom.shape === shape ? chosenZoom.zoom : isStrip ? 1 : WHOLE;
  const setZoom = (zoom: number): void => setChosenZoom({ shape, zoom });

  const [preferred, setPreferred] = useState<Quantity | 'All' | null>(null);
  const options = ['All' as const, ...maps.map(map => map.quantity)];
  const wanted = preferred ?? (width >= THREE_MAPS_WIDTH ? 'All' : values?.write.wrong ? 'Difference' : 'Value');
  const showing = options.includes(wanted) ? wanted : 'All';
  const shown = useMemo(() => maps.filter(map => [map.quantity, 'All'].includes(showing)), [maps, showing]);

  const firstWrong = walk.block.find(each => each.wrong) ?? writes.find(each => each.wrong);
  const goFirst = (): void => {
    go(firstWrong);
    setPointed({ shape: '-', element: 0 });
  };
  const keys: Record<string, () => void> = {
    f: goFirst,
    w: () => setPointed({ shape: '-', element: 0 }),
    v: () => setPreferred(options[(options.indexOf(showing) + 1) % options.length]),
    '+': () => setZoom(zoomed(zoom, 1)),
    '=': () => setZoom(zoomed(zoom, 1)),
    '-': () => setZoom(zoomed(zoom, -1)),
  };
  for (const stride of Object.keys(KEYS) as Stride[]) {
    KEYS[stride].forEach((names, on) => names.forEach(key => (keys[key] = () => go(walk.step(stride, on ? 1 : -1)))));
  }
  const root = useRef<HTMLDivElement>(null);
  const onKeyDown = (event: KeyboardEvent): void => {
    const target = event.target as Element;
    if (target.matches('select') || (target.matches('.tw-source') && event.key.startsWith('Arrow'))) return;
    // A step may take away the map or the button that has the focus, and the next key would go to the notebook.
    if (event.key in keys && !/^[-+=w]$/.test(event.key)) root.current?.focus({ preventScroll: true });
    handleKey(event, keys);
  };

  const origins = useMemo(() => walk.block.map(each => each.line), [walk]);
  const choose = (at: Line): void => go(writeOf(at));
  return (
    <div class="tw-view tw-tiles" tabIndex={0} ref={root} onKeyDown={onKeyDown}>
      <div class="tw-main">
        <div class="tw-toolbar">
          <select
            aria-label="Tile"
            value={write.name}
            onChange={({ currentTarget }) => go(walk.nearest(each => each.name === currentTarget.value))}
          >
            {[...new Set(writes.map(each => each.name))].map(name => (
              <option value={name}>
                {name}
                {writes.some(each => each.name === name && each.wrong) && ' ✕'}
              </option>
            ))}
          </select>
          <Stepper {...{ walk, go }} stride="line" text={String(program.lines[write.line - 1]?.number ?? '')} />
          <Stepper {...{ walk, go }} stride="iteration" text={spellIndices(write.loops)} />
          <Stepper {...{ walk, go }} stride="block" text={spellIndices(write.block)} />
        </div>
        <div class="tw-toolbar">
          {firstWrong && (
            <button class="tw-button" title="Go to the first wrong write (f), or the next (n)" onClick={goFirst}>
              First wrong
            </button>
          )}
          <Timeline writes={walk.block} write={write} go={go} />
          <span class="tw-grow tw-faint">{`write ${walk.block.indexOf(write) + 1} of ${walk.block.length}`}</span>
          {maps.length > 1 && <Choice label="Show" options={options} value={showing} onChange={setPreferred} />}
          <Zoom zoom={zoom} onChange={setZoom} />
        </div>
        {values && <Standing values={values} />}
        {values?.count ? (
          <>
            <HeatMaps {...{ values, zoom, element }} maps={shown} onPoint={element => setPointed({ shape, element })} />
            <HeatLegend values={values} maps={shown} />
            <Reading values={values} element={element} />
          </>
        ) : (
          <div class="tw-empty tw-grow">
            {values &&
              `The report had no room for these values. --watch ${write.name} leaves out the other tiles, and kernel.watch gives every write.`}
          </div>
        )}
        {tiles.note && <div class="tw-footnote">{tiles.note}</div>}
        {state.showSource && program.lines.length > 0 && (
          <SceneContext.Provider value={{ ...scene, line: write.line, select: choose }}>
            <Source origins={origins} shows="the tile that it wrote" tally={count => plural(count, 'write')} />
          </SceneContext.Provider>
        )}
      </div>
    </div>
  );
}

export function Tiles(): VNode {
  const { tiles } = useScene().program;
  return <>{tiles && <Debugger tiles={tiles} />}</>;
}
