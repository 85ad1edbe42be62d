import { isCodeCellModel, type ICellModel, type ICodeCellModel } from '@jupyterlab/cells';
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import type { Message } from '@lumino/messaging';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import { isTileCell } from '../model/selection';
import type { Standing } from '../model/verdict';
import type { ReportData } from '../report';
import type { Host } from '../views/context';
import { KEY_EVENT } from '../views/Passes';
import { createView, Report } from '../views/Report';
import { showSelectedLine } from './editor';
import { coalesced, outputsOf, reportOf, standingOf } from './outputs';

function isWorthFollowing(cell: ICellModel | undefined): cell is ICodeCellModel {
  if (!cell || cell.isDisposed || !isCodeCellModel(cell)) return false;
  return isTileCell(cell.sharedModel.getSource()) || outputsOf(cell).some(reportOf);
}

/** Why a cell has no report. */
function hintFor(cell: ICodeCellModel | undefined): string {
  if (!cell) return 'Select a %%tile cell to see its passes.';
  if (cell.executionState === 'running') return 'Running…';
  if (!cell.outputs.length) return 'Run this cell to see its passes.';
  return "This cell's last run made no report. Its output says why.";
}

/** Shows the report of the active `%%tile` cell. Other cells leave it as it is, since running one moves to the next. */
export class DiffPanel extends Widget {
  // The cell's editor is beside the panel, and serves as its source.
  private readonly view = createView({ tab: 'Passes', showSource: false });
  private readonly host: Host;
  /** A cell that is moved gets a new model, with the same id. */
  private followed: { notebook: NotebookPanel; id: string } | null = null;
  private report?: ReportData;
  /** What the page shows, so that a key pressed in the notebook does not draw it again. */
  private drawn: unknown[] = [];
  private unsubscribe?: () => void;
  private readonly refresh = coalesced(() => {
    if (this.isDisposed) return;
    this.followActiveCell();
    this.draw();
  });

  constructor(
    private readonly notebooks: INotebookTracker,
    plot: Host['plot'],
  ) {
    super();
    this.addClass('tw-panel');
    this.node.tabIndex = -1;
    this.host = {
      plot,
      onSelect: () => void (this.followed && showSelectedLine(this.followed.notebook.content, this.position)),
    };
    notebooks.activeCellChanged.connect(this.refresh, this);
    notebooks.currentChanged.connect(this.refresh, this);
    this.refresh();
  }

  /** Does what a key does in the view of passes, or of versions if that is shown. */
  press(key: string): void {
    const send = (): unknown =>
      this.node.querySelector('.tw-passes, .tw-versions')?.dispatchEvent(new CustomEvent(KEY_EVENT, { detail: key }));
    if (send() !== undefined) return;
    this.view.update({ tab: 'Passes' });
  }

  /** A widget that is only closed stays in its tracker, and in the saved workspace. */
  protected override onCloseRequest(message: Message): void {
    super.onCloseRequest(message);
    this.dispose();
  }

  override dispose(): void {
    this.unsubscribe?.();
    render(null, this.node);
    super.dispose();
  }

  protected override onActivateRequest(): void {
    this.node.focus();
    // A report is unpacked before it is drawn, so a panel that has just opened has no view yet.
    const enter = (): void => {
      if (document.activeElement === this.node) this.node.querySelector<HTMLElement>('.tw-view')?.focus();
    };
    enter();
    const observer = new MutationObserver(enter);
    observer.observe(this.node, { childList: true, subtree: true });
    this.node.addEventListener('blur', () => observer.disconnect(), { once: true });
    if (document.activeElement !== this.node) observer.disconnect();
  }

  /** Of the followed cell in its notebook, or -1 once either has gone. */
  private get position(): number {
    const { notebook, id } = this.followed ?? {};
    return !notebook || notebook.isDisposed ? -1 : notebook.content.widgets.findIndex(cell => cell.model.id === id);
  }

  private followActiveCell(): void {
    const notebook = this.notebooks.currentWidget;
    if (!notebook || notebook.isDisposed) return;
    const { context, content } = notebook;
    for (const signal of [context.model.contentChanged, context.pathChanged, notebook.disposed] as const) {
      signal.connect(this.refresh, this);
    }
    const active = content.activeCell?.model;
    if (!isWorthFollowing(active) || (notebook === this.followed?.notebook && active.id === this.followed.id)) return;
    this.followed = { notebook, id: active.id };
    this.report = undefined;
  }

  private draw(): void {
    const { position } = this;
    const notebook = position < 0 ? undefined : this.followed?.notebook;
    const model = notebook?.content.widgets[position].model;
    const cell = model && isCodeCellModel(model) ? model : undefined;
    cell?.stateChanged.connect(this.refresh, this);
    const output = cell && outputsOf(cell).findLast(reportOf);
    // While a cell runs it has no outputs. Its last report stays up, with no verdict, until the new one comes.
    const report = (this.report = output
      ? reportOf(output)
      : cell?.executionState === 'running'
        ? this.report
        : undefined);
    this.unsubscribe?.();
    this.unsubscribe = output && standingOf(output).subscribe(this.refresh);
    const standing: Standing = { outdated: output ? standingOf(output).value.outdated : 'running' };
    const place = cell && `${notebook?.context.localPath}, cell ${position + 1}`;

    const shown = [place, report ?? hintFor(cell), standing.outdated];
    if (shown.every((part, index) => part === this.drawn[index])) return;
    this.drawn = shown;
    render(
      <>
        {place && (
          <button class="tw-place" title="Scroll to this cell" onClick={() => this.showCell()}>
            {place}
          </button>
        )}
        {report ? (
          <Report report={report} standing={standing} view={this.view} host={this.host} />
        ) : (
          <div class="tw-hint">{hintFor(cell)}</div>
        )}
      </>,
      this.node,
    );
  }

  private showCell(): void {
    const notebook = this.followed?.notebook.content;
    void notebook?.scrollToCell(notebook.widgets[this.position], 'start');
  }
}
