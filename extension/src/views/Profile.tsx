/** Where the time goes: measured on a GPU, or estimated without one. */
import type { ComponentChildren, VNode } from 'preact';
import { useMemo } from 'preact/hooks';
import { bytes, classes, duration, integer, percent, significant } from '../model/format';
import { describeShare, estimatedShares, LEAST_SHARE, roleShares, type LineShare } from '../model/profile';
import { describeLine, type Program } from '../model/program';
import type { AmountData, EstimateData, LaunchProfileData, Line, LineEstimateData, ProfileData } from '../report';
import { Blocks } from './Blocks';
import { useScene } from './context';
import { Choice, Facts, Prose, Quote } from './parts';
import { Bars } from './Shares';
import { Source } from './Source';
import { Timeline } from './Timeline';

const RESOURCES: Record<string, string> = {
  tensor: 'tensor cores',
  memory: 'global memory',
  cache: 'L2 cache',
  shared: 'shared memory',
  issue: 'instructions',
};

function Advice(props: { of: ProfileData | EstimateData; children?: ComponentChildren }): VNode {
  const { verdict, fault, line } = props.of;
  // Beside a measurement, an estimate is only a second opinion.
  const isMain = props.of === (useScene().program.profile ?? props.of);
  return (
    <section class={classes('tw-advice', fault && isMain && 'tw-fault')} aria-label={isMain ? 'Verdict' : 'Estimate'}>
      <div>
        {props.children} <Prose text={verdict} />
      </div>
      <Quote line={line} />
    </section>
  );
}

/** The verdict alone, for the summary. */
export function ProfileVerdict(): VNode | null {
  const { profile, estimate } = useScene().program;
  if (profile) return <Advice of={profile} />;
  return estimate ? <Estimated estimate={estimate} /> : null;
}

function Estimated({ estimate }: { estimate: EstimateData }): VNode {
  return (
    <Advice of={estimate}>
      <span class="tw-tag">estimate</span> <b>{duration(estimate.seconds)}</b>
      <span class="tw-faint">, {estimate.basis}.</span>
    </Advice>
  );
}

/** What the estimate found wrong at a line. */
function faults(line: LineEstimateData | undefined): string {
  const { conflicts, efficiency, spillBytes } = line ?? {};
  const found = [
    conflicts && conflicts >= 1.5 && `${significant(conflicts)}× bank conflicts`,
    typeof efficiency === 'number' && efficiency < 0.9 && `uses ${percent(efficiency)} of the bytes that it moves`,
    spillBytes && `${bytes(spillBytes)} spilled`,
  ];
  return found.filter(Boolean).join(', ');
}

function SharedSource({ shares, estimated }: { shares: Map<Line, LineShare>; estimated: boolean }): VNode {
  const { program } = useScene();
  const { estimate, profile } = program;
  const shown = useMemo(() => [...shares].filter(([, each]) => each.working + each.waiting >= LEAST_SHARE), [shares]);
  const origins = useMemo(() => shown.map(([line]) => line), [shown]);
  const margin = (line: Line): VNode => {
    const { working = 0, waiting = 0 } = (origins.includes(line) && shares.get(line)) || {};
    const style = { '--tw-working': `${100 * working}%`, '--tw-share': `${100 * (working + waiting)}%` };
    return (
      <span class="tw-margin" style={style}>
        {working + waiting > 0 && `${estimated ? '≈' : ''}${percent(working + waiting)}`}
      </span>
    );
  };
  const after = (line: Line): string => {
    const share = shares.get(line);
    const found = faults(estimate?.lines.find(each => each.line === line));
    const holder = shown.find(([, each]) => each.others.includes(line));
    const together = holder && `timed with ${describeLine(program, holder[0])}`;
    return [share && describeShare(share), together, found].filter(Boolean).join('; ');
  };
  const hottest = (profile ?? estimate)?.line;
  return (
    <Source {...{ origins, margin, after }} first={hottest} shows="its details" tally={() => 'Show its details'} />
  );
}

const listed = (amounts: AmountData[] | undefined, format: (value: number) => string): string | undefined =>
  amounts?.map(({ name, value }) => `${name} ${format(value)}`).join(', ');

/** The listing that a pass left last. */
const lastPass = ({ steps }: Program): string | null => steps.findLast(step => step.changed)?.key ?? null;

function LineDetails({ shares }: { shares: Map<Line, LineShare> }): VNode | null {
  const { program, line, showTab } = useScene();
  if (!line) return null;
  const share = shares.get(line);
  const stalls = program.profile?.stalls.find(each => each.line === line);
  const counted = program.estimate?.lines.find(each => each.line === line);
  const names = (lines: Line[]): string => lines.map(each => describeLine(program, each)).join(', ');
  const holders = [...shares].filter(([, each]) => each.others.includes(line)).map(([at]) => at);
  const [code] = program.code;
  return (
    <section class="tw-card" aria-label="Line">
      <div class="tw-heading">
        <h4>At {describeLine(program, line)}</h4>
        <button class="tw-link" onClick={click => showTab('Passes', click, { pass: lastPass(program), base: null })}>
          Show its IR
        </button>
        {code && (
          <button class="tw-link" onClick={click => showTab('Code', click, { code: code.label })}>
            Show its {code.label.split(' (')[0]}
          </button>
        )}
      </div>
      <Facts
        facts={[
          ['Measured', share && describeShare(share)],
          ['Includes', share?.others.length ? `the work of ${names(share.others)}` : null],
          ['Timed with', names(holders)],
          ['Stalls (ncu)', stalls && `${percent(stalls.share)} of all samples: ${listed(stalls.reasons, percent)}`],
          ['Pipes (ncu)', stalls?.pipes.length ? `${listed(stalls.pipes, significant)} instructions` : null],
          ['Estimate', counted && `${duration(counted.seconds)}, ${integer(counted.instructions)} warp instructions`],
          ['Banks', counted?.conflicts ? `${significant(counted.conflicts)}× the passes that would do` : null],
          ['Global memory', counted?.efficiency ? `${percent(counted.efficiency)} of the bytes moved are used` : null],
        ]}
      />
    </section>
  );
}

function Resources({ estimate }: { estimate: EstimateData }): VNode {
  const rows = estimate.times.map(({ name, value }) => ({
    name: RESOURCES[name] ?? name,
    seconds: value,
    remark: name === estimate.bound ? 'the limit' : '',
  }));
  const whole = Math.max(estimate.seconds, ...rows.map(row => row.seconds));
  return <Bars title="Estimated time of each resource alone" rows={rows.filter(row => row.seconds)} whole={whole} />;
}

const launchName = (launch: LaunchProfileData, program: Program): string =>
  `${describeLine(program, launch.line) || launch.name}, ${duration(launch.seconds)}`;

function Measured({ profile, launch }: { profile: ProfileData; launch: LaunchProfileData }): VNode {
  const { program, state, view } = useScene();
  const { roles, timelines } = launch;
  const role = roles.find(each => each.name === state.role) ?? roles.find(each => each.computes) ?? roles[0];
  const timeline = timelines.find(each => each.reason === state.followed) ?? timelines.at(0);
  const shares = useMemo(() => roleShares(launch, role), [launch, role]);
  return (
    <>
      <div class="tw-heading">
        {profile.launches.length > 1 && (
          <select
            aria-label="Launch"
            value={launch.name}
            onChange={event => view.update({ launch: event.currentTarget.value })}
          >
            {profile.launches.map(each => (
              <option value={each.name}>Launch at {launchName(each, program)}</option>
            ))}
          </select>
        )}
        {roles.length > 1 && (
          <Choice
            label="Role"
            options={roles.map(each => each.name)}
            value={role.name}
            onChange={role => view.update({ role })}
          />
        )}
        <div class="tw-legend">
          <span>
            <i class="tw-working" />
            working
          </span>
          <span>
            <i class="tw-waiting" />
            waiting
          </span>
        </div>
      </div>
      <SharedSource shares={shares} estimated={false} />
      <LineDetails shares={shares} />
      {timeline && (
        <Timeline launch={launch} timeline={timeline}>
          <>
            <h4>Block {timeline.block}</h4>
            <Choice
              label="Block"
              options={timelines.map(each => each.reason)}
              value={timeline.reason}
              onChange={followed => view.update({ followed })}
            />
          </>
        </Timeline>
      )}
      <Blocks launch={launch} />
    </>
  );
}

function OnlyEstimated({ estimate }: { estimate: EstimateData }): VNode {
  const shares = useMemo(() => estimatedShares(estimate), [estimate]);
  return (
    <>
      <SharedSource shares={shares} estimated />
      <LineDetails shares={shares} />
    </>
  );
}

export function Profile(): VNode {
  const { program, state } = useScene();
  const { profile, estimate, unprofiled } = program;
  const longest = profile?.launches.toSorted((first, second) => second.seconds - first.seconds)[0];
  const launch = profile?.launches.find(each => each.name === state.launch) ?? longest;
  return (
    <div class="tw-page tw-profile" tabIndex={0}>
      <ProfileVerdict />
      {unprofiled && <div class="tw-faint">Nothing was measured, since {unprofiled}.</div>}
      {profile && (
        <div class="tw-faint">
          <span class={classes(profile.doubtful && 'tw-warn')}>{profile.note}</span> {profile.countersNote}{' '}
          {profile.pipes.length > 0 && `Its pipes were busy: ${listed(profile.pipes, percent)}.`}
        </div>
      )}
      {profile && launch && <Measured {...{ profile, launch }} />}
      {estimate && (profile ? <Estimated estimate={estimate} /> : <OnlyEstimated estimate={estimate} />)}
      {estimate && <Resources estimate={estimate} />}
      {estimate?.launches?.map(text => (
        <div class="tw-faint">{text}</div>
      ))}
    </div>
  );
}
