"""The check that `%%tile`, `autotune` and `assert_allclose` make, for tools that run kernels themselves."""

from .runtime.checking.calling import bytes_made, inputs_of, wide_products
from .runtime.checking.compare import Check
from .runtime.checking.coverage import never_written
from .runtime.checking.reference import Reference
from .runtime.checking.shortening import shortened
from .runtime.checking.supply import domain_of, generate, only_written, prepare
from .runtime.checking.tolerance import Limits
from .runtime.launch.tensors import assign, copied, poison

__all__ = [
    "Check", "Limits", "Reference", "assign", "bytes_made", "copied", "domain_of", "generate", "inputs_of",
    "never_written", "only_written", "poison", "prepare", "shortened", "wide_products",
]  # fmt: skip
