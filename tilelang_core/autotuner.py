"""Autotuning, under the name by which kernel scripts import it."""

from .runtime.tuning.autotune import AutoTuner, AutotuneResult, autotune, get_autotune_inputs, set_autotune_inputs
from .runtime.tuning.loop import Attempt, Outcome, SearchLoop
from .runtime.tuning.steps import compile_all
from .runtime.tuning.store import Winner

__all__ = ["AutoTuner", "AutotuneResult", "Outcome", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
__all__ += ["Attempt", "SearchLoop", "Winner", "compile_all"]  # For tools that run a search of their own.
