"""`tilelang_core.checking`: the check and the input generator, for tools that run kernels themselves."""

from ..launch.tensors import as_real, assign, copied, is_shared, memory_of, poison
from .calling import bytes_made, inputs_of, wide_products
from .compare import Check
from .composite import Composite, DataFlow
from .coverage import never_written
from .peeking import peek
from .portability import refusal_on_gpu
from .reference import Reference
from .shortening import shortened
from .supply import domain_of, generate, only_written, prepare
from .swaps import exposing_swaps
from .tolerance import Limits

__all__ = [
    "Check", "Composite", "DataFlow", "Limits", "Reference", "as_real", "assign", "bytes_made", "copied", "domain_of",
    "exposing_swaps", "generate", "inputs_of", "is_shared", "memory_of", "never_written", "only_written", "peek",
    "poison", "prepare", "refusal_on_gpu", "shortened", "wide_products",
]  # fmt: skip
