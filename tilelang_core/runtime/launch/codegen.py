"""Python functions generated from a plan, since interpreting it would cost several times the launch itself."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ... import scalars
from . import binding, expressions, grids
from .binding import SizeSlot
from .devices import Device, Module
from .expressions import Expression
from .plan import MULTIPROCESSORS, WIDE, KernelParam, Plan, Signature, Traits
from .tensors import span_of
from .writes import increment_versions, note_writes

Call = Callable[[Sequence[Any]], Any]
#: What a launcher gives for a call that it was not written for.
MISS = object()
_SHORT, _REMEMBERED = 80, 1024


class PythonWriter:
    """The text of one function, and the objects that it names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self.scope: dict[str, Any] = {**expressions.HELPERS, "__name__": __name__}
        self.locals: dict[str, str] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.line(heading + ":")
        self.depth += 1
        before = len(self.lines)
        yield
        if len(self.lines) == before:
            self.line("pass")
        self.depth -= 1

    def local(self, name: str) -> str:
        """The Python name for one of the user's. It is numbered, so that it can clash with nothing."""
        stem = name if name.isascii() and name.isidentifier() else "value"
        return self.locals.setdefault(name, f"{stem}_{len(self.locals)}")

    def constant(self, stem: str, value: Any) -> str:
        name = f"{stem}{len(self.scope)}"
        self.scope[name] = value
        return name

    def value(self, node: Expression, exact: bool = True) -> str:
        return expressions.python(node, self.local, exact)

    def function(self, name: str) -> Any:
        exec(compile("\n".join(self.lines), f"<tile {name}>", "exec"), self.scope)
        return self.scope.pop(name)


class _HostWriter(PythonWriter):
    """Writes `host`, which takes an address or a number for each of the signature's names and does the launches."""

    def __init__(self, signature: Signature, plan: Plan, device: Device, module: Module) -> None:
        super().__init__()
        self.signature, self.plan, self.device = signature, plan, device
        self.launchers = [module.launcher(launch) for launch in plan.launches]
        self.scope[self.local(MULTIPROCESSORS)] = device.multiprocessors
        places: list[int] = []  # For each line of the function.
        self.places = places

        def refuse(error: Exception) -> Exception:
            line = error.__traceback__.tb_lineno if error.__traceback__ else 1
            return signature.error(places[line - 1], f"the values of this call cannot be used here: {error}")

        self.scope.update(refuse=refuse, ArithmeticFailure=(ArithmeticError, ValueError, struct.error))
        with self.block(f"def host({', '.join(map(self.local, signature.names))})"):
            with self.block("try"):
                self.statements(plan.statements)
            with self.block("except ArithmeticFailure as error"):
                self.line("raise refuse(error) from None")

    def statements(self, statements: Sequence[list[Any]]) -> None:
        for kind, place, *operands in statements:
            self.mark(place, 1)
            getattr(self, f"write_{kind}")(place, *operands)
            self.mark(place, 0)

    def mark(self, place: int, ahead: int) -> None:
        self.places += [place] * (len(self.lines) + ahead - len(self.places))

    def write_bind(self, place: int, name: str, value: Expression) -> None:
        """Long arithmetic on integers is remembered. A float cannot be a key, since 0.0 equals -0.0."""
        text = self.value(value, exact=False)
        if len(text) > _SHORT and "float" not in text:
            names = ", ".join(map(self.local, sorted(expressions.names_in(value))))
            function = functools.lru_cache(_REMEMBERED)(eval(f"lambda {names}: {text}", dict(expressions.HELPERS)))
            text = f"{self.constant('remembered', function)}({names})"
        self.line(f"{self.local(name)} = {text}")

    def write_alias(self, place: int, name: str, other: str) -> None:
        self.line(f"{self.local(name)} = {self.local(other)}")

    def write_scratch(self, place: int, name: str, count: Expression, dtype: str) -> None:
        memory, allocate = self.local(f"{name} memory"), self.constant("scratch", self.device.scratch)
        self.line(f"size = ({self.value(count)} * {scalars.bits(dtype)} + 7) // 8")
        self.line(f"{self.local(name)} = ({memory} := {allocate}(size)).data_ptr() if size > 0 else 0")

    def write_tensor_map(
        self, place: int, name: str, buffer: str, dtype: str, sizes: list[Expression], box: list[int], *form: int
    ) -> None:
        encoder = self.constant("tensor_map", self.device.tensor_map_encoder(dtype, box, *form))
        self.line(f"{self.local(name)} = {encoder}({self.local(buffer)}, {', '.join(map(self.value, sizes))})")

    def write_check(self, place: int, condition: Expression, message: str) -> None:
        names, signature = sorted(expressions.names_in(condition)), self.signature

        def failure(*values: Any) -> Exception:
            given = ", ".join(f"{name.partition('#')[0]} = {value}" for name, value in zip(names, values, strict=True))
            return signature.error(place, message + (f", where {given}" if given else ""))

        with self.block(f"if not {self.value(condition)}"):
            self.line(f"raise {self.constant('failure', failure)}({', '.join(map(self.local, names))})")

    def write_if(self, place: int, condition: Expression, then: list[Any], otherwise: list[Any]) -> None:
        with self.block(f"if {self.value(condition, exact=False)}"):
            self.statements(then)
        with self.block("else"):
            self.statements(otherwise)

    def write_for(self, place: int, name: str, extent: Expression, body: list[Any]) -> None:
        with self.block(f"for {self.local(name)} in range({self.value(extent, exact=False)})"):
            self.statements(body)

    def write_launch(self, place: int, position: int, grid: list[Expression]) -> None:
        launch, signature = self.plan.launches[position], self.signature
        limits = grids.limits(self.device.arch, launch)

        def no_launch(*sizes: int) -> None:
            if min(sizes) > 0:
                grids.check(signature, launch, self.device.arch, sizes)

        sizes, fits = [], []
        for axis, size, limit, together in zip("xyz", grid, limits, launch.cluster, strict=True):
            if isinstance(size, int) and 0 < size <= limit and size % together == 0:
                sizes.append(str(size))
            else:
                self.line(f"grid_{axis} = {self.value(size)}")
                sizes.append(f"grid_{axis}")
                fits.append(f"0 < grid_{axis} <= {limit}" + f" and not grid_{axis} % {together}" * (together > 1))
        arguments = [
            f"to_bits({self.local(name)}, {dtype!r})"
            if kind == "scalar" and scalars.is_narrow_float(dtype)
            else self.local(name)
            for name, kind, dtype in launch.arguments
        ]
        call = f"{self.constant('launch', self.launchers[position])}({', '.join(sizes + arguments)})"
        if not fits:
            self.line(call)
            return
        with self.block(f"if {' and '.join(fits)}"):
            self.line(call)
        with self.block("else"):
            self.line(f"{self.constant('no_launch', no_launch)}({', '.join(sizes)})")


def host_function(signature: Signature, plan: Plan, device: Device, module: Module) -> Callable[..., None]:
    return _HostWriter(signature, plan, device, module).function("host")


def host_source(signature: Signature, plan: Plan, device: Device, module: Module) -> str:
    return "\n".join(_HostWriter(signature, plan, device, module).lines)


class _Miss(Exception):
    """The call is not the kind that this launcher was written for."""


def _likeness(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Whether as many tensors have these ones' classes, dispatch keys, dtypes, devices, sizes and strides.

    It is the test that guards a graph of `torch.compile`. The keys tell negated, sparse and meta tensors apart.
    """
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


class CallWriter(PythonWriter):
    """Writes `call`, for calls that have the same dtypes, device, absent tensors and traits as an example."""

    def __init__(self, signature: Signature, example: Mapping[str, Any], traits: Traits, device: Device) -> None:
        super().__init__()
        self.signature, self.example, self.traits, self.device = signature, example, traits, device
        self.inputs = [param.name for param in signature.inputs]
        self.tensors = [param for param in signature.inputs if isinstance(example[param.name], torch.Tensor)]
        self.fixed = [
            param
            for param in self.tensors
            if param.is_tensor and not binding.is_dynamic(param) and param.stride_expressions is None
        ]
        self.scope.update(Miss=_Miss, device=device.torch_device, span=span_of)
        self.scope.update(scalar=binding.scalar, allocate=binding.allocate)
        self.scope.update(binding.RULE_HELPERS, empty=torch.empty, note_writes=note_writes, bump=increment_versions)

    def write(self, host: Callable[..., None], otherwise: Call) -> Call:
        """A function of the arguments that does all of such a call, and gives any other to `otherwise`."""
        signature = self.signature
        self.scope.update(host=host, otherwise=otherwise)
        with self.block("def call(args)"):
            with self.block("try"):
                self.line(f"[{', '.join(map(self.local, self.inputs))}] = args")
                self.check_arguments()
                if not self.tensors:
                    self.require(f"{self.constant('is_current', self.device.is_current)}()")
                self.find_sizes()
                self.check_traits()
                for param in signature.returned:
                    self.allocate(param)
            with self.block("except Exception"):
                self.line("pass")
            with self.block("else"):
                self.note_writes()
                self.line(f"host({', '.join(map(self.passed, signature.names))})")
                outputs = [self.local(param.name) for param in signature.returned]
                self.line(f"return {outputs[0] if len(outputs) == 1 else f'[{chr(44).join(outputs)}] or None'}")
            self.line("return otherwise(args)")
        return self.function("call")

    def note_writes(self) -> None:
        """For tensors that need no gradient, `note_writes` only increments their versions."""
        if names := [self.local(param.name) for param in self.tensors if param.name in self.signature.modified]:
            tensors, is_tracked = f"({', '.join(names)},)", " or ".join(f"{name}.requires_grad" for name in names)
            self.line(f"note_writes({tensors}, {self.signature.name!r}) if {is_tracked} else bump({tensors})")

    def require(self, condition: str) -> None:
        self.line(f"if not ({condition}): raise Miss")

    def passed(self, name: str) -> str:
        """What `host` is given for a name."""
        if self.example[name] is None:
            return "0"
        if not isinstance(self.example[name], torch.Tensor):
            return self.local(name)
        return f"{self.local(name)}_address" if name in self.inputs else f"{self.local(name)}.data_ptr()"

    def check_arguments(self) -> None:
        """Tensors of a fixed shape that are just like the example's need no further look, which saves a microsecond."""
        for name in (self.local(param.name) for param in self.tensors):
            self.line(f"{name}_address = {name}.data_ptr()")
        for param in (param for param in self.signature.inputs if param not in self.fixed):
            self.check_argument(param)
        if not self.fixed:
            return
        names = [self.local(param.name) for param in self.fixed]
        test = self.constant("are_like", _likeness([self.example[param.name] for param in self.fixed]))
        # A nested tensor would abort the test.
        is_usual = " and ".join(f"{name}_address and not {name}.is_nested" for name in names)
        with self.block(f"if not ({is_usual} and {test}({', '.join(names)}))"):
            for name, param in zip(names, self.fixed, strict=True):
                self.check_argument(param)
                self.require(f"{name}.shape == {param.shape_for({})}")

    def check_argument(self, param: KernelParam) -> None:
        name, example = self.local(param.name), self.example[param.name]
        if example is None:
            self.require(f"{name} is None")
        elif isinstance(example, torch.Tensor):
            checks = [f"{name}.device == device"]
            if param.is_tensor:
                checks.append(f"{name}.dtype is {self.constant('dtype', example.dtype)}")
            if param.is_tensor and param.stride_expressions is None:
                checks.append(f"{name}.is_contiguous()")
            checks += [f"({rule.test.format(name, f'{name}_address')})" for rule in binding.rules_for(param)]
            self.require(" and ".join(checks))
        elif param.kind == "pointer":
            self.require(f"type({name}) is int and 0 <= {name} < {2**63}")
        else:
            if scalars.is_float(param.dtype):
                usual = f"type({name}) is float and -3e38 < {name} < 3e38"
            else:
                low, high = scalars.limits(param.dtype)
                usual = f"type({name}) is {type(example).__name__} and {low} <= {name} <= {high}"
            self.line(f"if not ({usual}): {name} = scalar({self.constant('param', param)}, {name})")

    def measured(self, slot: SizeSlot) -> str:
        name = f"{self.local(slot.param.name)}_{'stride' if slot.is_stride else 'size'}{slot.axis}"
        return name if slot.scale == 1 else f"{name} * {slot.scale}"

    def find_sizes(self) -> None:
        slots = []
        for param in (param for param in self.tensors if param.is_tensor and param not in self.fixed):
            name, axes = self.local(param.name), range(len(param.size_expressions))
            self.line(f"[{', '.join(f'{name}_size{axis}' for axis in axes)}] = {name}.shape")
            if param.stride_expressions is not None:
                self.line(f"[{', '.join(f'{name}_stride{axis}' for axis in axes)}] = {name}.stride()")
            slots += binding.slots_of([param])
        known, settled = set(self.inputs), []
        for size, slot in binding.derivations(slots, self.inputs):
            known.add(size)
            self.derive(size, slot)
            settled += [slot] * expressions.is_variable(slot.declared)
        for slot in slots:
            if slot not in settled and expressions.names_in(slot.declared) <= known:
                unstepped = f" or {self.local(slot.param.name)}_size{slot.axis} <= 1" if slot.is_stride else ""
                self.require(f"{self.measured(slot)} == {self.value(slot.declared)}{unstepped}")
        for size, dtype in self.signature.sizes.items():
            if size not in known:
                self.line(f"{self.local(size)} = 0")
            elif scalars.bits(dtype) < 32:
                self.require(f"{self.local(size)} <= {scalars.limits(dtype)[1]}")
        for condition, _, _ in self.signature.facts:
            if expressions.names_in(condition) <= known:
                self.require(self.value(condition))

    def derive(self, size: str, slot: SizeSlot) -> None:
        name = self.local(size)
        if expressions.is_variable(slot.declared):
            self.line(f"{name} = {self.measured(slot)}")
            return

        def given(guess: str) -> str:
            return expressions.python(slot.declared, lambda each: guess if each == size else self.local(each), True)

        at_zero, at_one = given("0"), given("1")
        self.line(f"{name} = ({self.measured(slot)} - {at_zero}) // ({at_one} - {at_zero})")
        self.require(f"{name} >= 0")

    def span(self, param: KernelParam) -> str:
        """Source for `span_of` of a parameter."""
        if param.is_tensor and not binding.is_dynamic(param):
            return str(span_of(self.example[param.name]))
        if param.is_tensor and param.stride_expressions is None:
            return f"{self.local(param.name)}.numel()"
        return f"span({self.local(param.name)})"

    def check_traits(self) -> None:
        signature, traits = self.signature, self.traits
        memory = [param for param in signature.inputs if param.kind != "scalar" and param.is_used]
        aligned = [self.passed(param.name) for param in memory if param.name not in traits.misaligned]
        if aligned:
            self.require(f"not ({' | '.join(aligned)}) & 15")
        for name in sorted(traits.misaligned):
            self.require(f"{self.passed(name)} & 15")
        for name, multiple in signature.multiples.items():
            if name in signature.names:
                self.require(f"{self.local(name)} % {multiple} {'!=' if name in traits.ragged else '=='} 0")
        tensors = [param for param in memory if param in self.tensors]
        spans = {}
        for param in tensors:
            spans[param.name] = self.span(param)
            if not spans[param.name].isdigit():
                self.line(f"{self.local(param.name)}_span = {spans[param.name]}")
                spans[param.name] = f"{self.local(param.name)}_span"
        lengths = {name: f"{span} * {self.example[name].element_size()}" for name, span in spans.items()}
        overlaps = [
            f"-{lengths[a.name]} < {self.passed(a.name)} - {self.passed(b.name)} < {lengths[b.name]}"
            for a, b in itertools.combinations(tensors, 2)
            if a.written or b.written
        ]
        self.require_any(overlaps, traits.aliased)
        counts = [*map(self.local, signature.sizes), *map(self.value, signature.extents)]
        counts += [f"{spans[param.name]} * {param.packing}" for param in tensors if binding.is_dynamic(param)]
        counts += [self.output_span(each) for each in signature.returned if each.is_used and binding.is_dynamic(each)]
        self.require_any([f"{count} >= {WIDE}" for count in counts], traits.wide)

    def require_any(self, conditions: list[str], wanted: bool) -> None:
        if conditions:
            self.require(f"{'' if wanted else 'not '}({' or '.join(conditions)})")

    def output_span(self, param: KernelParam) -> str:
        sizes = list(map(self.value, param.size_expressions))
        if param.stride_expressions is None:
            return " * ".join(sizes)
        strides = map(self.value, param.stride_expressions)
        return " + ".join(["1", *(f"({size} - 1) * {stride}" for size, stride in zip(sizes, strides, strict=True))])

    def allocate(self, param: KernelParam) -> None:
        options = f"dtype={self.constant('dtype', param.torch_dtype)}, device=device"
        if param.packing > 1 or param.stride_expressions is not None or not param.size_expressions:
            sizes = [name for name in self.signature.names if not isinstance(self.example[name], torch.Tensor)]
            values = "{" + ", ".join(f"{name!r}: {self.local(name)}" for name in sizes) + "}"
            allocation = f"allocate({self.constant('param', param)}, {values}, device)"
        else:
            allocation = f"empty({', '.join(map(self.value, param.size_expressions))}, {options})"
        self.line(f"{self.local(param.name)} = {allocation}")
