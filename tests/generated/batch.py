"""Checks many seeds in worker processes, any of which a kernel may hang or kill, and keeps the score."""

import collections
import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import signal
import time
from dataclasses import dataclass

import torch

from .moves import generate

_SECONDS_PER_SEED = 300
_SEEDS_PER_WORKER = 2000  # LLVM keeps some memory for each kernel.
_SECONDS_BETWEEN_REPORTS = 60


def _work(connection, names, build):
    """Answer each seed with its theme, and for each place its failure or None, and the CPU seconds."""
    from ..places import EVERY_PLACE
    from .checking import failure

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # One collection after each seed costs far less than the automatic ones.
    for done in range(_SEEDS_PER_WORKER):
        seed, start, results = connection.recv(), time.process_time(), {}
        program = generate(seed)
        for name in names:
            found = failure(program, EVERY_PLACE[name], build)
            results[name], start = (found, time.process_time() - start), time.process_time()
        # A fault on a GPU spoils the process's context.
        spoilt = any(found and EVERY_PLACE[name].device == "cuda" for name, (found, _) in results.items())
        connection.send((results, spoilt or done == _SEEDS_PER_WORKER - 1))
        gc.collect()
        gc.freeze()


@dataclass
class _Worker:
    process: multiprocessing.Process
    seed: int
    deadline: float


class Batch:
    def __init__(self, seeds, names, jobs, build):
        self.names, self.jobs, self.build = names, jobs, build
        self.total, self.waiting = len(seeds), collections.deque(seeds)
        self.workers = {}  #: By the connection to each.
        self.checked, self.right = 0, 0
        self.failures = collections.defaultdict(list)  #: The seeds, by place, theme and kind.
        self.seconds = collections.Counter()

    def run(self):
        """Whether all were right. An interrupt or SIGTERM ends it early, with the score so far."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        reported = time.monotonic()
        with contextlib.suppress(KeyboardInterrupt):
            while self.waiting or self.workers:
                self._step()
                if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    print(self._score(), flush=True)
        self._summarise()
        for connection in list(self.workers):
            self._retire(connection)
        return self.right == self.total

    def _step(self):
        while self.waiting and len(self.workers) < self.jobs:
            ours, theirs = multiprocessing.Pipe()
            # A fork could not start CUDA, which even a simulated place asks about the card.
            context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
            process = context.Process(target=_work, args=(theirs, self.names, self.build), daemon=True)
            process.start()
            theirs.close()
            self._assign(ours, process)
        ready = multiprocessing.connection.wait(list(self.workers), timeout=5)
        for connection, worker in list(self.workers.items()):
            if connection in ready or time.monotonic() > worker.deadline:
                results, is_last = self._answer(connection)
                self._record(worker.seed, results)
                if is_last or not self.waiting:
                    self._retire(connection)
                else:
                    self._assign(connection, worker.process)

    def _assign(self, connection, process):
        self.workers[connection] = _Worker(process, self.waiting.popleft(), time.monotonic() + _SECONDS_PER_SEED)
        connection.send(self.workers[connection].seed)

    def _answer(self, connection):
        with contextlib.suppress(EOFError, ConnectionError):
            if connection.poll():
                return connection.recv()
        return dict.fromkeys(self.names, (("Crash", "the process hung or died, here or in another place"), 0)), True

    def _retire(self, connection):
        process = self.workers.pop(connection).process
        process.kill()
        process.join()
        connection.close()

    def _record(self, seed, results):
        self.checked += 1
        self.right += not any(found for found, _ in results.values())
        for name, (found, seconds) in results.items():
            self.seconds[name] += seconds
            if found:
                theme = generate(seed).theme
                print(f"seed {seed} ({theme}) on {name}: {found[0]}: {found[1]}", flush=True)
                self.failures[name, theme, found[0]].append(seed)

    def _score(self):
        score = f"{self.right} of {self.checked} seeds are right in every place"
        unchecked = [*(worker.seed for worker in self.workers.values()), *self.waiting]
        return f"{score}; {len(unchecked)} are left, from seed {min(unchecked)}" if unchecked else score

    def _summarise(self):
        for (name, theme, kind), seeds in sorted(self.failures.items()):
            print(f"{name}, {theme}, {kind}: {','.join(map(str, sorted(seeds)))}")
        for name in self.names:
            wrong = sum(len(seeds) for key, seeds in self.failures.items() if key[0] == name)
            each = self.seconds[name] / max(self.checked, 1)
            print(f"{name}: {self.checked - wrong} of {self.checked} kernels are right, at {each:.3f} CPU seconds each")
        print(self._score(), flush=True)
