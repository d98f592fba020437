"""Draw the picture of the padding modes in docs/core.md, using the library itself.

python scripts/draw_padding_modes.py
"""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from diffpolicy.core import PaddingMode, pad, pad_axes

OUTPUT = Path(__file__).resolve().parents[1] / "docs" / "images" / "padding_modes.png"
MODES: tuple[PaddingMode, ...] = ("constant", "replicate", "reflect", "symmetric", "circular")
IMAGE_WIDTH, SEQUENCE_WIDTH = 5, 2
SEQUENCE_COLOURS = torch.tensor([[0.9, 0.9, 0.9], [0.6, 0.78, 0.95], [1.0, 0.87, 0.5], [0.96, 0.62, 0.55]])


def make_image() -> Tensor:
    """A (3, 7, 7) letter F on a colour ramp: nothing in it is symmetric, so every flip shows."""
    rows, columns = torch.meshgrid(torch.linspace(0, 1, 7), torch.linspace(0, 1, 7), indexing="ij")
    image = torch.stack([0.4 + 0.6 * columns, 0.9 - 0.35 * rows, 0.95 - 0.6 * columns])
    image[:, 1:6, 2] = image[:, 1, 2:6] = image[:, 3, 2:5] = 0.15
    return image


def show(axes: Axes, pixels_HWC: Tensor, left: int, top: int) -> None:
    """Show padded pixels, with a frame round the original ones."""
    height, width, _ = pixels_HWC.shape
    axes.imshow(pixels_HWC.numpy(), interpolation="nearest")
    corner = left - 0.5, top - 0.5
    axes.add_patch(Rectangle(corner, width - 2 * left, height - 2 * top, fill=False, lw=2, clip_on=False))
    axes.set_axis_off()


def main() -> None:
    figure = Figure(figsize=(11, 2.95), layout="constrained")
    columns = figure.subplots(2, len(MODES), height_ratios=[7, 1]).T
    for mode, (image_axes, sequence_axes) in zip(MODES, columns, strict=True):
        image = pad_axes(make_image(), dict.fromkeys([-2, -1], (IMAGE_WIDTH, IMAGE_WIDTH)), mode=mode)
        show(image_axes, image.permute(1, 2, 0), left=IMAGE_WIDTH, top=IMAGE_WIDTH)
        image_axes.set_title(mode, family="monospace", size=14)

        sequence = pad(torch.tensor([1, 2, 3]), left=SEQUENCE_WIDTH, right=SEQUENCE_WIDTH, mode=mode)
        show(sequence_axes, SEQUENCE_COLOURS[sequence][None], left=SEQUENCE_WIDTH, top=0)
        for position, number in enumerate(sequence.tolist()):
            sequence_axes.text(position, 0, str(number), ha="center", va="center_baseline", size=13)

    OUTPUT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(OUTPUT, dpi=110)
    print(f"Wrote {OUTPUT}")


if __name__ == "__main__":
    main()
