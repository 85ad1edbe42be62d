/** Draws the common kinds of plotly trace as SVG, for a page that has no plotly. */
import type { VNode } from 'preact';
import { useRef } from 'preact/hooks';
import { DASHES, SERIES } from '../model/colours';
import { range, significant } from '../model/format';
import type { ChartData, TraceData } from '../report';
import { useSize } from './context';

export const CHART_HEIGHT = 260;
const MARGIN = { left: 56, right: 16, top: 8, bottom: 40 };
const BINS = 30;

type Value = number | string;

interface AxisOptions {
  type?: string;
  autorange?: unknown;
  rangemode?: string;
  title?: string | { text?: string };
}

interface Series {
  name: string;
  points: [Value, Value][];
  line: boolean;
  dots: boolean;
  /** Its points share a place on the x axis, and are fanned out so that they can be told apart. */
  spread: boolean;
  /** The axis along which its bars grow. */
  bars: 'x' | 'y' | null;
}

interface Scale {
  at: (value: Value) => number;
  ticks: Value[];
  title: string;
  start: number;
}

const ENTITIES: Record<string, string> = { lt: '<', gt: '>', amp: '&', quot: '"', '#x27': "'", '#39': "'" };

/** Text written for plotly, which reads tags and entities, as it would be shown. */
const plain = (text: string): string =>
  text.replace(/<[^>]*>/g, ' ').replace(/&(#?\w+);/g, (entity, name: string) => ENTITIES[name] ?? entity);

const label = (value: Value): string => (typeof value === 'number' ? significant(value) : plain(value));
const numbers = (values: TraceData['x']): number[] => (values ?? []).filter(value => typeof value === 'number');

function shorten(text: string, pixels: number): string {
  const room = Math.max(6, Math.floor(pixels / 6.5));
  return text.length > room ? `${text.slice(0, room - 1)}…` : text;
}

function histogram(values: number[], all: number[]): [number, number][] {
  const low = Math.min(...all);
  const width = (Math.max(...all) - low) / BINS || 1;
  const counts = new Array<number>(BINS).fill(0);
  for (const value of values) counts[Math.min(BINS - 1, Math.floor((value - low) / width))]++;
  return counts.flatMap((count, bin) => (count ? [[low + (bin + 0.5) * width, count]] : []));
}

function toSeries(trace: TraceData, traces: TraceData[]): Series {
  const name = trace.name ?? '';
  const series: Series = { name, points: [], line: false, dots: false, spread: false, bars: null };
  if (trace.type === 'histogram') {
    const all = traces.flatMap(other => (other.type === 'histogram' ? numbers(other.x) : []));
    return { ...series, bars: 'y', points: histogram(numbers(trace.x), all) };
  }
  const spread = trace.type === 'box' || trace.type === 'violin';
  const coordinate = (values: TraceData['x'], index: number): Value | null =>
    values ? values[index] : spread ? name : index;
  const points = range((trace.x ?? trace.y ?? []).length)
    .map(index => [coordinate(trace.x, index), coordinate(trace.y, index)])
    .filter((point): point is [Value, Value] => point.every(value => value !== null && value !== undefined));
  if (trace.type === 'bar') return { ...series, points, bars: trace.orientation === 'h' ? 'x' : 'y' };
  const mode = spread ? 'markers' : (trace.mode ?? 'lines+markers');
  return { ...series, points, spread, line: mode.includes('lines'), dots: mode.includes('markers') };
}

function linearTicks(low: number, high: number): number[] {
  const rough = (high - low) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find(factor => factor * power >= rough) ?? 10);
  const first = Math.ceil(low / step);
  return range(Math.floor(high / step) - first + 1, first).map(count => count * step);
}

function scale(values: Value[], options: AxisOptions, fromZero: boolean, start: number, end: number): Scale {
  const title = plain(typeof options.title === 'string' ? options.title : (options.title?.text ?? ''));
  const place = (share: number): number => start + share * (end - start);
  if (options.type === 'category' || values.some(value => typeof value === 'string')) {
    const names = [...new Set(values)];
    if (options.autorange === 'reversed') names.reverse();
    const most = start > end ? 16 : 8;
    const ticks = names.filter((_, index) => index % Math.ceil(names.length / most) === 0);
    return { title, start, ticks, at: value => place((names.indexOf(value) + 0.5) / names.length) };
  }
  const log = options.type === 'log';
  const warp = (value: Value): number => (log ? Math.log10(Number(value)) : Number(value));
  const warped = [...values.map(warp), ...(fromZero && !log ? [0] : [])].filter(Number.isFinite);
  const [least, most] = warped.length ? [Math.min(...warped), Math.max(...warped)] : [0, 1];
  const room = (most - least || Math.abs(most) || 1) * 0.06;
  const [low, high] = [fromZero && least === 0 ? 0 : least - room, most + room];
  const decades = range(Math.floor(high) - Math.ceil(low) + 1, Math.ceil(low));
  const ticks = !log
    ? linearTicks(low, high)
    : (decades.length > 1 ? decades : linearTicks(low, high)).map(at => 10 ** at);
  return { title, start, ticks, at: value => place(Math.max(0, (warp(value) - low) / (high - low))) };
}

interface MarksProps {
  series: Series;
  colour: string;
  dash?: string;
  x: Scale;
  y: Scale;
  thickness: number;
  /** How far its bars stand to one side, among those of other series. */
  shift: number;
}

function Marks({ series, colour, dash, x, y, thickness, shift }: MarksProps): VNode {
  const mark = ([across, up]: [Value, Value], index: number): VNode | false => {
    const tip = <title>{`${plain(series.name)} ${label(across)}, ${label(up)}`}</title>;
    const [left, top] = [x.at(across) + (series.spread ? (((index * 0.618) % 1) - 0.5) * thickness : 0), y.at(up)];
    if (!series.bars)
      return series.dots && <circle cx={left} cy={top} r={series.spread ? 2 : 3.5} fill={colour} children={tip} />;
    const path = series.bars === 'y' ? `M${left + shift} ${y.start}V${top}` : `M${x.start} ${top + shift}H${left}`;
    return <path d={path} stroke={colour} stroke-width={thickness} opacity={0.75} children={tip} />;
  };
  const line = series.points.map(([across, up]) => `${x.at(across)},${y.at(up)}`).join(' ');
  return (
    <g>
      {series.line && <polyline points={line} fill="none" stroke={colour} stroke-width={2} stroke-dasharray={dash} />}
      {series.points.map(mark)}
    </g>
  );
}

export function PlainChart({ figure }: { figure: ChartData['figure'] }): VNode {
  const box = useRef<HTMLDivElement>(null);
  const width = useSize(box).width || 400;
  const all = figure.data.map(trace => toSeries(trace, figure.data));
  const [right, bottom] = [width - MARGIN.right, CHART_HEIGHT - MARGIN.bottom];
  const axis = (name: 'x' | 'y', start: number, end: number): Scale => {
    const values = all.flatMap(series => series.points.map(point => point[name === 'x' ? 0 : 1]));
    const options = (figure.layout?.[`${name}axis`] ?? {}) as AxisOptions;
    return scale(
      values,
      options,
      options.rangemode === 'tozero' || all.some(series => series.bars === name),
      start,
      end,
    );
  };
  const y = axis('y', bottom, MARGIN.top);
  const left = Math.min(width / 2, Math.max(MARGIN.left, ...y.ticks.map(tick => label(tick).length * 6.5 + 24)));
  const x = axis('x', left, right);
  const places = figure.data.some(trace => trace.type === 'histogram')
    ? BINS
    : new Set(all.flatMap(series => series.points.map(point => point[series.bars === 'x' ? 1 : 0]))).size;
  const colour = (index: number): string => SERIES[index % SERIES.length];
  const dash = (index: number): string => DASHES[index % DASHES.length];
  const bars = all.filter((_, index) => figure.data[index].type === 'bar');

  return (
    <div class="tw-plain-chart" ref={box}>
      <svg width={width} height={CHART_HEIGHT} role="img" aria-label={`${y.title} against ${x.title}`}>
        {y.ticks.map(tick => [
          <path d={`M${left} ${y.at(tick)}H${right}`} class="tw-rule" />,
          <text x={left - 6} y={y.at(tick) + 4} text-anchor="end" children={shorten(label(tick), left)} />,
        ])}
        {x.ticks.map(tick => [
          <path d={`M${x.at(tick)} ${MARGIN.top}V${bottom}`} class="tw-rule" />,
          <text x={x.at(tick)} y={bottom + 15} text-anchor="middle">
            <title>{label(tick)}</title>
            {shorten(label(tick), (right - left) / x.ticks.length)}
          </text>,
        ])}
        <text x={(left + right) / 2} y={CHART_HEIGHT - 6} text-anchor="middle" children={x.title} />
        <text transform={`translate(12 ${bottom / 2}) rotate(-90)`} text-anchor="middle" children={y.title} />
        {all.map((series, index) => {
          const length = series.bars === 'x' ? bottom - MARGIN.top : right - left;
          const room = (0.75 * length) / places;
          const thickness = Math.min(40, bars.includes(series) ? room / bars.length : room);
          const shift = bars.includes(series) ? (bars.indexOf(series) - (bars.length - 1) / 2) * thickness : 0;
          return <Marks {...{ series, x, y, thickness, shift }} colour={colour(index)} dash={dash(index)} />;
        })}
      </svg>
      <div class="tw-legend">
        {all.map(
          (series, index) =>
            series.name && (
              <span>
                {series.line ? (
                  <svg width={29} height={8}>
                    <path d="M0 4h24" stroke={colour(index)} stroke-width={2} stroke-dasharray={dash(index)} />
                  </svg>
                ) : (
                  <i style={{ background: colour(index) }} />
                )}
                {plain(series.name)}
              </span>
            ),
        )}
      </div>
    </div>
  );
}
