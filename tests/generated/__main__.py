"""Check random kernels against a NumPy model.

python -m tests.generated 0:2000 --on cpu,sm_80,sm_90a --jobs 8
python -m tests.generated 0:200 --on gpu_sm_80,gpu_sm_90a
python -m tests.generated 17 --show
python -m tests.generated 17 --on sm_90a --shrink

A run that is interrupted prints its score and the seed to go on from. Set TILELANG_VERIFY=1 to verify the IR too.
"""

import argparse
import os
import sys

from .batch import Batch
from .moves import generate


def _seeds(text):
    seeds = []
    for part in text.split(","):
        first, _, stop = part.partition(":")
        seeds += range(int(first), int(stop or int(first) + 1))
    return seeds


def _shrink(options):
    from ..places import EVERY_PLACE
    from .checking import failure, shrink

    for seed in options.seeds:
        program = generate(seed)
        place = next(
            (EVERY_PLACE[name] for name in options.on if failure(program, EVERY_PLACE[name], options.build)), None
        )
        if place is None:
            print(f"# Seed {seed} is right.")
            continue
        program = shrink(program, place, options.build)
        print(f"# Seed {seed} on {place.name}: {': '.join(failure(program, place, options.build))}")
        _show(program.on(place.target))


def _show(program):
    tensors = ", ".join(f"{t.name} {t.shape}" + f" at offset {t.offset}" * bool(t.offset) for t in program.tensors)
    indices = "".join(f"# {t.name} holds {list(t.values)}\n" for t in program.tensors if t.values)
    print(f"{program.source()}# Called with {tensors}, count {program.count}\n{indices}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [
        "cpu",
        *(prefix + arch for prefix in ("", "gpu_") for arch in ("sm_80", "sm_90a", "gfx942")),
        *("gpu_cutedsl", "sm_75", "sm_86", "sm_89", "sm_100", "sm_120", "gpu_sm_75"),
    ]
    parser.add_argument("seeds", type=_seeds, help="such as 17, 0:500 or 3,9,20:30")
    parser.add_argument("--on", type=lambda text: text.split(","), default=names[:4], help=f"any of {','.join(names)}")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use")
    parser.add_argument("--build", action="store_true", help="also build the binaries of simulated targets")
    parser.add_argument("--show", action="store_true", help="print the kernels")
    parser.add_argument("--shrink", action="store_true", help="print the smallest kernels that fail in the same way")
    parser.add_argument("--theme", help="only the seeds with this theme, which a failure's line gives in brackets")
    options = parser.parse_args()
    if unknown := set(options.on) - set(names):
        parser.error(f"--on takes {', '.join(names)}, not {', '.join(unknown)}")
    if options.theme:
        options.seeds = [seed for seed in options.seeds if generate(seed).theme == options.theme]
    os.environ.update(TILELANG_DISABLE_CACHE="1", OMP_NUM_THREADS="1")
    if options.show:
        for seed in options.seeds:
            _show(generate(seed).on(options.on[0].removeprefix("gpu_")))
        return 0
    if options.shrink:
        return _shrink(options)
    return 0 if Batch(options.seeds, options.on, options.jobs, options.build).run() else 1


if __name__ == "__main__":
    sys.exit(main())
