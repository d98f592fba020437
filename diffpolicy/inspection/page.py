"""The report as one HTML file. It has no script and may load nothing, so it is safe to open and to pass on."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

import numpy as np

from diffpolicy.inspection import figures, tables
from diffpolicy.inspection.episodes import EpisodeRow, notable, shortlist
from diffpolicy.inspection.report import Report, key_rows, overview
from diffpolicy.inspection.sampling import Span, evenly_spaced
from diffpolicy.inspection.scan import Scan
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.text import counted, number, printable

HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="diffpolicy inspect">
"""
CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
EPISODES = 12
FRAMES = 6
MIN_BARS = 6  # different lengths that are worth a histogram
MAX_CAMERAS = 8
MAX_PLOTS = 120  # of an episode
MAX_TABLE_ROWS = 2000
MAX_TEXTS = 20
MAX_TEXT_LENGTH = 2000


def check_target(path: Path) -> None:
    """A page may replace an earlier page, and no other file."""
    if path.exists():
        with path.open(encoding="utf-8", errors="replace") as file:
            require(file.read(len(HEAD)) == HEAD, f"{path} already exists. Choose another --html file.")


def render(report: Report) -> str:
    scan, problems = report.scan, report.problems
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        f'{HEAD}<meta http-equiv="Content-Security-Policy" content="{CONTENT_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(report.title)}</title><style>{style}</style></head><body><main>",
        f'<p class="quiet">diffpolicy inspect</p><h1>{_text(report.title)}</h1>',
        *_facts(report),
        f"<h2>{counted(len(problems), 'problem') if problems else 'No problems found'}</h2>",
        '<ul class="problems">' + "".join(f"<li>{_text(problem)}</li>" for problem in problems) + "</ul>",
        *(f"<h2>{_text(caption)}</h2><pre>{_text(command)}</pre>" for caption, command in report.commands.items()),
        *_episode_tables(report),
        *_keys(scan),
        *_actions(report),
        *_episodes(report),
        "</main></body></html>\n",
    ]
    return "\n".join(parts)


def _text(text: str) -> str:
    """Everything that comes from the dataset or the command line passes through here."""
    return escape(printable(text))


def _facts(report: Report) -> Iterator[str]:
    scan = report.scan
    yield '<dl class="facts">'
    for name, fact in overview(report).items():
        yield f"<div><dt>{name}</dt><dd>{_text(fact)}</dd></div>"
    if len(set(scan.source.episode_lengths)) >= MIN_BARS:
        yield f"<div><dt>Episode lengths</dt><dd>{figures.histogram(scan.source.episode_lengths)}</dd></div>"
    yield "</dl>"


def _episode_tables(report: Report) -> Iterator[str]:
    rows, selection = shortlist(report.episodes)
    yield f'<h2>Episodes</h2><p class="quiet">{selection} {tables.EPISODE_LEGEND}</p>'
    if rows:
        yield from _episode_table(rows, report.episodes)
    if selection:
        listed = report.episodes[:MAX_TABLE_ROWS]
        which = "All" if len(listed) == len(report.episodes) else "The first"
        yield f'<details class="more"><summary>{which} {len(listed):,} episodes</summary>'
        yield from _episode_table(listed, report.episodes)
        yield "</details>"


def _episode_table(rows: Sequence[EpisodeRow], every: Sequence[EpisodeRow]) -> Iterator[str]:
    """Each measure has a bar, which is half full and changes colour where the measure becomes notable."""
    longest = max(row.frames for row in every)
    yield f'<div class="card"><table class="episodes"><tr><th>{"<th>".join(tables.EPISODE_HEADINGS)}</tr>'
    for row in rows:
        label, frames, *measures, faults = map(_text, tables.episode_cells(row))
        yield f'<tr class="{"excluded" * row.excluded}"><td>{label}<td>{_bar(frames, row.frames / longest)}'
        for cell, extent in zip(measures, row.extents, strict=True):
            yield f"<td>{_bar(cell, extent / 2, 'notable' * (extent >= 1))}"
        yield f"<td>{faults}</tr>"
    yield "</table></div>"


def _bar(text: str, share: float, style: str = "") -> str:
    return f'<div class="measure {style}"><span>{text}</span><i style="--share:{min(share, 1):.0%}"></i></div>'


def _actions(report: Report) -> Iterator[str]:
    rows, note = tables.action_cells(report.actions)
    if rows:
        yield f'<h2>Actions and the state</h2><p class="quiet">{note}</p>'
        yield f'<div class="card"><table class="actions"><tr><th>{"<th>".join(tables.ACTION_HEADINGS)}</tr>'
        yield from (f"<tr><td>{'<td>'.join(map(_text, row))}</tr>" for row in rows)
        yield "</table></div>"


def _keys(scan: Scan) -> Iterator[str]:
    yield f'<h2>Keys</h2><div class="card"><table><tr><th>{"<th>".join(tables.KEY_HEADINGS)}</tr>'
    for row in key_rows(scan):
        use = row.use if row.key in scan.used_keys else "unused"
        yield (
            f'<tr class="{use}"><td><code>{_text(row.key)}</code><td>{row.kind}<td>{row.shape}<td>{_text(row.dtype)}'
            f"<td>{_ranges(scan, row.key, row.range)}<td><span>{_text(row.use)}</span></tr>"
        )
    yield "</table></div>"
    for key, counts in scan.texts.items():
        yield f'<h2>Texts in {_text(key)}</h2><ul class="card texts">'
        for text, count in counts.most_common(MAX_TEXTS):
            yield f'<li><q>{_text(text[:MAX_TEXT_LENGTH])}</q> <span class="quiet">{counted(count, "episode")}</span>'
        yield "</ul>"


def _ranges(scan: Scan, key: str, whole: str) -> str:
    columns = scan.vectors.get(key)
    if not columns or len(columns.low) == 1:
        return whole
    lines = (
        f"<div>{_text(scan.column_name(key, column))}: {number(low)} to {number(high)}</div>"
        for column, (low, high) in enumerate(zip(columns.low, columns.high, strict=True))
    )
    return f"<details><summary>{whole}</summary>{''.join(lines)}</details>"


def _episodes(report: Report) -> Iterator[str]:
    scan, flagged = report.scan, _flagged_spans(report)
    spans = sorted(
        {*flagged, *evenly_spaced([span for span in scan.spans if span not in flagged], EPISODES - len(flagged))}
    )
    yield (
        f'<h2>A closer look</h2><p class="quiet">{len({span.episode for span in spans})} of '
        f"{len(scan.source.episode_lengths):,} episodes. Each plot spans its column's range in the whole dataset. "
        '<span class="swatch idle"></span> idle <span class="swatch fault"></span> fault</p><div class="tabs">'
    )
    with progress("Drawing episodes", len(spans)) as advance:
        for n, span in enumerate(spans):
            label = _text(scan.source.label(span.episode)) + (f" from {span.start:,}" if span.start else "")
            yield f'<input type="radio" name="episode" id="tab{n}"{" checked" * (n == 0)}>'
            row = report.episodes[span.episode]
            yield f'<label for="tab{n}" class="{"excluded" * row.excluded}">{label}</label><section class="card">'
            yield f'<h3>Episode {label} <span class="quiet">frames {span.start} to {span.stop - 1}</span></h3>'
            yield f'<p class="faults">{_text(tables.episode_cells(row)[-1])}</p>'
            for key in scan.texts:
                if (texts := scan.reader.read(key, span._replace(stop=span.start + 1))) is not None:
                    yield f"<p><q>{_text(str(texts[0])[:MAX_TEXT_LENGTH])}</q></p>"
            for key in scan.sensor_keys[:MAX_CAMERAS]:
                yield from _frames(scan, key, span)
            yield from _plots(scan, span, _idle(report, span))
            yield "</section>"
            advance()
    yield "</div>"


def _flagged_spans(report: Report) -> set[Span]:
    """Up to half of those shown are notable episodes. Of a very long one, that is the piece with the fault."""
    scan, flagged = report.scan, set()
    anomalies = [a for columns in scan.vectors.values() for a in (*columns.not_finite.values(), *columns.jumps)]
    for episode in notable(report.episodes)[: EPISODES // 2]:
        frame = next((anomaly.frame for anomaly in anomalies if anomaly.episode == episode), 0)
        flagged |= {span for span in scan.spans if span.episode == episode and span.start <= frame < span.stop}
    return flagged


def _idle(report: Report, span: Span) -> list[Span]:
    """The pauses and the waits within `span`."""
    waits = np.flatnonzero(np.diff(report.motion.active.get(span.episode, [True]), prepend=True, append=True))
    every = [(s.start, s.stop) for s in report.scan.idle if s.episode == span.episode]
    within = [(max(a, span.start), min(b, span.stop)) for a, b in [*waits.reshape(-1, 2).tolist(), *every]]
    return [Span(span.episode, start, stop) for start, stop in within if start < stop]


def _frames(scan: Scan, key: str, span: Span) -> Iterator[str]:
    yield f'<h4>{_text(key)}</h4><div class="frames">'
    for n in evenly_spaced(range(span.start, span.stop), FRAMES):
        if (frames := scan.reader.read(key, Span(span.episode, n, n + 1))) is None:
            content = '<p class="quiet">Cannot be read</p>'
        else:
            url = figures.thumbnail(frames[0], scan.source.keys[key], *scan.frame_ranges.get(key, (0, 255)))
            content = f'<img alt="{_text(key)}, frame {n}" src="{url}">'
        yield f"<figure>{content}<figcaption>{n}</figcaption></figure>"
    yield "</div>"
    faults = scan.cameras[key].faults if key in scan.cameras else []
    if spans := [frames for fault in faults if fault.episode == span.episode for frames in fault.spans]:
        yield f'<div class="timeline">{figures.timeline(span, spans)}</div>'


def _plots(scan: Scan, span: Span, idle: Sequence[Span]) -> Iterator[str]:
    keys = [key for key in scan.used_keys or scan.vectors if key in scan.vectors][:MAX_PLOTS]
    for key in keys:
        columns, values = scan.vectors[key], scan.reader.columns(key, span)
        if values is None:
            yield f'<h4>{_text(key)}</h4><p class="quiet">Cannot be read</p>'
            continue
        varying = np.flatnonzero(~columns.constant & ~np.isnan(columns.range))
        shown = varying[: MAX_PLOTS // len(keys)]
        note = tables.hidden_columns(constant=int(columns.constant.sum()), further=len(varying) - len(shown))
        yield f'<h4>{_text(key)} <span class="quiet">{note and f"less {note}"}</span></h4>'
        yield f'<div class="plots {"action" if key in scan.action_keys else "observation"}">'
        for column in shown:
            low, high = columns.low[column], columns.high[column]
            jumps = [
                jump.frame
                for jump in columns.jumps
                if (jump.episode, jump.column) == (span.episode, column) and span.start <= jump.frame < span.stop
            ]
            yield (
                f"<figure><figcaption><b>{_text(scan.column_name(key, column))}</b>"
                f"<span>{number(low)} to {number(high)}</span></figcaption>"
                f"{figures.trace(span, values[:, column], low, high, idle, jumps)}</figure>"
            )
        yield "</div>"
