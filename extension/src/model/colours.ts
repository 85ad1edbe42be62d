/** The colours of layouts and charts. */
import type { Property, Tile } from './layout';

export type Rgb = [number, number, number];

export const SERIES = ['#2f7ed8', '#e8833a', '#2ca58d', '#b565c9', '#d64f5f', '#8a9a2b', '#6c7a89'];

/** Lines differ in more than their colour. */
export const DASHES = ['none', '7px,3px', '2px,2px', '8px,2px,2px,2px'];

export const inkAndPaper = (dark: boolean): string[] => (dark ? ['#f0f2f5', '#16181d'] : ['#1c2127', '#ffffff']);

export function hsl(hue: number, saturation: number, lightness: number): Rgb {
  const reach = saturation * Math.min(lightness, 1 - lightness);
  const channel = (phase: number): number => {
    const turn = (phase + hue / 30) % 12;
    return Math.round(255 * (lightness - reach * Math.max(-1, Math.min(turn - 3, 9 - turn, 1))));
  };
  return [channel(0), channel(8), channel(4)];
}

/** Steps of the golden angle keep neighbouring numbers far apart in hue, however many there are. */
export const distinctHue = (value: number): number => (210 + value * 137.5) % 360;

/** A hue, and a shade from 0 (palest) to 1, that show the structure of a property. */
function tone(tile: Tile, property: Property, value: number): [number, number] {
  switch (property) {
    case 'thread': {
      // A warp keeps to one family of colours. Within it the lanes drift in hue and cycle through four shades.
      const lane = value % tile.warpSize;
      return [distinctHue(Math.floor(value / tile.warpSize)) + (lane / tile.warpSize - 0.5) * 70, (lane % 4) / 3];
    }
    case 'warp':
      return [distinctHue(value), 0.5];
    case 'lane':
      return tile.tmem ? tone(tile, 'thread', value) : [(value / tile.warpSize) * 330, (value % 4) / 3];
    case 'column':
      return [(value / tile.width) * 300, (value % 2) * 0.6 + 0.2];
    case 'bank':
      // Four banks make the 16 bytes that a thread reads at once.
      return [[0, 30, 55, 110, 170, 205, 250, 305][value >> 2], (value % 4) / 4];
    default:
      return [(value / tile.extent(property)) * 300, property === 'register' ? (value % 2) * 0.6 + 0.2 : 0.5];
  }
}

/** Returns the colour of each value of a property. Text in the theme's colour is legible on all of them. */
export function palette(tile: Tile, property: Property, dark: boolean): (value: number) => Rgb {
  return value => {
    const [hue, shade] = tone(tile, property, value);
    return dark ? hsl(hue + 360, 0.48, 0.26 + 0.16 * shade) : hsl(hue + 360, 0.68, 0.85 - 0.2 * shade);
  };
}
