/** How an operator's time divides among its launches, and how it stands against its baselines. */
import type { VNode } from 'preact';
import { duration, percent, significant } from '../model/format';
import type { BaselineData, KernelData, LaunchShareData } from '../report';

interface Row {
  name: string;
  seconds: number | null;
  remark: string;
}

export function Bars({ title, rows, whole }: { title: string; rows: Row[]; whole: number }): VNode {
  return (
    <section class="tw-card" aria-label={title}>
      <h4>{title}</h4>
      <div class="tw-shares">
        {rows.map(({ name, seconds, remark }) => [
          <span class="tw-mono">{name}</span>,
          <span class="tw-bar" style={{ '--tw-share': `${seconds ? (100 * seconds) / whole : 0}%` }} />,
          <span>{seconds !== null && duration(seconds)}</span>,
          <span class="tw-faint">{remark}</span>,
        ])}
      </div>
    </section>
  );
}

/** Each launch is timed alone, so together they may take longer than the call. */
function Launches({ title, launches, total }: { title: string; launches: LaunchShareData[]; total?: number }): VNode {
  const sum = launches.reduce((sum, { seconds }) => sum + (seconds ?? 0), 0);
  const whole = Math.max(sum, total ?? 0);
  const rows = launches.map(({ name, calls, seconds }) => ({
    name: calls > 1 ? `${name} × ${calls}` : name,
    seconds,
    remark: seconds ? percent(seconds / whole) : '',
  }));
  return <Bars {...{ title, rows, whole }} />;
}

/** Our speed over a baseline's, or null if the times do not bear a ratio. */
export function speedup(seconds: number, baseline: BaselineData, noisy?: boolean | null): string | null {
  return (baseline.noisy ?? noisy) ? null : `${significant(baseline.seconds / seconds)}×`;
}

export function Shares({ kernel }: { kernel: KernelData }): VNode | null {
  const { timing, launches } = kernel;
  const cards = [timing, timing?.backward].flatMap((pass, isBackward) => {
    const own = launches?.filter(launch => Number(launch.backward ?? false) === isBackward) ?? [];
    const ending = isBackward ? ', backward' : '';
    const divided = own.length ? [<Launches title={`Launches${ending}`} launches={own} total={pass?.seconds} />] : [];
    // The Run card gives a single baseline of the forward pass.
    if (!pass?.baselines || pass.baselines.length + isBackward < 2) return divided;
    const rows: Row[] = [{ name: kernel.name, seconds: pass.seconds, remark: '' }];
    for (const baseline of pass.baselines) {
      const ratio = speedup(pass.seconds, baseline, timing?.noisy);
      rows.push({ ...baseline, remark: ratio ? `${ratio} as long` : 'too noisy' });
    }
    const whole = Math.max(...rows.map(row => row.seconds ?? 0));
    return [...divided, <Bars title={`Baselines${ending}`} {...{ rows, whole }} />];
  });
  return cards.length ? <div class="tw-cards tw-wide">{cards}</div> : null;
}
