/**
 * Compares listings in which the writer has marked the numbered names (see workbench/versions/names.py). A line counts as
 * unchanged only under one pairing of the two sides' variables, one to one, so a poor pairing shows too much but hides
 * nothing.
 */
import { FIELD, MARK } from '../report';
import { diffKeyed, matches, split, type Keyed, type Row, type Word } from './diff';

interface MarkedLine {
  /** The text before, between and after its marks. */
  fixed: string[];
  marks: { text: string; variables: string[] }[];
  variables: string[];
  template: string;
}

export const textOf = (line: string): string =>
  line
    .split(MARK)
    .map(part => part.split(FIELD)[0])
    .join('');

function parse(line: string, indents: boolean): MarkedLine {
  const parts = line.split(MARK);
  const fixed = parts.filter((_, at) => at % 2 === 0);
  const marks = parts
    .filter((_, at) => at % 2)
    .map(part => part.split(FIELD))
    .map(([text, ...variables]) => ({ text, variables }));
  const template = fixed.join(MARK);
  return {
    fixed,
    marks,
    variables: marks.flatMap(mark => mark.variables),
    template: indents ? template : template.trim(),
  };
}

/** For each variable, the kind of line where it first appears and its place there. */
function births(lines: MarkedLine[]): Map<string, string> {
  const found = new Map<string, string>();
  for (const { variables, template } of lines) {
    variables.forEach((variable, at) => found.has(variable) || found.set(variable, template + at));
  }
  return found;
}

const keysOf = (lines: MarkedLine[], name: (variable: string) => string | undefined): string[] =>
  lines.map(line => [line.template, ...line.variables.map(name)].join(FIELD));

/** For each side, a shared name for each variable that has a partner. Those that most often stand alike are paired. */
function pairing(sides: MarkedLine[][]): Map<string, string>[] {
  const names = sides.map(() => new Map<string, string>());
  // Lines are matched first where their variables also began alike, and then by their form alone.
  for (const hints of [sides.map(births), undefined]) {
    const [before, after] = sides.map((lines, side) =>
      keysOf(lines, variable => names[side].get(variable) ?? hints?.[side].get(variable)),
    );
    const votes = new Map<string, number>();
    for (const [i, j] of matches(before, after)) {
      sides[0][i].variables.forEach((variable, at) => {
        const pair = variable + FIELD + sides[1][j].variables[at];
        votes.set(pair, (votes.get(pair) ?? 0) + 1);
      });
    }
    for (const [pair] of [...votes].sort((first, second) => second[1] - first[1])) {
      const both = pair.split(FIELD);
      if (both.some((variable, side) => names[side].has(variable))) continue;
      const name = `#${names[0].size}`;
      both.forEach((variable, side) => names[side].set(variable, name));
    }
  }
  for (const variable of births(sides[0]).keys()) {
    if (!names.some(own => own.has(variable))) for (const own of names) own.set(variable, `=${variable}`);
  }
  return names;
}

function wordsOf({ fixed, marks }: MarkedLine, name: (variable: string) => string): Word[] {
  const words = split(fixed[0]);
  marks.forEach(({ text, variables }, at) => {
    const stem = /\w$/.test(fixed[at]) ? words.pop() : undefined;
    words.push({ text: (stem?.text ?? '') + text, key: (stem?.key ?? '') + MARK + variables.map(name).join() });
    words.push(...split(fixed[at + 1]));
  });
  return words;
}

/** With `indents`, a line that is indented differently has changed. */
export function diffMarked(before: string[], after: string[], indents: boolean): Row[] {
  const sides = [before, after].map(lines => lines.map(line => parse(line, indents)));
  const [first, second] = pairing(sides).map((names, side): Keyed => {
    const name = (variable: string): string => names.get(variable) ?? `${side} ${variable}`;
    return { keys: keysOf(sides[side], name), words: index => wordsOf(sides[side][index], name) };
  });
  return diffKeyed(first, second);
}
