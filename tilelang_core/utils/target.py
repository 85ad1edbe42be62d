"""The earlier home of the questions about targets."""

from ..backend.target import determine_target
from ..cuda.target import target_is_cuda, target_is_hopper

__all__ = ["determine_target", "target_is_cuda", "target_is_hopper"]
