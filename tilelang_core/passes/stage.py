"""A stage: its passes, what each counts on, and what may leave it. Each stage's `__init__.py` declares one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from .. import ir


@dataclass(frozen=True, eq=False)
class Pass:
    """A pass, and the properties of the program that fix its place among the others of its stage.

    A property is a phrase that can follow "needs". One that no pass establishes holds when the stage starts.
    """

    run: Callable[..., ir.PrimFunc]
    needs: Collection[str] = ()
    establishes: str | None = None
    removes: str | None = None
    optional: bool = False  #: It only makes a kernel faster, and the option `tile.disable_passes` can switch it off.
    stage: Stage | None = None

    @property
    def name(self) -> str:
        return self.run.__name__


class Stage:
    """What may leave a stage is what entered it, less what it `removes`, and with what it `introduces`.

    Both hold names that `ir.constructs` gives, such as "fragment", "parallel loop" or "copy", and their attributes,
    such as "kernel.consumers". What a stage introduces may leave no earlier one. An attribute that it `completes` is on
    every such node that leaves it.
    """

    def __init__(
        self,
        number: int,
        name: str,
        passes: Sequence[Pass],
        *,
        removes: Collection[str] = (),
        introduces: Collection[str] = (),
        completes: Collection[str] = (),
    ) -> None:
        self.number, self.name = number, name
        self.passes = [dataclasses.replace(each, stage=self) for each in passes]
        self.removes, self.introduces, self.completes = map(ir.construct_names, (removes, introduces, completes))
        known = {fact for each in passes for fact in (each.establishes, each.removes)}
        if unknown := {need for each in passes for need in each.needs} - known:
            raise ValueError(f"no pass of the stage {name} establishes or removes `{min(unknown)}`")


def check_order(passes: Sequence[Pass]) -> None:
    """Raise if a pass comes before one that it depends on."""
    for first, second in itertools.combinations(passes, 2):
        if first.stage is None or second.stage is None:
            continue
        if first.stage.number > second.stage.number:
            reason = f"it belongs to the stage {first.stage.name}, which follows {second.stage.name}"
        elif second.establishes in first.needs:
            reason = f"it needs {second.establishes}"
        elif first.removes in second.needs:
            reason = f"it leaves no {first.removes}"
        else:
            continue
        raise AssertionError(f"{first.name} must come after {second.name}: {reason}")


def check_exit(func: ir.PrimFunc, stage: Stage, stages: Collection[Stage]) -> None:
    """Raise if the program holds something that may not leave this stage, which is one of `stages`."""
    banned: dict[str, str] = {}
    for other in stages:
        if other.number <= stage.number:
            banned |= dict.fromkeys(other.removes, f"the stage {other.name} removes")
        else:
            banned |= dict.fromkeys(other.introduces, f"only the stage {other.name} introduces")
    for name, attributes, stmt in ir.constructs(func):
        held = [name, *(f"{name}.{key}" for key in attributes.given)]
        problems = [f"with `{each}`, which {banned[each]}" for each in held if each in banned]
        problems += [
            f"without `{each}`" for each in stage.completes if each.startswith(f"{name}.") and each not in held
        ]
        if problems:
            line = ir.listing(stmt).text.splitlines()[0]
            raise AssertionError(f"the program leaves the stage {stage.name} {problems[0]}, in\n{line}")
