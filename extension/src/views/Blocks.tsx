/** When each multiprocessor ran which blocks. Tails and uneven blocks show as a ragged right edge. */
import type { VNode } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import { SERIES } from '../model/colours';
import { clamp, percent, plural } from '../model/format';
import { sum } from '../model/profile';
import type { LaunchProfileData } from '../report';
import { useSize } from './context';
import { penFor, TimeAxis } from './Timeline';

/** In pixels. */
const LEAST_HEIGHT = 120;

export function Blocks({ launch }: { launch: LaunchProfileData }): VNode {
  const { count, multiprocessors, idle, merged, rows, starts, lengths } = launch.blocks;
  const box = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const { width } = useSize(box);
  const pitch = Math.ceil(LEAST_HEIGHT / multiprocessors);
  const height = pitch * multiprocessors;

  useLayoutEffect(() => {
    const pen = penFor(canvas.current, width, height);
    if (!pen) return;
    const ends = new Map<number, number>();
    rows.forEach((row, at) => ends.set(row, Math.max(ends.get(row) ?? 0, starts[at] + lengths[at])));
    const order = [...ends].sort((first, second) => second[1] - first[1]).map(([row]) => row);
    const scale = width / (launch.seconds * 1e9);
    // Blocks that share a multiprocessor lie over each other, so a full one is darker.
    const together = sum(lengths) / (sum([...ends.values()]) || 1);
    Object.assign(pen, { fillStyle: SERIES[0], globalAlpha: clamp(1.3 / together, 0.08, 0.85) });
    rows.forEach((row, at) => {
      const size = lengths[at] * scale;
      pen.fillRect(starts[at] * scale, order.indexOf(row) * pitch, size > 4 && !merged ? size - 1.5 : size, pitch);
    });
  }, [launch, width]);

  const caption = `${plural(count, 'block')} on ${new Set(rows).size} of ${plural(multiprocessors, 'multiprocessor')}. On average, a multiprocessor is idle for the last ${percent(idle)} of the launch.`;
  return (
    <section aria-label="Blocks">
      <div class="tw-heading">
        <h4>Blocks</h4>
        <span class="tw-faint">{caption}</span>
      </div>
      <div class="tw-lanes">
        <div class="tw-faint">A row for each multiprocessor, the busiest first</div>
        <div ref={box}>
          <canvas ref={canvas} class="tw-blocks" style={{ height: `${height}px` }} role="img" aria-label={caption} />
          <TimeAxis from={0} to={launch.seconds} width={width} />
        </div>
      </div>
    </section>
  );
}
