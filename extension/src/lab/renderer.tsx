import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import { createView, type View } from '../model/state';
import { MIME_TYPE, type Metadata, type Report as ReportData } from '../report';
import type { Host } from '../views/context';
import { Report } from '../views/Report';

/** Running a cell replaces its outputs. The reader's place is kept with the cell, so that it survives an edit. */
const views = new WeakMap<Element, Map<string, View>>();

/** Draws a report in a cell's output. */
export class ReportRenderer extends Widget implements IRenderMime.IRenderer {
  private report: ReportData | null = null;
  private view = createView();

  constructor(private readonly host: Host) {
    super();
    this.addClass('tw-output');
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.report = model.data[MIME_TYPE] as unknown as ReportData;
    this.toggleClass('tw-raises', Boolean((model.metadata[MIME_TYPE] as Metadata | undefined)?.raises));
    this.draw();
    return Promise.resolve();
  }

  override dispose(): void {
    render(null, this.node);
    super.dispose();
  }

  protected override onAfterAttach(): void {
    const cell = this.node.closest('.jp-Cell');
    if (!cell) return;
    const known = views.get(cell) ?? new Map<string, View>();
    const name = this.report?.kernels?.[0]?.name ?? '';
    this.view = known.get(name) ?? this.view;
    views.set(cell, known.set(name, this.view));
    this.draw();
  }

  private draw(): void {
    if (this.report) render(<Report report={this.report} view={this.view} host={this.host} />, this.node);
  }
}
