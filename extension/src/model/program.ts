/** A kernel's detail, unpacked and indexed for the views. */
import type { CodeData, DetailData, FailureData, KernelData, Line, NoteData } from '../report';
import { gunzip } from './packing';
import { bareLines, offsetOf, type Selection } from './selection';

export interface SourceLine {
  line: Line;
  number: number;
  text: string;
  file: string;
  /** The `bareLines` of its source, and its position among them. */
  source: string[];
  index: number;
  inCell: boolean;
  notes: NoteData[];
}

export interface Listing {
  lines: string[];
  origins: Line[];
  /** The number of its last lines that the report lacks. */
  omitted?: number;
}

export interface Step {
  /** Unique, although a pass may run twice. */
  key: string;
  name: string;
  summary: string;
  seconds: number;
  changed: boolean;
  listing: Listing;
}

export interface Program extends DetailData {
  lines: SourceLine[];
  steps: Step[];
}

async function unpack(value: KernelData['detail']): Promise<DetailData> {
  if (!('gzip' in value)) return value;
  return (await gunzip(value.gzip).json()) as DetailData;
}

/** A failure is shown against its lines too, unless the writer already put it there. */
function withFailure(notes: NoteData[], failure: FailureData | null | undefined): NoteData[] {
  const [line, ...otherLines] = failure?.lines ?? [];
  if (!failure || !line || notes.some(note => note.kind === 'finding' && note.line === line)) return notes;
  return [{ kind: 'finding', line, otherLines, message: failure.message }, ...notes];
}

function sourceLines(detail: DetailData, notes: NoteData[]): SourceLine[] {
  const lines: SourceLine[] = [];
  for (const { name, first, text, cell } of detail.sources) {
    const common = { file: name, source: bareLines(text), inCell: Boolean(cell) };
    text.split('\n').forEach((text, index) => {
      lines.push({ ...common, index, line: lines.length + 1, number: first + index, text, notes: [] });
    });
  }
  for (const note of notes) {
    for (const line of new Set([note.line, ...(note.otherLines ?? [])])) lines[line - 1]?.notes.push(note);
  }
  return lines;
}

function steps(detail: DetailData): Step[] {
  const runs = new Map<string, number>();
  let listing: Listing = { lines: [], origins: [] };
  return detail.passes.map(({ name, summary, seconds, lines, origins }) => {
    const run = (runs.get(name) ?? 0) + 1;
    runs.set(name, run);
    if (lines) {
      const texts = lines.map(index => detail.irLines[index]);
      const omitted = Number(/^# The last (\d+) lines are left out here/.exec(texts.at(-1) ?? '')?.[1] ?? 0);
      listing = { lines: texts, origins: origins ?? [], omitted };
    }
    return { key: run > 1 ? `${name} (${run})` : name, name, summary, seconds, changed: Boolean(lines), listing };
  });
}

const programs = new WeakMap<KernelData, Promise<Program>>();

/** It is the same object each time, so a view's state may hold parts of it. */
export function loadProgram(kernel: KernelData): Promise<Program> {
  const program = programs.get(kernel) ?? indexed(kernel);
  programs.set(kernel, program);
  return program;
}

async function indexed(kernel: KernelData): Promise<Program> {
  const detail = await unpack(kernel.detail);
  const notes = withFailure(detail.notes, kernel.error);
  return { ...detail, notes, lines: sourceLines(detail, notes), steps: steps(detail) };
}

/** The line of this program that is selected, or 0. */
export function selectedLine(program: Program, selected: Selection | null): Line {
  if (!selected) return 0;
  for (const { line, source } of program.lines.filter(at => at.index === 0)) {
    const offset = offsetOf(source, selected.lines);
    const index = selected.index - offset;
    if (offset >= 0 && index >= 0 && index < source.length) return line + index;
  }
  return 0;
}

export const isCut = (code: CodeData): boolean => /^The first \d+ of \d+ lines/.test(code.note ?? '');

/** The name of the shared tile whose bank conflicts a note counts. */
export function conflictedTile(note: NoteData): string | undefined {
  return note.kind === 'bank' ? / in (.+?): /.exec(note.message)?.[1] : undefined;
}

/** "line 12", with the file if it is not the cell. */
export function describeLine(program: Program, line: Line): string {
  const at = program.lines[line - 1];
  if (!at) return '';
  return at.inCell ? `line ${at.number}` : `${at.file.split('/').pop()}:${at.number}`;
}

/** The step with a key. Without one: the last if the compile failed there, else the first that changed anything. */
export function findStep(steps: Step[], key: string | null, failed: boolean): number {
  const named = steps.findIndex(step => step.key === key);
  if (named >= 0) return named;
  if (failed) return steps.map(step => step.changed).lastIndexOf(true);
  return Math.max(
    0,
    steps.findIndex((step, index) => index > 0 && step.changed),
  );
}
