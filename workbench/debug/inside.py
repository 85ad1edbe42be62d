"""One look inside one call: which blocks to run, and what to say of their tiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilelang_core import JITKernel
from tilelang_core.errors import CannotCompare, TileError

from .blocks import BlockName, WatchableCall, spelled
from .evidence import Clue, Evidence, keep

_FIRST = {"nan": "The first NaN", "infinity": "The first infinity", "overflow": "The first overflow"}


class Standard(NamedTuple):
    """What tiles are compared with."""

    expect: Any  #: As `kernel.watch` takes it.
    name: str  #: For the Tiles tab: "version 2".
    description: str  #: For a sentence: "version 2, which was right".
    is_asked: bool


class CallLook:
    """It starts at a block. Unless that `is_fixed`, it goes on to another if only that one departs from `standard`.

    `names` are the tiles to keep, or empty for all.
    """

    def __init__(
        self, call: WatchableCall, start: BlockName, is_fixed: bool, names: Sequence[str], standard: Standard | None
    ) -> None:
        self.call, self._names, self._standard = call, names, standard
        #: Each with the write that it is about, if any.
        self._clues: list[tuple[Clue, Any]] = []
        try:
            self.first = self._writes(start)
        except CannotCompare as error:
            self._give_up_comparing(error)
            self.first = self._writes(start)
        self._main, self.wrong = self.first, self.first.first_wrong
        self._narrowed: Any = None
        if self._standard and not self._standard.is_asked:
            self._narrowed = _first_narrowed(self.first, call.kernel, self._standard.expect)
        if not (self.wrong or self._narrowed or is_fixed or self.first.is_cut or self.first.finding):
            self.wrong = self._wrong_elsewhere()
        if self.wrong and not any(
            (each.launch, each.block) == (self.wrong.launch, self.wrong.block) for each in self.first
        ):
            self._main = self._writes(BlockName(self.wrong.block, self.wrong.launch))
            self.wrong, others = self._main.first_wrong or self.wrong, self.first
        else:
            others = [] if is_fixed else call.neighbour(self.first, names, self._standard and self._standard.expect)
        self.tiles = sorted([*self._main, *others], key=lambda tile: (tile.launch, tile.block[::-1]))
        self.nonfinite = self._main.first_nonfinite or self.first.first_nonfinite
        self._tell()

    @property
    def interest(self) -> tuple[bool, bool, bool]:
        return bool(self.wrong or self._narrowed), self.nonfinite is not None, bool(self._clues)

    def _writes(self, block: BlockName) -> Any:
        return self.call.writes(block, self._names, self._standard and self._standard.expect)

    def _wrong_elsewhere(self) -> Any:
        if self._standard is None:
            return None
        try:
            return self.call.first_wrong(self._standard.expect)
        except CannotCompare as error:
            self._give_up_comparing(error)
        except TileError:  # Such as the end of the work: the block that was compared still agrees.
            if self._standard.is_asked:
                raise
        return None

    def _give_up_comparing(self, error: CannotCompare) -> None:
        if self._standard is None or self._standard.is_asked:
            raise error
        reason = error.message.partition("since ")[2]
        self.say(f"The tiles cannot be compared with {self._standard.description}, since {reason}.")
        self._standard = None

    def say(self, message: str, tile: Any = None, place: tuple[str | None, int | None] | None = None) -> None:
        self._clues.append((Clue(message, *(place or ((tile.filename, tile.lineno) if tile else ()))), tile))

    def _where(self, tile: Any) -> str:
        loops = spelled(self.call.loop_indices(tile))
        return f"line {tile.lineno}, in block {spelled(self.call.block_indices(tile))}" + f", at {loops}" * bool(loops)

    def _tell(self) -> None:
        tiles, odd = self._main, self.nonfinite
        if self._standard:
            self._tell_departures(self._standard)
        if odd is not None and odd is not self.wrong:
            what = odd.message.split(". ")[0].removesuffix(".")  # The rest is of the comparison.
            self.say(f"{_FIRST[odd.problem]} is in `{odd.name}` after {self._where(odd)}: {what}.", odd)
        if finding := tiles.finding:
            place = finding.filename, finding.lineno
            self.say(f"The block stops at line {finding.lineno}: {finding.message}.", None, place)
        if self._standard and not (self.wrong or self._narrowed):
            self._tell_agreement(self._standard)
        counts = Counter(tile.name for tile in tiles)
        for name in self._names:
            if tile := next((each for each in tiles if each.name == name), None):
                times = f"{'at least ' * tiles.is_cut}{counts[name]} time{'s' * (counts[name] > 1)}"
                kind = f"{_dtype(tile.value)}{list(tile.value.shape)}"
                self.say(f"Block {spelled(self.call.block_indices(tile))} writes `{name}` ({kind}) {times}.", tile)
            else:
                self.say(f"The block that was run did not write `{name}`. --block chooses another.")

    def _tell_departures(self, standard: Standard) -> None:
        """In the order of the run."""
        found = dict.fromkeys(filter(None, (self._narrowed, self.wrong)))
        for tile in sorted(found, key=lambda each: self.tiles.index(each) if each in self.tiles else -1):
            if tile is self._narrowed:
                was = f"was {_dtype(tile.expected)} in {standard.description}"
                self.say(
                    f"`{tile.name}` is {_dtype(tile.value)}, and {was}. It is first rounded at {self._where(tile)}.",
                    tile,
                )
            if tile is self.wrong:
                start = f"The first tile to depart from {standard.description}{',' * (',' in standard.description)}"
                advice = f"Look at line {tile.suspect[1]}. " if tile.suspect else ""
                self.say(
                    f"{advice}{start} is `{tile.name}`, after {self._where(tile)}: {tile.message}", tile, tile.suspect
                )

    def _tell_agreement(self, standard: Standard) -> None:
        if self._main.is_cut or self._main.finding:
            self.say(f"As far as the block ran, no tile departs from {standard.description}.")
        elif self._names or any(tile.expected is not None for tile in self.tiles):
            self.say(f"In the blocks that were compared, no tile departs from {standard.description}.")
        else:
            self.say(f"No write of the block that is shown was compared with {standard.description}.")

    def evidence(self) -> Evidence:
        positions = {id(tile): at for at, tile in enumerate(self.tiles)}
        for clue, tile in self._clues:
            clue.write = positions.get(id(tile))
        note = "The block is too long to run whole, so these are only its first writes." if self._main.is_cut else None
        writes, against = list(map(self.call.as_evidence, self.tiles)), self._standard and self._standard.name
        return keep(writes, [clue for clue, _ in self._clues], against, note)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _first_narrowed(tiles: Sequence[Any], kernel: JITKernel, earlier: JITKernel) -> Any:
    """A comparison allows for the roundings of both versions, but the result was wrong, so a new one is suspect."""
    before = {(each.name, each.launch): each.dtype for each in earlier.tiles}
    changed = {each.name for each in kernel.tiles if before.get((each.name, each.launch), each.dtype) != each.dtype}
    for tile in (each for each in tiles if each.name in changed and each.expected is not None):
        ours, theirs = tile.value, tile.expected
        is_float = ours.is_floating_point() and theirs.is_floating_point()
        is_coarser = is_float and torch.finfo(ours.dtype).eps > torch.finfo(theirs.dtype).eps
        if is_coarser and ((ours.double() != theirs.double()) & tile.defined).any():
            return tile
    return None
