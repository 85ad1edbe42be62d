"""Check random kernels against a NumPy model.

python -m tests.generated 0:2000 --on cpu,sm_80,sm_90a --jobs 8
python -m tests.generated 0:200 --on gpu_sm_80,gpu_sm_90a
python -m tests.generated 17 --show
python -m tests.generated 17 --on sm_90a --shrink
"""

import argparse
import collections
import faulthandler
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from .moves import generate

_SECONDS_PER_KERNEL = 120


def _seeds(text):
    seeds = []
    for part in text.split(","):
        first, _, stop = part.partition(":")
        seeds += range(int(first), int(stop or int(first) + 1))
    return seeds


def _work(options):
    """Check the cases on standard input, and print a line for each. A hang ends the process."""
    from ..places import PLACES
    from .checking import failure

    program = None
    for seed, name in json.load(sys.stdin):
        faulthandler.dump_traceback_later(_SECONDS_PER_KERNEL, exit=True)
        program = program if program and program.seed == seed else generate(seed)
        found = failure(program, PLACES[name], options.build)
        print(f"result {json.dumps(found)}", flush=True)
        if found and PLACES[name].device == "cuda" and not found[0].startswith("Mismatch"):
            return  # A fault on a GPU spoils the process's context.


def _supervise(cases, options, cache):
    """The failures among these cases. They run in a child process, which is replaced if a kernel kills it."""
    command = [sys.executable, "-m", __package__, "0", "--worker", *["--build"] * options.build]
    environment = {**os.environ, "TILELANG_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    waiting, failures = collections.deque(cases), []

    def record(found):
        seed, name = waiting.popleft()
        if found:
            print(f"seed {seed} on {name}: {found[0]}: {found[1]}", flush=True)
            failures.append((seed, name, found[0]))

    while waiting:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as child:
            with child.stdin:
                json.dump(list(waiting), child.stdin)
            for line in child.stdout:
                if line.startswith("result "):
                    record(json.loads(line.removeprefix("result ")))
        if child.returncode and waiting:
            record(("Crash", f"the process hung or died, with status {child.returncode}"))
    return failures


def _batch(options):
    shares = [
        [(seed, name) for seed in options.seeds[job :: options.jobs] for name in options.on]
        for job in range(options.jobs)
    ]
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.jobs) as pool:
        failures = sum(pool.map(lambda cases: _supervise(cases, options, cache), shares), [])
    kinds = collections.defaultdict(list)
    for seed, name, kind in sorted(failures):
        kinds[name, kind].append(seed)
    for (name, kind), seeds in sorted(kinds.items()):
        print(f"{name}, {kind}: {','.join(map(str, seeds))}")
    for name in options.on:
        wrong = sum(failed[1] == name for failed in failures)
        print(f"{name}: {len(options.seeds) - wrong} of {len(options.seeds)} kernels are right")
    return 1 if failures else 0


def _shrink(options):
    from ..places import PLACES
    from .checking import failure, shrink

    for seed in options.seeds:
        program = generate(seed)
        place = next((PLACES[name] for name in options.on if failure(program, PLACES[name], options.build)), None)
        if place is None:
            print(f"# Seed {seed} is right.")
            continue
        program = shrink(program, place, options.build)
        print(f"# Seed {seed} on {place.name}: {': '.join(failure(program, place, options.build))}")
        _show(program)


def _show(program):
    tensors = ", ".join(f"{t.name} {t.shape}" + f" at offset {t.offset}" * bool(t.offset) for t in program.tensors)
    print(f"{program.source()}# Called with {tensors}, count {program.count}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [
        "cpu",
        *(prefix + arch for prefix in ("", "gpu_") for arch in ("sm_80", "sm_90a", "gfx942")),
        "gpu_cutedsl",
    ]
    parser.add_argument("seeds", type=_seeds, help="such as 17, 0:500 or 3,9,20:30")
    parser.add_argument("--on", type=lambda text: text.split(","), default=names[:4], help=f"any of {','.join(names)}")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use")
    parser.add_argument("--build", action="store_true", help="also build the binaries of simulated targets")
    parser.add_argument("--show", action="store_true", help="print the kernels")
    parser.add_argument("--shrink", action="store_true", help="print the smallest kernels that fail in the same way")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.on) - set(names):
        parser.error(f"--on takes {', '.join(names)}, not {', '.join(unknown)}")
    if options.show:
        for seed in options.seeds:
            _show(generate(seed))
        return 0
    return (_work if options.worker else _shrink if options.shrink else _batch)(options)


if __name__ == "__main__":
    sys.exit(main())
