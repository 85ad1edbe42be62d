/** Which listings of two versions are compared with each other. */
import type { ComparedData, ListingGroup, SnapshotData, VersionsData } from '../report';

/** Two listings that go together. A side is missing if that version has none. */
export interface Part {
  name: string;
  sides: (ComparedData | undefined)[];
  /** For a pass that only one side ran, that side. The other stands as it was at that point. */
  onlyIn?: number;
}

export const GROUPS: ListingGroup[] = ['source', 'ir', 'code', 'ptx', 'machine'];

const named = (sides: Part['sides']): Part => ({
  name: [...new Set(sides.flatMap(side => side?.name ?? []))].join(' → '),
  sides,
});

/** Those of one name go together, and then the rest in order. */
function byName(before: ComparedData[], after: ComparedData[]): Part[] {
  const spare = before.filter(old => !after.some(each => each.name === old.name));
  const parts = after.map(each => named([before.find(old => old.name === each.name) ?? spare.shift(), each]));
  return [...parts, ...spare.map(old => named([old, undefined]))];
}

function passes(before: ComparedData[], after: ComparedData[]): Part[] {
  const parts: Part[] = [];
  let [i, j] = [0, 0];
  while (i < before.length || j < after.length) {
    const isShared = i < before.length && before[i].name === after[j]?.name;
    const comesLater = after.slice(j).some(each => each.name === before[i]?.name);
    const onlyIn = isShared ? undefined : i < before.length && !comesLater ? 0 : 1;
    if (onlyIn !== 1) i++;
    if (onlyIn !== 0) j++;
    const sides = [before[i - 1], after[j - 1]];
    parts.push({ name: sides[onlyIn ?? 0].name, sides, onlyIn });
  }
  return parts;
}

export function partsOf(pair: SnapshotData[], group: ListingGroup): Part[] {
  const [before, after] = pair.map(side => side.listings.filter(listing => listing.group === group));
  return (group === 'ir' ? passes : byName)(before, after);
}

/** Whether its sides differ by more than names. Undefined if the report lacks one. */
export function differs({ texts }: VersionsData, { sides }: Part): boolean | undefined {
  if (sides.some(side => side?.text === null)) return undefined;
  const [before, after] = sides.map(side => texts[side?.text ?? -1]?.shape);
  return before !== after;
}
