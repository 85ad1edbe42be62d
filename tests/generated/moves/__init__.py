"""The seeded generator. Each move adds a statement or a few; the builder takes back those that the model rejects.

Most kernels are short, and built around one move, their theme. A few are large mixtures.
"""

import contextlib
from dataclasses import dataclass

from ..builder import Builder
from . import control, indices, loads, long_sums, products, registers, roles, schedules, threads, tiles

_MOST_ATTEMPTS = 200
#: Moves that can stand anywhere that the whole block comes, and their weights among those of `control.fill_body`.
_GUESTS = {
    **{threads.own_rows: 1.5, threads.subset: 1.5, threads.counted: 1, threads.stepped: 0.5, tiles.twins: 1},
    **{indices.halo: 1, indices.binned: 1},
}


def mixture(b):
    control.fill_body(b, 1 if b.small else b.random.randint(2, 4))


@dataclass(frozen=True)
class Theme:
    move: object
    weight: float
    threads: tuple = (32, 32, 64, 64, 64, 96, 128, 128)
    small: bool = True
    plain: bool = False
    large: bool = False


THEMES = (
    Theme(mixture, 20),
    Theme(mixture, 2.5, (32, 64, 96, 128, 128, 128, 256), small=False),
    Theme(tiles.twins, 4),
    Theme(products.several_products, 4, (128,), plain=True),
    Theme(products.matmul, 1.2, (128,), plain=True),
    Theme(products.matmul, 0.4, (128, 256), small=False, plain=True),
    Theme(products.repeated_matmul, 0.15, (128, 256), plain=True),
    Theme(products.matmul, 0.25, (256,), small=False, plain=True, large=True),
    Theme(roles.roles, 6, (96, 128, 192, 192, 192, 256, 384)),
    Theme(threads.own_rows, 13),
    Theme(threads.subset, 11),
    Theme(threads.leaving, 3),
    Theme(threads.unshareable, 0.4),
    Theme(threads.counted, 4),
    Theme(threads.stepped, 1),
    Theme(threads.variable_sum, 1.5),
    Theme(indices.halo, 9),
    Theme(indices.ragged, 6),
    Theme(indices.ragged, 0.7, (128,), plain=True),
    Theme(indices.gathered, 5),
    Theme(indices.paged, 4),
    Theme(indices.paged, 1.3, (128,), plain=True),
    Theme(indices.binned, 5),
    Theme(indices.overrun, 0.8),
)
_CROWDED = Theme(tiles.crowded, 2, (64, 128))  # It has every fiftieth seed.
_IN_PIECES = Theme(loads.in_pieces, 2, (128,), plain=True)  # So has this.
_STREAMED = Theme(registers.streamed, 4, (32, 64, 96, 128))  # And this every twenty-fifth.
_LONG_SUM = Theme(long_sums.long_sum, 2, (128,), plain=True)  # And this every fiftieth.
_ODD_ROWS = Theme(registers.odd_rows, 2, (32, 64, 96))  # So has this.
#: These take longer. From seed 1000 on, each has the seeds that leave this remainder by 50.
_LARGE = {45: Theme(schedules.backward, 1, (128, 256), plain=True), 46: Theme(schedules.latent, 1, (256,), plain=True)}
_LARGE[39] = Theme(loads.padded, 1, (128,), plain=True)
_LARGE |= {43: Theme(loads.unasked, 1, (64, 128)), 37: Theme(loads.windows, 1, (64, 128))}
_LARGE[35] = Theme(roles.storing_warps, 1, (96,), plain=True)
_LARGE |= {33: Theme(loads.reused, 1, (128,), plain=True), 31: Theme(threads.handed_over, 1, (64, 96, 128))}


def _around(b, move):
    """The move, at times in a loop or followed by another."""
    is_guest = move in _GUESTS
    looped = is_guest and b.chance(0.12)
    with control.inside_loop(b, b.pick(["serial", "Pipelined"]), shortest=2) if looped else contextlib.nullcontext():
        move(b)
    if is_guest and b.chance(0.08):
        control.fill_body(b, 1)


def generate(seed):
    """The kernel of this seed. It is legal, and it stores every result that it computes and does not use."""
    b = Builder(seed)
    while not _built(b):  # The few choices of threads and blocks in which a theme has no legal move.
        b, b.random = Builder(seed), b.random
    return b.program()


def _built(b):
    theme = b.random.choices(THEMES, [each.weight for each in THEMES])[0]
    theme = _CROWDED if b.seed % 50 == 49 else theme
    theme = _IN_PIECES if b.seed % 50 == 47 else theme
    theme = _STREAMED if b.seed % 25 == 23 else theme
    theme = _LONG_SUM if b.seed % 50 == 41 else theme
    theme = _ODD_ROWS if b.seed % 50 == 39 else theme
    theme = _LARGE.get(b.seed % 50, theme) if b.seed >= 1000 else theme
    b.start(theme.move.__name__, b.pick(theme.threads), theme.small, theme.plain, theme.large)
    b.guests = _GUESTS
    for _ in range(_MOST_ATTEMPTS):
        b.attempt(_around, theme.move)
        for tile in list(b.unread):
            b.attempt(tiles.store, tile.whole())
        if any(buffer.name.startswith("Out") for buffer in b.program().tensors):
            return True
    return False
