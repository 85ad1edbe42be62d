/** Links the editors of cells to the views: the cursor selects a line, and the selected line is lit. */
import { StateEffect, type Extension } from '@codemirror/state';
import { Decoration, EditorView, ViewPlugin, type ViewUpdate } from '@codemirror/view';
import type { CodeMirrorEditor } from '@jupyterlab/codemirror';
import type { Notebook } from '@jupyterlab/notebook';
import { bareLines, isTileCell, positionIn, selection } from '../model/selection';

const selectionChanged = StateEffect.define();
const litLine = Decoration.line({ class: 'tw-editor-lit' });
const magicLine = Decoration.line({ class: 'tw-editor-magic' });
/** The pixels kept in sight around a line that is scrolled to. */
const MARGIN = 80;

class Link {
  decorations = Decoration.none;
  private lit = -1;
  private readonly unsubscribe: () => void;

  constructor(private readonly editor: EditorView) {
    this.decorate();
    this.unsubscribe = selection.subscribe(() => {
      if (this.position() !== this.lit) editor.dispatch({ effects: selectionChanged.of(null) });
    });
  }

  update(update: ViewUpdate): void {
    if (update.transactions.length) this.decorate();
    const moved = update.transactions.some(transaction => transaction.isUserEvent('select'));
    // An editor may not be updated from within its own update.
    if (moved && (isTileCell(this.text) || /\bT\./.test(this.text))) queueMicrotask(() => this.selectCursorLine());
  }

  destroy(): void {
    this.unsubscribe();
  }

  private get text(): string {
    return this.editor.state.doc.toString();
  }

  private selectCursorLine(): void {
    const { doc, selection: cursor } = this.editor.state;
    const next = { lines: bareLines(this.text), index: doc.lineAt(cursor.main.head).number - 1, by: this };
    if (selection.value?.by !== this || next.index !== this.lit) selection.set(next);
  }

  /** Of the selected line in this editor, or -1. The cursor in a cell of plain Python lights only the views. */
  private position(): number {
    const selected = selection.value;
    if (!selected || (selected.by instanceof Link && (selected.by !== this || !isTileCell(this.text)))) return -1;
    return positionIn(bareLines(this.text), selected);
  }

  private decorate(): void {
    const { doc } = this.editor.state;
    const marks = isTileCell(this.text) ? [magicLine.range(doc.lineAt(this.text.indexOf('%%')).from)] : [];
    this.lit = this.position();
    if (this.lit >= 0) marks.push(litLine.range(doc.line(this.lit + 1).from));
    this.decorations = Decoration.set(marks, true);
  }
}

export const editorLink: Extension = ViewPlugin.fromClass(Link, { decorations: link => link.decorations });

/** Scrolls to the selected line. Of several cells that have it, that is the nearest one at or above cell `from`. */
export async function showSelectedLine(notebook: Notebook, from: number): Promise<void> {
  const selected = selection.value;
  if (!selected) return;
  const { widgets } = notebook;
  for (const cell of [...widgets.slice(0, from + 1).reverse(), ...widgets.slice(from + 1)]) {
    const at = cell.model.type === 'code' ? positionIn(bareLines(cell.model.sharedModel.getSource()), selected) : -1;
    if (at < 0) continue;
    cell.inputHidden = false;
    // A notebook makes no editor for a cell that is far out of sight.
    if (!cell.inViewport) await notebook.scrollToCell(cell);
    await cell.ready;
    const { editor } = cell.editor as CodeMirrorEditor;
    return editor.dispatch({
      effects: EditorView.scrollIntoView(editor.state.doc.line(at + 1).from, { yMargin: MARGIN }),
    });
  }
}
