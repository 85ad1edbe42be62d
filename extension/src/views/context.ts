import { createContext, type RefObject } from 'preact';
import { useContext, useLayoutEffect, useState } from 'preact/hooks';
import type { Program } from '../model/program';
import type { ViewState } from '../model/state';
import type { Store } from '../model/store';
import type { ChartData, KernelData, Line, ReportData } from '../report';

/** In pixels: two lines of code. */
const SCROLL_STEP = 36;

/** What the place that shows a report can do for it. */
export interface Host {
  /** Draws a figure with plotly into an element, and returns the function that removes it. */
  plot?: (element: HTMLElement, figure: ChartData['figure'], dark: boolean) => () => void;
  openPanel?: () => void;
  /** Scrolls to the selected line in its cell's editor. */
  showLine?: () => void;
  /** Called when a click in the report has selected a line. */
  onSelect?: () => void;
  /** Called with each program that the report comes to show. */
  onProgram?: (program: Program) => void;
}

/** What every view of one kernel works from. */
export interface Scene {
  report: ReportData;
  kernel: KernelData;
  program: Program;
  view: Store<ViewState>;
  state: ViewState;
  host: Host;
  dark: boolean;
  width: number;
  /** The selected source line, and what was clicked to select it. */
  line: Line;
  selectedBy: object | null;
  /** Selects a line, or clears the selection if it is that line already. */
  select: (line: Line, by?: object | null) => void;
  /** Goes to another tab, with these choices made in it. */
  showTab: (tab: 'Tiles' | 'Passes' | 'Code', click: Event, choices?: Partial<ViewState>) => void;
}

export const SceneContext = createContext<Scene | null>(null);

export function useScene(): Scene {
  const scene = useContext(SceneContext);
  if (!scene) throw new Error('A view was drawn outside a report.');
  return scene;
}

/** The inner size of an element. While it is hidden it keeps the size that it had. */
export function useSize(element: RefObject<HTMLElement>): { width: number; height: number } {
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const measure = (): void => {
      const { clientWidth: width = 0, clientHeight: height = 0 } = element.current ?? {};
      if (width) setSize(old => (old.width === width && old.height === height ? old : { width, height }));
    };
    const observer = new ResizeObserver(measure);
    if (element.current) observer.observe(element.current);
    measure();
    return () => observer.disconnect();
  }, [element]);
  return size;
}

function isDark(element: HTMLElement | null): boolean {
  const light = document.body.dataset.jpThemeLight;
  if (light) return light === 'false';
  // Other hosts have no common flag, but a page with pale text is a dark one.
  const outside = element?.parentElement ?? document.body;
  const [red, green, blue] = getComputedStyle(outside).color.match(/[\d.]+/g) ?? [];
  return Number(red) + Number(green) + Number(blue) > 3 * 128;
}

export function useDark(element: RefObject<HTMLElement>): boolean {
  const [dark, setDark] = useState(() => isDark(null));
  useLayoutEffect(() => {
    const check = (): void => setDark(isDark(element.current));
    const observer = new MutationObserver(check);
    for (const node of [document.documentElement, document.body]) observer.observe(node, { attributes: true });
    check();
    return () => observer.disconnect();
  }, [element]);
  return dark;
}

/** Scrolls one box, and unlike `scrollIntoView` not the notebook around it, until a part of it can be seen. */
export function reveal(box: HTMLElement | null, part: Element | null | undefined): void {
  if (!box || !part) return;
  const [outer, inner] = [box.getBoundingClientRect(), part.getBoundingClientRect()];
  if (inner.top >= outer.top && inner.bottom <= outer.top + box.clientHeight) return;
  box.scrollTop += inner.top - outer.top - Math.max(0, box.clientHeight - inner.height) / 3;
}

/** The keys that scroll a box. In a notebook they would otherwise move to another cell. */
export function scrollKeys(box: HTMLElement): Record<string, () => void> {
  const by = (left: number, top: number) => () => box.scrollBy(left, top);
  const page = Math.max(SCROLL_STEP, box.clientHeight - SCROLL_STEP);
  return {
    ArrowLeft: by(-2 * SCROLL_STEP, 0),
    ArrowRight: by(2 * SCROLL_STEP, 0),
    ArrowUp: by(0, -SCROLL_STEP),
    ArrowDown: by(0, SCROLL_STEP),
    PageUp: by(0, -page),
    PageDown: by(0, page),
    Home: by(-box.scrollWidth, -box.scrollHeight),
    End: by(0, box.scrollHeight),
  };
}

/** A click that ends a drag over text is not meant to select a line. */
export function isPlainClick(): boolean {
  return !String(getSelection() ?? '');
}

/** Runs the action bound to a key, and keeps the notebook from acting on that key too. */
export function handleKey(event: KeyboardEvent, actions: Record<string, (() => void) | undefined>): void {
  const action = actions[event.key];
  if (!action || event.metaKey || event.ctrlKey !== event.altKey || (event.shiftKey && event.key.length > 1)) return;
  event.preventDefault();
  event.stopPropagation();
  action();
}
