/** The heat maps of one write of a tile, their legend, and the numbers of one element. */
import type { VNode } from 'preact';
import { useMemo, useRef } from 'preact/hooks';
import type { Rgb } from '../model/colours';
import { classes, integer, range, significant } from '../model/format';
import { BLANK, colourOf, shadeColour, SPECIALS, type HeatMap, type Scale, type Special } from '../model/heat';
import { Tile } from '../model/layout';
import { spell, type Values } from '../model/writes';
import { useScene, useSize } from './context';
import { fittedCell, Grid, pictureOf, pixel, type Overlay } from './Grid';
import { Holder } from './Layouts';

/** In pixels. */
const SMALLEST_LABELLED_CELL = 26;
const TITLE_HEIGHT = 20;
const STRIPE_PERIOD = 6;
const STRIPE_COLOUR = '#0007';

const css = (colour: Rgb): string => `rgb(${colour.join()})`;

/** The rest of a tensor is for other stores to write. */
const nameOf = (special: Special, { write }: Values): string =>
  special === BLANK && write.values?.positions.length ? 'not stored here' : special.label;

function stripes(pen: CanvasRenderingContext2D, degrees: number): CanvasPattern | string {
  const swatch = pictureOf(1, STRIPE_PERIOD, row => (row < 2 ? pixel([0, 0, 0], 0x77) : 0));
  const pattern = pen.createPattern(swatch, 'repeat');
  pattern?.setTransform(new DOMMatrix().rotate(degrees));
  return pattern ?? STRIPE_COLOUR;
}

function overlayOf(map: HeatMap, dark: boolean): Overlay {
  return (pen, cell) => {
    const patterns = SPECIALS.map(special => special.stripes !== undefined && stripes(pen, special.stripes));
    const isLabelled = cell >= SMALLEST_LABELLED_CELL;
    return (element, x, y) => {
      const tone = map.tone(element);
      if (tone === null) return;
      const isPlain = typeof tone === 'number';
      const pattern = !isPlain && !(isLabelled && tone.sign) && patterns[SPECIALS.indexOf(tone)];
      if (pattern) {
        pen.fillStyle = pattern;
        pen.fillRect(x, y, cell, cell);
      }
      if (!isLabelled) return;
      const [red, green, blue] = colourOf(tone, dark);
      pen.fillStyle = 0.3 * red + 0.59 * green + 0.11 * blue > 130 ? '#000' : '#fff';
      const text = isPlain ? significant(Number(map.at(element))).replace(/^(-?)0\./, '$1.') : tone.sign;
      pen.fillText(text, x + cell / 2, y + cell / 2 + 1, cell - 3);
    };
  };
}

interface Props {
  values: Values;
  zoom: number;
  element: number;
  onPoint: (element: number) => void;
}

function Heat({ values, map, zoom, element, onPoint }: Props & { map: HeatMap }): VNode {
  const { dark } = useScene();
  const drawing = useMemo(() => {
    const picture = pictureOf(values.columns, values.rows, at => {
      const tone = map.tone(at);
      return tone === null ? 0 : pixel(colourOf(tone, dark), 255);
    });
    return { picture, overlay: overlayOf(map, dark) };
  }, [map, dark]);
  const label = `${map.quantity} of ${values.write.name}`;
  return (
    <Grid
      {...drawing}
      {...{ label, zoom }}
      cells={values}
      subject={label}
      hovered={element}
      onHover={onPoint}
      onPick={onPoint}
    />
  );
}

export function HeatMaps(props: Props & { maps: HeatMap[] }): VNode {
  const { values, maps } = props;
  const box = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(box);
  const stacked =
    fittedCell(values, width, height / maps.length - TITLE_HEIGHT) >
    fittedCell(values, width / maps.length, height - TITLE_HEIGHT);
  const scrolled = useRef('');
  const scrollTogether = ({ target }: Event): void => {
    const { scrollLeft, scrollTop } = target as Element;
    // The maps that follow report it too, which would stop the leader's smooth scrolling.
    if (scrolled.current === `${scrollLeft} ${scrollTop}`) return;
    scrolled.current = `${scrollLeft} ${scrollTop}`;
    for (const grid of box.current?.querySelectorAll('.tw-grid') ?? []) {
      if (grid !== target) grid.scrollTo(scrollLeft, scrollTop);
    }
  };
  const { against } = useScene().program.tiles ?? {};
  const titles = { Value: '', Expected: against ? `from ${against}` : '', Difference: 'value − expected' };
  return (
    <div class={classes('tw-explorer', stacked && 'tw-stacked')} ref={box} onScrollCapture={scrollTogether}>
      <div class="tw-grids">
        {maps.map(map => (
          <div class="tw-main">
            <div class="tw-title">
              <b>{map.quantity}</b> <span class="tw-faint">{titles[map.quantity]}</span>
            </div>
            <Heat {...props} map={map} />
          </div>
        ))}
      </div>
    </div>
  );
}

function Ramp({ name, scale }: { name: string; scale: Scale }): VNode | null {
  const { dark } = useScene();
  const { low, high, clipped } = scale;
  if (scale.isEmpty) return null;
  const stops = range(20).map(at => css(shadeColour(scale.shade(low + ((high - low) * (at + 0.5)) / 20), dark)));
  const end = significant(low) === significant(high) ? (value: number) => spell(value, 'float32') : significant;
  return (
    <span>
      {name}: {low < high && (clipped[0] ? '≤ ' : '') + end(low)}
      <i class={classes(low < high && 'tw-ramp')} style={{ background: `linear-gradient(90deg, ${stops.join()})` }} />
      {low < high && clipped[1] && '≥ '}
      {end(high)}
    </span>
  );
}

export function HeatLegend({ values, maps }: { values: Values; maps: HeatMap[] }): VNode {
  const { dark } = useScene();
  const counts = useMemo(
    () =>
      maps.map(map => {
        const tones = range(values.count, values.first).map(map.tone);
        return SPECIALS.map(special => tones.filter(tone => tone === special).length);
      }),
    [maps],
  );
  const swatch = (special: Special): string => {
    const lines = `repeating-linear-gradient(${special.stripes}deg, ${STRIPE_COLOUR} 0 2px, #0000 0 5px)`;
    return `${special.stripes === undefined ? '' : lines} ${css(colourOf(special, dark))}`;
  };
  const [own, errors] = [false, true].map(wanted => maps.find(map => (map.quantity === 'Difference') === wanted));
  return (
    <div class="tw-legend">
      {own && <Ramp name="value" scale={own.scale} />}
      {errors && <Ramp name="difference" scale={errors.scale} />}
      {errors && (
        <span>
          <i style={{ background: css(shadeColour(0, dark)) }} />
          {own ? 'difference ' : ''}within tolerance
        </span>
      )}
      {SPECIALS.map(
        (special, at) =>
          counts.some(each => each[at]) && (
            <span>
              <i style={{ background: swatch(special) }} />
              {nameOf(special, values)} {counts[0][at] > 0 && `(${integer(counts[0][at])})`}
            </span>
          ),
      )}
    </div>
  );
}

export function Reading({ values, element }: { values: Values; element: number }): VNode {
  const { layouts, warpSize } = useScene().program;
  const { name, dtype, shape, layout } = values.write;
  const choice = layouts.find(each => each.name === layout && String(each.layout.shape) === String(shape));
  const tile = useMemo(() => choice && new Tile(choice, warpSize), [choice]);
  const [value, expected, difference] = [values.value(element), values.expected(element), values.difference(element)];
  const gap = difference && (dtype.includes('float') ? significant(Number(difference)) : String(difference));
  const own =
    value === undefined ? 'not kept' : values.isUnwritten(element) ? nameOf(BLANK, values) : spell(value, dtype);
  return (
    <div class="tw-reading" aria-live="polite">
      <span>
        <span class="tw-mono">{name + values.place(element)}</span> is{' '}
        <b class={classes(values.isWrong(element) && 'tw-bad')}>{own}</b>
        {expected !== undefined && [', expected ', <b>{spell(expected, dtype)}</b>]}
        {Boolean(gap) && isFinite(Number(difference)) && !values.isUnwritten(element) && `, off by ${gap}`}
        {values.isWrong(element) && <span class="tw-bad"> ✕</span>}
      </span>
      {tile && <Holder tile={tile} element={element} />}
    </div>
  );
}
