import type { VNode } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import { byteRate, bytes, duration, flopRate, integer, percent, plural, significant } from '../model/format';
import { isSampled, sizeOf } from '../model/verdict';
import type { CheckData, FailureData, KernelData, ResourcesData, TimingData } from '../report';
import { useScene } from './context';
import { Diagnosis } from './Diagnosis';
import { Facts, NoteText, Prose, Quote } from './parts';
import { ProfileVerdict } from './Profile';
import { Shares, speedup } from './Shares';

const isKnown = (value: number | null | undefined): value is number => typeof value === 'number';

const NOISY = 'The times varied too much, or other programs took the processor. Run the cell again.';

function rate({ flops, bytes, bound, seconds }: TimingData): string | null {
  if (flops && (bound !== 'memory' || !bytes)) return flopRate(flops / seconds);
  return bytes ? byteRate(bytes / seconds) : null;
}

function Figure(props: { value: string; unit?: string; title?: string | null; bad?: boolean }): VNode {
  return (
    <span class={props.bad ? 'tw-figure tw-bad' : 'tw-figure'} title={props.title ?? undefined}>
      <b>{props.value}</b> {props.unit}
    </span>
  );
}

/** The figures of the one-line summary. Of several device functions it gives the worst. */
export function Figures({ kernel }: { kernel: KernelData }): VNode {
  const worst = (field: 'registers' | 'spillBytes' | 'sharedBytes' | 'occupancy', pick = Math.max): number | null => {
    const values = kernel.resources.map(resources => resources[field]).filter(isKnown);
    return values.length ? pick(...values) : null;
  };
  const [registers, spills, shared] = [worst('registers'), worst('spillBytes'), worst('sharedBytes')];
  const occupancy = worst('occupancy', Math.min);
  const timing = kernel.run === 'device' ? kernel.timing : null;
  const speed = timing && rate(timing);
  return (
    <>
      {kernel.run === 'simulated' && (
        <span class="tw-tag" title={kernel.runNote ?? undefined}>
          {kernel.checks.some(isSampled) ? 'simulated sample' : 'simulated'}
        </span>
      )}
      {timing && <Figure value={duration(timing.seconds)} title={timing.method} />}
      {speed && <Figure value={speed} />}
      {timing?.noisy && <Figure value="" unit="too noisy" title={NOISY} />}
      {timing &&
        (timing.baselines ?? (timing.baseline ? [timing.baseline] : [])).map(baseline => {
          const ratio = speedup(timing.seconds, baseline, timing.noisy);
          const title = `Speed relative to ${baseline.name}, which took ${duration(baseline.seconds)}`;
          return ratio && <Figure value={ratio} unit={baseline.name} title={title} />;
        })}
      {timing?.backward && <Figure value={duration(timing.backward.seconds)} unit="backward" />}
      {isKnown(registers) && <Figure value={String(registers)} unit="regs" title="Registers for each thread" />}
      {isKnown(spills) && <Figure value={spills ? bytes(spills) : 'no'} unit="spills" bad={spills > 0} />}
      {isKnown(shared) && <Figure value={bytes(shared)} unit="shared" title="Shared memory for each block" />}
      {isKnown(occupancy) && <Figure value={percent(occupancy)} unit="occupancy" />}
    </>
  );
}

export function FailureText({ failure, children }: { failure: FailureData; children?: (VNode | null)[] }): VNode {
  const [opening, ...rest] = failure.message.split(':');
  const named = opening.replace(/\W/g, '').toLowerCase() === failure.kind.toLowerCase() && rest.length > 0;
  return (
    <div class="tw-failure" role="alert">
      <div>
        <b class="tw-bad">{failure.kind}:</b> <Prose text={named ? rest.join(':') : failure.message} />
      </div>
      {children}
      {failure.fix && (
        <div>
          <b>Fix:</b> <Prose text={failure.fix} />
        </div>
      )}
    </div>
  );
}

const MAP_SIDE = 128;
const MAP_COLOURS: Record<string, string> = { '.': '#8882', '0': '#2ca58d70', n: '#a445d6' };

function ErrorMap({ check, map }: { check: CheckData; map: string[] }): VNode {
  const canvas = useRef<HTMLCanvasElement>(null);
  const [rows, columns] = [map.length, map[0].length];
  useLayoutEffect(() => {
    const pen = canvas.current?.getContext('2d');
    if (!pen) return;
    pen.clearRect(0, 0, columns, rows);
    map.forEach((cells, row) =>
      [...cells].forEach((cell, column) => {
        pen.fillStyle = MAP_COLOURS[cell] ?? `rgb(222 50 60 / ${0.5 + Number(cell) / 18})`;
        pen.fillRect(column, row, 1, 1);
      }),
    );
  }, [map, rows, columns]);
  const side = (count: number): string => `${Math.max(24, (MAP_SIDE * count) / Math.max(rows, columns))}px`;
  const key = (pattern: RegExp, colour: string, text: string): VNode | false =>
    map.some(cells => pattern.test(cells)) && (
      <span>
        <i style={{ background: colour }} />
        {text}
      </span>
    );
  return (
    <div class="tw-map">
      <canvas
        ref={canvas}
        width={columns}
        height={rows}
        style={{ width: side(columns), height: side(rows) }}
        role="img"
        aria-label={`Where ${check.gradient ? 'the gradient of ' : ''}${check.output} is wrong`}
      />
      <div class="tw-legend">
        {key(/[1-9]/, 'rgb(222 50 60)', 'wrong')}
        {key(/n/, MAP_COLOURS.n, 'NaN or unwritten')}
        {key(/0/, MAP_COLOURS[0], 'right')}
        {key(/\./, MAP_COLOURS['.'], 'not compared')}
      </div>
    </div>
  );
}

function CheckCard({ check }: { check: CheckData }): VNode {
  const { worst, map } = check;
  const size = sizeOf(check);
  return (
    <section class="tw-card">
      <h4>
        {check.gradient ? 'Gradient of' : 'Output'} <span class="tw-mono">{check.output}</span>{' '}
        <span class="tw-faint">
          {check.shape.join('×')} {check.dtype}
        </span>
      </h4>
      <Facts
        facts={[
          ['Wrong', !check.passed && check.wrong > 0 && <b class="tw-bad">{plural(check.wrong, 'element')}</b>],
          ['Of those', check.unwritten ? `${integer(check.unwritten)} NaN or never written` : null],
          ['Bias', check.bias && <b class="tw-bad">{check.bias}</b>],
          [
            'Compared',
            isSampled(check) ? `${integer(check.compared)} of ${integer(size)}` : `all ${plural(size, 'element')}`,
          ],
          ['NaN in both', check.nans ? <b class="tw-warn">{plural(check.nans, 'element')}</b> : null],
          ['Largest error', isKnown(check.maxError) ? significant(check.maxError) : 'not finite'],
          ['Tolerance', check.tolerance ?? `rtol ${significant(check.rtol)}, atol ${significant(check.atol)}`],
          ['Because', check.basis],
          ['Worst', !check.passed && worst && `[${worst.index.join(', ')}] is ${worst.actual}, not ${worst.expected}`],
        ]}
      />
      {map?.[0] && <ErrorMap check={check} map={map} />}
    </section>
  );
}

function RunCard({ kernel }: { kernel: KernelData }): VNode {
  const { timing, compileSeconds } = kernel;
  return (
    <section class="tw-card">
      <h4>{{ device: 'Run', simulated: 'Simulated run', none: 'Not run' }[kernel.run]}</h4>
      <div class="tw-faint">
        {kernel.runNote ?? (kernel.run === 'simulated' && 'On the CPU, so it has no device time.')}
      </div>
      <Facts
        facts={[
          ['Time', timing && [duration(timing.seconds), timing.method].filter(Boolean).join(', ')],
          ['Backward', timing?.backward && duration(timing.backward.seconds)],
          [
            'Baseline',
            timing?.baseline &&
              !timing.baselines?.[1] &&
              `${duration(timing.baseline.seconds)}, ${timing.baseline.name}`,
          ],
          ['Compute', timing?.flops ? flopRate(timing.flops / timing.seconds) : null],
          ['Memory', timing?.bytes ? byteRate(timing.bytes / timing.seconds) : null],
          ['Compile', isKnown(compileSeconds) && duration(compileSeconds)],
        ]}
      />
    </section>
  );
}

function LaunchCard({ resources, named }: { resources: ResourcesData; named: boolean }): VNode {
  const { grid, threads, registers, spillBytes, sharedBytes, occupancy, blocksPerUnit, limitedBy } = resources;
  const resident = [isKnown(blocksPerUnit) && plural(blocksPerUnit, 'block'), limitedBy && `limited by ${limitedBy}`];
  return (
    <section class="tw-card">
      <h4>Launch {named && <span class="tw-mono">{resources.name}</span>}</h4>
      <Facts
        facts={[
          ['Grid', grid?.length ? grid.join(' × ') : null],
          ['Threads', threads],
          ['Registers', isKnown(registers) && `${registers}${spillBytes ? `, ${bytes(spillBytes)} spilled` : ''}`],
          ['Shared', isKnown(sharedBytes) && bytes(sharedBytes)],
          ['Occupancy', isKnown(occupancy) && [percent(occupancy), ...resident].filter(Boolean).join(', ')],
        ]}
      />
    </section>
  );
}

export function Summary(): VNode {
  const { kernel, program } = useScene();
  // The failure is shown in full above the tabs.
  const notes = program.notes.filter(note => note.message !== kernel.error?.message);
  const lines = [...new Set(notes.map(note => note.line))].sort((first, second) => first - second);
  return (
    <div class="tw-page" tabIndex={0}>
      <Diagnosis />
      <ProfileVerdict />
      <div class="tw-cards">
        {kernel.checks.map(check => (
          <CheckCard check={check} />
        ))}
        <RunCard kernel={kernel} />
        {kernel.resources.map(resources => (
          <LaunchCard resources={resources} named={kernel.resources.length > 1} />
        ))}
      </div>
      <Shares kernel={kernel} />
      {kernel.clean && <div class="tw-clean">The simulator found no race, hang or bad access in {kernel.clean}.</div>}
      {lines.length > 0 && (
        <section class="tw-remarks" aria-label="Remarks">
          {lines.map(line => [
            <div>{line ? <Quote line={line} /> : <span class="tw-faint">The whole kernel</span>}</div>,
            <div>
              {notes
                .filter(note => note.line === line)
                .map(note => [<NoteText note={note} />, note.otherLines?.map(other => <Quote line={other} />)])}
            </div>,
          ])}
        </section>
      )}
    </div>
  );
}
