/**
 * The report that a `%%tile` cell emits, version 1. The `workbench` package writes it and the views draw it.
 *
 * Saved notebooks hold reports, so a field is never removed or given a new meaning within a version; optional
 * fields may be added. An optional field may also be null. Every string is plain text, never markup. Numbers are
 * finite, since JSON has no NaN.
 */

export const MIME_TYPE = 'application/vnd.tile-workbench+json';
export const VERSION = 1;

/**
 * A value, or its JSON gzipped and in base64. A notebook file spends a line on every array element, so the bulky
 * part of a report is stored packed.
 */
export type Packed<T> = T | { gzip: string };

/** A source line: its 1-based position in the kernel's `sources` laid end to end. 0 is "no line". */
export type Line = number;

export interface Report {
  version: number;
  /** The kernels that the cell compiled or called. One kernel built for two targets is two entries. */
  kernels: Kernel[];
  /** A failure that belongs to no kernel, such as one while tracing. */
  error?: Failure | null;
  /** About the whole cell, with their spacing kept: what `--tune` tried, and the winning line to paste. */
  notices?: string[] | null;
}

/** Stored with the cell's output, under `MIME_TYPE`. */
export interface Metadata {
  /** The cell went on to raise a failure that the report showed in full. */
  raises?: boolean | null;
  /** A control has run the cell again since, so the error that it raised is not about this report. */
  superseded?: boolean | null;
  /** The editor's text when the cell ran. */
  source?: string | null;
  /**
   * The widget that holds the controls; by each one's model id, its position for this report; and a number that grows
   * each time that they replace the report. Up to its dot, `row` is the same for all runs of one text in one cell.
   */
  controls?: { row: string; chosen: Record<string, number>; revision: number } | null;
}

export interface Kernel {
  name: string;
  /** As the user would write it: "sm_90a", "gfx942", "cpu". */
  target: string;
  /** The compile-time values, as text: [["M", "4096"], ["stages", "3"]]. */
  parameters: [string, string][];
  /** How it ran. A simulated run has no `timing`. */
  run: 'device' | 'simulated' | 'none';
  /** The device's name, or what the simulator sampled ("4 of 1024 blocks"), or why nothing ran. */
  runNote?: string | null;
  compileSeconds?: number | null;
  /** Why compiling or running stopped. `detail.passes` then holds the passes up to the failure. */
  error?: Failure | null;
  /** One for each output compared with the reference. Empty when there is no reference. */
  checks: Check[];
  /** Why only a part of the result was compared, and what is known of the rest. `checks` may then be empty. */
  partly?: string | null;
  /** Where the simulator looked and found no fault: "all 8 blocks on sm_90a". */
  clean?: string | null;
  /** Present if the compiler, not the kernel, is at fault: the name of the pass, or "" if that is not known. */
  culprit?: string | null;
  timing?: Timing | null;
  /** One for each device function that a call launches. */
  resources: Resources[];
  detail: Packed<Detail>;
}

export interface Failure {
  /** The exception's class: "TileError", "DataRace". */
  kind: string;
  message: string;
  fix?: string | null;
  /** The line at fault, then any others involved. */
  lines?: Line[] | null;
}

export interface Check {
  output: string;
  shape: number[];
  passed: boolean;
  /** Elements compared, and how many of those were outside the tolerance. */
  compared: number;
  wrong: number;
  /** Those that are NaN in the reference too. They count as right, but so would an element that was never written. */
  nans?: number | null;
  /** The largest absolute difference, or null if it is not finite. */
  maxError: number | null;
  rtol: number;
  atol: number;
  /** The tolerance in words, where `rtol` and `atol` do not tell all of it. */
  tolerance?: string | null;
  /** Why it has that tolerance: "it is computed in bfloat16 at line 12". */
  basis?: string | null;
  /** A steady error that makes it wrong, even if no one element is: "its values are 3% too large on average". */
  bias?: string | null;
  /** Of the wrong elements, those that hold what an output starts as. */
  unwritten?: number | null;
  dtype?: string | null;
  /** The worst element; values are text so that "nan" can travel. */
  worst?: { index: number[]; actual: string; expected: string } | null;
  /**
   * Where the errors lie, with the leading dimensions folded into rows and shrunk to at most 64 x 64 cells. One
   * string for each row, one character for each cell: "." not compared, "0" right, "1" to "9" the share of its
   * elements that are wrong (rounded up), "n" some element is NaN or was never written.
   */
  map?: string[] | null;
}

export interface Timing {
  /** The median time of one call. */
  seconds: number;
  /** The work of one call. The rate shown is that of `bound`, or FLOP/s if there are `flops`. */
  flops?: number | null;
  bytes?: number | null;
  bound?: 'compute' | 'memory' | null;
  baseline?: { name: string; seconds: number } | null;
  /** How it was measured: "median of 100 runs, L2 flushed". */
  method?: string | null;
  /** The times varied too much for a ratio. */
  noisy?: boolean | null;
}

export interface Resources {
  name: string;
  /** As text, since a size may be known only at launch: ["32", "ceildiv(n, 128)"]. */
  grid?: string[] | null;
  threads?: number | null;
  registers?: number | null;
  spillBytes?: number | null;
  sharedBytes?: number | null;
  /** Resident warps over the most that a multiprocessor holds, from 0 to 1. */
  occupancy?: number | null;
  /** Resident blocks for each multiprocessor, and what limits them: "registers", "shared memory". */
  blocksPerUnit?: number | null;
  limitedBy?: string | null;
}

export interface Detail {
  /** The cell first, if it defines the kernel, then excerpts of other cells or files that lines point into. */
  sources: Source[];
  /** Every distinct line of IR once, without its newline. Passes share them. */
  irLines: string[];
  passes: Pass[];
  code: Code[];
  warpSize: number;
  layouts: LayoutChoice[];
  pipelines: Pipeline[];
  notes: Note[];
  charts: Chart[];
  /** This cell's runs of this kernel, oldest first, ending with the present one. Empty on a first run. */
  history: Version[];
}

export interface Source {
  name: string;
  /** The number shown beside its first line. For the cell it is the editor's: 2 if `text` leaves out `%%tile`. */
  first: number;
  /** Lines joined by "\n", with no final newline. */
  text: string;
  /** True for the cell that emitted the report, whose editor is then linked to the views. */
  cell?: boolean | null;
}

export interface Pass {
  name: string;
  summary: string;
  seconds: number;
  /**
   * The IR that it left, as indices into `irLines`. Left out, with `origins`, if the pass changed nothing. If it was
   * too long to store, its last line starts "# The last 120 lines are left out here."
   */
  lines?: number[] | null;
  /** For each of `lines`, the source line that it came from. */
  origins?: Line[] | null;
}

export interface Code {
  /** On its button: "CUDA", "PTX", "HIP (gfx942)". */
  label: string;
  language: 'cuda' | 'hip' | 'ptx' | 'sass' | 'amdgcn' | 'llvm' | 'python' | 'text';
  /** The name offered when saving. */
  filename: string;
  /** Empty if `note` says why there is none. */
  text: string;
  origins?: Line[] | null;
  /** Shown above the text: "No disassembler was found". "The first 73 of 555 lines" says that the text is cut. */
  note?: string | null;
}

/** `index[dim] // step % size` adds `stride` for each unit to its axis. A `dim` of -1 counts replicas. */
export interface Digit {
  dim: number;
  step: number;
  size: number;
  axis: 'thread' | 'register' | 'offset';
  stride: number;
}

/** What `Layout.to_data` gives. */
export interface Layout {
  shape: number[];
  digits: Digit[];
  swizzle: { unit: number; ways: number; period: number } | null;
}

export interface LayoutChoice {
  name: string;
  kind: 'fragment' | 'shared' | 'loop';
  dtype: string | null;
  /** The size of an element, which places it in a bank. */
  bits: number | null;
  layout: Layout;
  /** The line that decided it, and why. */
  line: Line;
  reason: string;
  /** The names of the layouts that are converted to this one; each is drawn as before and after. */
  converts?: string[] | null;
}

/** A pipelined loop. */
export interface Pipeline {
  line: Line;
  kind: 'specialized' | 'tma' | 'cp.async' | 'registers' | 'serial';
  /** How often the loop runs, if the compiler knows. */
  iterations?: number | null;
  /** Groups of threads: `count` of them from number `first`. A producer's name starts with "producer". */
  roles: { name: string; first: number; count: number }[];
  buffers: PipelineBuffer[];
}

export interface PipelineBuffer {
  name: string;
  stages: number;
  /** Of one stage. */
  bytes: number;
  /** The line that fills it, and those that read it. */
  line: Line;
  readers: Line[];
  /** The barriers that say that a stage is filled, and that it is free again. */
  full: string | null;
  empty: string | null;
}

/** Shown against its source line. With no line it is about the whole run. */
export interface Note {
  /** The compiler's remark, the simulator's finding, a count of bank conflicts, or a hint about a wrong result. */
  kind: 'remark' | 'finding' | 'bank' | 'hint';
  line: Line;
  /** That of bank conflicts starts "32-way bank conflicts in tile:", with the name of the tile's layout. */
  message: string;
  otherLines?: Line[] | null;
}

export interface Chart {
  title: string;
  /** One sentence under the title on how to read it. */
  caption?: string | null;
  /**
   * `Figure.to_plotly_json()` with plain lists, and with no template, title, size or colours: the views add
   * those to suit the theme. Without plotly only scatter, bar, histogram and box traces are drawn, on one pair of
   * linear, logarithmic or category axes. Plotly reads tags in text, so the writer escapes the user's names.
   */
  figure: { data: Trace[]; layout?: Record<string, unknown> };
}

export interface Trace {
  type?: string;
  name?: string;
  mode?: string;
  x?: (number | string | null)[];
  y?: (number | string | null)[];
  [option: string]: unknown;
}

export interface Version {
  /** "run 3" */
  label: string;
  /** The whole cell as it was then. The views diff each version against the one before. */
  source: string;
  seconds: number | null;
  passed: boolean | null;
  /** The name of the error, if it gave no result. */
  error?: string | null;
  /** Its tensors and its target. Only times of the same problem compare. */
  problem?: string | null;
  noisy?: boolean | null;
  /** Its speed over that of the version with the label `against`, or null if either was too noisy. */
  change?: { against: string; speedup: number | null } | null;
}
