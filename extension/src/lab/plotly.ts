/** Draws charts with the renderer that the plotly package installs, so that we ship no copy of plotly. */
import { MimeModel, type IRenderMimeRegistry } from '@jupyterlab/rendermime';
import type { ReadonlyPartialJSONObject } from '@lumino/coreutils';
import { MessageLoop } from '@lumino/messaging';
import { Widget } from '@lumino/widgets';
import { DASHES, SERIES } from '../model/colours';
import type { Host } from '../views/context';
import { CHART_HEIGHT } from '../views/PlainChart';

const PLOTLY = 'application/vnd.plotly.v1+json';

/** A template lies under the figure's own layout. */
function template(dark: boolean): object {
  const [ink, rule] = dark ? ['#c9ced6', '#ffffff1f'] : ['#3b434d', '#0000001a'];
  const axis = {
    gridcolor: rule,
    linecolor: rule,
    zerolinecolor: rule,
    automargin: true,
    ticklabelstandoff: 4,
    title: { standoff: 6 },
    minorloglabels: 'none',
  };
  return {
    data: {
      histogram: [{ opacity: 0.75 }],
      scatter: DASHES.map((dash, at) => ({ line: { dash: at ? dash : 'solid' } })),
    },
    layout: {
      colorway: SERIES,
      paper_bgcolor: '#0000',
      plot_bgcolor: '#0000',
      font: { color: ink, size: 11, family: 'system-ui, sans-serif' },
      margin: { l: 48, r: 12, t: 28, b: 36 },
      legend: { orientation: 'h', x: 0, y: 1, yanchor: 'bottom' },
      modebar: { bgcolor: '#0000', color: `${ink}80`, activecolor: ink },
      xaxis: axis,
      yaxis: axis,
    },
  };
}

export function plotter(registry: IRenderMimeRegistry): Host['plot'] {
  if (!registry.getFactory(PLOTLY)) return undefined;
  return (element, figure, dark) => {
    // Plotly writes into the figure that it is given, and ours belongs to the notebook.
    const { data, layout } = structuredClone(figure);
    const bundle = {
      data,
      layout: { ...layout, template: template(dark), height: CHART_HEIGHT + 30, autosize: true },
      config: { displaylogo: false, modeBarButtons: [['toImage', 'zoom2d', 'pan2d', 'resetScale2d']] },
    };
    const renderer = registry.createRenderer(PLOTLY);
    // A notebook detaches the cells that are out of sight, and Lumino attaches only to what is in the page.
    element.append(renderer.node);
    MessageLoop.sendMessage(renderer, Widget.Msg.AfterAttach);
    const model = new MimeModel({ data: { [PLOTLY]: bundle as unknown as ReadonlyPartialJSONObject } });
    renderer.renderModel(model).catch(console.error);
    const observer = new ResizeObserver(() => element.clientWidth && renderer.update());
    observer.observe(element);
    return () => {
      observer.disconnect();
      MessageLoop.sendMessage(renderer, Widget.Msg.AfterDetach);
      renderer.node.remove();
      renderer.dispose();
    };
  };
}
