"""Questions about targets, under the module path that scripts know."""

from . import target

__all__ = ["target"]
