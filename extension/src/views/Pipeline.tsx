import type { VNode } from 'preact';
import { distinctHue } from '../model/colours';
import { bytes, percent, plural, range } from '../model/format';
import { endsOf, siteShares, sum } from '../model/profile';
import type { LaunchProfileData, Line, PipelineData, PipelineBufferData } from '../report';
import { useScene } from './context';
import { Facts, Quote } from './parts';
import { Timeline, type Window } from './Timeline';

type Role = PipelineData['roles'][number];

const KINDS: Record<PipelineData['kind'], { title: string; how: string }> = {
  specialized: {
    title: 'TMA with producer and consumer warps',
    how: 'The producer fills stages ahead while the consumers compute. Barriers hand each stage over and back.',
  },
  tma: {
    title: 'TMA',
    how: 'The threads that compute also start the copies for later iterations, and a barrier says when each lands.',
  },
  'cp.async': {
    title: 'Asynchronous copies (cp.async)',
    how: 'Every thread starts its share of the copies for later iterations, then waits for the oldest.',
  },
  registers: {
    title: 'Prefetch through registers',
    how: 'The next tiles are loaded into registers during the computation, then stored to shared memory.',
  },
  serial: { title: 'Serial loop', how: 'Nothing runs ahead: each iteration loads, then computes.' },
};

/** The columns of the schedule. */
const MOST_SLOTS = 16;
const MOST_STAGES_DRAWN = 8;
const ITERATIONS_SHOWN = 8;

const stageColour = (stage: number): Record<string, string> => ({ '--tw-hue': String(distinctHue(stage)) });

function Roles({ title, roles }: { title: string; roles: Role[] }): VNode {
  const { warpSize } = useScene().program;
  return (
    <div class="tw-role">
      <b>{title}</b>
      {roles.map(({ name, first, count }) => (
        <div class="tw-faint">
          {roles.length > 1 && `${name}: `}
          threads {first}–{first + count - 1} ({plural(Math.ceil(count / warpSize), 'warp')})
        </div>
      ))}
    </div>
  );
}

function Flow({ buffer }: { buffer: PipelineBufferData }): VNode {
  const { name, stages, full, empty } = buffer;
  return (
    <>
      <div class="tw-end">
        <Quote line={buffer.line} />
      </div>
      <div class="tw-arrows">
        <div class="tw-forward">fills</div>
        {empty && (
          <div class="tw-backward" title={`The barrier ${empty} says that a stage may be filled again`}>
            {empty}
          </div>
        )}
      </div>
      <div class="tw-ring">
        <div>
          <b class="tw-mono">{name}</b>{' '}
          <span class="tw-faint">
            {stages} × {bytes(buffer.bytes)}
          </span>
        </div>
        <div class="tw-stages">
          {range(Math.min(stages, MOST_STAGES_DRAWN)).map(stage => (
            <span class="tw-stage" style={stageColour(stage)} title={`Stage ${stage}`}>
              {stage}
            </span>
          ))}
          {stages > MOST_STAGES_DRAWN && '…'}
        </div>
      </div>
      <div class="tw-arrows">
        <div class="tw-forward" title={full ? `The barrier ${full} says that a stage is filled` : undefined}>
          {full ?? 'read by'}
        </div>
        {empty && <div class="tw-backward">releases</div>}
      </div>
      <div class="tw-end">
        {buffer.readers.map(line => (
          <Quote line={line} />
        ))}
      </div>
    </>
  );
}

/** Which iteration is being loaded and which computed at each moment, when the loads are as far ahead as they can be. */
function Schedule({ pipeline }: { pipeline: PipelineData }): VNode {
  const stages = Math.max(1, ...pipeline.buffers.map(buffer => buffer.stages));
  const lead = pipeline.kind === 'serial' ? 0 : pipeline.kind === 'registers' ? Math.max(1, stages - 1) : stages - 1;
  const iterationAt = (slot: number, computing: boolean): number =>
    lead ? slot - (computing ? lead : 0) : slot % 2 === Number(computing) ? Math.floor(slot / 2) : -1;
  const iterations = pipeline.iterations ?? Infinity;
  const needed = lead ? iterations + lead : 2 * iterations;
  const slots = Math.min(needed, MOST_SLOTS);
  const extent =
    iterations === Infinity
      ? 'The first iterations, if the loop runs that long,'
      : `${slots < needed ? 'The first of its' : 'Its'} ${plural(iterations, 'iteration')}`;
  const lane = (name: string, computing: boolean): VNode[] => [
    <span>{name}</span>,
    ...range(slots).map(slot => {
      const iteration = iterationAt(slot, computing);
      if (iteration < 0 || iteration >= iterations) return <span />;
      const stage = iteration % stages;
      return (
        <span class="tw-stage" style={stageColour(stage)} title={`Iteration ${iteration}, in stage ${stage}`}>
          {iteration}
        </span>
      );
    }),
  ];
  return (
    <>
      <div class="tw-schedule" style={{ '--tw-slots': String(slots) }}>
        {lane('Load', false)}
        {lane('Compute', true)}
      </div>
      <div class="tw-faint">
        {extent} from left to right, coloured by stage.{' '}
        {lead && iterations > 1
          ? `While one is computed, up to ${Math.min(lead, iterations - 1)} more can be on the way.`
          : 'Loads do not overlap the computation.'}{' '}
        This is the order that the program allows, not a measurement: --profile makes one.
      </div>
    </>
  );
}

/** What each role did within a loop, and its first iterations as they ran. */
function MeasuredLoop({ launch, loop }: { launch: LaunchProfileData; loop: Line }): VNode {
  const inside = launch.sites.map(site => site.loops.includes(loop));
  const facts = launch.roles.map((role): [string, string] => {
    const timed = siteShares(launch, [role]).filter((_, at) => inside[at]);
    const within = (label?: string): number =>
      sum(timed.filter(([site]) => (label ?? site.label) === site.label).map(([, share]) => share));
    const labels = [...new Set(timed.map(([site]) => site.label))].filter(label => within(label) >= 0.02 * within());
    const parts = labels.sort((first, second) => within(second) - within(first));
    const said = parts.map(label => `${percent(within(label) / within())} ${label}`).join(', ');
    return [role.name, within() ? `${percent(within())} of the time is in this loop. Of that, ${said}.` : ''];
  });
  const timeline = launch.timelines.at(0);
  const lane = timeline?.lanes.find(each => each.sites.some(site => inside[site]));
  let opening: Window | undefined;
  if (lane) {
    const [ends, first] = [endsOf(lane), lane.sites.findIndex(site => inside[site])];
    const left = lane.sites.findIndex((site, at) => at > first && !inside[site]);
    const turns = lane.sites.flatMap((site, at) => (site === lane.sites[first] ? [at] : []));
    const stop = Math.min(turns[ITERATIONS_SHOWN] ?? Infinity, left < 0 ? ends.length : left);
    opening = [ends[first] - lane.cycles[first], ends[stop - 1]];
  }
  return (
    <>
      <Facts facts={facts} />
      {timeline && (
        <Timeline {...{ launch, timeline, opening }}>
          <b>Its first iterations in block {timeline.block}, as measured</b>
        </Timeline>
      )}
    </>
  );
}

function Loop({ pipeline }: { pipeline: PipelineData }): VNode {
  const { title, how } = KINDS[pipeline.kind] ?? { title: pipeline.kind, how: '' };
  const producers = pipeline.roles.filter(role => role.name.startsWith('producer'));
  const consumers = pipeline.roles.filter(role => !producers.includes(role));
  const { profile } = useScene().program;
  const launch = profile?.launches.find(each => each.sites.some(site => site.loops.includes(pipeline.line)));
  const total = pipeline.buffers.reduce((sum, buffer) => sum + buffer.stages * buffer.bytes, 0);
  return (
    <section class="tw-pipeline">
      <div class="tw-cause">
        <b>{title}</b>
        <Quote line={pipeline.line} />
      </div>
      <div class="tw-faint">{how}</div>
      {pipeline.buffers.length > 0 && (
        <div class="tw-flow">
          <Roles title={producers.length ? 'Producer' : 'Load'} roles={producers.length ? producers : consumers} />
          <span />
          <div class="tw-role">
            <b>Shared memory</b>
            <div class="tw-faint">{bytes(total)} in stages</div>
          </div>
          <span />
          <Roles title={producers.length ? 'Consumers' : 'Compute'} roles={consumers} />
          {pipeline.buffers.map(buffer => (
            <Flow buffer={buffer} />
          ))}
        </div>
      )}
      {launch ? <MeasuredLoop launch={launch} loop={pipeline.line} /> : <Schedule pipeline={pipeline} />}
    </section>
  );
}

export function Pipeline(): VNode {
  return (
    <div class="tw-page" tabIndex={0}>
      {useScene().program.pipelines.map(pipeline => (
        <Loop pipeline={pipeline} />
      ))}
    </div>
  );
}
