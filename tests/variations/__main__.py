"""Check every variation of the library's kernels against their references, at small sizes.

python -m tests.variations
python -m tests.variations gemm attention --kinds swapped,doubled --on sm_90a
"""

import argparse
import collections
import itertools
import sys

import tilelang_core as tilelang
from tilelang_core.kernels import CATALOGUE

from ..places import PLACES
from .edits import KINDS, check


def _listed(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not among {', '.join(known)}")
        return text.split(",")

    return parse


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", type=_listed(CATALOGUE), help="all by default")
    parser.add_argument("--kinds", type=_listed(KINDS), default=list(KINDS), help=f"any of {','.join(KINDS)}")
    parser.add_argument("--on", type=_listed(PLACES), default=list(PLACES)[:4], help=f"any of {','.join(PLACES)}")
    options = parser.parse_args()
    tilelang.disable_cache()
    total = collections.Counter(right=0, wrong=0, too_large=0)
    for name, place in itertools.product(sum(options.kernels, []) or CATALOGUE, map(PLACES.get, options.on)):
        for variation in (each for kind in options.kinds for each in KINDS[kind](CATALOGUE[name], place)):
            try:
                total["right" if check(variation, place) else "too_large"] += 1
            except Exception as error:
                total["wrong"] += 1
                print(f"{name} on {place.name}, {variation.label}: {type(error).__name__}: {error}", flush=True)
        score = "{right} right, {wrong} wrong, {too_large} too large for shared memory".format_map(total)
        print(f"After {name} on {place.name}: {score}", flush=True)
    return 1 if total["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
