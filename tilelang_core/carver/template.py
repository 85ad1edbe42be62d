"""Templates for recommending tiles, which we do not have."""

from ._absent import absent

MatmulTemplate = absent("carver's MatmulTemplate")
