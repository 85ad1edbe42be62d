"""The language, under the name of upstream's dialect for CUDA."""

import sys

from .. import language

sys.modules[__name__] = language
