"""Core gives the same answers when it is compiled, exported or run on a GPU."""

import copy

import pytest
import torch
from torch import nn

from diffpolicy import core
from tests.core.strategies import NUMPY_MODES, generator, make


class Everything(nn.Module):
    """Every operation whose shapes do not depend on a tensor's contents."""

    def __init__(self):
        super().__init__()
        self.conv1d = core.CausalConv1d(3, 2, 3, padding="causal", padding_mode="replicate")
        self.conv3d = core.CausalConv3d(2, 2, 3, stride=2, padding=1)

    def forward(self, images):
        results = [core.pad(images, left=2, top=1, mode=mode) for mode in [*NUMPY_MODES, "auto"]]
        results += [core.pad(images, right=9, mode="reflect"), core.pad(images, back=1, value=0.5)]
        padded, padding = core.pad_to_multiple(images, 4, mode="edge")
        results += [padded, padding.undo(padded), *core.align([images, padded]), core.letterbox(images, 4)]

        rows = torch.arange(2, device=images.device)
        indices, mask = core.window_indices(rows - 1, 3, rows, rows + 2)
        results += [indices, core.masked_mean(images, mask), self.conv1d(images[:, :, 0])]
        y, cache = self.conv3d.stream(images[None])
        return [*results, y, *self.conv3d.stream(images[None], cache)]


IMAGES = make((2, 3, 5, 6)) / 100


def test_it_compiles_to_one_graph():
    model = Everything()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(IMAGES), model(IMAGES))


def test_an_export_takes_other_batch_sizes_and_lengths():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = core.CausalConv1d(3, 2, 3, padding="causal", padding_mode="replicate")

        def forward(self, x):
            return core.pad(self.conv(x), left=2, mode="symmetric"), core.pad_to_multiple(x, 4, axes=-1)[0]

    model, free = Model(), torch.export.Dim.DYNAMIC
    exported = torch.export.export(model, (make((2, 3, 9)),), dynamic_shapes=[{0: free, 2: free}]).module()
    for x in (make((5, 3, 14)), make((3, 3, 8))):
        torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize(
    "device",
    ["meta", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_it_stays_on_its_device(device):
    def run(model, images):
        results = [*model(images), core.random_shift(images, 2, generator())]
        results += core.pad_sequences([images[0], images[1, :1]])
        if device != "meta":  # its size depends on the widths' contents
            results += core.pad_per_sample(images, {-1: (torch.tensor([0, 2]), 1)})
        return results

    model = Everything().double()
    expected = run(model, IMAGES.double())
    actual = run(copy.deepcopy(model).to(device), IMAGES.double().to(device))
    assert {x.device.type for x in actual} == {device}
    torch.testing.assert_close(actual, [x.to(device) for x in expected])
