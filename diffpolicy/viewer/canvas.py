"""One recording in Rerun: the layout of its panels, and what is drawn in them. This needs no torch."""

from collections.abc import Mapping, Sequence
from functools import partial
from io import BytesIO
from typing import Any
from uuid import uuid4

import numpy as np
import rerun as rr
import rerun.blueprint as rrb
from PIL import Image

TIMELINE = "step"
PLOTS_IN_A_TAB = 6
COLOURS = {
    "recorded": (255, 255, 255),
    "measured": (120, 120, 120),
    "planned": (255, 150, 40),
    "compared": (70, 170, 255),
    "alert": (255, 70, 70),
    "takeover": (255, 220, 60),
    "success": (80, 210, 110),
}

Columns = Sequence[Mapping[str, Any]]
"""A robot's action columns, as in a policy's metadata."""


class Canvas:
    """Users' names are only ever titles and labels, so entities are numbered."""

    def __init__(self, application: str, columns: Columns) -> None:
        self.stream, self._columns = rr.RecordingStream(application, recording_id=uuid4()), columns
        self._styled: set[str] = set()

    def lay_out(
        self, pictures: Mapping[str, str], texts: Mapping[str, str], plots: Mapping[str, str], fps: float, **axis: Any
    ) -> None:
        """Each maps entities to titles. `axis` is passed to every plot."""

        def plot(entity: str, title: str, has_legend: bool = False) -> Any:
            legend = rrb.PlotLegend(rrb.Corner2D.LeftTop, visible=has_legend)
            return rrb.TimeSeriesView(origin=entity, name=title, plot_legend=legend, **axis)

        joints, grippers = list[Any](), list[Any]()
        for number, column in enumerate(self._columns):
            if column["kind"] != "constant":
                (grippers if column["kind"] == "gripper" else joints).append(plot(f"actions/{number}", column["name"]))
        tabs = [
            rrb.Grid(*group, grid_columns=2, name=f"{group[0].name} to {group[-1].name}")
            for group in (joints[n : n + PLOTS_IN_A_TAB] for n in range(0, len(joints), PLOTS_IN_A_TAB))
        ]
        images = [
            rrb.Spatial2DView(origin=e, name=title.replace("observation.images.", "")) for e, title in pictures.items()
        ]
        notes = [rrb.TextDocumentView(origin=entity, name=title) for entity, title in texts.items()]
        cameras = sum(entity.startswith("cameras/") for entity in pictures)
        grid = partial(rrb.Grid, grid_columns=cameras if 1 < cameras < len(images) else None)  # a column for each
        left = [(grid, images, 5), (rrb.Horizontal, notes, 1)]
        summaries = [plot(entity, title, has_legend=True) for entity, title in plots.items()]
        right = [(rrb.Tabs, tabs, 4), (rrb.Horizontal, grippers, 1.5), (rrb.Horizontal, summaries, 1.5)]
        halves = [
            rrb.Vertical(*(kind(*views) for kind, views, _ in rows), row_shares=[share for *_, share in rows])
            for rows in ([row for row in half if row[1]] for half in (left, right))
        ]
        panels = rrb.TimePanel(state="collapsed", timeline=TIMELINE, fps=fps), rrb.SelectionPanel(state="collapsed")
        self.stream.send_blueprint(
            rrb.Blueprint(rrb.Horizontal(*halves, column_shares=[1, 1 if images else 4]), *panels)
        )

    def picture(self, entity: str, step: int, image: Image.Image) -> None:
        image.save(buffer := BytesIO(), "JPEG", quality=85, subsampling=0)
        self._log(entity, step, rr.EncodedImage(contents=buffer.getvalue(), media_type="image/jpeg"))

    def text(self, entity: str, step: int, text: str) -> None:
        self._log(entity, step, rr.TextDocument(text, media_type="text/plain"))

    def line(self, plot: str, name: str, start: int, values: np.ndarray) -> None:
        """`values` (steps,), or (steps, lines) for several of one colour, from the step `start` on."""
        values, entity = np.reshape(values, (len(values), -1)).astype(float), f"{plot}/{name}"
        if entity not in self._styled:
            self._styled.add(entity)
            count, width = values.shape[1], 0.75 if values.shape[1] > 1 else 1.25
            style = rr.SeriesLines(colors=[COLOURS[name]] * count, names=[name] * count, widths=[width] * count)
            self.stream.log(entity, style, static=True)
        steps = rr.TimeColumn(TIMELINE, sequence=start + np.arange(len(values)))
        self.stream.send_columns(entity, [steps], rr.Scalars.columns(scalars=values))

    def actions(self, name: str, start: int, values: np.ndarray) -> None:
        """(steps, ..., A)."""
        for number in range(len(self._columns)):
            self.line(f"actions/{number}", name, start, values[..., number])

    def states(self, start: int, vectors: Mapping[str, np.ndarray]) -> None:
        """Of observations (steps, ...), the joints that follow targets, in the targets' units."""
        for number, column in enumerate(self._columns):
            if column["kind"] in ("position", "gripper") and column["state"]:
                key, index = column["state"]
                values = vectors[key].reshape(len(vectors[key]), -1)[:, index]
                self.line(f"actions/{number}", "measured", start, column["gain"] * values + column["offset"])

    def _log(self, entity: str, step: int, content: Any) -> None:
        self.stream.set_time(TIMELINE, sequence=step)
        self.stream.log(entity, content)
