"""A compiled kernel as plain data: how to bind its arguments, what the host does, and the binary.

A `place` is a position in the signature's `places`. Plans name lines only in this way, so a cached plan stays right
when its kernel moves to other lines.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import struct
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import scalars
from ...errors import TileError
from ...passes.traits import Traits
from . import expressions
from .expressions import Expression

FORMAT = 1
MULTIPROCESSORS = "_multiprocessors"
#: From here on a size is wide. The margin keeps a size that is rounded up to whole tiles within 32 bits.
WIDE = 2**31 - 2**16


@dataclass(frozen=True)
class KernelParam:
    """One parameter of a kernel."""

    name: str
    kind: str  #: "tensor", "scalar" or "pointer"
    dtype: str
    size_expressions: list[Expression] = dataclasses.field(default_factory=list, repr=False)
    #: None for a contiguous tensor.
    stride_expressions: list[Expression] | None = dataclasses.field(default=None, repr=False)
    read: bool = False
    written: bool = False
    is_output: bool = False  #: The call allocates it and returns it.

    @property
    def is_tensor(self) -> bool:
        return self.kind == "tensor"

    @property
    def is_used(self) -> bool:
        return self.read or self.written

    @property
    def shape(self) -> list[int | str]:
        """The declared shape. A size that is known only at run time is given as text."""
        return [size if isinstance(size, int) else expressions.describe(size) for size in self.size_expressions]

    @functools.cached_property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, scalars.torch_name(self.dtype))

    @property
    def accepted_dtypes(self) -> tuple[torch.dtype, ...]:
        """The tensors that can stand for its elements. Bytes serve for packed types and for masks."""
        own = self.torch_dtype
        if scalars.bits(self.dtype) == 4 or self.dtype == "bool":
            return own, torch.int8, torch.uint8
        return (own, torch.bool) if self.dtype in ("int8", "uint8") and not self.written else (own,)

    @functools.cached_property
    def packing(self) -> int:
        """How many elements one element of the torch tensor holds."""
        return 2 if self.is_tensor and scalars.bits(self.dtype) == 4 else 1

    def shape_for(self, sizes: Mapping[str, Any]) -> tuple[int, ...]:
        """The shape of a torch tensor for this parameter, given the run-time sizes."""
        shape = [int(expressions.evaluate(size, sizes)) for size in self.size_expressions]
        return (*shape[:-1], -(-shape[-1] // self.packing)) if shape else ()

    def strides_for(self, sizes: Mapping[str, Any]) -> tuple[int, ...] | None:
        """The strides of a torch tensor for this parameter, or None if it is contiguous."""
        if self.stride_expressions is None:
            return None
        *outer, inner = (int(expressions.evaluate(stride, sizes)) for stride in self.stride_expressions)
        return (*(stride // self.packing for stride in outer), inner)


@dataclass(frozen=True)
class Signature:
    """What a call must supply. It comes from the program as it was written, so all variants share it."""

    name: str
    params: list[KernelParam]
    outputs: list[int]  #: Positions in `params`, in the order in which they are returned.
    sizes: dict[str, str]  #: The dtype of each run-time size.
    needed: list[str]  #: The sizes without which the kernel cannot run.
    multiples: dict[str, int]  #: What sizes should be multiples of, for rows to start on 16 bytes.
    extents: list[Expression]  #: The run-time element counts of global buffers that are not parameters.
    facts: list[tuple[Expression, str, int]]  #: Assumptions about the arguments: condition, its text, place.
    places: list[tuple[str | None, int | None]]
    #: The parameters that count as written because their address is taken, though the kernel only reads through it.
    unchanged: Sequence[str] = ()

    @functools.cached_property
    def inputs(self) -> list[KernelParam]:
        return [param for param in self.params if not param.is_output]

    @functools.cached_property
    def returned(self) -> list[KernelParam]:
        return [self.params[position] for position in self.outputs]

    @functools.cached_property
    def modified(self) -> list[str]:
        """The parameters whose memory a call changes, outputs included."""
        return [param.name for param in self.params if param.written and param.name not in self.unchanged]

    @functools.cached_property
    def names(self) -> list[str]:
        """Everything that a bound call has a value for."""
        return [*(param.name for param in self.params), *self.sizes]

    def error(self, place: int, message: str, fix: str | None = None) -> TileError:
        return TileError(message, *self.places[place], fix=fix)


@dataclass(frozen=True)
class Launch:
    """One device function and what its launch needs."""

    symbol: str
    arguments: list[tuple[str, str, str]]  #: The host's name for each, its kind, and its dtype.
    threads: int
    shared_bytes: int
    cluster: list[int]
    cooperative: bool
    dependent: bool
    prints: bool
    asserts: list[tuple[str, int]]  #: The message and place of each `device_assert`.
    place: int


@dataclass(frozen=True)
class Plan:
    """What the host does in one variant.

    A statement is a list that starts with its kind and its place:

        ["bind", place, name, value]
        ["alias", place, name, other]                   another name for a buffer's address
        ["scratch", place, name, elements, dtype]
        ["tensor_map", place, name, buffer, dtype, sizes then strides, box, swizzle]
                                                        for im2col, the window's two corners and its stride follow
        ["check", place, condition, message]
        ["if", place, condition, statements, statements]
        ["for", place, name, extent, statements]
        ["launch", place, position in `launches`, grid]
    """

    statements: list[list[Any]]
    launches: list[Launch]
    lines: list[int]  #: The place of each line of the device source.

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Plan:
        return Plan(data["statements"], [Launch(**launch) for launch in data["launches"]], data["lines"])


def tensor_map_type(dtype: str) -> str:
    """CUDA's name for the elements of a tensor map."""
    is_known = dtype in ("float16", "bfloat16", "float32", "float64", "int32", "int64")
    return f"CU_TENSOR_MAP_DATA_TYPE_{dtype.upper() if is_known else f'UINT{scalars.bits(dtype)}'}"


@dataclass(frozen=True)
class Program:
    """One variant of a kernel, ready to be stored, sent elsewhere, and run by an `Executable`."""

    kind: str  #: Of its target.
    arch: str
    signature: Signature
    traits: Traits
    plan: Plan
    binary: bytes = dataclasses.field(repr=False)
    #: For the CPU: the compiler and the instructions that it was built for. If it is empty, nothing checks them.
    processor: str = ""

    def to_json(self) -> dict[str, Any]:
        """All but the binary."""
        signature, plan = dataclasses.asdict(self.signature), dataclasses.asdict(self.plan)
        target = {"kind": self.kind, "arch": self.arch, "processor": self.processor}
        return {"format": FORMAT, "traits": self.traits.to_json(), **target, "signature": signature, "plan": plan}

    @staticmethod
    def from_json(data: Mapping[str, Any], binary: bytes) -> Program:
        """Raises `ValueError`, `KeyError` or `TypeError` for data of another shape."""
        if data["format"] != FORMAT:
            raise TileError(
                f"this compiled kernel has format {data['format']}, and this version reads format {FORMAT}",
                fix="compile it again",
            )
        params = [KernelParam(**param) for param in data["signature"]["params"]]
        signature, plan = Signature(**{**data["signature"], "params": params}), Plan.from_json(data["plan"])
        misaligned, ragged, aliased, wide = data["traits"]
        traits = Traits(frozenset(misaligned), frozenset(ragged), aliased, wide)
        program = Program(data["kind"], data["arch"], signature, traits, plan, binary, data.get("processor", ""))
        _check_type(program, Program)
        return program

    def to_bytes(self) -> bytes:
        return pack(self.to_json(), self.binary)

    @staticmethod
    def from_bytes(data: bytes) -> Program:
        try:
            return Program.from_json(*unpack(data))
        except (ValueError, KeyError, TypeError) as error:
            raise TileError(f"these bytes are not a whole compiled kernel ({error})") from None


_fields = functools.cache(typing.get_type_hints)


def _check_type(value: Any, kind: Any) -> None:
    """Hold stored data to its annotations. Launchers are generated from it, so text must never pass for a number."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (value is None and type(None) in parts):
        return
    if origin is types.UnionType:
        return _check_type(value, parts[0])
    if not isinstance(value, (list, tuple) if origin in (list, tuple, Sequence) else origin or kind):
        raise TypeError(f"{value!r:.40} stands where {kind} should")
    if origin is None:
        inside = [(getattr(value, name), each) for name, each in _fields(kind).items()]
    elif origin is tuple:
        inside = list(zip(value, parts, strict=True))
    else:
        inside = [(each, parts[-1]) for each in (value.values() if isinstance(value, dict) else value)]
    for pair in inside:
        _check_type(*pair)


_LENGTHS = struct.Struct("<QQ")


def pack(header: Any, payload: bytes) -> bytes:
    """JSON and bytes as one string of bytes."""
    text = json.dumps(header, separators=(",", ":")).encode()
    return _LENGTHS.pack(len(text), len(payload)) + text + payload


def unpack(data: bytes) -> tuple[Any, bytes]:
    """The inverse of `pack`. Raises `ValueError` on anything else."""
    start = _LENGTHS.size
    lengths = _LENGTHS.unpack_from(data) if len(data) >= start else (0, 0)
    if start + sum(lengths) != len(data):
        raise ValueError("the length is wrong")
    return json.loads(data[start : start + lengths[0]]), data[start + lengths[0] :]
