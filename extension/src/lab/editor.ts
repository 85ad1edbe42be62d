/** Links the editor of a `%%tile` cell to the views: the cursor selects a line, and the selected line is lit. */
import { StateEffect, type Extension } from '@codemirror/state';
import { Decoration, ViewPlugin, type DecorationSet, type EditorView, type ViewUpdate } from '@codemirror/view';
import { fingerprint, isTileCell, selection } from '../model/selection';

const selectionChanged = StateEffect.define();
const litLine = Decoration.line({ class: 'tw-editor-lit' });
const magicLine = Decoration.line({ class: 'tw-editor-magic' });

class Link {
  decorations: DecorationSet;
  private readonly unsubscribe: () => void;

  constructor(private readonly editor: EditorView) {
    this.decorations = this.decorate();
    this.unsubscribe = selection.subscribe(() => {
      if (this.isTile) editor.dispatch({ effects: selectionChanged.of(null) });
    });
  }

  update(update: ViewUpdate): void {
    this.decorations = this.decorate();
    const moved = update.transactions.some(transaction => transaction.isUserEvent('select'));
    // An editor may not be updated from within its own update.
    if (moved && this.isTile) queueMicrotask(() => this.selectCursorLine());
  }

  destroy(): void {
    this.unsubscribe();
  }

  private get isTile(): boolean {
    return isTileCell(this.editor.state.sliceDoc(0, 200));
  }

  private selectCursorLine(): void {
    const { doc, selection: cursor } = this.editor.state;
    const next = { source: fingerprint(doc.toString()), number: doc.lineAt(cursor.main.head).number, by: this };
    if (next.source !== selection.value?.source || next.number !== selection.value.number) selection.set(next);
  }

  private decorate(): DecorationSet {
    if (!this.isTile) return Decoration.none;
    const { doc } = this.editor.state;
    const text = doc.toString();
    const marks = [magicLine.range(doc.lineAt(text.indexOf('%%')).from)];
    const selected = selection.value;
    if (selected && selected.number <= doc.lines && selected.source === fingerprint(text)) {
      marks.push(litLine.range(doc.line(Math.max(1, selected.number)).from));
    }
    return Decoration.set(marks, true);
  }
}

export const editorLink: Extension = ViewPlugin.fromClass(Link, { decorations: link => link.decorations });
