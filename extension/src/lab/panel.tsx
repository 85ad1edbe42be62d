import { isCodeCellModel, type ICellModel, type ICodeCellModel } from '@jupyterlab/cells';
import type { INotebookTracker } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import { isTileCell } from '../model/selection';
import { createView } from '../model/state';
import { MIME_TYPE, type Report as ReportData } from '../report';
import type { Host } from '../views/context';
import { KEY_EVENT } from '../views/Passes';
import { Report } from '../views/Report';

/** The last report among a cell's outputs. */
function reportOf({ outputs }: ICodeCellModel): ReportData | null {
  for (let index = outputs.length - 1; index >= 0; index--) {
    const report = outputs.get(index).data[MIME_TYPE];
    if (report) return report as unknown as ReportData;
  }
  return null;
}

function isWorthFollowing(cell: ICellModel | undefined): cell is ICodeCellModel {
  return Boolean(cell && isCodeCellModel(cell) && (isTileCell(cell.sharedModel.getSource()) || reportOf(cell)));
}

/** Shows the report of the active `%%tile` cell. Other cells leave it as it is, since running one moves to the next. */
export class DiffPanel extends Widget {
  // The cell's editor is beside the panel, and serves as its source.
  private readonly view = createView({ tab: 'Passes', showSource: false });
  private cell: ICodeCellModel | null = null;
  private report: ReportData | null = null;

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly host: Host,
  ) {
    super();
    this.addClass('tw-panel');
    this.node.tabIndex = -1;
    notebooks.activeCellChanged.connect(this.followActiveCell, this);
    notebooks.currentChanged.connect(this.followActiveCell, this);
    this.followActiveCell();
    this.draw();
  }

  /** Does what a key does in the view of passes. */
  press(key: string): void {
    const send = (): unknown =>
      this.node.querySelector('.tw-passes')?.dispatchEvent(new CustomEvent(KEY_EVENT, { detail: key }));
    if (send() !== undefined) return;
    this.view.update({ tab: 'Passes' });
  }

  override dispose(): void {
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

  private followActiveCell(): void {
    const active = this.notebooks.activeCell?.model;
    active?.stateChanged.connect(this.followActiveCell, this);
    if (active === this.cell || !isWorthFollowing(active)) return;
    this.cell?.outputs?.changed.disconnect(this.refresh, this);
    this.cell = active;
    this.report = null;
    active.outputs.changed.connect(this.refresh, this);
    this.refresh();
  }

  private refresh(): void {
    // While a cell runs it has no outputs. Its last report stays up until the new one comes.
    this.report = (this.cell && reportOf(this.cell)) ?? this.report;
    this.draw();
  }

  private draw(): void {
    const hint = this.cell ? 'Run this cell to see its passes.' : 'Select a %%tile cell to see its passes.';
    render(
      this.report ? (
        <Report report={this.report} view={this.view} host={this.host} />
      ) : (
        <div class="tw-hint">{hint}</div>
      ),
      this.node,
    );
  }
}
