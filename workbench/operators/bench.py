"""`--call`: runs a function that launches kernels, and checks and times it as a whole."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import Contender, checking
from tilelang_core.errors import TileError

from ..errors import UsageError, WrongResult, user_line, without_our_caller
from ..options.pairs import Pairs, Picks
from ..options.settings import Peer, Settings
from ..run import reference, timing
from ..run.inputs import make_inputs, seeded, usual_device
from ..run.outcome import KernelOutcome
from ..run.running import UNTIMED_SECONDS
from ..run.runs import BenchRun, RunPurpose, Unchecked
from ..run.simulating import USUAL_GPU, Progress
from . import gradients, staleness
from .gradients import GRADIENT, Passes
from .launches import Launches, LaunchTimer
from .wrapper import Form, Tensors, Wrapper, holds_tensors

_Function = Callable[[Tensors], Mapping[str, Any]]


class OperatorBench:
    """The body of a cell has a use for the `spare` pairs."""

    def __init__(self, pairs: Pairs, progress: Progress, spare: Collection[str] = ()) -> None:
        self._pairs, self._progress, self._spare = pairs, progress, pairs.spare.union(spare)

    def run(
        self, picks: Picks, target: str | None, purpose: RunPurpose, known: Mapping[str, Any] | None = None
    ) -> BenchRun:
        values = self._pairs.values(picks, known)
        settings, device = self._pairs.settings.knowing(values), usual_device(target)
        operator = settings.operator
        assert operator is not None
        shown = {name: value for name, value in values.items() if not holds_tensors(value)}
        outcome = KernelOutcome(operator.name, target or "auto", shown, shares=[])
        run = BenchRun([outcome], values=values)
        launches = Launches(settings, self._progress, target, purpose is RunPurpose.CANDIDATE)
        try:
            inputs = make_inputs(settings, values, device)
            peers = [*filter(None, [settings.reference]), *settings.baselines]
            call = OperatorCall(Wrapper(operator, inputs, values, self._spare, peers), settings, run, launches, target)
            sources = [(name, each) for name, each in inputs.pairs.items() if not holds_tensors(each)]
            run.problem = f"{timing.problem_of(call.before.values())} {sources}"
            try:
                call.check()
                call.time(purpose is RunPurpose.CANDIDATE)
            finally:
                if purpose is RunPurpose.SHOWN and (
                    run.mismatch or settings.options.asks_for_tiles or settings.options.profile
                ):
                    call.keep_launches()
                call.close()
        except UsageError:
            raise
        except Exception as error:
            outcome.error = without_our_caller(error)
        run.outcomes = [*launches.outcomes.values(), outcome]
        return run


@dataclasses.dataclass(frozen=True)
class _Produced:
    """What one run gave."""

    composite: checking.Composite
    results: dict[str, torch.Tensor]
    returned: Collection[str]  #: The arguments that it wrote and returned, perhaps as views.


class OperatorCall:
    """It fills in `run`. The operator is called several times, always on fresh copies of its arguments."""

    def __init__(
        self, wrapper: Wrapper, settings: Settings, run: BenchRun, launches: Launches, target: str | None
    ) -> None:
        self._wrapper, self._settings, self._run, self._launches = wrapper, settings, run, launches
        self._target, self._device, self.outcome = target, usual_device(target), run.outcomes[-1]
        tensors = wrapper.tensors()
        # Beside tensors on the GPU, those on the host are meant to be there.
        is_placed = self._device.type != "cpu" and any(each.is_cuda for each in tensors.values())
        self.before: Tensors = tensors if is_placed else checking.copied(tensors, (), self._device)
        self._names: list[str] = []  # Of the results.
        self._unread: list[str] = []  # The arguments that it only writes.
        self._takes: list[str] = []  # Those that the reference gets.
        #: The arguments that are compared as the reference leaves them, and what to say of each if it differs.
        self._in_place: dict[str, str] = {}
        self._passes: Callable[[str, _Function, Tensors], Passes] | None = None
        self._incoming: Tensors = {}
        self._latest: tuple[_Function, Tensors] | None = None

    # Running

    @contextlib.contextmanager
    def _on_target(self) -> Iterator[None]:
        """Autograd would launch a GPU's kernels from a thread of its own, with neither the target nor an observer."""
        with tilelang.default_target(self._target), torch.autograd.set_multithreading_enabled(False):
            yield

    @contextlib.contextmanager
    def _observed(self, observer: Any) -> Iterator[None]:
        with self._on_target(), tilelang.observe(observer), seeded(self._settings.seed):
            yield

    def _forward(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        wrapper = self._wrapper
        results = wrapper.results(wrapper.bound(wrapper.operator, wrapper.form, tensors)(), tensors)
        return {**results, **{name: tensors[name] for name in self._names if name in tensors}}

    def _make(
        self, function: _Function, before: Tensors, is_simulating: bool = False, prints: bool = False
    ) -> _Produced:
        tensors, flow, launches = checking.copied(before, before), checking.DataFlow(), self._launches
        launches.begin(flow, is_simulating)
        self._latest = function, before
        try:
            with self._observed(launches), contextlib.nullcontext() if prints else _quiet(), _eager(), flow:
                results = dict(function(tensors))
        except (TileError, UsageError):
            raise
        except Exception as error:
            given = ", ".join(f"{name}: {reference.describe(each)}" for name, each in before.items())
            message = f"{self._wrapper.name} raised {type(error).__name__}: {error}"
            raise launches.failure or TileError(message, *user_line(error), f"it was given {given}") from None
        if launches.failure:  # The operator caught it.
            raise launches.failure
        written = {name: each for name, each in tensors.items() if flow.wrote(each)}
        returned = [name for name in written if checking.is_shared(name, {**results, name: written[name]})]
        results = {name: each.detach().resolve_conj().resolve_neg() for name, each in (results | written).items()}
        composite = flow.composite(self._wrapper.name, tensors, results)
        # A later run may write to the same memory.
        return _Produced(composite, checking.copied(results, results.keys() - tensors.keys()), returned)

    def keep_launches(self) -> None:
        """Makes the latest run again for the debugger, which needs copies of every launch's tensors."""
        if self._latest and not (self._launches.failure or self._launches.uses_addresses):
            self._launches.kept = self._run.calls
            with contextlib.suppress(TileError):
                self._make(*self._latest)

    def close(self) -> None:
        """These refer back to the call, so its tensors would live on until Python looks for cycles."""
        self._latest = self._passes = None

    def _peer(self, peer: Peer) -> tuple[list[str], _Function]:
        """The tensors that a reference or a baseline takes, and a function of them that names what it gives."""
        wrapper = self._wrapper
        form = wrapper.form_for(peer, self._unread)
        takes = list(wrapper.tensors(form))

        def function(tensors: Tensors) -> Mapping[str, Any]:
            with reference.calling(peer, wrapper.arguments(tensors, form)), seeded(self._settings.seed):
                returned = wrapper.bound(peer, form, tensors)()
            left = {name: tensors[name] for name in takes}
            named = wrapper.matched(peer, returned, left, self._names)
            return {**{name: left[name] for name in self._in_place if name in left}, **named}

        return takes, function

    def _reference(
        self, function: _Function, before: Tensors, takes: Sequence[str], names: Sequence[str]
    ) -> checking.Reference:
        def listed(*values: torch.Tensor) -> list[Any]:
            return list(map(function(dict(zip(takes, values, strict=True))).get, names))

        assert self._settings.reference is not None
        limits, name = reference.limits_of(self._settings), self._settings.reference.name
        return checking.Reference(listed, before, takes, limits, name)

    # Checking

    def check(self) -> None:
        """Raises unless every launch is sound, and the results are right."""
        wrapper, run = self._wrapper, self._run
        made = self._make(self._forward, self.before, prints=True)
        self._describe(made)
        run.inputs, run.outputs = [*wrapper.arguments(self.before, wrapper.form).values()], [*made.results.values()]
        before, right, peer = self.before, None, self._settings.reference
        if peer is not None:
            takes, function = self._peer(peer)
            self._takes, right = takes, self._find_changes(made, function, takes)
            if not self._launches.uses_addresses:
                before = staleness.without_results(before, made.composite, right, self._unread, self._settings.seed)
            if before is not self.before or self._in_place:
                made, right = self._make(self._forward, before), self._reference(function, before, takes, self._names)
                self.outcome.outputs = {name: reference.describe(each) for name, each in made.results.items()}
        checked = self._verify(self._forward, before, made, right)
        if self._settings.options.grad:
            made = self._check_gradients({name: made.results[name] for name in checked if name not in self._in_place})
        if peer is None:
            blank = {name: torch.empty_like(each) for name, each in made.results.items()}
            for each in blank.values():
                checking.poison(each)
            limits = reference.limits_of(self._settings)
            run.unchecked = Unchecked(made.composite, {**blank, **self.before}, made.results, limits)

    def _describe(self, made: _Produced) -> None:
        outcome, launched = self.outcome, list(self._launches.outcomes.values())
        params = [each for each in made.composite.params if not each.is_output]
        self._names, self._unread = list(made.results), [each.name for each in params if each.written and not each.read]
        self._effort = self._launches.effort
        outcome.outputs = {name: reference.describe(each) for name, each in made.results.items()}
        outcome.shares = self._launches.shares(is_backward=False)
        outcome.reference = self._settings.reference.name if self._settings.reference else None
        outcome.run, outcome.where, outcome.target = "device", "the host", self._device.type
        for each in sorted(launched, key=lambda each: each.run == "simulated"):
            outcome.run, outcome.where, outcome.target = each.run, each.where * (each.run == "device"), each.target
        if not launched:
            outcome.remarks.append("It launched no kernel of this compiler's.")

    def _find_changes(self, made: _Produced, function: _Function, takes: Sequence[str]) -> checking.Reference:
        """An argument that either side changes is compared too, unless it is the operator's workspace."""
        seen: list[Mapping[str, Any]] = []

        def spied(tensors: Tensors) -> Mapping[str, Any]:
            seen[:] = tensors, function(tensors)
            return seen[1]

        right = self._reference(spied, self.before, takes, self._names)
        if self._launches.is_limited:
            self._launches.effort.require_bearable(right.function, list(right.inputs.values()))
        right.answer()
        named, left = seen.pop(), seen.pop()
        for name in takes:
            if name in named or name in made.returned or checking.is_shared(name, {**named, name: left[name]}):
                continue  # It is among the results.
            if not torch.equal(checking.memory_of(left[name]), checking.memory_of(self.before[name])):
                self._in_place[name] = f"{right.name} changes {name} in place: if it need not, let it change a copy"
            elif name in self._names and name not in made.composite.scratch:
                self._in_place[name] = (
                    f"{self._wrapper.name} changes {name} in place, and {right.name} does not. If it should, return "
                    f"the new {name} after the results, or None"
                )
        self._names = list(dict.fromkeys([*self._names, *self._in_place]))
        return right

    def _verify(
        self, function: _Function, before: Tensors, made: _Produced, right: checking.Reference | None
    ) -> list[str]:
        """Gives the names of the results that were compared, or of all if there is no reference.

        A second run must be right too. With no GPU, it takes its values from the simulator as far as that goes.
        """
        launches, again = self._launches, None
        is_simulating, is_quick = launches.has_unseen, all(each.run == "device" for each in launches.outcomes.values())
        if (is_simulating or (is_quick and right is not None)) and not launches.uses_addresses:
            again = self._make(function, before, is_simulating)
        if right is None:
            return list(made.results)
        checks = self._conclude(made, right, "")
        if again is not None:
            self._conclude(again, right, f"Simulated on {USUAL_GPU}, " if is_simulating else "On a second call, ")
        if (again or made).composite.has_state and not launches.uses_addresses:
            self._check_state(function, before, right)
            self._latest = function, before
        return [check.output for check in checks]

    def _check_state(self, function: _Function, before: Tensors, right: checking.Reference) -> None:
        ours, theirs = self._wrapper.tensors(self._wrapper.form), self._takes
        other = staleness.other_inputs(before, ours, theirs, self._settings.seed)
        right = checking.Reference(right.function, other, list(right.inputs), right.limits, right.name)
        try:
            self._conclude(self._make(function, other), right, "On other inputs, ")
        except WrongResult as error:
            error.fix = (
                f"{self._wrapper.name} uses tensors other than its arguments, and may have been right only by what an "
                "earlier call left there. If its inputs must agree with each other, make those tensors arguments"
            )
            raise

    def _conclude(self, made: _Produced, right: checking.Reference, where: str) -> list[checking.Check]:
        checks, outcome = right.check(made.composite, made.results), self.outcome
        wrong = next((check for check in checks if not check.passed), None)
        known = {(each["output"], each.get("gradient", False)): each for each in outcome.checks}
        for check in checks if wrong or not where else ():
            key = check.output.removesuffix(GRADIENT), check.output.endswith(GRADIENT)
            known[key] = {**reference.reported(check), "output": key[0], "gradient": key[1]}
            if check.passed and check.remark and check.remark not in outcome.remarks:
                outcome.remarks.append(check.remark)
        outcome.checks = list(known.values())
        if wrong is not None:
            self._run.mismatch = wrong, checking.as_real(made.results[wrong.output])
            error = reference.wrong_result(wrong, made.composite, right, where)
            error.fix = error.fix or self._in_place.get(wrong.output)
            raise error
        if nothing := reference.nothing_compared(checks, right.name):
            raise nothing
        return checks

    def _check_gradients(self, results: Tensors) -> _Produced:
        """The results are compared again, since a function may take another path when it needs gradients."""
        wrapper, outcome, peer = self._wrapper, self.outcome, self._settings.reference
        wanted = gradients.differentiable(wrapper.tensors(wrapper.form), self._unread)
        self._incoming = gradients.incoming(results, self._settings.seed)
        before, through, unreached = {**self.before, **self._incoming}, None, list[str]()

        def passes(name: str, function: _Function, tensors: Tensors) -> Passes:
            return Passes(name, function, tensors, wanted, self._names, through)

        def ours(tensors: Tensors) -> Mapping[str, Any]:
            nonlocal through, unreached
            (both := passes(wrapper.name, self._forward, tensors)).forward()
            self._launches.order.clear()
            found = both.gradients()
            through, unreached = both.through, both.unreached
            return {**both.results, **found}

        def theirs(tensors: Tensors) -> Mapping[str, Any]:
            assert peer is not None
            with reference.calling(peer, self.before):
                (both := passes(peer.name, self._peer(peer)[1], tensors)).forward()
                if lost := [name for name in both.followed if name not in (*(through or ()), *self.before)]:
                    raise gradients.lost(wrapper.name, lost[0], f". If it needs none, detach it in {peer.name}")
                return {**both.results, **both.gradients()}

        self._passes, made = passes, self._make(ours, before)
        outcome.shares = [*(outcome.shares or ()), *self._launches.shares(is_backward=True)]
        outcome.outputs |= {name: reference.describe(each) for name, each in made.results.items()}
        self._run.gradients = {name: made.results[name + GRADIENT] for name in wanted}
        try:
            right = self._reference(theirs, before, list(before), list(made.results)) if peer else None
            self._verify(ours, before, made, right)
        except TileError as error:
            if name := next((name for name in unreached if f"{name} differs" in error.message), None):
                name = name.removesuffix(GRADIENT)
                error.fix = (
                    f"{wrapper.name} gives {name} no gradient. If it needs none, set requires_grad on the others"
                )
            raise
        return made

    # Timing

    def time(self, is_candidate: bool) -> None:
        outcome, launches = self.outcome, self._launches
        if any(each.run != "device" for each in launches.outcomes.values()):
            return
        if launches.uses_addresses:
            outcome.remarks.append("It was not timed, since memory behind a bare address cannot be copied.")
        elif launches.is_limited and not is_candidate and self._effort.seconds > UNTIMED_SECONDS:
            outcome.remarks.append("It was not timed, since that takes long on the CPU. --target cpu times it.")
        else:
            baselines = [] if is_candidate else self._settings.baselines
            with self._on_target():
                outcome.timing = self._time_forward(baselines)
                outcome.backward = self._time_backward(baselines) if self._passes else None
            self._run.timings = list(filter(None, (outcome.timing, outcome.backward)))
            if not is_candidate:
                self._time_launches()

    def _time_forward(self, baselines: Sequence[Peer]) -> timing.Timing:
        wrapper = self._wrapper

        def rival(peer: Peer, form: Form) -> timing.Rival:
            tensors = checking.copied(self.before, wrapper.tensors(form))
            restore = timing.restorer(tensors, self.before, wrapper.tensors(form).keys() & self._names)
            contender = Contender(wrapper.bound(peer, form, tensors), restore)
            return timing.Rival(peer, wrapper.arguments(tensors, form), contender)

        own = rival(wrapper.operator, wrapper.form).contender
        rivals = [rival(peer, wrapper.form_for(peer, self._unread)) for peer in baselines]
        timed = timing.in_turns(own, rivals, self._device)
        return dataclasses.replace(timed, flops=self._settings.flops, problem=self._run.problem.removesuffix(" []"))

    def _backward(self, name: str, function: _Function) -> Passes:
        assert self._passes is not None
        return self._passes(name, function, checking.copied({**self.before, **self._incoming}, self.before))

    def _time_backward(self, baselines: Sequence[Peer]) -> timing.Timing:
        """A backward pass uses up its graph, so a forward pass comes before each, and is not timed."""
        own, rivals = self._backward(self._wrapper.name, self._forward), []
        for peer in baselines:
            both = self._backward(peer.name, self._peer(peer)[1])
            rivals.append(timing.Rival(peer, self.before, Contender(both.backward, both.forward)))
        return timing.in_turns(Contender(own.backward, own.forward), rivals, self._device)

    def _time_launches(self) -> None:
        timers = {is_backward: LaunchTimer(self._launches.outcomes) for is_backward in (False, True)}
        with self._observed(timers[False]), _quiet():
            self._forward(checking.copied(self.before, self.before))
        if self._passes:
            with self._observed(None), _quiet():
                (both := self._backward(self._wrapper.name, self._forward)).forward()
                with tilelang.observe(timers[True]):
                    both.backward()
        for share in self.outcome.shares or ():
            timers[share.is_backward].fill(share)


def _eager() -> contextlib.AbstractContextManager[Any]:
    """`torch.compile` would compile the code that follows the data. If nothing uses it, importing it takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _quiet() -> contextlib.AbstractContextManager[Any]:
    """The first run showed what it prints."""
    return contextlib.redirect_stdout(io.StringIO())
