import type { VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { palette, type Rgb } from '../model/colours';
import { clamp } from '../model/format';
import type { Property, Tile } from '../model/layout';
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

/** The side of an element, in pixels, when a tile just fits a box. */
export function fittedCell(tile: Tile, width: number, height: number): number {
  const fitted = Math.min((width - LEFT - MARGIN) / tile.columns, (height - TOP - MARGIN) / tile.rows);
  return clamp(fitted >= SMALLEST_CELL ? Math.floor(fitted) : fitted, 1, LARGEST_FITTED_CELL);
}

interface Props {
  tile: Tile;
  property: Property;
  /** For each element, whether it belongs to the chosen thread or bank. */
  owned: Uint8Array | null;
  zoom: number;
  hovered: number | null;
  onHover: (element: number) => void;
  onPick: (element: number) => void;
}

/** The tile at one pixel for each element. Drawing then only scales it, whatever its size. */
function paint(tile: Tile, property: Property, owned: Uint8Array | null, dark: boolean): HTMLCanvasElement {
  const image = new ImageData(tile.columns, Math.max(1, tile.rows));
  const colourOf = palette(tile, property, dark);
  const pixel = (colour: Rgb, alpha: number): number => new Uint32Array(Uint8Array.of(...colour, alpha).buffer)[0];
  const chosen = pixel(dark ? [255, 214, 102] : [20, 60, 150], 255);
  const pixels = new Uint32Array(image.data.buffer);
  const known: number[] = [];
  tile.values(property).forEach((value, element) => {
    pixels[element] = owned?.[element] ? chosen : (known[value] ??= pixel(colourOf(value), owned ? 110 : 255));
  });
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

function drawRulers(pen: CanvasRenderingContext2D, tile: Tile, { cell, left, top, rows, columns }: Window): void {
  const spacing = (pixels: number): number => 2 ** Math.max(0, Math.ceil(Math.log2(pixels / cell)));
  const wrapped = tile.choice.layout.shape.filter(extent => extent > 1).length < 2;
  pen.textAlign = 'center';
  for (let column = 0; column < columns[1]; column += spacing(26)) {
    if (column >= columns[0]) pen.fillText(String(column), left + (column + 0.5) * cell, TOP / 2);
  }
  pen.textAlign = 'right';
  for (let row = 0; row < rows[1]; row += spacing(18)) {
    if (row >= rows[0]) pen.fillText(String(wrapped ? row * tile.columns : row), LEFT - 4, top + (row + 0.5) * cell);
  }
}

export function Grid({ tile, property, owned, zoom, hovered, onHover, onPick }: Props): VNode {
  const { dark } = useScene();
  const box = useRef<HTMLDivElement>(null);
  const canvas = useRef<HTMLCanvasElement>(null);
  const { width, height } = useSize(box);
  const [scroll, setScroll] = useState({ x: 0, y: 0 });
  const picture = useMemo(() => paint(tile, property, owned, dark), [tile, property, owned, dark]);

  const fitted = fittedCell(tile, width, height);
  const cell = zoom === WHOLE ? fitted : Math.max(fitted, SMALLEST_CELL) * zoom;
  const [left, top] = [LEFT - scroll.x, TOP - scroll.y];

  // Zooming closes in on the element that the inspector shows.
  const [x, y] = [((hovered ?? 0) % tile.columns) * cell, Math.floor((hovered ?? 0) / tile.columns) * cell];
  const isMeasured = width > 0;
  const centre = (): void => {
    if (isMeasured) box.current?.scrollTo(x - (width - LEFT) / 2, y - (height - TOP) / 2);
  };
  useLayoutEffect(centre, [zoom, tile, isMeasured]);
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
    const [ink, paper] = dark ? ['#f0f2f5', '#16181d'] : ['#1c2127', '#ffffff'];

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
    const digits = String(tile.extent(property === 'offset' ? 'offset' : 'thread')).length;
    for (let row = rows[0]; cell >= Math.max(16, 6 * digits + 2) && row < rows[1]; row++) {
      for (let column = columns[0]; column < columns[1]; column++) {
        const element = row * tile.columns + column;
        if (element >= tile.size) break;
        pen.fillStyle = owned?.[element] ? paper : ink;
        pen.fillText(String(tile.get(property, element)), left + (column + 0.5) * cell, top + (row + 0.5) * cell + 1);
      }
    }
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
      aria-label={`The layout of ${tile.choice.name}, coloured by ${property}`}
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
