"""The format of the report that a `%%tile` cell emits. The extension's build turns these records into its own types.

Saved notebooks hold reports, so a field is never removed or given a new meaning within a version; optional fields may
be added. Every string is plain text, never markup. Numbers are finite, since JSON has no NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

MIME_TYPE = "application/vnd.tile-workbench+json"
VERSION = 1

#: A source line: its 1-based position in the kernel's `sources` laid end to end. 0 is "no line".
Line = int
RunKind = Literal["device", "simulated", "none"]
Bound = Literal["compute", "memory"]
Language = Literal["cuda", "hip", "ptx", "sass", "amdgcn", "llvm", "python", "text"]
#: The compiler's remark, the simulator's finding, a count of bank conflicts, or a hint about a wrong result.
NoteKind = Literal["remark", "finding", "bank", "hint"]
ArrayType = Literal["float32", "float64", "int32", "int64", "uint64", "uint8"]
#: What is added to an element's mark, in `ValuesData.marks`.
WRONG = 1
UNWRITTEN = 2
ListingGroup = Literal["source", "ir", "code", "ptx", "machine"]
Tone = Literal["good", "bad"]
#: A line in which each numbered name is marked: `MARK`, its text, `FIELD` before each variable that it stands for, and
#: `MARK` again. Text that stands for none, such as an address, never counts as a change.
ComparedLine = str
MARK = "\x1f"
FIELD = "\x1e"


class ReportData(TypedDict):
    version: int
    kernels: list[KernelData]  #: Those that the cell compiled or called. One built for two targets is two entries.
    error: NotRequired[FailureData | None]  #: A failure that belongs to no kernel, such as one while tracing.
    #: About the whole cell, with their spacing kept: what `--tune` tried, and the winning line to paste.
    notices: NotRequired[list[str] | None]
    #: A `VersionsData`, if there are two to compare. The report of `workbench.diff` has this and no kernels.
    versions: NotRequired[PackedData | None]


class Metadata(TypedDict, total=False):
    """Stored with the cell's output, under `MIME_TYPE`."""

    raises: bool | None  #: The cell went on to raise a failure that the report showed in full.
    superseded: bool | None  #: A control has run the cell again since, so the cell's error is not about this report.
    source: str | None  #: The editor's text when the cell ran.
    controls: ControlsData | None


class ControlsData(TypedDict):
    row: str  #: The widget that holds them. Up to its dot, it is the same for all runs of one text in one cell.
    chosen: dict[str, int]  #: By each one's model id, its position for this report.
    revision: int  #: It grows each time that they replace the report.


class KernelData(TypedDict):
    name: str
    target: str  #: As the user would write it: "sm_90a", "gfx942", "cpu".
    parameters: list[list[str]]  #: The compile-time values, as text: [["M", "4096"], ["stages", "3"]].
    run: RunKind  #: A simulated run has no `timing`.
    runNote: NotRequired[str | None]  #: The device's name, or what the simulator sampled, or why nothing ran.
    compileSeconds: NotRequired[float | None]
    error: NotRequired[FailureData | None]  #: Why compiling or running stopped. `detail` has the passes up to there.
    checks: list[CheckData]  #: One for each output compared with the reference. Empty when there is no reference.
    #: Why only a part of the result was compared, and what is known of the rest. `checks` may then be empty.
    partly: NotRequired[str | None]
    pending: NotRequired[str | None]  #: In a preview, which has no verdict: what has not been done yet.
    clean: NotRequired[str | None]  #: Where the simulator looked and found no fault: "all 8 blocks on sm_90a".
    culprit: NotRequired[str | None]  #: If the compiler is at fault: the name of the pass, or "" if that is not known.
    timing: NotRequired[TimingData | None]
    resources: list[ResourcesData]  #: One for each device function that a call launches.
    operator: NotRequired[bool | None]  #: It is a function that launches kernels, and has no passes or code of its own.
    launches: NotRequired[list[LaunchShareData] | None]  #: The kernels that one call of an operator launches.
    detail: DetailData | PackedData  #: A notebook file spends a line on every array element, so this is stored packed.


class PackedData(TypedDict):
    gzip: str  #: A value's JSON, gzipped and in base64.


class FailureData(TypedDict):
    kind: str  #: The exception's class: "TileError", "DataRace".
    message: str
    fix: NotRequired[str | None]
    lines: NotRequired[list[Line] | None]  #: The line at fault, then any others involved.


class CheckData(TypedDict):
    output: str
    gradient: NotRequired[bool | None]  #: It checks the gradient of the input that `output` names.
    shape: list[int]
    passed: bool
    compared: int
    wrong: int  #: Of the elements compared, those outside the tolerance.
    #: Those that are NaN in the reference too. They count as right, but so would an element that was never written.
    nans: NotRequired[int | None]
    maxError: float | None  #: The largest absolute difference, or None if it is not finite.
    rtol: float
    atol: float
    tolerance: NotRequired[str | None]  #: In words, where `rtol` and `atol` do not tell all of it.
    basis: NotRequired[str | None]  #: Why it has that tolerance: "it is computed in bfloat16 at line 12".
    #: A steady error that makes it wrong, even if no one element is: "its values are 3% too large on average".
    bias: NotRequired[str | None]
    unwritten: NotRequired[int | None]  #: Of the wrong elements, those that hold what an output starts as.
    dtype: NotRequired[str | None]
    worst: NotRequired[ElementData | None]
    #: Where the errors lie, with the leading dimensions folded into rows and shrunk to at most 64 x 64 cells. One
    #: string for each row, one character for each cell: "." not compared, "0" right, "1" to "9" the share of its
    #: elements that are wrong (rounded up), "n" some element is NaN or was never written.
    map: NotRequired[list[str] | None]


class ElementData(TypedDict):
    index: list[int]
    actual: str  #: Values are text, so that "nan" can travel.
    expected: str


class TimingData(TypedDict):
    seconds: float  #: The median time of one call.
    flops: NotRequired[float | None]  #: The work of one call.
    bytes: NotRequired[int | None]
    bound: NotRequired[Bound | None]  #: The rate shown is this one's, or else FLOP/s if there are `flops`.
    baseline: NotRequired[BaselineData | None]
    baselines: NotRequired[list[BaselineData] | None]  #: All of them, where `baseline` is the first.
    backward: NotRequired[BackwardData | None]
    method: NotRequired[str | None]  #: How it was measured: "median of 100 runs, L2 flushed".
    noisy: NotRequired[bool | None]  #: The times varied too much for a ratio.


class BaselineData(TypedDict):
    name: str
    seconds: float
    noisy: NotRequired[bool | None]  #: It bears no ratio. Where this is not said, `TimingData.noisy` tells.


class BackwardData(TypedDict):
    seconds: float  #: The median time of one backward pass.
    baselines: NotRequired[list[BaselineData] | None]


class LaunchShareData(TypedDict):
    name: str
    calls: int
    seconds: float | None  #: Of all its calls together, timed apart from the other launches.
    backward: NotRequired[bool | None]  #: It belongs to the backward pass.


class ResourcesData(TypedDict):
    name: str
    grid: NotRequired[list[str] | None]  #: As text, since a size may be known only at launch: "ceildiv(n, 128)".
    threads: NotRequired[int | None]
    registers: NotRequired[int | None]
    spillBytes: NotRequired[int | None]
    sharedBytes: NotRequired[int | None]
    occupancy: NotRequired[float | None]  #: Resident warps over the most that a multiprocessor holds, from 0 to 1.
    blocksPerUnit: NotRequired[int | None]  #: Resident blocks for each multiprocessor.
    limitedBy: NotRequired[str | None]  #: What limits those: "registers", "shared memory".


class DetailData(TypedDict):
    #: The cell first, if it defines the kernel, then excerpts of other cells or files that lines point into.
    sources: list[SourceData]
    irLines: list[str]  #: Every distinct line of IR once, without its newline. Passes share them.
    passes: list[PassData]
    code: list[CodeData]
    warpSize: int
    layouts: list[LayoutChoiceData]
    pipelines: list[PipelineData]
    notes: list[NoteData]
    charts: list[ChartData]
    history: list[VersionData]  #: This cell's runs of this kernel, from the oldest to the present. Empty at first.
    diagnosis: NotRequired[list[FindingData] | None]  #: Where a wrong result went wrong. The most telling is first.
    tiles: NotRequired[TilesData | None]
    profile: NotRequired[ProfileData | None]
    unprofiled: NotRequired[str | None]  #: Why a profile that was asked for is missing: "it did not run on a GPU".
    estimate: NotRequired[EstimateData | None]


class FindingData(TypedDict):
    #: Names are between backticks. An operator repeats those of its kernels, each after "In `name`: ".
    message: str
    line: Line
    write: int | None  #: The one of `TilesData.writes` that shows it.


class TilesData(TypedDict):
    writes: list[WriteData]  #: In the order of the run, block after block.
    arrays: list[ArrayData]  #: Every distinct array once. Writes share them.
    opening: int  #: The write to show first.
    against: str | None  #: Where the expected values came from: "version 2".
    note: str | None  #: What was not looked at, or is not listed.


class WriteData(TypedDict):
    """A tile after a line wrote it."""

    name: str
    dtype: str
    shape: list[int]
    layout: str  #: The name of its entry in `layouts`, if it has one.
    line: Line
    block: list[IndexData]
    loops: list[IndexData]  #: The outermost first.
    wrong: int | None  #: How many elements are outside the tolerance, or None if nothing was expected.
    values: NotRequired[ValuesData]  #: Left out if there was no room.


class IndexData(TypedDict):
    name: str
    value: int


class ValuesData(TypedDict):
    """Positions in `TilesData.arrays`."""

    first: int  #: The element that they start at, in row-major order. Of a huge tile they hold only a part.
    value: int
    expected: int | None
    marks: int
    positions: list[int]  #: For a part of a tensor: its indices there, along each axis. Empty for a tile.


class ArrayData(TypedDict):
    type: ArrayType  #: It holds every value of the tile's dtype exactly.
    gzip: (
        str  #: The lowest byte of every element, then the next byte of every element and so on, gzipped and in base64.
    )


class SourceData(TypedDict):
    name: str
    first: int  #: The number beside its first line. For the cell it is the editor's: 2 if `text` leaves out `%%tile`.
    text: str  #: Its lines, with no final newline.
    cell: NotRequired[bool | None]  #: True for the cell that emitted the report, whose editor is linked to the views.


class PassData(TypedDict):
    name: str
    summary: str
    seconds: float
    #: The IR that it left, as indices into `irLines`. Left out, with `origins`, if the pass changed nothing. If it was
    #: too long to store, its last line starts "# The last 120 lines are left out here."
    lines: NotRequired[list[int] | None]
    origins: NotRequired[list[Line] | None]  #: For each of `lines`, the source line that it came from.


class CodeData(TypedDict):
    label: str  #: On its button: "CUDA", "PTX", "HIP (gfx942)".
    language: Language
    filename: str  #: The name offered when saving.
    text: str  #: Empty if `note` says why there is none.
    origins: NotRequired[list[Line] | None]
    #: Shown above the text: "No disassembler was found". "The first 73 of 555 lines" says that the text is cut.
    note: NotRequired[str | None]


class LayoutChoiceData(TypedDict):
    name: str
    #: In tensor memory, "tmem", a layout's thread is the lane, and its register counts elements along that.
    kind: Literal["fragment", "shared", "tmem", "loop"]
    dtype: str | None
    bits: int | None  #: The size of an element, which places it in a bank.
    layout: LayoutData  #: What `Layout.to_data` gives.
    line: Line  #: The line that decided it.
    reason: str
    converts: NotRequired[list[str] | None]  #: The layouts that are converted to this one, drawn as before and after.


class LayoutData(TypedDict):
    shape: list[int]
    digits: list[DigitData]
    swizzle: SwizzleData | None


class DigitData(TypedDict):
    dim: int  #: -1 counts replicas.
    step: int
    size: int
    axis: Literal["thread", "register", "offset"]
    stride: int  #: What each unit of `index[dim] // step % size` adds to its axis.


class SwizzleData(TypedDict):
    unit: int
    ways: int
    period: int


class PipelineData(TypedDict):
    line: Line  #: That of the loop.
    kind: Literal["specialized", "tma", "cp.async", "registers", "serial"]
    iterations: NotRequired[int | None]  #: How often the loop runs, if the compiler knows.
    roles: list[RoleData]
    buffers: list[PipelineBufferData]


class RoleData(TypedDict):
    name: str  #: A producer's starts with "producer".
    first: int  #: Its threads are `count` from this number.
    count: int


class PipelineBufferData(TypedDict):
    name: str
    stages: int
    bytes: int  #: Of one stage.
    line: Line  #: The line that fills it.
    readers: list[Line]
    full: str | None  #: The barrier that says that a stage is filled.
    empty: str | None  #: The one that says that it is free again.


class NoteData(TypedDict):
    kind: NoteKind
    line: Line  #: It is shown against this. With no line it is about the whole run.
    message: str  #: That of bank conflicts starts "32-way bank conflicts in tile:", with the name of the tile's layout.
    otherLines: NotRequired[list[Line] | None]


class ProfileData(TypedDict):
    verdict: str
    fault: bool  #: The verdict names something to mend.
    line: Line  #: The one that the verdict is about.
    note: str  #: The overhead, and whether the profiled build gave the plain one's result.
    doubtful: bool  #: It did not, or that could not be told.
    launches: list[LaunchProfileData]
    countersNote: str  #: What Nsight Compute read, or why it read nothing.
    stalls: list[StallsData]
    pipes: list[AmountData]  #: How busy it found each pipe, from 0 to 1.


class AmountData(TypedDict):
    name: str
    value: float


class StallsData(TypedDict):
    line: Line
    share: float  #: Of all the samples of warps.
    reasons: list[AmountData]  #: Parts of its own samples, the largest first.
    pipes: list[AmountData]  #: Its instructions, counted once for each warp.


class LaunchProfileData(TypedDict):
    name: str
    line: Line
    seconds: float  #: Of the profiled build.
    hertz: float
    sites: list[SiteData]
    roles: list[RoleTimeData]
    timelines: list[TimelineData]
    blocks: BlocksData


class SiteData(TypedDict):
    """One wait, or one stretch of work."""

    line: Line
    activity: str  #: What it does or waits for: "product", "load".
    wait: bool
    label: str  #: "waiting for the load at line 14"
    others: list[Line]  #: The other lines that are timed with it.
    loops: list[Line]  #: Those around it, outermost first.


class RoleTimeData(TypedDict):
    name: str
    computes: bool  #: Its time is the kernel's, as a producer's is not.
    cycles: list[int]  #: At each site, summed over all blocks.


class TimelineData(TypedDict):
    block: int
    reason: str  #: Why this block was followed: "slowest".
    lanes: list[LaneData]


class LaneData(TypedDict):
    role: str
    first: int  #: It stands for `count` threads from this one.
    count: int
    sites: list[int]  #: Of its spans, each of which starts where the one before ends.
    cycles: list[int]
    cut: bool  #: It went on for longer than is kept here.


class BlocksData(TypedDict):
    count: int
    multiprocessors: int
    idle: float  #: The part of their time that comes after their last blocks.
    merged: bool  #: There are too many to draw, so each bar is a time in which its multiprocessor had any block.
    rows: list[int]  #: For each bar: its multiprocessor, and its start and length in nanoseconds.
    starts: list[int]
    lengths: list[int]


class EstimateData(TypedDict):
    seconds: float
    basis: str  #: "from a model of the H100, with a median error of 12%"
    verdict: str
    fault: bool
    line: Line
    bound: str  #: The one of `times` that limits it.
    times: list[AmountData]  #: The seconds that each resource would take on its own.
    lines: list[LineEstimateData]
    launches: NotRequired[list[str]]  #: A sentence on the waves and the occupancy of each.


class LineEstimateData(TypedDict):
    line: Line
    seconds: float
    instructions: int  #: Counted once for each warp, over the whole grid.
    conflicts: float | None  #: The passes through the banks over the fewest possible.
    efficiency: float | None  #: The part of the global memory that it moves which it uses.
    spillBytes: int


class ChartData(TypedDict):
    title: str
    caption: NotRequired[str | None]  #: One sentence under the title on how to read it.
    #: `Figure.to_plotly_json()` with plain lists, and with no template, title, size or colours: the views add those to
    #: suit the theme. Plotly reads tags in text, so the writer escapes the user's names.
    figure: FigureData


class FigureData(TypedDict):
    data: list[TraceData]
    layout: NotRequired[dict[str, Any]]  #: Without plotly there is one pair of linear, logarithmic or category axes.


class TraceData(TypedDict, total=False):
    type: str  #: Without plotly only scatter, bar, histogram and box traces are drawn.
    name: str
    mode: str
    orientation: str
    boxpoints: str
    x: Sequence[float | str | None]
    y: Sequence[float | str | None]


class VersionData(TypedDict):
    label: str  #: "version 3"
    source: str  #: The whole cell as it was then. The views diff each version against the one before.
    seconds: float | None
    passed: bool | None
    error: NotRequired[str | None]  #: The name of the error, if it gave no result.
    problem: NotRequired[str | None]  #: Its tensors and its target. Only times of the same problem compare.
    noisy: NotRequired[bool | None]
    change: NotRequired[ChangeData | None]


class ChangeData(TypedDict):
    against: str  #: The label of an earlier version.
    speedup: float | None  #: Over that one, or None if either was too noisy.


class VersionsData(TypedDict):
    lines: list[ComparedLine]  #: Every distinct line once.
    texts: list[ComparedTextData]  #: Every distinct listing once.
    snapshots: list[SnapshotData]  #: One for each kernel of each run, from the oldest.
    comparisons: list[list[ComparisonData]]  #: By the position of the snapshot before, and then of the one after.


class ComparedTextData(TypedDict):
    lines: list[int]
    shape: int  #: Equal for those that are the same but for names.


class SnapshotData(TypedDict):
    key: str  #: It stays the same in the cell's later reports.
    label: str  #: "version 3 · block=128 · sm_80"
    against: int  #: The snapshot to compare it with at first.
    kernel: int | None  #: Its position in the report's `kernels`, if it is one of them.
    listings: list[ComparedData]


class ComparedData(TypedDict):
    group: ListingGroup
    name: str  #: Of the file, the pass or the language.
    language: Language
    text: int | None  #: Its position in `texts`, or None if there was no room.
    numbers: list[int] | None  #: Those beside its lines, if they do not count from 1.


class ComparisonData(TypedDict):
    figures: list[FigureChangeData]
    mix: MixData | None
    gone: list[str]  #: Remarks.
    new: list[str]


class FigureChangeData(TypedDict):
    name: str
    before: str
    after: str
    change: str  #: "+8", "1.3× faster", "too noisy to compare", or nothing.
    tone: Tone | None


class MixData(TypedDict):
    """Counts of the instructions as they are written, however often each runs."""

    language: str
    before: int
    after: int
    changed: list[InstructionCountData]  #: The kinds whose counts changed most.
    others: int  #: How many more kinds changed.


class InstructionCountData(TypedDict):
    name: str
    before: int
    after: int
