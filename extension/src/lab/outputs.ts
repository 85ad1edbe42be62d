/** Reports among the outputs of cells. */
import type { ICodeCellModel } from '@jupyterlab/cells';
import type { IOutputModel, IRenderMime } from '@jupyterlab/rendermime';
import { Store } from '../model/store';
import type { Standing } from '../model/verdict';
import { MIME_TYPE, type Metadata, type ReportData } from '../report';

type Output = IRenderMime.IMimeModel;

const reports = new WeakMap<Output, ReportData | undefined>();
const standings = new WeakMap<Output, Store<Standing>>();

export function outputsOf({ outputs }: ICodeCellModel): IOutputModel[] {
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index));
}

/** It is the same object each time, whereas an output copies its data whenever asked. */
export function reportOf(output: Output): ReportData | undefined {
  if (!reports.has(output)) reports.set(output, output.data[MIME_TYPE] as unknown as ReportData | undefined);
  return reports.get(output);
}

export function metadataOf(output: { metadata: Output['metadata'] }): Metadata | undefined {
  return output.metadata[MIME_TYPE] as Metadata | undefined;
}

export function standingOf(output: Output): Store<Standing> {
  const standing = standings.get(output) ?? new Store<Standing>({});
  standings.set(output, standing);
  return standing;
}

/** Runs an action once after any number of calls, when the change that made them is complete. */
export function coalesced(action: () => void): () => void {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    queueMicrotask(() => {
      isDue = false;
      action();
    });
  };
}
