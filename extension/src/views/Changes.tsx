import type { VNode } from 'preact';
import { classes, integer, plural } from '../model/format';
import type { ComparisonData, FigureChangeData, MixData } from '../report';
import { Prose } from './parts';

function Figure({ row: { name, before, after, change, tone } }: { row: FigureChangeData }): VNode {
  const isSame = before === after && !change;
  return (
    <div class={classes('tw-change', isSame && 'tw-faint')}>
      <span class="tw-faint">{name}</span>
      <span class={classes(!change && tone && `tw-${tone}`)}>
        {!isSame && `${before} → `}
        {isSame ? after : <b>{after}</b>} {change && <span class={`tw-${tone ?? 'faint'}`}>{change}</span>}
      </span>
    </div>
  );
}

function Mix({ mix: { language, before, after, changed, others } }: { mix: MixData }): VNode {
  return (
    <div class="tw-mix" title="As they are written in the listing, however often each runs">
      <span class="tw-faint">Instructions in {language}</span>
      {changed.length ? (
        <span>
          {integer(before)} → <b>{integer(after)}</b>
        </span>
      ) : (
        <span class="tw-faint">the same {integer(after)}</span>
      )}
      {changed.map(each => (
        <span
          class={`tw-tag tw-mono ${each.after > each.before ? 'tw-added' : 'tw-removed'}`}
          title={`${each.before} → ${each.after}`}
        >
          {each.name} {each.after > each.before ? '+' : '−'}
          {Math.abs(each.after - each.before)}
        </span>
      ))}
      {others > 0 && <span class="tw-faint">and {plural(others, 'other kind')}</span>}
    </div>
  );
}

/** What changed between two versions, in figures and remarks. */
export function Changes({ comparison: { figures, mix, gone, new: come } }: { comparison: ComparisonData }): VNode {
  const remark = (label: string, tone: string) => (message: string) => (
    <div class="tw-note">
      <span class={`tw-tag ${tone}`}>{label}</span>
      <Prose text={message} />
    </div>
  );
  return (
    <div class="tw-changes" role="group" aria-label="What changed">
      {figures.length > 0 && (
        <div class="tw-change-list">
          {figures.map(row => (
            <Figure row={row} />
          ))}
        </div>
      )}
      {mix && <Mix mix={mix} />}
      {come.map(remark('new remark', 'tw-added'))}
      {gone.map(remark('remark gone', 'tw-removed'))}
    </div>
  );
}
