import type { VNode } from 'preact';
import { useEffect, useMemo, useRef, useState } from 'preact/hooks';
import { diffLines } from '../model/diff';
import { duration, significant } from '../model/format';
import type { Listing } from '../model/program';
import type { ChartData, VersionData } from '../report';
import { useScene } from './context';
import { Diff } from './Diff';
import { PlainChart } from './PlainChart';

/** A smaller change in time than this is not called faster or slower. */
const NOISE = 0.02;

function Plot({ figure }: { figure: ChartData['figure'] }): VNode {
  const { host, dark } = useScene();
  const box = useRef<HTMLDivElement>(null);
  useEffect(() => (box.current ? host.plot?.(box.current, figure, dark) : undefined), [host, figure, dark]);
  return host.plot ? <div class="tw-plot" ref={box} /> : <PlainChart figure={figure} />;
}

function Change({ before, after: { change } }: { before?: VersionData; after: VersionData }): VNode {
  if (!change) return <span />;
  const { against, speedup } = change;
  const naming = (word: string): string => (against === before?.label ? '' : ` ${word} ${against}`);
  if (!speedup) return <span class="tw-faint">too noisy</span>;
  if (Math.abs(speedup - 1) < NOISE) return <span class="tw-faint">about the same{naming('as')}</span>;
  if (speedup > 1) return <span class="tw-good">{`${significant(speedup)}× faster${naming('than')}`}</span>;
  return <span class="tw-bad">{`${significant(1 / speedup)}× slower${naming('than')}`}</span>;
}

function Edit({ before, after }: { before: VersionData; after: VersionData }): VNode {
  const listings = useMemo(
    () => [before, after].map(({ source }): Listing => ({ lines: source.trimEnd().split('\n'), origins: [] })),
    [before, after],
  );
  const rows = useMemo(() => diffLines(listings[0].lines, listings[1].lines), [listings]);
  if (!rows.some(row => row.changed)) return <div class="tw-faint">The cell was the same as in {before.label}.</div>;
  return <Diff key={after.label} before={listings[0]} after={listings[1]} rows={rows} unified />;
}

function History({ versions }: { versions: VersionData[] }): VNode {
  const [chosen, setChosen] = useState<VersionData | null>(null);
  const current = chosen && versions.includes(chosen) ? versions.indexOf(chosen) : versions.length - 1;
  const share = ({ seconds, problem }: VersionData): number => {
    const peers = versions.filter(other => other.problem === problem);
    return (seconds ?? 0) / (Math.max(...peers.map(other => other.seconds ?? 0)) || 1);
  };
  return (
    <section class="tw-history">
      <h4>This cell's versions</h4>
      {versions.map((version, index) => (
        <button
          class="tw-version"
          title={version.problem ?? undefined}
          aria-pressed={index === current}
          onClick={() => setChosen(version)}
        >
          <span class="tw-name">{version.label}</span>
          <span class={version.error ? 'tw-name tw-faint' : version.passed ? 'tw-good' : 'tw-bad'}>
            {version.error ?? (typeof version.passed === 'boolean' && (version.passed ? '✓' : '✕ wrong'))}
          </span>
          <span class="tw-bar" style={{ '--tw-share': `${100 * share(version)}%` }} />
          <span>{version.seconds ? duration(version.seconds) : 'not timed'}</span>
          <Change before={versions[index - 1]} after={version} />
        </button>
      ))}
      {current > 0 && <Edit before={versions[current - 1]} after={versions[current]} />}
    </section>
  );
}

export function Timing(): VNode {
  const { program } = useScene();
  return (
    <div class="tw-page" tabIndex={0}>
      <div class="tw-charts">
        {program.charts.map(chart => (
          <section>
            <h4>{chart.title}</h4>
            {chart.caption && <div class="tw-faint">{chart.caption}</div>}
            <Plot figure={chart.figure} />
          </section>
        ))}
      </div>
      {program.history.length > 1 && <History versions={program.history} />}
    </div>
  );
}
