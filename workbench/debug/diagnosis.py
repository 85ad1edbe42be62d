"""Says where a wrong result went wrong, and shows the tiles that the flags ask for."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tilelang_core import JITKernel, checking
from tilelang_core.errors import TileError

from . import patterns
from .blocks import BlockName, WatchableCall, spelled, stores
from .earlier import RightVersion
from .evidence import Clue, Evidence
from .flags import Wishes
from .inside import CallLook, Standard

#: A check that failed, and the tensor that it was of.
Mismatch = tuple[checking.Check, torch.Tensor]
_MOST_UNASKED_LOOKS = 4


class _Worst(NamedTuple):
    """Where the worst element of the result comes from."""

    call: WatchableCall
    tensor: str
    writer: Any  #: As `kernel.block_of` gives it.


class Diagnosis:
    """Of a run's calls, in order. `earlier` is a version that was right, and `parameters` are the present one's.

    It raises if the `wishes` cannot be met. Any other failure of its own becomes a remark.
    """

    def __init__(
        self,
        calls: Sequence[WatchableCall],
        mismatch: Mismatch | None,
        earlier: RightVersion | None,
        parameters: Mapping[str, str],
        wishes: Wishes | None,
    ) -> None:
        self._calls, self._earlier, self._parameters = calls, earlier if mismatch else None, parameters
        self._kernels = list({call.kernel.key: call.kernel for call in calls}.values())
        #: By the position of the call. The most telling is first.
        self.evidence: dict[int, Evidence] = {}
        self.remarks: list[Clue] = []  #: About the run as a whole.
        self._worst: _Worst | None = None
        looks = dict(self._asked_looks(wishes, mismatch)) if wishes else {}
        if mismatch and not wishes:
            with self._never_failing("The tiles could not be looked into"):
                self._locate(*mismatch)
                looks.update(self._unasked_looks())
        ranked = sorted(looks, key=lambda at: looks[at].interest, reverse=True)
        self.main: CallLook | None = looks[ranked[0]] if ranked else None
        with self._never_failing("The tiles could not be kept"):
            self.evidence = {at: looks[at].evidence() for at in ranked}
        if mismatch:
            with self._never_failing("The errors could not be searched for a pattern"):
                self._find_patterns(*mismatch, [] if wishes else list(looks.values()))
            self._note_same_code()

    @property
    def explains_nans(self) -> bool:
        """Whether a NaN in the result was computed, and is not an element that nothing wrote."""
        return bool(self._worst and self.main and self.main.nonfinite)

    @contextlib.contextmanager
    def _never_failing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.remarks.append(Clue(f"{what}: {error.message if isinstance(error, TileError) else repr(error)}."))

    def _locate(self, check: checking.Check, actual: torch.Tensor) -> None:
        """An operator's result may be a launch's in another shape, or no launch's at all."""
        tensors = [(call, name, each) for call in reversed(self._calls) for name, each in call.results.items()]
        holders = itertools.chain(
            (each for each in tensors if each[2] is actual),
            (each for each in tensors if _holds_the_same(each[2], actual)),
            (
                each
                for each in tensors
                if each[1] == check.output and each[2].shape == actual.shape and len(self._calls) == 1
            ),
        )
        call, name, tensor = next(holders, (None, "", actual))
        if call is None or check.worst is None:
            return
        position = np.ravel_multi_index(check.worst["index"], actual.shape) if actual.ndim else 0
        index = list(map(int, np.unravel_index(position, tensor.shape)))
        with contextlib.suppress(TileError):  # Then the first block serves.
            if writer := call.writer(name, index):
                self._worst = _Worst(call, name, writer)
            else:
                self.remarks.append(Clue(f"No block writes `{name}{index}`."))

    def _asked_looks(self, wishes: Wishes, mismatch: Mismatch | None) -> Iterator[tuple[int, CallLook]]:
        if mismatch:
            with self._never_failing("The block that wrote the worst element could not be found"):
                self._locate(*mismatch)
        asked = {*wishes.names, *wishes.functions}
        for at, call in enumerate(self._calls):
            if asked and asked.isdisjoint(call.launches_of):
                continue
            standard = None
            if functions := {name: each for name, each in wishes.functions.items() if name in call.launches_of}:
                standard = Standard(functions, "--expect", "its expectation", True)
            elif wishes.kernel is None:
                standard = self._right_version_of(call.kernel)
            elif call.kernel.key == wishes.subject:
                standard = Standard(wishes.kernel, "--expect", "the kernel of --expect", True)
            names = [name for name in wishes.names if name in call.launches_of]
            start = self._start(call) if wishes.block is None else BlockName(wishes.block)
            yield at, CallLook(call, start, wishes.block is not None, names, standard)

    def _unasked_looks(self) -> Iterator[tuple[int, CallLook]]:
        """Into the calls that were edited, that leave a NaN or that wrote the worst, until one shows the fault."""
        count = 0
        for at, call in enumerate(self._calls):
            standard, is_worst = self._right_version_of(call.kernel), self._worst and self._worst.call is call
            odd = None if is_worst or len(self._calls) == 1 else call.nan_writer()
            if not (standard or odd or is_worst or len(self._calls) == 1):
                continue
            look = CallLook(call, BlockName(odd.block, odd.launch) if odd else self._start(call), False, (), standard)
            if self._worst and is_worst and not look.wrong and look.first:
                _, tensor, writer = self._worst
                store = next((each for each in reversed(look.first) if each.lineno == writer.lineno), None)
                block = spelled(call.block_indices(look.first[-1]))
                message = f"Block {block} wrote the worst element of `{tensor}`, at line {writer.lineno}."
                look.say(message, store, (writer.filename, writer.lineno))
            yield at, look
            if look.wrong or (odd and look.nonfinite) or (count := count + 1) == _MOST_UNASKED_LOOKS:
                return

    def _start(self, call: WatchableCall) -> BlockName:
        worst = self._worst
        return BlockName(worst.writer.block, worst.writer.launch) if worst and worst.call is call else BlockName()

    def _right_version_of(self, kernel: JITKernel) -> Standard | None:
        """None if there is none, or if it is the same code."""
        earlier = self._earlier.counterpart(kernel, self._kernels) if self._earlier else None
        if self._earlier is None or earlier is None or earlier.key == kernel.key:
            return None
        return Standard(earlier, self._earlier.label, f"{self._earlier.label}, which was right{self._with()}", False)

    def _with(self) -> str:
        assert self._earlier is not None
        changed = " ".join(self._earlier.differences(self._parameters))
        return f" with {changed}" * bool(changed) + " as far as it was checked" * self._earlier.is_partly_checked

    def _note_same_code(self) -> None:
        earlier = self._earlier
        if earlier and {each.key for each in earlier.kernels} == {each.key for each in self._kernels}:
            subject = "kernel was" if len(self._kernels) == 1 else "kernels were"
            conclusion = "so the fault shows only on these inputs, or lies in other code, such as the reference"
            self.remarks.append(Clue(f"The same {subject} right in {earlier.label}{self._with()}, {conclusion}."))

    def _find_patterns(self, check: checking.Check, actual: torch.Tensor, looks: Sequence[CallLook]) -> None:
        if check.expected is None or not 0 < actual.numel() <= patterns.MOST_ELEMENTS or "float4" in str(actual.dtype):
            return
        errors, store, written, block = patterns.Errors(check, actual), None, None, ""
        if self._worst and check.worst:
            call, name, writer = self._worst
            tiles = next((look.first for look in looks if look.call is call), None)
            if tiles and not (tiles.is_cut or tiles.finding) and call.results[name].shape == actual.shape:
                store, written = stores(tiles, name, actual.shape, check.worst["index"])
                block = spelled(writer.indices)
        self.remarks += map(Clue, filter(None, (errors.place(store, block, written), errors.change())))


def _holds_the_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.numel() != b.numel() or a.dtype != b.dtype:
        return False
    return torch.equal(*(each.to(a.device).contiguous().view(-1).view(torch.uint8) for each in (a, b)))
