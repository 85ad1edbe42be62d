import type { VNode } from 'preact';
import { useLayoutEffect, useMemo, useRef } from 'preact/hooks';
import { distinctHue } from '../model/colours';
import { classes, plural } from '../model/format';
import type { Line } from '../report';
import { isPlainClick, reveal, useScene } from './context';
import { Highlighted, NoteText } from './parts';

/** The stripe that a source line shares with every line that came from it, and the indentation to wrap at. */
export function lineStyle(origin: Line | undefined, text: string): Record<string, string> {
  return {
    '--tw-stripe': origin ? `hsl(${distinctHue(origin)} 65% 55%)` : 'transparent',
    '--tw-indent': String(text.length - text.trimStart().length),
  };
}

interface Props {
  /** They say which lines produced something. */
  origins: Line[];
  /** What a click on a line shows. */
  shows?: string;
  /** Words for how often a line is among the origins. */
  tally?: (count: number) => string;
  /** What stands before a line's number, and after its text. */
  margin?: (line: Line) => VNode;
  after?: (line: Line) => string;
  /** A line that should be in sight at first. */
  first?: Line;
}

/** The user's program beside a listing. */
export function Source(props: Props): VNode {
  const { origins, shows = 'what it became', tally = count => `Became ${plural(count, 'line')}` } = props;
  const { program, host, line: selected, selectedBy, select } = useScene();
  const box = useRef<HTMLDivElement>(null);
  const counts = useMemo(() => {
    const counts = new Map<Line, number>();
    for (const origin of origins) counts.set(origin, (counts.get(origin) ?? 0) + 1);
    return counts;
  }, [origins]);

  // Imports and references come first in a cell, but the reader wants the kernel.
  useLayoutEffect(() => {
    const [heading, first] = ['.tw-file', '.tw-line[title]'].map(part => box.current?.querySelector(part));
    if (box.current && heading && first)
      box.current.scrollTop += first.getBoundingClientRect().top - heading.getBoundingClientRect().bottom;
    reveal(box.current, box.current?.querySelectorAll('.tw-line')[(props.first ?? 0) - 1]);
  }, []);
  useLayoutEffect(() => {
    if (selectedBy !== box) reveal(box.current, box.current?.querySelector('.tw-lit')?.parentElement);
  }, [selected, selectedBy]);

  return (
    <div class="tw-source tw-mono" ref={box} tabIndex={0} aria-label="Source">
      {program.lines.map(({ line, number, text, file, source, inCell, notes }) => {
        const count = counts.get(line);
        const after = props.after?.(line);
        const startsFile = program.lines[line - 2]?.source !== source;
        return [
          startsFile && (
            <div class="tw-file">
              <span class="tw-name">{inCell ? `Source: click a line to see ${shows}` : file}</span>
              {host.showLine &&
                program.lines[selected - 1]?.source === source &&
                (inCell || file === 'Another cell') && (
                  <button class="tw-link" onClick={host.showLine}>
                    Show in the editor
                  </button>
                )}
            </div>
          ),
          <div>
            <div
              class={classes('tw-line', line === selected && 'tw-lit')}
              style={lineStyle(count && line, text)}
              title={count ? tally(count) : undefined}
              onClick={() => isPlainClick() && select(line, box)}
            >
              {props.margin?.(line)}
              <span class="tw-gutter">
                {notes[0] && <span class={`tw-dot tw-note-${notes[0].kind}`} title={notes[0].message} />}
                {number}
              </span>
              <Highlighted text={text} language="python" />
              {after && <span class="tw-after">{after}</span>}
            </div>
            {notes.map(note => (line === selected || note.kind === 'finding') && <NoteText note={note} />)}
          </div>,
        ];
      })}
    </div>
  );
}
