/** Colours one line of code. A line stands alone, so that only the lines on screen need be read. */
import type { Language } from '../report';

/** The characters from the first offset up to the second. */
export type Span = [number, number];

export interface Token {
  text: string;
  classes: string;
}

type Grammar = Record<string, RegExp>;

const words = (list: string): RegExp => new RegExp(`\\b(?:${list.replace(/\s+/g, '|')})\\b`);
const string = /"(?:[^"\\]|\\.)*"?/;
const number = /\b(?:0[xfd][\da-fA-F]+|\d+\.?\d*(?:e[+-]?\d+)?)[uUlLf]*\b/;
const call = /\b[A-Za-z_]\w*(?=\()/;

const PYTHON: Grammar = {
  comment: /#.*|^%%.*/,
  string: /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/,
  keyword: words(`and as assert break class continue def elif else for from if import in is lambda not or pass raise
    return while with True False None`),
  type: /\b(?:bool|b?float\d+\w*|u?int\d+|handle)\b|^\s*@[\w.]+/,
  call,
  number,
};

const C: Grammar = {
  comment: /\/\/.*|\/\*.*?\*\//,
  string,
  keyword: words(`__\\w+__ alignas asm auto break const constexpr continue do else extern false for if inline
    reinterpret_cast return sizeof static struct template true typedef typename union using volatile while`),
  type: /^\s*#\s*\w+|\b(?:bool|char|double|float\d?|u?int\d?|long|short|signed|unsigned|void|half\d?|\w+_t)\b/,
  call,
  number,
};

const ASSEMBLY: Grammar = {
  comment: /\/\/.*|\/\*.*?\*\/|;\s+\S.*|^;.*/,
  string,
  keyword: /^\s*\.\w+|@!?%?\w+/,
  type: /%[\w.]+|\b(?:U?[RP](?:\d+|[ZT])|[sva]\d+)\b|\b[sva]\[\d+:\d+\]/,
  call: /(?<=^\s*|\*\/\s+|@!?%?\w+\s+|= )[A-Za-z][\w.:]*(?=\s|;|$)/,
  number,
};

function compile(grammar: Grammar): RegExp {
  const rules = Object.entries(grammar).map(([kind, rule]) => `(?<${kind}>${rule.source})`);
  return new RegExp(rules.join('|'), 'g');
}

const [python, c, assembly] = [PYTHON, C, ASSEMBLY].map(compile);
const SCANNERS: Partial<Record<Language, RegExp>> = {
  python,
  cuda: c,
  hip: c,
  ptx: assembly,
  sass: assembly,
  amdgcn: assembly,
  llvm: assembly,
};

/** Where `query` occurs, in any case. */
export function occurrences(text: string, query: string): Span[] {
  if (!query) return [];
  const pattern = new RegExp(query.replace(/[^\w\s]/g, '\\$&'), 'gi');
  return [...text.matchAll(pattern)].map(match => [match.index, match.index + match[0].length]);
}

export function contains(text: string, query: string): boolean {
  return query !== '' && text.toLowerCase().includes(query.toLowerCase());
}

/** Splits a line wherever its colour changes. `marks` gives further classes and the spans that they cover. */
export function tokenize(text: string, language: Language, marks: Record<string, Span[]>): Token[] {
  const kinds = new Array<string>(text.length).fill('');
  const scanner = SCANNERS[language];
  for (const match of scanner ? text.matchAll(scanner) : []) {
    const [kind] = Object.entries(match.groups ?? {}).find(([, found]) => found !== undefined) ?? [];
    kinds.fill(`tw-${kind}`, match.index, match.index + match[0].length);
  }
  for (const [mark, spans] of Object.entries(marks)) {
    for (const [start, end] of spans) for (let at = start; at < end; at++) kinds[at] += ` ${mark}`;
  }
  const tokens: Token[] = [];
  for (let start = 0, end = 1; end <= text.length; end++) {
    if (kinds[end] === kinds[start]) continue;
    tokens.push({ text: text.slice(start, end), classes: kinds[start] });
    start = end;
  }
  return tokens;
}
