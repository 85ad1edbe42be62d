"""Autotuning, under the name by which kernel scripts import it."""

from .runtime.autotune import AutoTuner, AutotuneResult, Outcome, autotune, get_autotune_inputs, set_autotune_inputs
from .runtime.autotune_store import Winner, recall, remember, search_key
from .runtime.autotune_trials import compile_all

__all__ = ["AutoTuner", "AutotuneResult", "Outcome", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
__all__ += ["Winner", "compile_all", "recall", "remember", "search_key"]  # For tools that run a search of their own.
