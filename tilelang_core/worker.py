"""Trial runs in a worker process, for tools that run kernels which may fault or hang."""

from .runtime.trials.worker import Fault, Hang, WorkerUnavailable, can_try, stop, trial, uses_addresses, warm

__all__ = ["Fault", "Hang", "WorkerUnavailable", "can_try", "stop", "trial", "uses_addresses", "warm"]
