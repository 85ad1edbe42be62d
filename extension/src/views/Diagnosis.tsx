/** Where a wrong result went wrong, with links to the line and the tile. */
import type { VNode } from 'preact';
import { useLayoutEffect, useState } from 'preact/hooks';
import { loadProgram } from '../model/program';
import type { FindingData, KernelData, WriteData } from '../report';
import { useScene } from './context';
import { Prose, Quote } from './parts';

interface Place {
  kernel: number;
  write: WriteData;
}

/** An operator repeats the findings of its kernels, and they hold the tiles. */
async function inOtherKernel({ message }: FindingData, kernels: KernelData[]): Promise<Place | null> {
  for (const [kernel, data] of kernels.entries()) {
    const prefix = `In \`${data.name}\`: `;
    if (!message.startsWith(prefix)) continue;
    const { diagnosis, tiles } = await loadProgram(data);
    const write = tiles?.writes[diagnosis?.find(each => prefix + each.message === message)?.write ?? -1];
    if (write) return { kernel, write };
  }
  return null;
}

function Finding({ finding }: { finding: FindingData }): VNode {
  const { report, program, line, select, showTab } = useScene();
  const [elsewhere, setElsewhere] = useState<Place | null>(null);
  useLayoutEffect(() => {
    let current = true;
    setElsewhere(null);
    inOtherKernel(finding, report.kernels).then(place => current && setElsewhere(place), console.error);
    return () => void (current = false);
  }, [finding]);
  const write = elsewhere?.write ?? program.tiles?.writes[finding.write ?? -1];
  const show = (click: Event): void => {
    if (finding.line && finding.line !== line) select(finding.line);
    showTab('Tiles', click, elsewhere ?? { write });
  };
  return (
    <div>
      <Prose text={finding.message} />
      <div class="tw-cause">
        <Quote line={finding.line} />
        {write && (
          <button class="tw-link" onClick={show}>
            Show <span class="tw-mono">{write.name}</span> in Tiles
          </button>
        )}
      </div>
    </div>
  );
}

export function Diagnosis(): VNode | null {
  const { diagnosis } = useScene().program;
  if (!diagnosis?.length) return null;
  return (
    <section class="tw-diagnosis" aria-label="Diagnosis">
      {diagnosis.map(finding => (
        <Finding finding={finding} />
      ))}
    </section>
  );
}
