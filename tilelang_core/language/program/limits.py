"""The limits of a program, well above real use. Past one, tracing stops at once."""

STATEMENTS = 20_000  #: Statements of the traced program, with macros and compile-time loops expanded.
STEPS = 200_000  #: Python statements run while tracing.
NESTING = 48  #: Device loops and branches inside one another.
MACRO_DEPTH = 64
EXPRESSION_DEPTH = 200
EXPRESSION_SIZE = 20_000
RANK = 16
TILE_ELEMENTS = 2**20  #: Elements of one on-chip buffer.
THREADS = 1024
BLOCKS = 2**31 - 1  #: Along one axis. GPUs allow fewer along y and z, which the launch checks.
