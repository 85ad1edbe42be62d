"""The one sentence of a profile.

Each rule looks for one fault in the measured times, and says what part of the launch it costs. The costliest is named.
The estimate's counts, such as bank conflicts, serve only to explain a line that was measured to be slow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...passes.records import PipelineRecord
from ..estimating.results import Cause, Estimate, LineEstimate
from .results import LaunchProfile, Place, ProfileSite, name_lines

#: A fault is named if it costs this part of the whole call.
_WORTH_NAMING = 0.15
_UNEVEN, _VERY_UNEVEN = 1.3, 3  # The slowest block's time over a typical one's: with a loop to blame, and without.
_FEWEST_CONFLICTS, _WORST_EFFICIENCY = 2, 0.4
#: Some work is needed, or is mixed with other work, so only this part of its time is taken for a fault.
_PARTLY, _MIXED = 0.6, 0.4
_AT_THE_LIMIT = 0.7
_HEAVY_SPILL = 512  # From these bytes on, a kernel's work is taken to be mostly its spills.

#: Where the time of a kernel with no fault goes, and what is left to try.
_KINDS = {
    "product": ("on the tensor cores", "only less work or a narrower dtype would help much"),
    "load": ("on global memory", "keep more loads in flight, with larger tiles, more stages or more resident blocks"),
    "arithmetic": ("on arithmetic", "try cheaper arithmetic there, or fast math"),
    "barrier": ("waiting for each other", "give the warps equal work, or let more blocks share a multiprocessor"),
    "other blocks": ("waiting for other blocks", "shorten the chain of blocks that wait for each other"),
    "atomics": ("on atomics", "add up within the block first"),
}
_SAME_KIND = {"global memory": "load", "copy": "load", "store": "load", "free stage": "barrier"}


class ProfileVerdict(NamedTuple):
    cost: float
    text: str
    cause: Cause | None
    place: Place


@dataclass(frozen=True)
class _LaunchFacts:
    """One launch, and what is known of it without running it."""

    launch: LaunchProfile
    pipelines: Sequence[PipelineRecord]
    spill_bytes: int
    facts: Mapping[Place, LineEstimate]
    #: The part of the call's time that its products and its bytes need, each at the card's rate.
    tensor_use: float
    memory_use: float
    stamping: float  #: The part of the profiled build's time that the plain one does not take.

    @property
    def who(self) -> str:
        return "The consumers" if self.launch.computing_roles == ["consumers"] else "The warps"

    def sites(self, test: Callable[[ProfileSite], Any]) -> list[tuple[float, ProfileSite]]:
        """Those that pass, with their shares, the largest first."""
        pairs = zip(self.launch.shares.tolist(), self.launch.sites, strict=True)
        return sorted(((share, site) for share, site in pairs if share and test(site)), key=lambda pair: -pair[0])

    def share(self, test: Callable[[ProfileSite], Any]) -> float:
        return sum(share for share, _ in self.sites(test))

    def sites_of(self, place: Place) -> list[tuple[float, ProfileSite]]:
        """A line's own work, and the waits for what it loads or stores."""
        return self.sites(lambda site: place in (site.awaited if site.is_wait else (site.place, *site.others)))

    def at_most_idle(self, share: float) -> float:
        """Warps that wait cost nothing while other blocks keep the tensor cores or the memory busy."""
        return min(share, 1 - max(self.tensor_use, self.memory_use))


def judge(
    launches: Sequence[LaunchProfile],
    seconds: float,
    pipelines: Sequence[PipelineRecord],
    spill_bytes: Mapping[str, int],
    estimate: Estimate | None,
) -> ProfileVerdict:
    """`seconds` is the time of the plain call."""
    if not launches:
        return ProfileVerdict(0, "The call launched nothing that could be timed.", None, (None, None))
    facts = {(each.filename, each.lineno): each for each in estimate.lines} if estimate else {}
    uses = [min(1, estimate.times[unit] / seconds) if estimate else 0 for unit in ("tensor", "memory")]
    whole = sum(launch.seconds for launch in launches)
    parts = (*uses, max(0, 1 - seconds / whole))
    cases = [_LaunchFacts(launch, pipelines, spill_bytes.get(launch.name, 0), facts, *parts) for launch in launches]
    found = [
        (verdict.cost * case.launch.seconds / whole, verdict, case)
        for case in cases
        for rule in (_idle_multiprocessors, _too_few_stages, _bank_conflicts, _strides, _spills, _atomics, _epilogue)
        for verdict in rule(case)
    ]
    cost, verdict, case = max(found, key=lambda each: each[0], default=(0, None, None))
    if verdict is None or case is None or cost < _WORTH_NAMING:
        case = max(cases, key=lambda each: each.launch.seconds)
        verdict = _no_fault(case)
    if len(launches) > 1:
        where = f"In the launch at line {case.launch.lineno} ({case.launch.seconds / whole:.0%} of the time), "
        verdict = verdict._replace(text=where + verdict.text[0].lower() + verdict.text[1:])
    return verdict


def _idle_multiprocessors(case: _LaunchFacts) -> Iterator[ProfileVerdict]:
    launch = case.launch
    finishes, heading = launch.finishes, (launch.filename, launch.lineno)
    idle = 1 - float(finishes.mean() / finishes.max())
    ratio = float(launch.block_seconds.max() / max(np.median(launch.block_seconds), 1e-12))
    excess: dict[Place | None, float] = {}
    for site, cycles in zip(launch.sites, launch.excess.tolist(), strict=True):
        excess[site.uneven_loop] = excess.get(site.uneven_loop, 0) + cycles
    # A loop at the kernel's own line is the compiler's, over the tiles of a persistent block.
    loop = max(excess, key=excess.__getitem__)
    if loop != heading and ratio >= (_UNEVEN if loop else _VERY_UNEVEN):
        place = loop or launch.sites[int(launch.excess.argmax())].place
        text = (
            f"The blocks are uneven: the slowest takes {ratio:.1f} times as long as a typical one, "
            f"{'in the loop ' if loop else ''}at line {place[1]}, so the multiprocessors are idle {idle:.0%} of the "
            "time; split the long ones among several blocks, or start them first."
        )
        yield ProfileVerdict(idle, text, "uneven blocks", place)
        return
    used = int(np.count_nonzero(finishes > (finishes.max() + finishes.min()) / 2))
    wave = "only wave" if finishes.min() == 0 else "last wave"
    text = (
        f"The {wave} of the grid at line {launch.lineno} uses {used} of {len(finishes)} multiprocessors, so they are "
        f"idle {idle:.0%} of the time; choose tiles whose number is just under a multiple of {len(finishes)}, or far "
        "larger."
    )
    yield ProfileVerdict(idle, text, "partial wave", heading)


def _too_few_stages(case: _LaunchFacts) -> Iterator[ProfileVerdict]:
    """Loads in a loop that also computes, which could have run behind that."""
    ahead = [(loop, each) for loop in case.pipelines for each in loop["buffers"] if each["stages"] != 1]
    staged, deep = {each["lineno"] for _, each in ahead}, {loop["lineno"] for loop, _ in ahead}
    pipelined = {pipeline["lineno"] for pipeline in case.pipelines}
    with_products = {site.loops[-1] for site in case.launch.sites if site.activity == "product" and site.loops}

    def late(site: ProfileSite) -> list[Place]:
        return [place for place in site.awaited if place[1] not in staged]

    def is_starved(site: ProfileSite) -> bool:
        in_loop = site.loops and (site.loops[-1] in with_products or site.loops[-1][1] in pipelined)
        return bool(site.is_wait and site.activity == "load" and in_loop and late(site))

    if not (found := case.sites(is_starved)):
        return
    loop = found[0][1].loops[-1]
    own = [(share, site) for share, site in found if site.loops[-1] == loop]
    share, loads = sum(share for share, _ in own), {place for _, site in own for place in late(site)}
    waiting = f"{case.who} wait {share:.0%} of the time for the load{'s' * (len(loads) > 1)} at {name_lines(loads)}"
    if loop[1] in deep:
        text = (
            f"{waiting}, which the stages of the loop at line {loop[1]} do not load ahead; copy those values into a "
            "shared tile, in that loop or before it."
        )
        # The plain build may hide such a load behind the work that follows it, where a stamp must wait for it.
        yield ProfileVerdict(case.at_most_idle(share - case.stamping), text, "stages", late(own[0][1])[0])
    else:
        text = (
            f"{waiting}, since the loop at line {loop[1]} has one stage and loads nothing ahead; try T.Pipelined with "
            "num_stages=3."
        )
        yield ProfileVerdict(case.at_most_idle(share), text, "stages", loop)


def _bank_conflicts(case: _LaunchFacts) -> Iterator[ProfileVerdict]:
    for place, line in case.facts.items():
        if line.bank_conflicts is not None and line.bank_conflicts >= _FEWEST_CONFLICTS:
            share = sum(share for share, _ in case.sites_of(place))
            text = (
                f"Line {place[1]} takes {share:.0%} of the time, and bank conflicts make its shared-memory accesses "
                f"take {line.bank_conflicts:.0f} times the passes that they need; pad the tile's rows, or swizzle its "
                "layout."
            )
            yield ProfileVerdict(share * (1 - 1 / line.bank_conflicts), text, "bank conflicts", place)


def _strides(case: _LaunchFacts) -> Iterator[ProfileVerdict]:
    for place, line in case.facts.items():
        if line.efficiency is not None and line.efficiency <= _WORST_EFFICIENCY:
            found = case.sites_of(place)
            share = sum(share for share, _ in found)
            own = sum(share * (_MIXED if site.activity == "global memory" else 1) for share, site in found)
            text = (
                f"Line {place[1]} takes {share:.0%} of the time, and its strided accesses of global memory use only "
                f"{line.efficiency:.0%} of the bytes that they move; let neighbouring threads take neighbouring "
                "elements."
            )
            yield ProfileVerdict(own * (1 - line.efficiency), text, "strided", place)


def _spills(case: _LaunchFacts) -> Iterator[ProfileVerdict]:
    if case.spill_bytes and (found := case.sites(lambda site: not site.is_wait)):
        share, site = found[0]
        largest = next(
            (f" (the largest is at line {at[1]})" for at, line in case.facts.items() if line.spill_bytes), ""
        )
        text = (
            f"Each thread spills {case.spill_bytes} bytes of registers, and line {site.lineno} takes {share:.0%} of "
            f"the time going through them; give the block more threads, or smaller fragments{largest}."
        )
        working = sum(share for share, _ in found)
        yield ProfileVerdict(working * min(1, case.spill_bytes / _HEAVY_SPILL), text, "spills", site.place)


def _atomics(case: _LaunchFacts) -> Iterator[ProfileVerdict]:
    if found := case.sites(lambda site: site.activity == "atomics"):
        place = found[0][1].place
        share = case.share(lambda site: site.activity == "atomics" and site.place == place)
        text = (
            f"{case.who} spend {share:.0%} of the time on the atomics at line {place[1]}, which queue wherever they "
            "meet at one address; add up within the block first, and do one atomic for each result."
        )
        yield ProfileVerdict(share * _PARTLY, text, "atomics", place)


def _epilogue(case: _LaunchFacts) -> Iterator[ProfileVerdict]:
    sites = case.launch.sites
    products = [at for at, site in enumerate(sites) if site.activity == "product"]
    if not products:
        return
    loop = next((sites[at].loops for at in reversed(products) if not sites[at].is_wait), ())
    after = {id(site) for site in sites[products[-1] + 1 :] if site.loops != loop or not loop}
    if found := case.sites(lambda site: id(site) in after and site.activity != "atomics"):
        share, place = sum(share for share, _ in found), found[0][1].place
        text = (
            f"The epilogue after the last product takes {share:.0%} of the time, line {place[1]} most; make it "
            "cheaper, as with fast math, or use tiles so small that a second block's products can run behind it."
        )
        yield ProfileVerdict(case.at_most_idle(share) * _PARTLY, text, "epilogue", place)


def _no_fault(case: _LaunchFacts) -> ProfileVerdict:
    kinds: dict[str, list[tuple[float, ProfileSite]]] = {}
    for share, site in case.sites(lambda _: True):
        kinds.setdefault(_SAME_KIND.get(site.activity, site.activity), []).append((share, site))
    main, found = max(kinds.items(), key=lambda item: sum(share for share, _ in item[1]))
    chief = [site for share, site in found if share >= found[0][0] / 4]
    places = [place for site in chief for place in (main != "barrier" and site.awaited) or [site.place, *site.others]]
    share, (what, advice) = sum(share for share, _ in found), _KINDS[main]
    if max(case.tensor_use, case.memory_use) >= _AT_THE_LIMIT and main != "product":
        need, less = ("products", "work") if case.tensor_use > case.memory_use else ("bytes", "traffic")
        use = max(case.tensor_use, case.memory_use)
        advice = f"its {need} alone need about {use:.0%} of it, so only less {less} would help much"
    text = (
        f"No fault stands out: {case.who.lower()} spend {share:.0%} of the time {what} at {name_lines(places)}; "
        f"{advice}."
    )
    return ProfileVerdict(0, text, None, places[0])
