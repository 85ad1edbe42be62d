/** One block's run, with a lane for each role. */
import type { VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { inkAndPaper } from '../model/colours';
import { clamp, duration, plural, range } from '../model/format';
import { endsOf, kindOf, siteColour } from '../model/profile';
import { describeLine } from '../model/program';
import type { LaneData, LaunchProfileData, TimelineData } from '../report';
import { handleKey, useScene, useSize } from './context';

/** In pixels. */
const LANE_HEIGHT = 26;
const LEAST_DRAG = 4;
const NARROW_WIDTH = 530;
const LEAST_CYCLES = 50;

/** The cycles at the left and right edges. */
export type Window = [number, number];

/** Gives a canvas the size of its box, in the screen's own pixels, and a pen that counts in the page's. */
export function penFor(canvas: HTMLCanvasElement | null, width: number, height: number) {
  if (!canvas || !width) return null;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext('2d');
  pen?.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

/** Round times between two, to stand under a drawing of that width. */
export function TimeAxis({ from, to, width }: { from: number; to: number; width: number }): VNode {
  const rough = (to - from) / Math.max(2, width / 90);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find(factor => factor * power >= rough) ?? 10);
  const first = Math.ceil(from / step);
  const ticks = range(Math.floor(to / step) - first + 1, first).map(count => count * step);
  const digits = clamp(Math.ceil(-Math.log10(step * 1e6) - 1e-9), 0, 4);
  return (
    <div class="tw-axis" aria-hidden="true">
      {ticks
        .map(tick => [tick, (width * (tick - from)) / (to - from)])
        .filter(([, left]) => left < width - 50)
        .map(([tick, left]) => (
          <span style={{ left: `${left}px` }}>{(tick * 1e6).toFixed(digits)} µs</span>
        ))}
    </div>
  );
}

function laneName({ role, first, count }: LaneData, lanes: LaneData[], isNarrow: boolean): string {
  return lanes.filter(lane => lane.role === role).length > 1
    ? `${isNarrow ? '' : role.split(' ')[0]} ${first}–${first + count - 1}`
    : role;
}

interface Props {
  launch: LaunchProfileData;
  timeline: TimelineData;
  /** What to show at first, if not all. */
  opening?: Window;
  children?: VNode | false;
}

export function Timeline({ launch, timeline, opening, children }: Props): VNode {
  const { program, dark, line, select } = useScene();
  const { lanes } = timeline;
  const ends = useMemo(() => lanes.map(endsOf), [lanes]);
  const lengths = ends.map(each => each.at(-1) ?? 0);
  // Beyond the first lane that was cut, the picture would no longer be the block's.
  const cut = lengths.filter((_, at) => lanes[at].cut);
  const total = Math.max(LEAST_CYCLES, cut.length ? Math.min(...cut) : Math.max(...lengths));
  const [zoomed, setZoomed] = useState<{ of: TimelineData; window: Window } | null>(null);
  const [from, to] = zoomed?.of === timeline ? zoomed.window : (opening ?? [0, total]);
  const [hovered, setHovered] = useState<[number, number] | null>(null);

  const box = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const { width } = useSize(box);
  const height = lanes.length * LANE_HEIGHT;
  const scale = width / (to - from);

  const show = (start: number, length: number): void => {
    const left = clamp(start, 0, total - length);
    setZoomed({ of: timeline, window: [left, left + length] });
  };
  /** The moment at `part` of the width stays where it is. */
  const zoom = (factor: number, part = 0.5): void => {
    const length = clamp((to - from) / factor, LEAST_CYCLES, total);
    show(from + part * (to - from - length), length);
  };
  const pan = (part: number): void => show(from + part * (to - from), to - from);

  useLayoutEffect(() => {
    const pen = penFor(canvas.current, width, height);
    if (!pen) return;
    const [ink] = inkAndPaper(dark);
    const colours = launch.sites.map(site => siteColour(site, dark));
    const isLit = launch.sites.some(site => site.line === line);
    Object.assign(pen, { font: '11px system-ui, sans-serif', textBaseline: 'middle' });
    lanes.forEach((lane, row) =>
      lane.sites.forEach((number, at) => {
        const [site, size] = [launch.sites[number], lane.cycles[at] * scale];
        const [right, top] = [(ends[row][at] - from) * scale, row * LANE_HEIGHT + 2];
        if (right < 0 || right - size > width) return;
        const isDim = isLit && site.line !== line;
        pen.globalAlpha = isDim ? 0.3 : 1;
        pen.fillStyle = colours[number];
        pen.fillRect(right - size, top, size > 4 ? size - 0.5 : size, LANE_HEIGHT - 4);
        const [left, name] = [Math.max(0, right - size), describeLine(program, site.line)];
        const fits = (text: string): boolean => pen.measureText(text).width + 8 < Math.min(right, width) - left;
        const text = size > 24 && [`${name}: ${site.label}`, name, name.replace(/.*\D/, '')].find(fits);
        Object.assign(pen, { fillStyle: site.wait || isDim ? ink : '#000', globalAlpha: isDim ? 0.6 : 1 });
        if (text) pen.fillText(text, left + 4, top + LANE_HEIGHT / 2 - 2);
      }),
    );
  }, [timeline, from, to, width, dark, line]);

  const spanAt = ({ offsetX, offsetY }: MouseEvent): [number, number] | null => {
    const row = Math.floor(offsetY / LANE_HEIGHT);
    const at = ends[row]?.findIndex(end => end > from + offsetX / scale) ?? -1;
    return at < 0 ? null : [row, at];
  };
  const drag = useRef<{ x: number; from: number; moved: boolean } | null>(null);
  const onPointerDown = (event: PointerEvent): void => {
    drag.current = { x: event.clientX, from, moved: false };
    canvas.current?.setPointerCapture(event.pointerId);
  };
  const onPointerMove = (event: PointerEvent): void => {
    const held = drag.current;
    if (held && (held.moved ||= Math.abs(event.clientX - held.x) >= LEAST_DRAG))
      show(held.from - (event.clientX - held.x) / scale, to - from);
    else setHovered(spanAt(event));
  };
  const onPointerUp = (event: PointerEvent): void => {
    const span = drag.current?.moved === false && spanAt(event);
    drag.current = null;
    if (span) select(launch.sites[lanes[span[0]].sites[span[1]]].line, box);
  };
  const onWheel = (event: WheelEvent): void => {
    const isZoom = event.ctrlKey || event.metaKey;
    if (!isZoom && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
    event.preventDefault();
    if (isZoom) zoom(2 ** clamp(-event.deltaY / 100, -1, 1), event.offsetX / width);
    else pan(event.deltaX / width);
  };
  const keys = {
    '+': () => zoom(2),
    '=': () => zoom(2),
    '-': () => zoom(0.5),
    ArrowLeft: () => pan(-0.25),
    ArrowRight: () => pan(0.25),
  };

  const [lane, at] = hovered ? [lanes[hovered[0]], hovered[1]] : [];
  const site = lane && at !== undefined && launch.sites[lane.sites[at]];
  const kinds = useMemo(() => {
    const used = [...new Set(lanes.flatMap(each => each.sites))].map(number => launch.sites[number]);
    return [...new Map(used.map(each => [kindOf(each), each]))].sort(([first], [second]) => (first < second ? -1 : 1));
  }, [lanes]);
  return (
    <section class="tw-spans" aria-label="Timeline">
      <div class="tw-heading">
        {children}
        <span class="tw-grow" />
        <span class="tw-choice" role="group" aria-label="Zoom">
          <button class="tw-button" aria-label="Zoom out" title="Zoom out (-)" onClick={keys['-']}>
            −
          </button>
          <button class="tw-button" aria-label="Zoom in" title="Zoom in (+)" onClick={keys['+']}>
            +
          </button>
          <button class="tw-button" onClick={() => show(0, total)}>
            Fit
          </button>
        </span>
      </div>
      <div class="tw-lanes">
        <div style={{ lineHeight: `${LANE_HEIGHT}px` }}>
          {lanes.map(each => (
            <div class="tw-name" title={`${each.role}, timed in the warp of thread ${each.first}`}>
              {laneName(each, lanes, width < NARROW_WIDTH)}
            </div>
          ))}
        </div>
        <div ref={box}>
          <canvas
            ref={canvas}
            style={{ height: `${height}px` }}
            tabIndex={0}
            role="img"
            aria-label={`Cycles ${Math.round(from)} to ${Math.round(to)} of block ${timeline.block}`}
            {...{ onPointerDown, onPointerMove, onPointerUp, onWheel }}
            onPointerCancel={() => (drag.current = null)}
            onPointerLeave={() => setHovered(null)}
            onKeyDown={event => handleKey(event, keys)}
          />
          <TimeAxis from={from / launch.hertz} to={to / launch.hertz} width={width} />
        </div>
      </div>
      <div class="tw-span-readout" role="status">
        {site ? (
          `${describeLine(program, site.line)}: ${site.label}, ${plural(lane.cycles[at], 'cycle')} (${duration(lane.cycles[at] / launch.hertz)})`
        ) : (
          <span class="tw-faint">
            {cut.length > 0 && `The block's first ${duration(total / launch.hertz)}. `}
            Ctrl and the wheel zoom, a drag moves, and a click selects the line.
          </span>
        )}
      </div>
      <div class="tw-legend">
        {kinds.map(([kind, each]) => (
          <span>
            <i style={{ background: siteColour(each, dark) }} />
            {kind}
          </span>
        ))}
      </div>
    </section>
  );
}
