import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diffpolicy.core import align, pad_to_multiple, pad_to_size
from tests.core.strategies import assert_same, make, modes, seeded, shapes


def test_a_camera_frame_grows_at_the_bottom_and_right():
    frame = torch.ones(3, 478, 632, dtype=torch.uint8)
    padded, padding = pad_to_multiple(frame, 32)
    assert padded.shape == (3, 480, 640)
    assert (padding.before, padding.after) == ((0, 0), (2, 8))
    assert torch.equal(padded[:, :478, :632], frame)


@seeded(60)
@given(
    shape=shapes(max_rank=4),
    multiple=st.integers(1, 6),
    side=st.sampled_from(["after", "before", "both"]),
    mode=modes,
)
def test_padding_is_minimal_and_can_be_undone(shape, multiple, side, mode):
    x = make(shape)
    padded, padding = pad_to_multiple(x, multiple, side=side, mode=mode)
    assert padded.shape[:-2] == x.shape[:-2]
    for old, new in zip(x.shape[-2:], padded.shape[-2:], strict=True):
        assert new % multiple == 0
        assert 0 <= new - old < multiple
    assert_same(padding.undo(padded), x)


def test_coordinates_follow_their_pixels():
    image = make((5, 6))
    padded, padding = pad_to_size(image, (8, 12), side="both")
    points = torch.tensor([[0, 0], [4, 5], [2, 3]])
    moved = padding.to_padded(points)
    assert moved[0].tolist() == [1, 3]
    assert_same(padded[*moved.T], image[*points.T])
    assert_same(padding.to_original(moved + 0.5), points + 0.5)


def test_undo_counts_axes_from_the_end_that_the_caller_did():
    _, padding = pad_to_multiple(torch.ones(2, 5, 3), 4, axes=1)
    assert padding.undo(torch.ones(2, 8)).shape == (2, 5)
    _, padding = pad_to_multiple(torch.ones(3, 5, 7), 4)
    assert padding.undo(torch.ones(1, 9, 8, 8)).shape == (1, 9, 5, 7)


def test_each_axis_may_have_its_own_multiple():
    assert pad_to_multiple(torch.ones(3, 5, 9, 9), (2, 4, 8))[0].shape == (3, 6, 12, 16)
    assert pad_to_multiple(torch.ones(0, 5), 4)[0].shape == (0, 8)


def test_align():
    small, large = torch.ones(2, 5, 6, 7), torch.ones(2, 3, 7, 7)
    assert [x.shape for x in align([small, large])] == [(2, 5, 7, 7)] * 2
    assert [x.shape for x in align([small, large], axes=(-2, -1))] == [(2, 5, 7, 7), (2, 3, 7, 7)]
    assert [x.shape for x in align([small, large], axes=1)] == [(2, 5, 6, 7), (2, 5, 7, 7)]
    assert align([small, large], side="before", value=9)[0][0, 0, :2, 0].tolist() == [9, 1]
    assert align([]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pad_to_multiple(x, 0), "multiple must be at least 1"),
        (lambda x: pad_to_multiple(x, 2.5), "multiple must be an integer"),
        (lambda x: pad_to_multiple(x, (2, 2), axes=0), "one for each axis"),
        (lambda x: pad_to_multiple(x, 2, axes=5), "no axis 5"),
        (lambda x: pad_to_multiple(x, 2, side="left"), "side must be"),
        (lambda x: pad_to_size(x, 2), "cannot bring it to 2"),
        (lambda x: pad_to_multiple(x, 4)[1].undo(x), "was padded to 4"),
        (lambda x: pad_to_multiple(x, 4)[1].to_padded(x), "points must have shape"),
        (lambda x: align([x, x[0]]), "ranks differ"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, 3))
