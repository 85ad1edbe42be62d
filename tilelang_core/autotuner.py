"""Autotuning, under the name by which kernel scripts import it."""

from .runtime.autotune import AutoTuner, AutotuneResult, autotune, get_autotune_inputs, set_autotune_inputs
from .runtime.autotune_loop import Attempt, Outcome, SearchLoop
from .runtime.autotune_store import Winner
from .runtime.autotune_trials import compile_all

__all__ = ["AutoTuner", "AutotuneResult", "Outcome", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
__all__ += ["Attempt", "SearchLoop", "Winner", "compile_all"]  # For tools that run a search of their own.
