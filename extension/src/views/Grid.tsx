import type { VNode } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { Cells } from '../model/cells';
import { inkAndPaper, type Rgb } from '../model/colours';
import { clamp } from '../model/format';
import { handleKey, useScene, useSize } from './context';

/** Room for the rulers, in pixels. */
const LEFT = 34;
const TOP = 18;
const MARGIN = 6;
const LARGEST_FITTED_CELL = 36;
/** A tile whose elements would be smaller scrolls, until the reader asks to see it whole. */
const SMALLEST_CELL = 4;
/** The zoom that shows a whole tile, however small its elements become. */
export const WHOLE = 0;
const MOST_ZOOM = 32;

export const zoomed = (zoom: number, by: 1 | -1): number =>
  by > 0 ? clamp(zoom * 2, 2, MOST_ZOOM) : zoom > 1 ? zoom / 2 : WHOLE;

export function Zoom({ zoom, onChange }: { zoom: number; onChange: (zoom: number) => void }): VNode {
  return (
    <span class="tw-choice">
      <button
        class="tw-button"
        aria-label="Zoom out"
        aria-disabled={zoom === WHOLE}
        onClick={() => onChange(zoomed(zoom, -1))}
      >
        −
      </button>
      <button class="tw-button" onClick={() => onChange(WHOLE)}>
        Fit
      </button>
      <button class="tw-button" aria-label="Zoom in" onClick={() => onChange(zoomed(zoom, 1))}>
        +
      </button>
    </span>
  );
}

/** The side of an element, in pixels, when a tile just fits a box. */
export function fittedCell(tile: Cells, width: number, height: number): number {
  const fitted = Math.min((width - LEFT - MARGIN) / tile.columns, (height - TOP - MARGIN) / tile.rows);
  return clamp(fitted >= SMALLEST_CELL ? Math.floor(fitted) : fitted, 1, LARGEST_FITTED_CELL);
}

/** For elements of one size, gives what draws over the one at a corner, or null if nothing is. */
export type Overlay = (
  pen: CanvasRenderingContext2D,
  cell: number,
) => ((element: number, x: number, y: number) => void) | null;

interface Props {
  cells: Cells;
  /** When this changes, the grid scrolls to the hovered element. */
  subject: unknown;
  label: string;
  picture: HTMLCanvasElement;
  overlay: Overlay;
  zoom: number;
  hovered: number | null;
  onHover: (element: number) => void;
  onPick: (element: number) => void;
}

/** As it lies in an image's memory, which is little-endian wherever a browser runs. */
export const pixel = ([red, green, blue]: Rgb, alpha: number): number =>
  red | (green << 8) | (blue << 16) | (alpha << 24);

/** A tile at one pixel for each element. Drawing then only scales it, whatever its size. */
export function pictureOf(columns: number, rows: number, pixelOf: (element: number) => number): HTMLCanvasElement {
  const image = new ImageData(columns, Math.max(1, rows));
  const pixels = new Uint32Array(image.data.buffer);
  for (let element = 0; element < pixels.length; element++) pixels[element] = pixelOf(element);
  const canvas = Object.assign(document.createElement('canvas'), { width: image.width, height: image.height });
  canvas.getContext('2d')?.putImageData(image, 0, 0);
  return canvas;
}

/** The part of a tile that is in sight. */
interface Window {
  cell: number;
  left: number;
  top: number;
  rows: [number, number];
  columns: [number, number];
}

function drawLines(pen: CanvasRenderingContext2D, { cell, left, top, rows, columns }: Window): void {
  const [width, height] = [(columns[1] - columns[0]) * cell, (rows[1] - rows[0]) * cell];
  for (let row = rows[0]; row < rows[1]; row++) pen.fillRect(left + columns[0] * cell, top + row * cell, width, 1);
  for (let column = columns[0]; column < columns[1]; column++) {
    pen.fillRect(left + column * cell, top + rows[0] * cell, 1, height);
  }
}

/** Parts the matrices that a tile of three or more axes is a stack of. */
function drawSlices(pen: CanvasRenderingContext2D, tile: Cells, { cell, left, top, rows }: Window): void {
  const height = tile.extents.length > 2 ? tile.extents[tile.extents.length - 2] : tile.rows;
  for (let row = height; height * cell >= 8 && row < rows[1]; row += height) {
    pen.fillRect(left, top + row * cell, tile.columns * cell, 1);
  }
}

function drawRulers(pen: CanvasRenderingContext2D, tile: Cells, { cell, left, top, rows, columns }: Window): void {
  const spacing = (pixels: number): number => 2 ** Math.max(0, Math.ceil(Math.log2(pixels / cell)));
  pen.textAlign = 'center';
  for (
    let column = 0;
    column < columns[1];
    column += spacing(Math.max(26, 7 * tile.ruler('column', tile.columns - 1).length))
  ) {
    if (column >= columns[0]) pen.fillText(tile.ruler('column', column), left + (column + 0.5) * cell, TOP / 2);
  }
  pen.textAlign = 'right';
  for (let row = 0; row < rows[1]; row += spacing(18)) {
    if (row >= rows[0]) pen.fillText(tile.ruler('row', row), LEFT - 4, top + (row + 0.5) * cell, LEFT - 4);
  }
}

export function Grid({ cells: tile, subject, label, picture, overlay, zoom, hovered, onHover, onPick }: Props): VNode {
  const { dark } = useScene();
  const box = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const { width, height } = useSize(box);
  const [scroll, setScroll] = useState({ x: 0, y: 0 });

  const fitted = fittedCell(tile, width, height);
  const cell = zoom === WHOLE ? fitted : Math.max(fitted, SMALLEST_CELL) * zoom;
  const [left, top] = [LEFT - scroll.x, TOP - scroll.y];

  // Zooming closes in on the element that the inspector shows.
  const [x, y] = [((hovered ?? 0) % tile.columns) * cell, Math.floor((hovered ?? 0) / tile.columns) * cell];
  const isMeasured = width > 0;
  const centre = (): void => {
    if (isMeasured) box.current?.scrollTo(x - (width - LEFT) / 2, y - (height - TOP) / 2);
  };
  useLayoutEffect(centre, [zoom, subject, isMeasured]);
  // One that was typed, or reached with the arrows, may be out of sight.
  useLayoutEffect(() => {
    const isInSight = x + cell > scroll.x && left + x < width && y + cell > scroll.y && top + y < height;
    if (hovered !== null && !isInSight) centre();
  }, [hovered]);

  useLayoutEffect(() => {
    const pen = canvas.current?.getContext('2d');
    if (!pen || !width) return;
    const visible = (from: number, length: number, count: number): [number, number] => [
      Math.floor(from / cell),
      Math.min(count, Math.ceil((from + length) / cell)),
    ];
    const rows = visible(scroll.y, height, tile.rows);
    const columns = visible(scroll.x, width, tile.columns);
    const sight = { cell, left, top, rows, columns };
    const [ink, paper] = inkAndPaper(dark);

    pen.canvas.width = Math.round(width * devicePixelRatio);
    pen.canvas.height = Math.round(height * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(picture, left, top, tile.columns * cell, tile.rows * cell);
    pen.fillStyle = `${paper}80`;
    if (cell >= 6) drawLines(pen, sight);

    pen.font = '10px sans-serif';
    pen.textAlign = 'center';
    pen.textBaseline = 'middle';
    const draw = overlay(pen, cell);
    for (let row = rows[0]; draw && row < rows[1]; row++) {
      for (let column = columns[0]; column < columns[1]; column++) {
        const element = row * tile.columns + column;
        if (element < tile.size) draw(element, left + column * cell, top + row * cell);
      }
    }
    pen.fillStyle = ink;
    drawSlices(pen, tile, sight);
    pen.clearRect(0, 0, width, TOP);
    pen.clearRect(0, 0, LEFT, height);
    pen.fillStyle = `${ink}a0`;
    drawRulers(pen, tile, sight);
  }, [picture, cell, width, height, scroll]);

  const elementAt = (event: MouseEvent): number | null => {
    const bounds = (event.currentTarget as HTMLElement).getBoundingClientRect();
    const [x, y] = [event.clientX - bounds.left, event.clientY - bounds.top];
    const [row, column] = [Math.floor((y - top) / cell), Math.floor((x - left) / cell)];
    const element = row * tile.columns + column;
    return x >= LEFT && y >= TOP && column < tile.columns && element < tile.size ? element : null;
  };
  const withElement = (action: (element: number) => void) => (event: MouseEvent) => {
    const element = elementAt(event);
    if (element !== null) action(element);
  };
  const move = (by: number) => () => onHover(clamp((hovered ?? -by) + by, 0, tile.size - 1));
  const keys = {
    ArrowLeft: move(-1),
    ArrowRight: move(1),
    ArrowUp: move(-tile.columns),
    ArrowDown: move(tile.columns),
    Enter: () => onPick(hovered ?? 0),
  };

  return (
    <div
      class="tw-grid"
      ref={box}
      tabIndex={0}
      role="img"
      aria-label={label}
      data-cell={cell}
      onKeyDown={event => handleKey(event, keys)}
      onScroll={({ currentTarget }) => setScroll({ x: currentTarget.scrollLeft, y: currentTarget.scrollTop })}
    >
      <div style={{ width: `${LEFT + tile.columns * cell}px`, height: `${TOP + tile.rows * cell}px` }}>
        <div class="tw-anchor">
          <canvas
            ref={canvas}
            style={{ width: `${width}px`, height: `${height}px` }}
            onMouseMove={withElement(onHover)}
            onClick={withElement(onPick)}
          />
        </div>
        {hovered !== null && (
          <div
            class="tw-crosshair"
            style={{
              left: `${LEFT + x}px`,
              top: `${TOP + y}px`,
              width: `${cell}px`,
              height: `${cell}px`,
            }}
          />
        )}
      </div>
    </div>
  );
}
