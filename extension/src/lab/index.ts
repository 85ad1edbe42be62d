/** The JupyterLab plugins: the renderer of reports, their keeper, the IR diff panel and the link to the editors. */
import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, WidgetTracker } from '@jupyterlab/apputils';
import { EditorExtensionRegistry, IEditorExtensionRegistry } from '@jupyterlab/codemirror';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { tableRowsIcon } from '@jupyterlab/ui-components';
import type { ReadonlyPartialJSONObject } from '@lumino/coreutils';
import styles from '../../style/index.css?text';
import labStyles from '../../style/lab.css?text';
import { MIME_TYPE } from '../report';
import { editorLink, showSelectedLine } from './editor';
import { shareGutter } from './gutter';
import { Keeper } from './keeper';
import { DiffPanel } from './panel';
import { plotter } from './plotly';
import { ReportRenderer } from './renderer';

const OPEN_PANEL = 'tile-workbench:open-panel';
/** In pixels. The panel opens below a narrower notebook. */
const LEAST_WIDTH_TO_SHARE = 600;

/** Commands that press a key in the panel's view of passes. */
const PASS_COMMANDS = [
  { id: 'next-pass', label: 'Next Pass', key: ']' },
  { id: 'previous-pass', label: 'Previous Pass', key: '[' },
  { id: 'next-change', label: 'Next Change', key: 'n' },
  { id: 'previous-change', label: 'Previous Change', key: 'p' },
  { id: 'toggle-unified', label: 'Switch Between Split and Unified', key: 'u' },
  { id: 'toggle-whole', label: 'Show or Fold Unchanged Lines', key: 'w' },
  { id: 'search', label: 'Search the Passes', key: '/' },
];

const renderer: JupyterFrontEndPlugin<void> = {
  id: 'tile-workbench:renderer',
  description: 'Draws the report of a %%tile cell.',
  autoStart: true,
  requires: [IRenderMimeRegistry],
  activate(app: JupyterFrontEnd, registry: IRenderMimeRegistry): void {
    document.head.append(Object.assign(document.createElement('style'), { textContent: styles + labStyles }));
    const openPanel = (): void => void app.commands.execute(OPEN_PANEL);
    const showLine = (): void => {
      const current = app.shell.currentWidget;
      if (current instanceof NotebookPanel) void showSelectedLine(current.content, current.content.activeCellIndex);
    };
    // Safe, because nothing in a report is ever read as markup: an untrusted notebook shows its reports too.
    registry.addFactory({
      safe: true,
      mimeTypes: [MIME_TYPE],
      defaultRank: 0,
      createRenderer: () => new ReportRenderer({ plot: plotter(registry), openPanel, showLine }),
    });
  },
};

const keeper: JupyterFrontEndPlugin<void> = {
  id: 'tile-workbench:keeper',
  description: 'Keeps reports in step with their controls, their cells and their kernel.',
  autoStart: true,
  requires: [INotebookTracker],
  activate(_: JupyterFrontEnd, notebooks: INotebookTracker): void {
    // Two views of a notebook share a context.
    const keepers = new WeakMap<object, Keeper>();
    const keep = ({ context }: NotebookPanel): void => {
      if (!keepers.has(context)) keepers.set(context, new Keeper(context));
    };
    notebooks.forEach(keep);
    notebooks.widgetAdded.connect((_, notebook) => keep(notebook));
  },
};

const panel: JupyterFrontEndPlugin<void> = {
  id: 'tile-workbench:panel',
  description: 'A dockable IR diff that follows the active %%tile cell.',
  autoStart: true,
  requires: [IRenderMimeRegistry, INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer],
  activate(
    app: JupyterFrontEnd,
    registry: IRenderMimeRegistry,
    notebooks: INotebookTracker,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
  ): void {
    const tracker = new WidgetTracker<DiffPanel>({ namespace: 'tile-workbench' });
    const openPanel = (): DiffPanel | undefined => tracker.find(() => true);

    const create = (): DiffPanel => {
      const widget = new DiffPanel(notebooks, plotter(registry));
      widget.id = 'tile-workbench-panel';
      Object.assign(widget.title, { label: 'IR Diff', icon: tableRowsIcon, closable: true });
      void tracker.add(widget);
      const beside = notebooks.currentWidget;
      const isCramped = Boolean(beside?.isVisible && beside.node.clientWidth < LEAST_WIDTH_TO_SHARE);
      app.shell.add(widget, 'main', { mode: isCramped ? 'split-bottom' : 'split-right', ref: beside?.id });
      return widget;
    };

    const addCommand = (
      command: string,
      label: string,
      execute: (args: ReadonlyPartialJSONObject) => void,
      isEnabled = () => true,
    ): void => {
      app.commands.addCommand(command, { label, execute, isEnabled, describedBy: { args: {} } });
      palette?.addItem({ command, category: 'Tile Workbench' });
    };
    addCommand(OPEN_PANEL, 'Open IR Diff Panel', ({ restoring }) => {
      const { id } = openPanel() ?? create();
      // The palette gives the focus back as it closes, so the panel takes it afterwards.
      if (!restoring) setTimeout(() => app.shell.activateById(id));
    });
    for (const { id, label, key } of PASS_COMMANDS) {
      const press = (): void => openPanel()?.press(key);
      addCommand(`tile-workbench:${id}`, `IR Diff: ${label}`, press, () => Boolean(openPanel()));
    }
    void restorer?.restore(tracker, { command: OPEN_PANEL, args: () => ({ restoring: true }), name: () => 'panel' });
    // A workspace may list a panel that has no place in its layout, which would then never be seen.
    void app.restored.then(() => tracker.find(widget => !widget.parent)?.dispose());
  },
};

const editor: JupyterFrontEndPlugin<void> = {
  id: 'tile-workbench:editor',
  description:
    'Links the lines of cells to the IR and the code that came from them, and shows their shares of the time.',
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate(_: JupyterFrontEnd, extensions: IEditorExtensionRegistry): void {
    extensions.addExtension({
      name: 'tile-workbench:link',
      factory: ({ inline }) =>
        inline ? EditorExtensionRegistry.createImmutableExtension([editorLink, shareGutter]) : null,
    });
  },
};

export default [renderer, keeper, panel, editor];
