"""The report as one HTML file. It has no script and may load nothing, so it is safe to open and to pass on."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from diffpolicy.data.keys import KeyInfo
from diffpolicy.inspection.episodes import LEGEND, EpisodeRow, notable, shortlist
from diffpolicy.inspection.report import Report, action_table, episode_table, hidden_columns, key_table, overview
from diffpolicy.inspection.sampling import Span, evenly_spaced, runs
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
WIDTH, HEIGHT = 600, 200  # of an SVG figure
BUCKETS = 120  # across a plot
THUMBNAIL = 224  # pixels
HISTOGRAM_BARS = 30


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
        yield f"<div><dt>Episode lengths</dt><dd>{_histogram(scan.source.episode_lengths)}</dd></div>"
    yield "</dl>"


def _episode_tables(report: Report) -> Iterator[str]:
    rows, selection = shortlist(report.episodes)
    yield f'<h2>Episodes</h2><p class="quiet">{selection} {LEGEND}</p>'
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
    headings, *table = episode_table(rows)
    yield _table_head(headings, "episodes")
    for row, cells in zip(rows, table, strict=True):
        label, frames, *measures, faults = map(_text, cells)
        yield f'<tr class="{"excluded" * row.excluded}"><td>{label}<td>{_bar(frames, row.frames / longest)}'
        for cell, extent in zip(measures, row.extents, strict=True):
            yield f"<td>{_bar(cell, extent / 2, 'notable' * (extent >= 1))}"
        yield f"<td>{faults}</tr>"
    yield "</table></div>"


def _table_head(headings: Sequence[str], style: str = "") -> str:
    return f'<div class="card"><table class="{style}"><tr><th>{"<th>".join(headings)}</tr>'


def _bar(text: str, share: float, style: str = "") -> str:
    return f'<div class="measure {style}"><span>{text}</span><i style="--share:{min(share, 1):.0%}"></i></div>'


def _actions(report: Report) -> Iterator[str]:
    (headings, *rows), note = action_table(report.actions)
    if rows:
        yield f'<h2>Actions and the state</h2><p class="quiet">{note}</p>{_table_head(headings, "actions")}'
        yield from (f"<tr><td>{'<td>'.join(map(_text, row))}</tr>" for row in rows)
        yield "</table></div>"


def _keys(scan: Scan) -> Iterator[str]:
    headings, *rows = key_table(scan)
    yield f"<h2>Keys</h2>{_table_head(headings)}"
    for key, kind, shape, dtype, whole, use in rows:
        yield (
            f'<tr class="{use if key in scan.used_keys else "unused"}"><td><code>{_text(key)}</code><td>{kind}'
            f"<td>{shape}<td>{_text(dtype)}<td>{_ranges(scan, key, whole)}<td><span>{_text(use)}</span></tr>"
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
    others = evenly_spaced([span for span in scan.spans if span not in flagged], EPISODES - len(flagged))
    spans = sorted({*flagged, *others})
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
            yield f'<p class="faults">{_text(row.describe_faults())}</p>'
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


def _idle(report: Report, span: Span) -> list[range]:
    """The pauses and the waits within `span`."""
    waits = runs(~report.motion.active[span.episode]) if span.episode in report.motion.active else []
    pauses = [pause for pause in report.scan.idle if pause.episode == span.episode]
    within = [range(max(s.start, span.start), min(s.stop, span.stop)) for each in (waits, pauses) for s in each]
    return [frames for frames in within if frames]


def _frames(scan: Scan, key: str, span: Span) -> Iterator[str]:
    yield f'<h4>{_text(key)}</h4><div class="frames">'
    for n in evenly_spaced(range(span.start, span.stop), FRAMES):
        if (frames := scan.reader.read(key, Span(span.episode, n, n + 1))) is None:
            content = '<p class="quiet">Cannot be read</p>'
        else:
            url = thumbnail(frames[0], scan.source.keys[key], *scan.frame_ranges.get(key, (0, 255)))
            content = f'<img alt="{_text(key)}, frame {n}" src="{url}">'
        yield f"<figure>{content}<figcaption>{n}</figcaption></figure>"
    yield "</div>"
    faults = scan.cameras[key].faults if key in scan.cameras else []
    if spans := [frames for fault in faults if fault.episode == span.episode for frames in fault.spans]:
        bands = "".join(_band(span, frames, WIDTH / (span.stop - span.start)) for frames in spans)
        yield f'<div class="timeline">{_svg(bands)}</div>'


def _plots(scan: Scan, span: Span, idle: Sequence[range]) -> Iterator[str]:
    keys = [key for key in scan.used_keys or scan.vectors if key in scan.vectors][:MAX_PLOTS]
    for key in keys:
        columns, values = scan.vectors[key], scan.reader.columns(key, span)
        if values is None:
            yield f'<h4>{_text(key)}</h4><p class="quiet">Cannot be read</p>'
            continue
        varying = np.flatnonzero(~columns.constant & ~np.isnan(columns.range))
        shown = varying[: MAX_PLOTS // len(keys)]
        note = hidden_columns(constant=int(columns.constant.sum()), further=len(varying) - len(shown))
        yield f'<h4>{_text(key)} <span class="quiet">{note and f"less {note}"}</span></h4>'
        yield f'<div class="plots {"action" if key in scan.action_keys else "observation"}">'
        shown_jumps = [j for j in columns.jumps if j.episode == span.episode and span.start <= j.frame < span.stop]
        for column in shown:
            low, high = columns.low[column], columns.high[column]
            jumps = [jump.frame for jump in shown_jumps if jump.column == column]
            yield (
                f"<figure><figcaption><b>{_text(scan.column_name(key, column))}</b>"
                f"<span>{number(low)} to {number(high)}</span></figcaption>"
                f"{trace(span, values[:, column], low, high, idle, jumps)}</figure>"
            )
        yield "</div>"


def trace(span: Span, values: np.ndarray, low: float, high: float, idle: Sequence[range], jumps: Iterable[int]) -> str:
    """One column (frames,) between the dataset's `low` and `high`, over its idle spans and faults."""
    per_frame = WIDTH / max(1, len(values) - 1)
    marks = [_band(span, frames[:-1], per_frame, "idle") for frames in idle[:BUCKETS]]
    faults = [*np.flatnonzero(np.isnan(values)), *(frame - span.start for frame in jumps)]
    if faults:
        lines = "".join(f"M{x} 0V{HEIGHT}" for x in sorted({round(frame * per_frame) for frame in faults}))
        marks.append(f'<path class="fault" d="{lines}"/>')
    frames = _extremes(values)
    heights = HEIGHT * (high - values[frames]) / (high - low)
    points = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(frames * per_frame, heights, strict=True))
    return _svg("".join(marks) + f'<polyline points="{points}"/>')


def _band(span: Span, frames: range, per_frame: float, style: str = "") -> str:
    x, width = (frames.start - span.start) * per_frame, len(frames) * per_frame
    return f'<rect class="{style}" x="{x:.1f}" width="{width:.1f}" height="{HEIGHT}"/>'


def _histogram(lengths: Sequence[int]) -> str:
    counts, edges = np.histogram(lengths, HISTOGRAM_BARS)
    width, heights = WIDTH / HISTOGRAM_BARS, (HEIGHT * counts / counts.max()).clip(min=4)
    bars = (
        f'<rect class="bar" x="{n * width:.0f}" y="{HEIGHT - heights[n]:.0f}" width="{width - 2:.0f}" '
        f'height="{heights[n]:.0f}"><title>{counts[n]} of about {edges[n : n + 2].mean():.0f} frames</title></rect>'
        for n in np.flatnonzero(counts)
    )
    return _svg("".join(bars))


def thumbnail(frame: np.ndarray, info: KeyInfo, low: float, high: float) -> str:
    """A `data:` URL. `low` and `high` are the key's range."""
    pixels = np.rint(np.nan_to_num(info.modality.preview(frame, info, low, high)).clip(0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(buffer := BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + b64encode(buffer.getvalue()).decode()


def _extremes(values: np.ndarray) -> np.ndarray:
    """The finite frames to draw: each bucket's lowest and highest, so that thinning loses no spike."""
    finite = np.flatnonzero(~np.isnan(values))
    if len(finite) <= 2 * BUCKETS:
        return finite
    buckets = np.array_split(finite, BUCKETS)
    return np.unique([finite[[0, -1]], *(b[[values[b].argmin(), values[b].argmax()]] for b in buckets)])


def _svg(content: str) -> str:
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" preserveAspectRatio="none">{content}</svg>'
