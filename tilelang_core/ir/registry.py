"""How an operation is declared, built and recognised. The operations themselves are in `ops`."""

from __future__ import annotations

import enum
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm

from . import build
from . import nodes as n
from .attributes import Attributes, no_attribute
from .memo import by_node
from .options import AllocationOptions, FunctionOptions, LoopOptions


class Kind(enum.Enum):
    PURE = "a value that depends only on its operands"
    THREAD = "done by each thread that reaches it, alone or with its warp"
    SYNC = "orders or waits for other threads or asynchronous work"
    TILE = "done once by all the threads of the enclosing group together"
    DECLARATION = "says something about the program and does nothing"


class Effect(enum.Flag):
    """What an operation does beside reading and writing its operands. Passes ask for these, never for names."""

    NONE = 0
    UNKNOWN = enum.auto()  #: It declares nothing, so it may have every effect and surely has none.

    # Values
    VARIES = enum.auto()  #: Its value may differ between threads that give it the same operands.
    CROSS_LANE = enum.auto()  #: The lanes of a warp do it together, and exchange values.
    ATOMIC = enum.auto()  #: It is one thread's atomic access of memory.
    EXTERNAL = enum.auto()  #: It runs the user's C code.
    OBSERVABLE = enum.auto()  #: Doing it twice shows outside the thread.
    EXITS = enum.auto()  #: It ends the thread.

    # Order between threads
    WARP_BARRIER = enum.auto()
    GROUP_BARRIER = enum.auto()  #: A barrier for as many threads as the program says.
    BLOCK_BARRIER = enum.auto()  #: A barrier for at least all the threads of the enclosing group.
    CLUSTER_BARRIER = enum.auto()  #: A barrier for the cluster, or one half of that.
    SIGNALS = enum.auto()  #: Though it is no barrier, another thread of the block may go on because of it.
    WAITS_FOR_GROUP = enum.auto()  #: It may wait for a group of threads that runs other code.
    WAITS_FOR_BLOCKS = enum.auto()  #: It may wait for any other block, alone or in a loop.
    ORDERS_LAUNCHES = enum.auto()  #: The launch before this one may be writing until then, or the next may start.
    PUBLISHES = enum.auto()  #: After it, other blocks or launches may count on this one's global stores.
    COUNTS_THREADS = enum.auto()  #: It counts on the block's threads being those that the program launched.
    FENCES = enum.auto()  #: It orders this thread's accesses of memory, and waits for nobody.

    # Asynchronous work. It is started, closed into a group by a commit, and complete once that group is awaited.
    STARTS_COPY = enum.auto()  #: A thread's own copy to shared memory.
    COMMITS_COPIES = enum.auto()
    AWAITS_COPIES = enum.auto()
    ARRIVES_AFTER_COPIES = enum.auto()  #: Its barrier gets an arrival once they have landed.
    STARTS_BULK_COPY = enum.auto()  #: A copy by the copy engine. A load completes on its barrier instead.
    COMMITS_BULK_COPIES = enum.auto()
    AWAITS_BULK_COPIES = enum.auto()
    FENCES_GEMMS = enum.auto()  #: It orders accesses of registers before the GEMMs that start after it.
    STARTS_GEMM = enum.auto()
    COMMITS_GEMMS = enum.auto()
    AWAITS_GEMMS = enum.auto()
    #: An engine accesses its memory, so a fence must come between that and a thread's access.
    ASYNC_PROXY = enum.auto()
    #: It finds the elements of its shared tiles by address, perhaps much later, so they must stay where they lie.
    BY_ADDRESS = enum.auto()


@dataclass(frozen=True, eq=False)
class Op:
    """An operation registered with TVM. `define` describes the fields."""

    name: str
    kind: Kind
    operands: tuple[str, ...]
    doc: str
    attributes: type[Attributes]
    effects: Effect | Callable[[Any], Effect]
    needs: str | None
    optional: bool
    lowered: bool

    def __call__(self, *operands: Any, dtype: str = "void", **attributes: Any) -> n.Call:
        """The call as an expression of type `dtype`."""
        held = self.attributes(**attributes).stored() or None
        return n.Call(f"tl.{self.name}", [build.expr(operand) for operand in operands], held, ret_ty=dtype)

    def stmt(self, *operands: Any, **attributes: Any) -> n.Stmt:
        return build.evaluate(self(*operands, **attributes))

    def effect(self, position: int) -> str:
        """What happens to a region at this position: "r", "w", "rw" or nothing."""
        marked = self.operands[min(position, len(self.operands) - 1)].partition(":")[2]
        return marked or ("rw" if self.effects is _UNDECLARED else "")


REGISTRY: dict[str, Op] = {}
OPERATIONS = REGISTRY.values()
_ATTRIBUTES: set[str] = set()  # Of all operations.
_UNDECLARED = ~Effect.NONE
_OPAQUE = 3  # TVM's CallEffectKind for a call that it must not move or drop.


def define(
    name: str,
    kind: Kind,
    operands: str,
    doc: str,
    effects: Effect | Callable[[Any], Effect] = _UNDECLARED,
    /,
    *,
    needs: str | None = None,
    optional: bool = False,
    lowered: bool = False,
    **attributes: Any,
) -> Op:
    """Declare an operation.

    `operands` names the arguments. A region is marked `:r`, `:w` or `:rw` by what happens to it, `?` marks one that
    may be left out, and `*` one that repeats. Symbolic values are always operands; attributes are constants.

    `effects` may be a function of a call's attributes. Without it the operation may do anything, and every pass keeps
    clear of it, unless its kind says that it does nothing. It `needs` a feature of the target; if it is `optional`, a
    target without that feature leaves it out. A `lowered` one is only in a thread's program, never in a block's.

    Each other keyword declares an attribute, as `(type, default)` or as a type. A `bool` is False unless it is given,
    a type that allows None is None, and any other must be given.
    """
    if effects is _UNDECLARED and kind in (Kind.PURE, Kind.DECLARATION):
        effects = Effect.NONE
    fields: dict[str, Any] = {"__annotations__": {}}
    for key, declared in attributes.items():
        if type(declared) is tuple:
            declared, fields[key] = declared
        elif declared is bool or types.NoneType in typing.get_args(declared):
            fields[key] = False if declared is bool else None
        fields["__annotations__"][key] = declared
    _ATTRIBUTES.update(attributes)
    tvm.ir.register_op_attr(f"tl.{name}", "TCallEffectKind", _OPAQUE)
    tvm.ir.register_op_attr(f"tl.{name}", "TScriptPrinterName", name)
    record = type(name, (Attributes,), fields)
    op = REGISTRY[f"tl.{name}"] = Op(
        name, kind, tuple(operands.split()), doc, record, effects, needs, optional, lowered
    )
    return op


def op_of(node: Any) -> Op | None:
    """The operation of a call, or of the statement that evaluates one."""
    if type(node) is n.Evaluate:
        node = node.value
    return _called(node) if type(node) is n.Call else None


@by_node
def _called(call: n.Call) -> Op:
    return REGISTRY[call.op.name]


def kind_of(node: Any) -> Kind | None:
    """The kind of a call's operation, or None for any other node."""
    op = op_of(node)
    return op.kind if op else None


def operands(node: Any) -> list[Any]:
    """The values that an expression is computed from. An index is not among them."""
    kind = type(node)
    if kind in n.BINARY:
        return [node.a, node.b]
    if kind is n.Cast:
        return [node.value]
    if kind in (n.Not, n.BitwiseNot):
        return [node.a]
    if kind is n.Select:
        return [node.condition, node.true_value, node.false_value]
    return list(node.args) if kind is n.Call else []


@by_node
def args(node: Any) -> list[Any]:
    """The operands of a call, or of the statement that evaluates one."""
    return list((node.value if type(node) is n.Evaluate else node).args)


@by_node
def attrs(node: Any) -> Any:
    """The `Attributes` of a call (or of the statement that evaluates it), function, loop or allocation."""
    if type(node) is n.Evaluate:
        node = node.value
    if type(node) is n.Call:
        return _called(node).attributes.from_stored(node.attrs)
    if type(node) is n.PrimFunc:
        return FunctionOptions.from_stored(node.attrs)
    return (LoopOptions if type(node) is n.For else AllocationOptions).from_stored(node.annotations)


def any_attr(node: Any, name: str) -> Any:
    """An attribute of a call of any operation: None unless the node is a call that was given it."""
    if name not in _ATTRIBUTES:
        raise AttributeError(no_attribute("the IR", name, sorted(_ATTRIBUTES)))
    return attrs(node).given.get(name) if op_of(node) else None


def effects_of(node: Any) -> Effect:
    """The effects of a call, or of the statement that evaluates one, without those of its operands."""
    op = op_of(node)
    if op is None:
        return Effect.NONE
    return op.effects if isinstance(op.effects, Effect) else op.effects(attrs(node))


def may(node: Any, effects: Effect) -> bool:
    """Whether a call may have one of these effects. Ask this where the effect would make a change unsafe."""
    return bool(effects_of(node)._value_ & effects._value_)


def does(node: Any, effects: Effect) -> bool:
    """Whether a call declares one of these effects. Ask this where the pass relies on the effect."""
    return may(node, effects) and effects_of(node) is not _UNDECLARED
