/** Of the many lines that one source line became, finds the one that does its work. */

/** A GEMM in the IR, C, PTX, machine code or LLVM, and not the fences that are named after one. */
const GEMM = /(?:mf?ma|\bgemm)\(|mma_(?:m\d|async)|(?:mfma|wmma)_[fi]\d|mma\.sync|MMA\.|llvm\.(?:fmuladd|fma)\./;
const HOUSEKEEPING = /barrier|fence|sync_|commit|wait|descriptor|^\s*(?:[#{}]|(?:for|if|else|while)\b)/;

function rank(text: string): number {
  const kind = GEMM.test(text) ? 2 : HOUSEKEEPING.test(text) ? 0 : 1;
  // What was hoisted out of a loop is indented less than what stayed.
  return kind * 1000 + text.length - text.trimStart().length;
}

/** Its position among `texts`, or -1 if there are none. */
export function landing(texts: string[]): number {
  const ranks = texts.map(rank);
  return ranks.indexOf(ranks.reduce((best, each) => Math.max(best, each), -1));
}
