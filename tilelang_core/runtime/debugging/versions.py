"""Compares a block's tiles with those of an earlier version of its kernel.

Statements are paired as a diff pairs lines, and their writes by the loops' indices. The simulator is deterministic, so
the two agree bit for bit until they come to an edit.
"""

from __future__ import annotations

import difflib
import functools
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import ir
from ..launch.tensors import as_bits
from .outline import LaunchOutline, WriteSite
from .records import WatchedTile, WatchedTiles, spelled
from .rounding import Roundings, Slack, beyond, complain, judge, strays

#: The share of the elements of a narrow tile that may round the other way in a statement that is still right.
_TIES = 0.125


def _text(node: Any) -> str:
    return ir.listing(node).text if isinstance(node, ir.Stmt) else ir.show(node)


@functools.lru_cache(1024)
def _meaning(site: WriteSite) -> Any:
    """Equal for two statements that compute the same from the same tiles."""
    dtypes = sorted((site.outline.names[buffer], ir.dtype_of(buffer)) for buffer in {site.buffer, *site.reads})
    return list(map(_text, site.parts)), dtypes, site.threads


def paired_sites(new: LaunchOutline, old: LaunchOutline) -> dict[WriteSite, WriteSite]:
    ours, theirs = ([site for site in launch.sites if site.view is None] for launch in (new, old))
    keys = {site: (site.key, _text(site.stmts[-1])) for site in (*ours, *theirs)}
    changes = difflib.SequenceMatcher(None, [keys[each] for each in ours], [keys[each] for each in theirs], False)
    pairs = {ours[a + at]: theirs[b + at] for a, b, count in changes.get_matching_blocks() for at in range(count)}

    def pair(some: list[WriteSite], others: list[WriteSite], key: Any) -> None:
        """From the last, so that what several statements make together is compared when it is made."""
        free = [site for site in others if site not in pairs.values()]
        for site in reversed([site for site in some if site not in pairs]):
            if match := next((other for other in reversed(free) if key(other) == key(site)), None):
                pairs[site] = match
                free.remove(match)

    pair(ours, theirs, keys.get)  # Those that moved.
    for _, a, a_end, b, b_end in changes.get_opcodes():
        pair(ours[a:a_end], theirs[b:b_end], lambda site: (site.key, len(site.levels), ir.op_of(site.stmts[-1])))
        pair(ours[a:a_end], theirs[b:b_end], lambda site: (site.key, len(site.levels)))
    return pairs


def is_edited(new: LaunchOutline, old: LaunchOutline) -> bool:
    return [(_meaning(site), _controls(site)) for site in new.sites] != [
        (_meaning(site), _controls(site)) for site in old.sites
    ]


def _controls(site: WriteSite) -> list[list[str]]:
    return [list(map(_text, site.outline.with_definitions(ir.own_exprs(stmt)))) for stmt in site.around]


class Stored(NamedTuple):
    """What a block leaves in one tensor."""

    places: Any  #: A row of indices for each element, in order.
    values: torch.Tensor
    last: WatchedTile

    def at(self, tile: WatchedTile) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of its values that lie in a store's box, and where it has any."""
        inside, places = np.ones(len(self.places), bool), []
        for along, column in zip(tile.positions or (), self.places.T, strict=True):
            places.append(np.searchsorted(along.numpy(), column).clip(max=len(along) - 1))
            inside &= along.numpy()[places[-1]] == column
        values, known = torch.full(tile.value.shape, torch.nan, dtype=torch.float64), torch.zeros_like(tile.defined)
        index = tuple(torch.from_numpy(each[inside]) for each in places)
        values[index], known[index] = self.values.double()[inside], True
        return values, known


def stored_by(tiles: WatchedTiles) -> dict[Any, Stored]:
    writes, found = defaultdict(list), {}
    for tile in tiles:
        if tile.positions:
            writes[tile._site.key].append(tile)
    for key, stores in writes.items():
        places, values = [], []
        for tile in reversed(stores):
            inside = tile.defined.nonzero().unbind(1)
            places.append(torch.stack([along[at] for along, at in zip(tile.positions or (), inside, strict=True)], 1))
            values.append(as_bits(tile.value)[inside])
        rows = torch.cat(places).numpy()
        latest = np.unique(np.ravel_multi_index(tuple(rows.T), tuple(rows.max(0) + 1)), return_index=True)[1]
        found[key] = Stored(rows[latest], torch.cat(values)[latest].view(stores[0].value.dtype), stores[-1])
    return found


def same_elements(ours: dict[Any, Stored], theirs: dict[Any, Stored]) -> bool:
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[key].places, theirs[key].places) for key in ours)


def _identical(a: WatchedTile, b: WatchedTile) -> bool:
    return a.value.dtype == b.value.dtype and _same_box(a, b) and torch.equal(as_bits(a.value), as_bits(b.value))


def _same_box(a: WatchedTile, b: WatchedTile) -> bool:
    if a.positions and b.positions:
        return all(map(torch.equal, (*a.positions, a.defined), (*b.positions, b.defined)))
    return a.value.shape == b.value.shape


class VersionComparison:
    """It gives the new version's writes their expected values."""

    def __init__(
        self, new: WatchedTiles, old: WatchedTiles, sites: dict[WriteSite, WriteSite], tf32: list[bool]
    ) -> None:
        self.new, self.old, self.sites, self._tf32 = new, old, sites, tf32
        self.stored, self.stored_before = stored_by(new), stored_by(old)
        self.stores_same_elements = same_elements(self.stored, self.stored_before)
        self.is_whole = not any(each.is_cut or each.finding for each in (new, old))
        counterparts = dict(zip(_keys(old, {site: site for site in sites.values()}), old, strict=True))
        self.pairs = {
            tile: counterparts[key] for key, tile in zip(_keys(new, sites), new, strict=True) if key in counterparts
        }
        self.same = {tile for tile, other in self.pairs.items() if _identical(tile, other)}

    @functools.cached_property
    def roundings(self) -> list[Roundings]:
        agreed = self.same | {self.pairs[tile] for tile in self.same}
        return [Roundings(tiles, tf32, agreed) for tiles, tf32 in zip((self.new, self.old), self._tf32, strict=True)]

    def first_wrong(self) -> WatchedTile | None:
        for tile in self.new:
            tile.expected = tile.wrong = tile.problem = tile.suspect = None
            tile.message, tile.other_lines = "", ()
        departures = [tile for tile in self.new if self._departs(tile)]
        if self.is_whole and self.stored and self._stores_agree(True):
            return None
        departures = [tile for tile in departures if not self._is_mended(tile)]
        # A statement that is as it was, on operands that differ by rounding, can only magnify that rounding.
        first = next((tile for tile in departures if not self._only_inherits(tile)), None)
        if first is None and self.is_whole and not self._stores_agree(False):
            first = departures[0] if departures else self._missing_stores()
        return first and self._cause_of(first)

    def _slack(self, tile: WatchedTile, other: WatchedTile) -> Slack:
        """An operand that is the same in both versions explains no difference, however it was rounded."""
        new, old = self.roundings
        inputs = self._inputs(tile, other)
        inputs = [(a, b) for a, b in inputs if not (a in self.same and self._corresponds(a, b))]
        slack = new.after(tile, [a for a, _ in inputs if a]) | old.after(other, [b for _, b in inputs if b])
        return slack._replace(relative=2 * slack.relative)

    def _inputs(self, tile: WatchedTile, other: WatchedTile) -> list[tuple[WatchedTile | None, WatchedTile | None]]:
        """The latest writes of each tile that its statement reads, in either version."""
        ours, theirs = ({each._site.key: each for each in side._inputs.values()} for side in (tile, other))
        return [(ours.get(key), theirs.get(key)) for key in {**theirs, **ours}]

    def _corresponds(self, ours: WatchedTile | None, theirs: WatchedTile | None) -> bool:
        return ours is not None and theirs is not None and self.pairs.get(ours) is theirs

    def _departs(self, tile: WatchedTile) -> bool:
        other = self.pairs.get(tile)
        if other is not None and tile in self.same:
            tile.expected, tile.wrong = other.value, torch.zeros((), dtype=torch.bool).expand(tile.value.shape)
            return not tile.defined.all() and judge(tile, other.value, Slack(), other.defined)
        if tile.positions and (other is None or not _same_box(tile, other)):
            return self._store_departs(tile, other)
        if other is None or not _same_box(tile, other):
            return False
        slack = self._slack(tile, other)
        if judge(tile, other.value, slack, other.defined):
            return True
        if slack.relative < slack.step / 4 and strays(tile.value, other.value, slack, _TIES):
            tile.wrong = (tile.value.double() != other.value.double()) & other.defined
            complain(tile)
        return tile.problem is not None

    def _store_departs(self, tile: WatchedTile, other: WatchedTile | None) -> bool:
        """A store with no counterpart that has the same elements is held to what the earlier version left there."""
        before = self.stored_before.get(tile._site.key)
        if before is None or not (self.is_whole or other):
            return False
        values, known = before.at(tile)
        final = self.stored[tile._site.key].at(tile)[0]
        judge(tile, values, self._slack(tile, before.last), tile.defined & ~beyond(tile.value, final, Slack()))
        if (tile.defined & ~known).any() or (tile.problem and other):
            tile.wrong, tile.problem = tile.defined & ~known | tile.wrong, "differs"
            tile.message = f"it stores {_box(tile)}, where the earlier version stored {_box(other or before.last)}."
        return tile.problem is not None

    def _stores_agree(self, on_average: bool) -> bool:
        if not self.stores_same_elements:
            return False
        for key, ours in self.stored.items():
            theirs = self.stored_before[key]
            if ours.values.dtype == theirs.values.dtype and torch.equal(as_bits(ours.values), as_bits(theirs.values)):
                continue
            slack = self._slack(ours.last, theirs.last)
            width = len(np.unique(ours.places[:, -1]))
            a, b = [each.values.view(-1, 1 if len(ours.values) % width else width) for each in (ours, theirs)]
            usual = self.roundings[0].usual(ours.last) | self.roundings[1].usual(theirs.last)
            if beyond(a, b, slack).any() or (on_average and strays(a, b, usual)):
                return False
        return True

    def _missing_stores(self) -> WatchedTile | None:
        for key, theirs in self.stored_before.items():
            ours = self.stored.get(key)
            if self.new and (ours is None or not np.array_equal(ours.places, theirs.places)):
                tile, name = ours.last if ours else self.new[-1], theirs.last.name
                tile.problem = "differs"
                tile.message = (
                    f"the block stores {len(ours.places) if ours else 0} elements of {name}, where the earlier version "
                    f"stored {len(theirs.places)}, the last of them at its line {theirs.last.lineno}."
                )
                for site, other in self.sites.items():
                    if other is theirs.last._site:
                        if not ours:
                            tile.message += f" The store at line {site.place[1]} is not reached, or misses the tensor."
                            tile.other_lines, tile.suspect = (site.place[1] or 0,), site.place
                        tile.suspect = self._name_controls(tile, site, other) or tile.suspect
                return tile
        return None

    def _is_mended(self, tile: WatchedTile) -> bool:
        """Whether only the tile's next write uses it, and agrees again, as when two statements change places."""
        readers = self._readers[tile]
        if len(readers) != 1 or readers[0]._site.buffer != tile._site.buffer or readers[0].expected is None:
            return False
        return readers[0].problem is None

    @functools.cached_property
    def _readers(self) -> dict[WatchedTile, list[WatchedTile]]:
        readers = defaultdict(list)
        for tile in self.new:
            for each in tile._inputs.values():
                readers[each].append(tile)
        return readers

    def _only_inherits(self, tile: WatchedTile) -> bool:
        other = self.pairs.get(tile)
        if other is None or _meaning(tile._site) != _meaning(other._site) or not _same_box(tile, other):
            return False
        inputs = self._inputs(tile, other)
        is_finite = torch.equal(tile.value.double().isfinite(), other.value.double().isfinite())
        return (
            is_finite
            and all(self._corresponds(*pair) for pair in inputs)
            and any(a not in self.same for a, _ in inputs)
        )

    def _cause_of(self, tile: WatchedTile) -> WatchedTile:
        """Where a write was added, removed or moved, the tile that a departing statement reads is wrong before it."""
        for ours, theirs in self._inputs(tile, self.pairs[tile]) if tile in self.pairs else ():
            if theirs is None or self._corresponds(ours, theirs):
                continue
            was = f"its line {theirs.lineno} ({spelled(theirs.indices)})"
            if ours is None:
                if any(tile._site.outline.names[buffer] == theirs.name for buffer in tile._site.reads):
                    tile.message += f" Nothing has written {theirs.name} yet; the earlier version had, at {was}."
                continue
            if not _same_box(ours, theirs) or not self._differs(ours, theirs):
                continue
            # The first of the writes that the earlier version did not make.
            while ours not in self.pairs and theirs in self.pairs.values():
                before = ours._inputs.get(ours._site.buffer)
                if before is None or before in self.pairs or not self._differs(before, theirs):
                    break
                ours = before
            is_innocent = ours in self.pairs and ours.problem is None
            judge(ours, theirs.value, self._slack(ours, theirs), theirs.defined)
            ours.message += (
                f" Line {tile.lineno} goes on to read it, where the earlier version had last written it at {was}."
            )
            if ours._site not in self.sites:
                ours.message += " It did not have this statement."
            elif theirs._site not in self.sites.values():
                ours.message += " That statement is gone."
            ours.other_lines = (tile.lineno or 0,)
            changed = [
                self._name_controls(ours, site, other)
                for site, other in self.sites.items()
                if (site is ours._site and ours not in self.pairs) or other is theirs._site
            ]
            ours.suspect = next(filter(None, changed), tile._site.place) if is_innocent else None
            return ours
        return tile

    def _differs(self, ours: WatchedTile, theirs: WatchedTile) -> bool:
        slack = self._slack(ours, theirs)
        return bool(((beyond(ours.value, theirs.value, slack) | ~ours.defined) & theirs.defined).any())

    def _name_controls(self, tile: WatchedTile, site: WriteSite, other: WriteSite) -> Any:
        """Names the loops and branches around a statement that are not as they were. Gives the place of the first."""
        places = []
        for stmt, text in zip(site.around, _controls(site), strict=True):
            if text not in _controls(other) and (lineno := ir.location(stmt.span)[1]) not in (None, *tile.other_lines):
                what = "condition" if type(stmt) is ir.IfThenElse else "range of the loop"
                tile.message += f" The {what} at line {lineno} has changed."
                tile.other_lines += (lineno or 0,)
                places.append(ir.location(stmt.span))
        return places[0] if places else None


def _keys(tiles: WatchedTiles, sites: dict[WriteSite, WriteSite]) -> list[Any]:
    """What names each write in both versions: its statement, its loops' variables, and how often those have come."""
    keys, seen = [], Counter[Any]()
    for tile in tiles:
        key = sites.get(tile._site, tile), *list(tile.indices.values())[len(tile.block) :]
        keys.append((key, seen[key]))
        seen[key] += 1
    return keys


def _box(tile: WatchedTile) -> str:
    spans = [
        str(int(each[0])) if len(each) == 1 else f"{int(each[0])}:{int(each[-1]) + 1}" for each in tile.positions or ()
    ]
    return f"{tile.name}[{', '.join(spans)}]"
