import type { VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { inkAndPaper, palette } from '../model/colours';
import { bytes, clamp, classes, plural, range } from '../model/format';
import { BANKS, Tile, type Property } from '../model/layout';
import { conflictedTile, describeLine, type Program } from '../model/program';
import type { LayoutChoiceData } from '../report';
import { handleKey, reveal, useScene, useSize } from './context';
import { fittedCell, Grid, pictureOf, pixel, Zoom, type Overlay } from './Grid';
import { Choice, Facts, NoteText, Prose, Quote } from './parts';

const LIST_WIDTH = 760;
/** The side of the magnified square around the hovered element. */
const LOUPE = 8;

/** As in the style sheet: the room that the inspector takes beside the grids, or below them. */
const INSPECTOR_WIDTH = 278;
const INSPECTOR_HEIGHT = 104;
const LOUPE_HEIGHT = 250;
/** Elements of this many pixels are large enough, and leave the inspector at the side. */
const AMPLE_CELL = 8;

const GROUPS = { fragment: 'Fragments', shared: 'Shared tiles', tmem: 'Tensor memory', loop: 'Parallel loops' };
const THREAD_PROPERTIES: Property[] = ['thread', 'warp', 'lane', 'register'];
const SHARED_PROPERTIES: Property[] = ['bank', 'offset'];
const TMEM_PROPERTIES: Property[] = ['lane', 'warp', 'column'];

const shapeOf = (choice: LayoutChoiceData): string => choice.layout.shape.join('×') || 'scalar';

const hasConflicts = ({ notes }: Program, choice: LayoutChoiceData): boolean =>
  notes.some(note => conflictedTile(note) === choice.name);

function LayoutList({ choices, current }: { choices: LayoutChoiceData[]; current: LayoutChoiceData }): VNode {
  const { program, view, line } = useScene();
  const box = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => reveal(box.current, box.current?.querySelector('[aria-selected=true]')), [current]);
  const move = (by: number) => () =>
    view.update({ layout: choices[clamp(choices.indexOf(current) + by, 0, choices.length - 1)].name });
  return (
    <div class="tw-side">
      <div
        class="tw-list"
        role="listbox"
        aria-label="Layouts"
        tabIndex={0}
        ref={box}
        onKeyDown={event => handleKey(event, { ArrowDown: move(1), ArrowUp: move(-1) })}
      >
        {choices.map((choice, index) => [
          choices[index - 1]?.kind !== choice.kind && <div class="tw-group">{GROUPS[choice.kind]}</div>,
          <div
            role="option"
            aria-selected={choice === current}
            class={classes('tw-item', line && choice.line === line && 'tw-lit')}
            title={`${choice.name}, decided at ${describeLine(program, choice.line) || 'no line'}`}
            onClick={() => view.update({ layout: choice.name })}
          >
            <span class="tw-name">{choice.name}</span>
            {Boolean(choice.converts?.length) && <span title="Needs a conversion">⇄</span>}
            {hasConflicts(program, choice) && <span class="tw-tag tw-warn">conflicts</span>}
            <span class="tw-faint">{shapeOf(choice)}</span>
          </div>,
        ])}
      </div>
    </div>
  );
}

/** Who holds an element, in words. */
export function Holder({ tile, element }: { tile: Tile; element: number }): VNode {
  const get = (property: Property): number => tile.get(property, element);
  const holders = tile.holders(element);
  const others = holders.slice(1, 4).join(', ') + (holders.length > 4 ? ` and ${holders.length - 4} more` : '');
  const register = tile.choice.kind === 'loop' ? 'iteration' : 'register';
  if (tile.tmem) {
    return (
      <div>
        <b>lane {get('lane')}</b> (reached by warp {get('warp')}), column {get('column')}
      </div>
    );
  }
  return tile.shared ? (
    <div>
      <b>bank {get('bank')}</b>, offset {get('offset')} (byte {Math.floor((get('offset') * tile.bits) / 8)})
    </div>
  ) : (
    <div>
      <b>thread {get('thread')}</b> (warp {get('warp')}, lane {get('lane')}), {register} {get('register')}
      {others && <div class="tw-faint">copies in threads {others}</div>}
    </div>
  );
}

function Owner({ tile, element }: { tile: Tile; element: number }): VNode {
  return (
    <div class="tw-owner" aria-live="polite">
      <div class="tw-mono">
        {tile.choice.name}[{tile.index(element).join(', ')}]
      </div>
      <Holder tile={tile} element={element} />
    </div>
  );
}

interface GridProps {
  tile: Tile;
  property: Property;
  /** For each element, whether it belongs to the chosen thread or bank. */
  owned: Uint8Array | null;
  zoom: number;
  hovered: number | null;
  onHover: (element: number) => void;
  onPick: (element: number) => void;
}

function LayoutGrid({ tile, property, owned, ...rest }: GridProps): VNode {
  const { dark } = useScene();
  const picture = useMemo(() => {
    const [colourOf, values] = [palette(tile, property, dark), tile.values(property)];
    const chosen = pixel(dark ? [255, 214, 102] : [20, 60, 150], 255);
    const known: number[] = [];
    return pictureOf(tile.columns, tile.rows, at => {
      if (at >= tile.size) return 0;
      return owned?.[at] ? chosen : (known[values[at]] ??= pixel(colourOf(values[at]), owned ? 110 : 255));
    });
  }, [tile, property, owned, dark]);
  const overlay: Overlay = (pen, cell) => {
    const digits = String(tile.extent(property === 'offset' ? 'offset' : 'thread')).length;
    if (cell < Math.max(16, 6 * digits + 2)) return null;
    const [ink, paper] = inkAndPaper(dark);
    return (element, x, y) => {
      pen.fillStyle = owned?.[element] ? paper : ink;
      pen.fillText(String(tile.get(property, element)), x + cell / 2, y + cell / 2 + 1);
    };
  };
  const label = `The layout of ${tile.choice.name}, coloured by ${property}`;
  return <Grid cells={tile} subject={tile} {...{ label, picture, overlay }} {...rest} />;
}

/** The elements around one, large enough to read. */
function Loupe(props: { tile: Tile; property: Property; element: number; owned: Uint8Array | null }): VNode {
  const { tile, property, element, owned } = props;
  const { dark } = useScene();
  const colourOf = useMemo(() => palette(tile, property, dark), [tile, property, dark]);
  const around = (index: number, count: number): number[] => {
    const first = index - (index % LOUPE);
    return range(Math.min(LOUPE, count - first), first);
  };
  const cell = (at: number): VNode | false =>
    at < tile.size && (
      <td
        class={classes(at === element && 'tw-cursor', owned?.[at] && 'tw-owned')}
        style={{ '--tw-fill': `rgb(${colourOf(tile.get(property, at)).join()})` }}
      >
        {tile.get(tile.shared ? 'bank' : 'thread', at)}
        <small>
          {tile.shared ? tile.get('offset', at) : tile.tmem ? tile.get('column', at) : `r${tile.get('register', at)}`}
        </small>
      </td>
    );
  const title = tile.tmem ? 'Lane, above the column' : 'Thread, above the register';
  const columns = around(element % tile.columns, tile.columns);
  return (
    <table class="tw-loupe" title={tile.shared ? 'Bank, above the offset' : title}>
      {around(Math.floor(element / tile.columns), tile.rows).map(row => (
        <tr>{columns.map(column => cell(row * tile.columns + column))}</tr>
      ))}
    </table>
  );
}

function LayoutFacts({ tile }: { tile: Tile }): VNode {
  const { layout, kind, dtype } = tile.choice;
  const { swizzle } = layout;
  const padded = tile.covered.some((extent, dim) => extent > layout.shape[dim]);
  const each = plural(tile.extent('register'), kind === 'loop' ? 'iteration' : 'element');
  const copies = tile.copies > 1 ? `, holding ${tile.copies} copies` : '';
  return (
    <Facts
      facts={[
        ['Tile', `${shapeOf(tile.choice)} ${dtype ?? ''}${padded ? `, padded to ${tile.covered.join('×')}` : ''}`],
        ['Threads', !tile.shared && !tile.tmem && `${tile.extent('thread')}${copies}`],
        ['Each has', !tile.shared && !tile.tmem && each],
        ['Columns', tile.tmem && `${tile.width} of 32 bits`],
        ['Size', tile.shared && bytes((tile.extent('offset') * tile.bits) / 8)],
        [
          'Swizzle',
          tile.shared && (swizzle ? `XOR of ${swizzle.ways} × ${bytes((swizzle.unit * tile.bits) / 8)}` : 'none'),
        ],
      ]}
    />
  );
}

function OwnerInput(props: { tile: Tile; owner: number | null; onChange: (owner: number | null) => void }): VNode {
  const name = props.tile.shared ? 'Bank' : props.tile.tmem ? 'Lane' : 'Thread';
  return (
    <label title={`Light the elements of one ${name.toLowerCase()}, or click one in the grid`}>
      {name}{' '}
      <input
        type="number"
        min={0}
        max={(props.tile.shared ? BANKS : props.tile.extent('thread')) - 1}
        placeholder="all"
        value={props.owner ?? ''}
        onInput={({ currentTarget }) => props.onChange(currentTarget.value === '' ? null : currentTarget.valueAsNumber)}
      />
    </label>
  );
}

/** A field for each index of an element. They follow the pointer, and typing in them moves the inspector. */
function ElementInput(props: { tile: Tile; element: number; onChange: (element: number) => void }): VNode {
  const { shape } = props.tile.choice.layout;
  const index = props.tile.index(props.element);
  // A field that is being typed in may be empty, or hold a number that is out of range.
  const [draft, setDraft] = useState<{ dim: number; text: string } | null>(null);
  useLayoutEffect(() => setDraft(null), [props.element]);
  const isInRange = (dim: number, text: string): boolean => /^\d+$/.test(text) && Number(text) < shape[dim];
  const type = (dim: number, text: string): void => {
    setDraft({ dim, text });
    if (!isInRange(dim, text)) return;
    props.onChange(index.reduce((sum, at, each) => sum * shape[each] + (each === dim ? Number(text) : at), 0));
  };
  const nameOf = (dim: number): string =>
    shape.length === 1 ? 'Index' : (['Column', 'Row'][shape.length - 1 - dim] ?? `Index ${dim}`);
  return (
    <>
      {shape.map((extent, dim) => (
        <label>
          {nameOf(dim)}{' '}
          <input
            type="number"
            min={0}
            max={extent - 1}
            value={draft?.dim === dim ? draft.text : index[dim]}
            onInput={event => type(dim, event.currentTarget.value)}
            onBlur={() => setDraft(null)}
          />
        </label>
      ))}
      {draft?.text && !isInRange(draft.dim, draft.text) && (
        <span class="tw-bad" role="alert">
          {nameOf(draft.dim)} runs from 0 to {shape[draft.dim] - 1}.
        </span>
      )}
    </>
  );
}

/** The bank conflicts of one tile, and those that belong to no tile in the list. */
function Conflicts({ choice }: { choice: LayoutChoiceData }): VNode {
  const { notes, layouts } = useScene().program;
  const others = layouts.filter(other => other !== choice).map(other => other.name);
  const own = notes.filter(note => note.kind === 'bank' && !others.includes(conflictedTile(note) ?? ''));
  return (
    <div class="tw-conflicts">
      {own.map(note => (
        <div class="tw-caption tw-cause">
          <NoteText note={note} />
          <Quote line={note.line} />
        </div>
      ))}
    </div>
  );
}

/** Where the inspector goes, and how the grids lie, so that their elements are largest. */
function arrange(tiles: Tile[], width: number, height: number): string {
  const cell = (across: number, down: number, stacked: boolean): number => {
    const [columns, rows] = stacked ? [1, tiles.length] : [tiles.length, 1];
    return Math.min(...tiles.map(tile => fittedCell(tile, across / columns, down / rows)));
  };
  const place = (name: string, across: number, down: number): { name: string; cell: number } => {
    const stacked = cell(across, down, true) > cell(across, down, false);
    return { name: classes(name, stacked && 'tw-stacked'), cell: cell(across, down, stacked) };
  };
  const beside = place('', width - INSPECTOR_WIDTH, height);
  const below = place('tw-below tw-brief', width, height - INSPECTOR_HEIGHT);
  const withLoupe = place('tw-below', width, height - LOUPE_HEIGHT);
  if (width > 2 * INSPECTOR_WIDTH && beside.cell >= Math.min(below.cell, AMPLE_CELL)) return beside.name;
  const hasRoom = width > 1.6 * INSPECTOR_WIDTH && height > 2 * LOUPE_HEIGHT;
  return hasRoom && withLoupe.cell >= Math.min(below.cell, AMPLE_CELL) ? withLoupe.name : below.name;
}

/** One layout, after those that are converted to it. */
function Explorer({ choice, menu }: { choice: LayoutChoiceData; menu: VNode | false }): VNode {
  const { program } = useScene();
  const tiles = useMemo(() => {
    const sources = program.layouts.filter(other => choice.converts?.includes(other.name));
    return [...sources, choice].map(each => new Tile(each, program.warpSize));
  }, [program, choice]);
  const tile = tiles[tiles.length - 1];

  const explorer = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(explorer);
  const [preferred, setPreferred] = useState<Property>('thread');
  const [owner, setOwner] = useState<number | null>(null);
  const [zoom, setZoom] = useState(1);
  const [hover, setHover] = useState<{ tile: Tile; element: number } | null>(null);
  useLayoutEffect(() => setZoom(1), [tile]);
  useLayoutEffect(() => setOwner(null), [tile.shared]);

  const propertiesOf = (each: Tile): Property[] =>
    each.shared ? SHARED_PROPERTIES : each.tmem ? TMEM_PROPERTIES : THREAD_PROPERTIES;
  const propertyOf = (each: Tile): Property =>
    propertiesOf(each).includes(preferred) ? preferred : propertiesOf(each)[0];
  const owned = useMemo(() => tiles.map(each => (owner === null ? null : each.ownedBy(owner))), [tiles, owner]);
  const focus = hover && tiles.includes(hover.tile) ? hover : { tile, element: 0 };
  const follows = (each: Tile): boolean => shapeOf(each.choice) === shapeOf(focus.tile.choice);
  const pick = (each: Tile, element: number): void => {
    const picked = each.get(each.shared ? 'bank' : 'thread', element);
    setOwner(picked === owner ? null : picked);
  };

  return (
    <div class="tw-main">
      <div class="tw-toolbar">
        {menu}
        <Choice label="Colour by" options={propertiesOf(tile)} value={propertyOf(tile)} onChange={setPreferred} />
        <OwnerInput tile={tile} owner={owner} onChange={setOwner} />
        <ElementInput {...focus} onChange={element => setHover({ tile: focus.tile, element })} />
        <span class="tw-grow tw-faint">
          {owner !== null && plural(owned[tiles.length - 1]?.filter(Boolean).length ?? 0, 'element')}
        </span>
        <Zoom zoom={zoom} onChange={setZoom} />
      </div>
      <div class="tw-caption tw-cause">
        <Prose text={choice.reason.replace(/^./, first => first.toUpperCase())} />
        <Quote line={choice.line} />
      </div>
      <Conflicts choice={choice} />
      <div class={`tw-explorer ${arrange(tiles, width, height)}`} ref={explorer}>
        <div class="tw-grids">
          {tiles.map((each, index) => (
            <div class="tw-main">
              {tiles.length > 1 && (
                <div class="tw-group">
                  {each === tile ? 'After' : 'Before'}: <span class="tw-mono">{each.choice.name}</span>
                </div>
              )}
              <LayoutGrid
                tile={each}
                property={propertyOf(each)}
                owned={owned[index]}
                zoom={zoom}
                hovered={focus === hover && follows(each) ? focus.element : null}
                onHover={element => setHover({ tile: each, element })}
                onPick={element => pick(each, element)}
              />
            </div>
          ))}
        </div>
        <div class="tw-inspector">
          <Loupe {...focus} property={propertyOf(focus.tile)} owned={owned[tiles.indexOf(focus.tile)]} />
          <div>
            {tiles.filter(follows).map(each => (
              <Owner tile={each} element={focus.element} />
            ))}
            <LayoutFacts tile={tile} />
          </div>
        </div>
      </div>
    </div>
  );
}

export function Layouts(): VNode {
  const { program, state, view, width } = useScene();
  const choices = useMemo(
    () => Object.keys(GROUPS).flatMap(kind => program.layouts.filter(choice => choice.kind === kind)),
    [program],
  );
  const current =
    choices.find(choice => choice.name === state.layout) ??
    choices.find(choice => hasConflicts(program, choice)) ??
    choices[0];
  const menu = width < LIST_WIDTH && (
    <select
      aria-label="Layout"
      value={current.name}
      onChange={event => view.update({ layout: event.currentTarget.value })}
    >
      {choices.map(choice => (
        <option value={choice.name}>
          {choice.name} ({choice.kind}, {shapeOf(choice)}
          {hasConflicts(program, choice) && ', bank conflicts'})
        </option>
      ))}
    </select>
  );
  return (
    <div class="tw-view">
      {!menu && <LayoutList choices={choices} current={current} />}
      <Explorer choice={current} menu={menu} />
    </div>
  );
}
