"""What one thread does, alone or with its warp. A mask has a bit for each lane that takes part; -1 is all."""

from typing import Literal

from ..registry import Effect, Kind, define

Combiner = Literal["sum", "max", "min", "bitand", "bitor", "bitxor"]
ORDER = (Literal["relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst"], "relaxed")  #: As in C++.
_EXCHANGE = Effect.CROSS_LANE | Effect.VARIES
_UPDATE = Effect.ATOMIC | Effect.VARIES | Effect.OBSERVABLE

SHUFFLE = define(
    "shuffle", Kind.THREAD, "value lane width mask", "Another lane's value.",
    _EXCHANGE, mode=Literal["idx", "xor", "up", "down"],
)  # fmt: skip
VOTE = define(
    "vote", Kind.THREAD, "predicate mask", '`mode` "any" or "all" gives a bool, "ballot" a uint64.',
    _EXCHANGE, mode=Literal["any", "all", "ballot"],
)  # fmt: skip
MATCH = define(
    "match", Kind.THREAD, "value mask", '`mode` "any": the lanes with this value; "all": the mask if all agree.',
    _EXCHANGE, mode=Literal["any", "all"],
)  # fmt: skip
ACTIVE_MASK = define(
    "active_mask", Kind.THREAD, "", "The lanes that are running this statement, as a uint64.", Effect.VARIES
)
WARP_REDUCE = define(
    "warp_reduce", Kind.THREAD, "value", "The `combiner` over each run of 32 lanes, in all of them.",
    _EXCHANGE, combiner=Combiner,
)  # fmt: skip
ATOMIC = define(
    "atomic", Kind.THREAD, "element:rw value", 'Applies a `combiner` or "exchange" in `order`; gives the old value.',
    lambda atomic: _UPDATE if atomic.order == "relaxed" else _UPDATE | Effect.PUBLISHES,
    combiner=Combiner | Literal["exchange"], order=ORDER,
)  # fmt: skip
ATOMIC_LOAD = define(
    "atomic_load", Kind.THREAD, "element:r", "Loads in this `order`.",
    Effect.ATOMIC | Effect.VARIES | Effect.WAITS_FOR_BLOCKS, order=ORDER,
)  # fmt: skip
ATOMIC_STORE = define(
    "atomic_store", Kind.THREAD, "element:w value", "Stores in this `order`.",
    _UPDATE | Effect.SIGNALS | Effect.PUBLISHES, order=ORDER,
)  # fmt: skip
ATOMIC_VECTOR = define(
    "atomic_vector", Kind.THREAD, "dst:rw src:r", "Adds an aligned run of 2, 4 or 8 registers, relaxed.",
    _UPDATE, lowered=True,
)  # fmt: skip
MOVE = define(
    "move", Kind.THREAD, "dst:w src:r", "Copies 1 to 16 bytes of one dtype, aligned to their size, in one access.",
    Effect.NONE,
)  # fmt: skip
CONVERT_PAIR = define(
    "convert_pair", Kind.THREAD, "dst:w a b", "Casts two float32 values into an aligned local pair.",
    Effect.NONE, lowered=True,
)  # fmt: skip
THREAD_RETURN = define(
    "thread_return", Kind.THREAD, "", "Ends the thread. Block barriers no longer wait for it.", Effect.EXITS
)
PRINT = define(
    "print", Kind.THREAD, "*values", "Prints one line: the `pieces` of text, with a value between each two.",
    Effect.OBSERVABLE, pieces=tuple[str, ...],
)  # fmt: skip
DEVICE_ASSERT = define(
    "device_assert", Kind.THREAD, "condition",
    "Aborts the launch with a `message` if this is false. It is `automatic` if the compiler added it.",
    Effect.NONE, message=(str, ""), automatic=bool,
)  # fmt: skip
CALL_EXTERN = define(
    "call_extern", Kind.THREAD, "*values", "Calls the C `function` that the kernel's prelude defines.",
    Effect.EXTERNAL | Effect.VARIES | Effect.OBSERVABLE, function=str,
)  # fmt: skip
