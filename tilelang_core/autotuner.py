"""Autotuning, under the name by which kernel scripts import it."""

from .runtime.autotune import AutoTuner, AutotuneResult, Outcome, autotune, get_autotune_inputs, set_autotune_inputs

__all__ = ["AutoTuner", "AutotuneResult", "Outcome", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
