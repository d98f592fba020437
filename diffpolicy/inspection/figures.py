"""The page's figures: plots as SVG, and frames as JPEG inside the page."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from io import BytesIO

import numpy as np
from PIL import Image

from diffpolicy.data.keys import KeyInfo
from diffpolicy.inspection.sampling import Span

WIDTH, HEIGHT = 600, 200
BUCKETS = 120
THUMBNAIL = 224
HISTOGRAM_BARS = 30


def trace(span: Span, values: np.ndarray, low: float, high: float, idle: Iterable[Span], jumps: Iterable[int]) -> str:
    """One column (frames,) between the dataset's `low` and `high`, over its idle spans and faults."""
    per_frame = WIDTH / max(1, len(values) - 1)
    marks = [
        f'<rect class="idle" x="{(s.start - span.start) * per_frame:.0f}" '
        f'width="{(s.stop - 1 - s.start) * per_frame:.1f}" height="{HEIGHT}"/>'
        for s in list(idle)[:BUCKETS]
    ]
    faults = [*np.flatnonzero(np.isnan(values)), *(frame - span.start for frame in jumps)]
    if faults:
        lines = "".join(f"M{x} 0V{HEIGHT}" for x in sorted({round(frame * per_frame) for frame in faults}))
        marks.append(f'<path class="fault" d="{lines}"/>')
    frames = _extremes(values)
    heights = HEIGHT * (high - values[frames]) / (high - low)
    points = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(frames * per_frame, heights, strict=True))
    return _svg("".join(marks) + f'<polyline points="{points}"/>')


def timeline(span: Span, faults: Iterable[range]) -> str:
    """Where in the span a camera is at fault."""
    per_frame = WIDTH / (span.stop - span.start)
    return _svg(
        "".join(
            f'<rect x="{(frames.start - span.start) * per_frame:.1f}" width="{len(frames) * per_frame:.1f}" '
            f'height="{HEIGHT}"/>'
            for frames in faults
        )
    )


def histogram(lengths: Sequence[int]) -> str:
    counts, edges = np.histogram(lengths, HISTOGRAM_BARS)
    width, heights = WIDTH / HISTOGRAM_BARS, HEIGHT * counts / counts.max()
    return _svg(
        "".join(
            f'<rect class="bar" x="{n * width:.0f}" y="{HEIGHT - max(heights[n], 4):.0f}" width="{width - 2:.0f}" '
            f'height="{max(heights[n], 4):.0f}"><title>{counts[n]} of about {edges[n : n + 2].mean():.0f} frames'
            "</title></rect>"
            for n in np.flatnonzero(counts)
        )
    )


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
