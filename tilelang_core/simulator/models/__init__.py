"""What each family of instructions does, from the vendors' manuals and not from the compiler.

Every module here is imported, and registers itself: its operations with `@handles`, what must be known of them before a
launch with `@surveys`, and a memory of its own with `@allocates`. Its hardware's state lives in `ThreadBlock.state`.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
