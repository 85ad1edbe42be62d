"""Device queries, under the module paths that scripts know. There are no tile recommendations: use `autotune`."""

from . import arch

__all__ = ["arch"]
