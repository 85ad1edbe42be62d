import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import type { Program } from '../model/program';
import { MIME_TYPE, type ReportData } from '../report';
import type { Host } from '../views/context';
import { createView, Report, type View } from '../views/Report';
import { showShares } from './gutter';
import { metadataOf, standingOf } from './outputs';

/** Running a cell replaces its outputs. The reader's place is kept with the cell, so that it survives an edit. */
const views = new WeakMap<Element, Map<string, View>>();

/** Draws a report in a cell's output. */
export class ReportRenderer extends Widget implements IRenderMime.IRenderer {
  private shown: { output: IRenderMime.IMimeModel; report: ReportData } | null = null;
  private view = createView();
  private unsubscribe?: () => void;
  private program: Program | null = null;
  private readonly host: Host;

  constructor(host: Host) {
    super();
    this.host = { ...host, onProgram: program => showShares(this.node, (this.program = program)) };
    this.addClass('tw-output');
  }

  renderModel(output: IRenderMime.IMimeModel): Promise<void> {
    this.shown = { output, report: output.data[MIME_TYPE] as unknown as ReportData };
    this.toggleClass('tw-raises', Boolean(metadataOf(output)?.raises));
    this.unsubscribe?.();
    this.unsubscribe = standingOf(output).subscribe(() => this.draw());
    this.draw();
    return Promise.resolve();
  }

  override dispose(): void {
    this.unsubscribe?.();
    showShares(this.node, null);
    render(null, this.node);
    super.dispose();
  }

  protected override onAfterAttach(): void {
    const cell = this.node.closest('.jp-Cell');
    if (!cell) return;
    const known = views.get(cell) ?? new Map<string, View>();
    const name = this.shown?.report.kernels?.[0]?.name ?? '';
    this.view = known.get(name) ?? this.view;
    views.set(cell, known.set(name, this.view));
    showShares(this.node, this.program);
    this.draw();
  }

  private draw(): void {
    if (!this.shown) return;
    const standing = standingOf(this.shown.output).value;
    this.toggleClass('tw-no-controls', (standing.controls ?? 'live') !== 'live');
    render(<Report report={this.shown.report} standing={standing} view={this.view} host={this.host} />, this.node);
  }
}
