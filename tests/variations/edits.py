"""The variations of a library kernel. None changes what it computes."""

import ast
import functools
import itertools
import keyword
import random
from dataclasses import dataclass, replace

import tilelang_core as tilelang
from tilelang_core import ir
from tilelang_core.errors import TileError
from tilelang_core.kernels import CATALOGUE
from tilelang_core.passes.order import OPTIONAL

from .source import Source, are_independent, names_in, operation, rename, written

#: Names that mean something in the generated C or LLVM.
_RESERVED = (
    *("threadIdx", "blockIdx", "register", "half", "half_t", "shared", "tl", "uint4", "exp2f", "double", "volatile"),
    *("main", "entry", "frame", "this", "default", "NULL", "asm", "warpSize", "size_t", "const", "signed", "new"),
)


@dataclass(frozen=True)
class Variation:
    label: str
    source: Source
    disabled: tuple = ()  #: The passes that are switched off.
    grows: bool = False  #: It takes more shared memory than the original, which the device may not have.


def _compiled(entry, place, disabled=()):
    factory, options = entry.factory, entry.options_for(place.target, entry.small)
    configs = {**(factory.pass_configs or {}), **({"tile.disable_passes": list(disabled)} if disabled else {})}
    return tilelang.compile(factory.get_tir(**options), factory.out_idx, target=place.target, pass_configs=configs)


@functools.lru_cache(maxsize=2)
def _original_trace(name, place):
    return _compiled(CATALOGUE[name], place).trace


def _is_allocation(statement):
    return operation(statement).startswith("alloc_")


def _swaps(source):
    """The places, as the numbers of a block and of a statement, where two operations or loops may be exchanged."""
    for number, block in enumerate(source.blocks()):
        for position, pair in enumerate(itertools.pairwise(block)):
            does_work = all(isinstance(each, ast.For | ast.If) or operation(each) for each in pair)
            if does_work and not any(map(_is_allocation, pair)) and are_independent(*pair):
                yield number, position


def _swap(source, number, position):
    block = source.blocks()[number]
    block[position], block[position + 1] = second, first = block[position + 1], block[position]
    return f"lines {first.lineno} and {second.lineno} swapped"


def swapped(entry, place):
    """Each pair of independent neighbours; many such swaps in a row; and all the allocations in reverse."""
    swaps = list(_swaps(Source(entry)))
    for swap in swaps:
        yield Variation(_swap(source := Source(entry), *swap), source)
    for seed in range(len(swaps) // 4):
        source, draw = Source(entry), random.Random(seed)
        for _ in range(40):
            _swap(source, *draw.choice(list(_swaps(source))))
        yield Variation(f"shuffled with the seed {seed}", source)
    source = Source(entry)
    for block in source.blocks():
        places = [n for n, each in enumerate(block) if operation(each) in ("alloc_shared", "alloc_fragment")]
        for position, statement in zip(places, [block[n] for n in reversed(places)], strict=True):
            block[position] = statement
    if source.text() != Source(entry).text():
        yield Variation("allocations reversed", source)


def _invented(entry, place):
    """The names of the buffers and of the scalars that the passes add to the original."""
    steps = _original_trace(entry.name, place)
    first, *later = ({(each.name, ir.is_buffer(each)) for each in ir.variables(step.func.body)} for step in steps)
    taken = names_in(Source(entry).factory, *Source(entry).macros) | {ir.MULTIPROCESSORS}  # The language reserves it.
    added = sorted(each for each in set().union(*later) - first if each[0] not in taken)
    usable = [
        (str(name), is_buffer) for name, is_buffer in added if name.isidentifier() and not keyword.iskeyword(name)
    ]
    return ([name for name, is_buffer in usable if is_buffer == wanted] for wanted in (True, False))


def renamed(entry, place):
    """Buffers under the names that the compiler would give its own, and under names that its output reserves."""
    buffers, draw = Source(entry).buffers(), random.Random(entry.name)
    waiting, scalars = _invented(entry, place)
    mappings = [dict(zip(buffers, draw.sample(each, len(each)), strict=False)) for each in (_RESERVED, scalars)]
    while waiting:
        # The compiler wants `x_operand` only while there is an `x`.
        batch = waiting[: max(len(buffers) // 2, 1)]
        free = [name for name in buffers if not any(each.startswith(f"{name}_") for each in batch)]
        mappings.append(dict(zip(draw.sample(free, len(free)), batch, strict=False)))
        waiting = waiting[max(len(mappings[-1]), 1) :]
    for mapping in filter(None, mappings):
        source = Source(entry)
        rename(source.kernel, mapping)
        yield Variation(", ".join(f"{old} named {new}" for old, new in mapping.items()), source)


def _with_twin(entry, name, number, position):
    source, twin = Source(entry), f"{name}_twin"
    block, (home, allocation) = source.blocks()[number], source.allocations("shared", "fragment")[name]
    for later in block[position + 1 :]:
        rename(later, {name: twin})
    block.insert(position + 1, ast.parse(f"T.copy({name}, {twin})").body[0])
    home.insert(home.index(allocation), ast.parse(f"{twin} = {ast.unparse(allocation.value)}").body[0])
    return source


def doubled(entry, place):
    """A tile's last values copied to a twin that the readers use; a shared tile as the second half of a larger one."""
    original = Source(entry)
    loops = [each for block in original.blocks() for each in block if isinstance(each, ast.For)]
    parallel = [loop.body for loop in loops if operation(loop.iter) == "Parallel"]
    for name, (home, _) in original.allocations("shared", "fragment").items():
        for number, block in enumerate(original.blocks()):
            if not _holds(home, block) or any(_holds(body, block) for body in parallel):
                continue
            writers = [n for n, each in enumerate(block) if name in written(each) and not _is_allocation(each)]
            if writers and name in names_in(*block[writers[-1] + 1 :]):
                label = f"{name} copied to a twin after line {block[writers[-1]].lineno}"
                yield Variation(label, _with_twin(entry, name, number, writers[-1]), grows=True)
    # `dim` would count the new axis.
    scanned = names_in(*(each for block in original.blocks() for each in block if operation(each) == "cumsum"))
    for name in (name for name in original.allocations("shared") if name not in scanned):
        source = Source(entry)
        block, allocation = source.allocations("shared")[name]
        shape, dtype = map(ast.unparse, allocation.value.args)
        text = f"{name}_both = T.alloc_shared((2, *{shape}), {dtype})\n"
        text += f"{name} = {name}_both[(1, *[slice(None)] * len({shape}))]"
        block[block.index(allocation) : block.index(allocation) + 1] = ast.parse(text).body
        yield Variation(f"{name} as half of a larger tile", source, grows=True)


def _holds(outer, block):
    return block is outer or any(node is block[0] for statement in outer for node in ast.walk(statement))


def passes_off(entry, place):
    """Each optional pass that changes the original, and all of them together."""
    steps = itertools.pairwise(_original_trace(entry.name, place))
    active = [step.name for before, step in steps if step.name in OPTIONAL and step.ir != before.ir]
    for name in active:
        yield Variation(f"without {name}", Source(entry), (name,))
    if len(active) > 1:
        yield Variation("without any optional pass", Source(entry), tuple(OPTIONAL))


KINDS = {kind.__name__: kind for kind in (swapped, renamed, doubled, passes_off)}


def check(variation, place):
    """Raise unless every element agrees with the entry's reference. Return False if the variation does not fit."""
    entry = variation.source.as_entry()
    try:
        kernel = _compiled(entry, place, variation.disabled)
    except TileError as error:
        if variation.grows and "bytes of shared memory" in error.message:
            return False
        raise
    options = entry.options_for(place.target, entry.small)
    # A kernel reaches a GPU only once it has been right in the simulator.
    for each in [replace(place, simulated=True), place] if place.device == "cuda" else [place]:
        inputs = entry.inputs(options)
        entry.check(options, inputs, each.call(kernel, *inputs))
    return True
