"""The dtypes of the language, under their other name."""

import sys

from .language import dtypes

sys.modules[__name__] = dtypes
