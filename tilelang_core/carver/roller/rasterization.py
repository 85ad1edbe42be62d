"""Block orders of recommended tiles, which we do not have."""

from .._absent import absent

NoRasterization = absent("carver's NoRasterization")
