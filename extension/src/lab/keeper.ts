/**
 * Keeps the reports of a notebook true.
 *
 * JupyterLab updates an output only in the page that ran its cell, while ipywidgets brings controls back after a
 * reload. So the keeper asks the kernel for the report behind each row of controls, and puts every later one in its
 * place. If the cell has run again since the notebook was saved, that run's row and report replace the stored ones.
 * It also marks a report whose cell was edited, or whose controls have moved on or have lost their kernel.
 */
import { isCodeCellModel, type ICodeCellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { IOutputModel } from '@jupyterlab/rendermime';
import { KernelMessage, type Kernel } from '@jupyterlab/services';
import type { Standing } from '../model/verdict';
import type { ControlsData } from '../report';
import { coalesced, metadataOf, outputsOf, standingOf } from './outputs';

type Display = KernelMessage.IDisplayDataMsg['content'];

const WIDGET_TYPE = 'application/vnd.jupyter.widget-view+json';

/** Rows of one series come from runs of the same text in the same cell. */
const seriesOf = (row: string): string => row.split('.')[0];
const rowOf = (display?: Display): string | undefined => display && metadataOf(display)?.controls?.row;
const withoutSpareSpace = (text: string): string => text.replace(/[ \t\r]+$/gm, '').trim();

function replaceRow(cell: ICodeCellModel, earlier: string, later: string): void {
  outputsOf(cell).forEach(({ data }, index) => {
    const view = data[WIDGET_TYPE] as { model_id?: string } | undefined;
    if (view?.model_id !== earlier) return;
    const moved = { ...data, [WIDGET_TYPE]: { ...view, model_id: later } };
    cell.outputs.set(index, { output_type: 'display_data', data: moved, metadata: {} });
  });
}

export class Keeper {
  /** The kernel's latest report of each series, and the rows that it was asked about. */
  private readonly latest = new Map<string, Display>();
  private readonly asked = new Map<string, 'awaited' | 'gone'>();
  /** Where each control stands, once it has moved. */
  private readonly positions = new Map<string, number>();
  private readonly review = coalesced(() => this.reviewCells());

  constructor(private readonly context: NotebookPanel['context']) {
    const session = context.sessionContext;
    context.model.contentChanged.connect(this.review);
    session.iopubMessage.connect(this.review);
    session.connectionStatusChanged.connect(this.forget, this);
    session.statusChanged.connect((_, status) => /starting|dead/.test(status) && this.forget());
    session.kernelChanged.connect(this.listen, this);
    this.listen();
  }

  private get kernel(): Kernel.IKernelConnection | undefined {
    return this.context.sessionContext.session?.kernel ?? undefined;
  }

  private listen(): void {
    this.kernel?.anyMessage.connect(this.note, this);
    this.forget();
  }

  private forget(): void {
    for (const known of [this.latest, this.asked, this.positions]) known.clear();
    this.review();
  }

  private note(kernel: Kernel.IKernelConnection, { msg }: Kernel.IAnyMessageArgs): void {
    if (KernelMessage.isDisplayDataMsg(msg) || KernelMessage.isUpdateDisplayDataMsg(msg)) {
      const row = rowOf(msg.content);
      if (row) this.latest.set(seriesOf(row), msg.content);
    } else if (KernelMessage.isCommCloseMsg(msg)) {
      const row = msg.content.comm_id;
      if (rowOf(this.latest.get(seriesOf(row))) !== row) return;
      this.latest.delete(seriesOf(row));
      this.asked.set(row, 'gone');
    } else if (KernelMessage.isCommMsgMsg(msg)) {
      const { method, state } = msg.content.data as { method?: string; state?: { index?: unknown } };
      const isOwnEcho = method === 'echo_update' && msg.parent_header.session === kernel.clientId;
      if (typeof state?.index !== 'number' || isOwnEcho) return;
      this.positions.set(msg.content.comm_id, state.index);
      this.review();
    }
  }

  private reviewCells(): void {
    if (this.context.isDisposed) return;
    const unknown = new Set<string>();
    for (const cell of this.context.model.cells) {
      if (!isCodeCellModel(cell)) continue;
      outputsOf(cell).forEach((output, index) => {
        const row = metadataOf(output)?.controls?.row;
        if (row && !this.latest.has(seriesOf(row)) && !this.asked.has(row)) unknown.add(row);
        if (metadataOf(output)) this.mark(cell, this.updated(cell, index));
      });
    }
    if (unknown.size && this.kernel?.connectionStatus === 'connected') void this.ask(this.kernel, unknown);
  }

  /** Any message to a row makes the kernel send its report again. */
  private async ask(kernel: Kernel.IKernelConnection, rows: Set<string>): Promise<void> {
    for (const row of rows) this.asked.set(row, 'awaited');
    const reply = await kernel.requestCommInfo({ target_name: 'jupyter.widget' }).catch(() => null);
    const open = reply?.content.status === 'ok' ? Object.keys(reply.content.comms) : [];
    for (const row of rows) {
      const present = open.findLast(id => seriesOf(id) === seriesOf(row));
      if (present) {
        const content = { comm_id: present, data: { method: 'custom', content: {} } };
        const options = { msgType: 'comm_msg', channel: 'shell', session: kernel.clientId, content } as const;
        kernel.sendShellMessage(KernelMessage.createMessage<KernelMessage.ICommMsgMsg<'shell'>>(options));
      }
      if (reply && present !== row) this.asked.set(row, 'gone');
    }
    this.review();
  }

  /** The output at an index, after it has been brought up to date. */
  private updated(cell: ICodeCellModel, index: number): IOutputModel {
    const { outputs } = cell;
    const controls = metadataOf(outputs.get(index))?.controls;
    const display = controls && this.latest.get(seriesOf(controls.row));
    if (!display) return outputs.get(index);
    const metadata = metadataOf(display);
    const row = rowOf(display) ?? controls.row;
    const isLaterRun = row !== controls.row;
    if (isLaterRun) replaceRow(cell, controls.row, row);
    if (isLaterRun || metadata?.controls?.revision !== controls.revision) {
      outputs.set(index, { output_type: 'display_data', data: display.data, metadata: display.metadata });
    }
    // Hiding it would leave it in the file, and so in every export.
    if ((isLaterRun || metadata?.superseded) && outputs.get(outputs.length - 1).type === 'error') {
      cell.sharedModel.updateOutputs(outputs.length - 1, outputs.length, []);
    }
    return outputs.get(index);
  }

  private mark(cell: ICodeCellModel, output: IOutputModel): void {
    const { source, controls } = metadataOf(output) ?? {};
    const next: Standing = { controls: controls ? this.stateOf(controls) : undefined };
    if (source && withoutSpareSpace(source) !== withoutSpareSpace(cell.sharedModel.getSource())) {
      next.outdated = 'edited';
    } else if (Object.entries(controls?.chosen ?? {}).some(([id, at]) => (this.positions.get(id) ?? at) !== at)) {
      next.outdated = 'running';
    }
    const standing = standingOf(output);
    if (next.controls !== standing.value.controls || next.outdated !== standing.value.outdated) standing.set(next);
  }

  private stateOf({ row }: ControlsData): Standing['controls'] {
    if (!this.kernel || this.kernel.status === 'dead') return 'gone';
    return this.latest.has(seriesOf(row)) ? 'live' : (this.asked.get(row) ?? 'awaited');
  }
}
