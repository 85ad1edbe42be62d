/** A profile's times by line, and the colours of its activities. */
import type { EstimateData, LaneData, LaunchProfileData, Line, RoleTimeData, SiteData } from '../report';
import { percent } from './format';
import type { Program } from './program';

/** Parts of the whole time, from 0 to 1. */
export interface LineShare {
  working: number;
  waiting: number;
  /** By label, the largest first. */
  parts: [string, number][];
  /** The other lines whose time it holds. */
  others: Line[];
}

export const sum = (values: number[]): number => values.reduce((total, value) => total + value, 0);

function byLine(timed: [SiteData, number][]): Map<Line, LineShare> {
  const shares = new Map<Line, LineShare>();
  for (const [site, share] of timed.filter(([, share]) => share > 0)) {
    const line = shares.get(site.line) ?? { working: 0, waiting: 0, parts: [], others: [] };
    line[site.wait ? 'waiting' : 'working'] += share;
    const same = line.parts.find(([label]) => label === site.label);
    if (same) same[1] += share;
    else line.parts.push([site.label, share]);
    line.parts.sort((first, second) => second[1] - first[1]);
    line.others = [...new Set([...line.others, ...site.others])];
    shares.set(site.line, line);
  }
  return shares;
}

/** Each site with its part of the time of some roles. */
export function siteShares(launch: LaunchProfileData, roles: RoleTimeData[], whole = 1): [SiteData, number][] {
  const total = sum(roles.flatMap(role => role.cycles)) || 1;
  return launch.sites.map((site, at) => [site, (whole * sum(roles.map(role => role.cycles[at]))) / total]);
}

export const roleShares = (launch: LaunchProfileData, role: RoleTimeData): Map<Line, LineShare> =>
  byLine(siteShares(launch, [role]));

export function estimatedShares({ lines, seconds }: EstimateData): Map<Line, LineShare> {
  const parts = lines.filter(each => each.seconds > 0).map(each => [each.line, each.seconds / seconds] as const);
  return new Map(parts.map(([line, working]) => [line, { working, waiting: 0, parts: [], others: [] }]));
}

/** Of the whole call: the measured shares of the roles that compute, or else the estimate's. */
export function programShares({ profile, estimate }: Program): { shares: Map<Line, LineShare>; estimated: boolean } {
  if (!profile) return { shares: estimate ? estimatedShares(estimate) : new Map<Line, LineShare>(), estimated: true };
  const whole = sum(profile.launches.map(launch => launch.seconds));
  const computing = (launch: LaunchProfileData): RoleTimeData[] => launch.roles.filter(role => role.computes);
  const timed = profile.launches.flatMap(launch => siteShares(launch, computing(launch), launch.seconds / whole));
  return { shares: byLine(timed), estimated: false };
}

/** Shares below this are not worth a figure. */
export const LEAST_SHARE = 0.005;

export function describeShare({ parts }: LineShare): string {
  const said = parts.filter(([, share]) => share >= LEAST_SHARE);
  return said.map(([label, share]) => `${percent(share)} ${label}`).join(', ');
}

/** Where each span of a lane ends, in cycles. */
export function endsOf(lane: LaneData): number[] {
  let end = 0;
  return lane.cycles.map(cycles => (end += cycles));
}

const HUES: Record<string, number> = {
  product: 215,
  arithmetic: 150,
  copy: 28,
  load: 28,
  'global memory': 28,
  store: 50,
  atomics: 285,
  barrier: 345,
  'other blocks': 285,
};

/** Work is strong, and a wait is the pale shade of the work that it waits for. */
export function siteColour({ activity, wait }: SiteData, dark: boolean): string {
  const saturation = activity in HUES ? (dark && wait ? 38 : 62) : 0;
  return `hsl(${HUES[activity] ?? 0} ${saturation}% ${wait ? (dark ? 27 : 84) : dark ? 56 : 52}%)`;
}

/** A site's label without its lines, as a legend has it. */
export const kindOf = ({ label }: SiteData): string =>
  label.replace(/ (at|from) lines? .*/, '').replace(/the (\w+?)s?$/, '$1s');
