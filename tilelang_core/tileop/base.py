"""Another home of `T.GemmWarpPolicy`."""

from ..language import GemmWarpPolicy

__all__ = ["GemmWarpPolicy"]
