"""The values of the pairs, and how a choice among them is written and named."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..errors import UsageError
from .parsing import Pair, free_names
from .settings import Settings

#: For each pair, the position of its value.
Picks = tuple[int, ...]
LITERALS = (bool, int, float, str, type(None))
_MOST_CHOICES, _MOST_COMBINATIONS = 1000, 100_000
_LONGEST_TITLE = 60


class Pairs:
    """Each is evaluated for each run, so that a control holds no tensors."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._typed = settings, settings.options.pairs
        self.names = [name for pair in self._typed for name in pair.names]
        self._listed: dict[int, Pair] = {}

    def __iter__(self) -> Iterator[Pair]:
        return map(self._pair, range(len(self._typed)))

    def _pair(self, position: int) -> Pair:
        """The pair with the members of each `*iterable` as choices of their own."""
        if position not in self._listed:
            pair, settings = self._typed[position], self._before(position)
            titles = {choice: title for each in pair.choices for choice, title in _members(each, pair, settings)}
            if not titles:
                raise UsageError(f"{pair.label}={pair.choices[0]} gives no values.")
            are_distinct = len(set(titles.values())) == len(titles)
            shown = pair.titles or (tuple(titles.values()) if are_distinct else ())
            self._listed[position] = dataclasses.replace(pair, choices=tuple(titles), titles=shown)
        return self._listed[position]

    def left_to_auto(self, defaults: Mapping[str, Any]) -> list[int]:
        """The positions of the pairs that say `auto`. A parameter whose default is text may mean the word itself."""
        return [
            position
            for position, pair in enumerate(self._typed)
            if not pair.unpacks and len(pair.choices) == 1 and pair.captions[0].strip("'\"") == "auto"
            if not (pair.captions == ("auto",) and self.settings.defines("auto"))
            if not any(isinstance(defaults.get(name), str) for name in pair.names)
        ]

    def settle(self, position: int, values: Iterable[Any]) -> None:
        """Give a pair that was left to `auto` these plain values."""
        self._listed[position] = dataclasses.replace(self._typed[position], choices=tuple(map(repr, values)), titles=())

    def _before(self, position: int) -> Settings:
        """The settings with the earlier pairs that this one's iterables use."""
        pair = self._typed[position]
        used = set().union(*(free_names(choice) for choice in pair.choices if choice.startswith("*")))
        needed = self._sources(used, position)
        for earlier in (self._typed[at] for at in needed):
            if len(earlier.choices) > 1 or earlier.choices[0].startswith("*"):
                raise UsageError(f"The values of {pair.label} cannot come from {earlier.label}, which has several.")
        return self.settings.knowing(self._evaluated(dict.fromkeys(needed, 0), {}))

    def _sources(self, names: Collection[str], end: int | None = None) -> list[int]:
        """The positions of the pairs that give these names, and of those that they use."""
        wanted, positions = set(names), list[int]()
        for position, pair in reversed(list(enumerate(self._typed[:end]))):
            if wanted & set(pair.names):
                positions.insert(0, position)
                wanted = wanted.union(*map(free_names, pair.choices))
        return positions

    def used_by(self, names: Collection[str]) -> set[str]:
        """The names that the expressions behind these pairs read."""
        return {name for at in self._sources(names) for each in self._typed[at].choices for name in free_names(each)}

    @property
    def spare(self) -> set[str]:
        """Those that need not be arguments, since the line itself uses them."""
        used = set().union(*map(free_names, self.settings.options.expressions))
        for pair in self._typed:
            used |= set().union(*map(free_names, pair.choices)) - set(pair.names)
        return used.intersection(self.names)

    def values(
        self, picks: Picks, known: Mapping[str, Any] | None = None, names: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Of all the pairs, or of those that `names` need. Those that are `known` are not evaluated again."""
        positions = range(len(picks)) if names is None else self._sources(names)
        values = self._evaluated({position: picks[position] for position in positions}, known or {})
        return {**values, **(known or {})}

    def _evaluated(self, picks: Mapping[int, int], known: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for position, pick in picks.items():
            pair = self._pair(position)
            if pair.names[0] in known:
                values.update({name: known[name] for name in pair.names})
            elif pair.choices[pick] == "auto" and not self.settings.defines("auto"):
                if len(pair.choices) > 1:
                    raise UsageError(f"{pair.label} takes either auto or a list of values, not both.")
                advice = "It needs a cell that ends with the kernel's function, and whose body does not use that pair"
                advice = advice if self.settings.options.tune else "Add --tune"
                raise UsageError(
                    f"{pair.label}=auto leaves a kernel's parameter to the search. {advice}, or list values."
                )
            else:
                value = self.settings.knowing(values).value(pair.choices[pick], pair.label)
                values.update(_parts(pair, value) if pair.unpacks else dict.fromkeys(pair.names, value))
        return values

    def combinations(self) -> list[Picks]:
        counts = [len(pair.choices) for pair in self]
        if math.prod(counts) > _MOST_COMBINATIONS:
            raise UsageError(f"The pairs have {math.prod(counts):,} combinations. Give at most {_MOST_COMBINATIONS:,}.")
        return list(itertools.product(*map(range, counts)))

    def written(self, picks: Picks) -> str:
        """The pairs as the user would write them."""
        is_typed = bool(self.settings.options.flags)
        picked = zip(self, picks, strict=True)
        return " ".join(f"{pair.label}={(pair.choices if is_typed else pair.captions)[pick]}" for pair, pick in picked)

    def described(self, picks: Picks) -> str:
        """The pairs that have several values."""
        picked = zip(self, picks, strict=True)
        return " ".join(f"{pair.label}={pair.captions[pick]}" for pair, pick in picked if len(pair.choices) > 1)

    def columns(self, picks: Picks, values: Mapping[str, Any]) -> dict[str, Any]:
        """For a row of a table: the plain values, and the names of the others that vary."""
        row = {}
        for pair, pick in zip(self, picks, strict=True):
            plain = {name: values[name] for name in pair.names if name in values and isinstance(values[name], LITERALS)}
            if len(pair.choices) > 1 and (pair.unpacks or not plain):
                row[pair.label] = pair.captions[pick]
            row.update(plain)
        return row


def _members(choice: str, pair: Pair, settings: Settings) -> list[tuple[str, str]]:
    """The expression and the title of each value that a choice stands for."""
    if not choice.startswith("*"):
        return [(choice, choice)]
    text = choice[1:].lstrip()
    if not isinstance(members := settings.value(text, pair.label), Iterable):
        raise UsageError(f"{pair.label}: {choice} needs a list or a range, but {text} is {members!r:.40}.")
    listed = list(itertools.islice(members, _MOST_CHOICES + 1))
    if len(listed) > _MOST_CHOICES:
        raise UsageError(f"{pair.label}: {choice} gives more than {_MOST_CHOICES} values.")
    if pair.unpacks and isinstance(members, Mapping):
        source = text if text.isidentifier() else f"({text})"
        keys = [literal(key) or f"[*{text}][{at}]" for at, key in enumerate(listed)]
        return [(f"{source}[{written}]", str(key)) for written, key in zip(keys, listed, strict=True)]
    expressions = [literal(each) or f"[*{text}][{at}]" for at, each in enumerate(listed)]
    return [(written, title_of(each) or written) for written, each in zip(expressions, listed, strict=True)]


def literal(value: Any) -> str | None:
    """An expression for a plain value, or for a tuple of them."""
    if all(type(each) in LITERALS for each in (value if type(value) is tuple else [value])):
        with contextlib.suppress(ValueError):  # As for `inf`.
            ast.literal_eval(repr(value))
            return repr(value)
    return None


def title_of(value: Any) -> str | None:
    """A value's own name, or else its text if that is short."""
    name = value.get("name") if isinstance(value, Mapping) else getattr(value, "name", getattr(value, "__name__", None))
    text = name if isinstance(name, str) else repr(value)
    return text if len(text) <= _LONGEST_TITLE and not any(mark in text for mark in ("<", "\n", "tensor(")) else None


def _parts(pair: Pair, value: Any) -> dict[str, Any]:
    """By name where the value has those names, and else in order."""
    names = pair.names
    if isinstance(value, Mapping):
        if missing := [name for name in names if name not in value]:
            raise UsageError(f"{pair.label}: the value has no {missing[0]}. It has {', '.join(map(str, value))}.")
        return {name: value[name] for name in names}
    if all(hasattr(value, name) for name in names):
        return {name: getattr(value, name) for name in names}
    if not isinstance(value, list | tuple) or len(value) != len(names):
        are_several = isinstance(value, list | tuple) and all(isinstance(each, Collection) for each in value)
        hint = " For several values put a * before it." * are_several
        raise UsageError(f"{pair.label} needs a value with {len(names)} parts, but it is {value!r:.60}.{hint}")
    return dict(zip(names, value, strict=True))
