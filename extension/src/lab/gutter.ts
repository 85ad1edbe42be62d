/** Each line's share of a kernel's time, in a gutter of the editor that holds the line. */
import { Compartment, type Extension } from '@codemirror/state';
import { EditorView, gutter, GutterMarker, ViewPlugin, type ViewUpdate } from '@codemirror/view';
import { percent } from '../model/format';
import { describeShare, LEAST_SHARE, programShares, type LineShare } from '../model/profile';
import type { Program } from '../model/program';
import { bareLines, offsetOf } from '../model/selection';
import { Store } from '../model/store';

/** The programs that have shares, by the output that shows each. The latest is last. */
const shown = new Store<[Element, Program][]>([]);

export function showShares(output: Element, program: Program | null): void {
  const others = shown.value.filter(([each]) => each !== output);
  if (program?.profile || program?.estimate) shown.set([...others, [output, program]]);
  else if (others.length < shown.value.length) shown.set(others);
}

class ShareMarker extends GutterMarker {
  constructor(
    private readonly share: LineShare,
    private readonly estimated: boolean,
  ) {
    super();
  }

  override toDOM(): HTMLElement {
    const { working, waiting } = this.share;
    const element = Object.assign(document.createElement('div'), {
      className: 'tw-editor-share',
      textContent: `${this.estimated ? '≈' : ''}${percent(working + waiting)}`,
      title: this.estimated ? 'An estimate of its share of the time' : describeShare(this.share),
    });
    element.style.setProperty('--tw-working', `${100 * working}%`);
    element.style.setProperty('--tw-share', `${100 * (working + waiting)}%`);
    return element;
  }
}

/**
 * By the position of their lines. Text that was edited since it ran has none, as it has no links.
 * Where several cells ran a kernel, the editor's own cell wins, and otherwise the latest.
 */
function markersFor(editor: EditorView): Map<number, ShareMarker> {
  const markers = new Map<number, ShareMarker>();
  const text = shown.value.length ? bareLines(editor.state.doc.toString()) : [];
  const isOwn = (output: Element): boolean => output.closest('.jp-Cell') === editor.dom.closest('.jp-Cell');
  for (const [output, program] of shown.value.toSorted(([a], [b]) => Number(isOwn(a)) - Number(isOwn(b)))) {
    const isNear = output.closest('.jp-Notebook') === editor.dom.closest('.jp-Notebook');
    const { shares, estimated } = programShares(program);
    for (const at of program.lines) {
      // Two cells may have one body, and differ in their pairs.
      const offset = (at.inCell ? isOwn(output) : isNear) ? offsetOf(at.source, text) : -1;
      if (offset < 0) continue;
      const share = shares.get(at.line);
      if (share && share.working + share.waiting >= LEAST_SHARE)
        markers.set(offset + at.index, new ShareMarker(share, estimated));
      else markers.delete(offset + at.index);
    }
  }
  return markers;
}

/** An editor with no shares has no gutter, and so keeps its width. */
const slot = new Compartment();

class ShareGutter {
  private isShown = false;
  private readonly unsubscribe = shown.subscribe(() => this.schedule());
  private timer = 0;

  constructor(private readonly editor: EditorView) {
    this.schedule();
  }

  update(update: ViewUpdate): void {
    if (update.docChanged) this.schedule();
  }

  destroy(): void {
    this.unsubscribe();
    clearTimeout(this.timer);
  }

  /** An editor may not be updated from within its own update, and is not in its cell until after it is made. */
  private schedule(): void {
    clearTimeout(this.timer);
    if (this.isShown || shown.value.length) this.timer = window.setTimeout(() => this.draw());
  }

  private draw(): void {
    const markers = markersFor(this.editor);
    if (!markers.size && !this.isShown) return;
    this.isShown = markers.size > 0;
    const shares = gutter({
      lineMarker: (view, { from }) => markers.get(view.state.doc.lineAt(from).number - 1) ?? null,
    });
    this.editor.dispatch({ effects: slot.reconfigure(this.isShown ? shares : []) });
  }
}

export const shareGutter: Extension = [slot.of([]), ViewPlugin.fromClass(ShareGutter)];
