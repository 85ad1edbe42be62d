"""Check the README's kernel and the library's, with their default tiles, on a card of each kind.

python -m tests.kernels.cards --jobs 4
python -m tests.kernels.cards gemm readme --on sm_75,sm_120

Each is built at its large size, and simulated at its small one.
"""

import argparse
import itertools
import linecache
import multiprocessing
import re
import sys
from dataclasses import replace
from pathlib import Path

import tilelang_core as tilelang
from tests.places import CARDS, EVERY_PLACE, assert_same, integers
from tilelang_core.kernels import CATALOGUE

README = Path(__file__).parents[2] / "README.md"
MOST_SPILLED_BYTES = 512  #: Of a thread's stores to its stack.
#: Both are built. The spills that count are those of the target that `auto` gives the card.
_AS_ATTACHED = {"sm_100": "sm_100a", "sm_120": "sm_120a"}


def readme_kernel(target):
    source = re.search(r"(?s)```python\n%%tile[^\n]*\n(.*?)```", README.read_text())[1]
    linecache.cache["<readme>"] = len(source), None, source.splitlines(keepends=True), "<readme>"
    names = {"tilelang": tilelang, "T": tilelang.language}
    exec(compile(source, "<readme>", "exec"), names)
    return names["matmul"].with_options(target=target)


def with_default_tiles(name, target, size):
    entry = replace(CATALOGUE[name], compact={})
    return entry, entry.options_for(target, getattr(entry, size))


def check_result(name, place):
    if name == "readme":
        a, b = integers(136, 264, dtype="bfloat16"), integers(264, 272, dtype="bfloat16")
        result = place.call(readme_kernel(place.target).compile(a, b), a, b)
        assert_same(result, (a.double() @ b.double()).bfloat16())
        return
    entry, options = with_default_tiles(name, place.target, "small")
    inputs = entry.inputs(options)
    entry.check(options, inputs, place.call(entry.compile(options, place.target), *inputs))


def spilled_bytes(name, target):
    if name == "readme":
        kernel = readme_kernel(target).compile(M=4096, N=4096, K=4096)
    else:
        entry, options = with_default_tiles(name, target, "large")
        kernel = entry.compile(options, target)
    return max(resources.spill_bytes for resources in kernel.resources.values())


def _outcome(case):
    name, card = case
    try:
        spilled = [spilled_bytes(name, each) for each in dict.fromkeys([card, _AS_ATTACHED.get(card, card)])][-1]
        check_result(name, EVERY_PLACE[card])
    except (AssertionError, tilelang.TileError) as error:
        return False, f"{name} on {card}: {type(error).__name__}: {error}"
    return spilled <= MOST_SPILLED_BYTES, f"{name} on {card} is right, and spills {spilled} bytes"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["readme", *CATALOGUE])
    parser.add_argument("--on", type=lambda text: text.split(","), default=CARDS, help=f"any of {','.join(CARDS)}")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use")
    options = parser.parse_args()
    cases, passed = [(name, card) for card, name in itertools.product(options.on, options.names)], 0
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for is_good, text in pool.imap_unordered(_outcome, cases):
            passed += is_good
            print("FAILED: " * (not is_good) + text, flush=True)
    print(f"{passed} of {len(cases)} are right and spill at most {MOST_SPILLED_BYTES} bytes")
    return int(passed < len(cases))


if __name__ == "__main__":
    sys.exit(main())
