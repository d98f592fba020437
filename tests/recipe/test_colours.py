import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.policy.datasets import loss_batch
from diffpolicy.policy.objectives.colour_centroids import centroids
from diffpolicy.utils.errors import UserError
from tests.helpers import keep_only_objectives, loss_of
from tests.recipe.recordings import auto_trainer, velocity_episodes

SIZE, BLUE = 32, (20, 30, 240)


def scene(dot, box, floor=120):
    """A small blue dot and a large brown box on a grey floor, by their top left corners."""
    frame = np.full((SIZE, SIZE, 3), floor, np.uint8)
    frame[box[1] : box[1] + 10, box[0] : box[0] + 10] = 160, 100, 50
    frame[dot[1] : dot[1] + 4, dot[0] : dot[0] + 4] = BLUE
    return frame


def filmed(convert=lambda frames: frames):
    random = np.random.default_rng(0)
    return [
        each | {"camera": convert(np.stack([scene(*random.integers(2, 20, (2, 2))) for _ in each["action"]]))}
        for each in velocity_episodes()
    ]


def test_centroids_are_the_mean_places_of_each_labels_pixels():
    labels = torch.randint(3, (4, 5, 7), generator=torch.Generator().manual_seed(0))
    found, in_view = centroids(labels, 4)
    assert in_view.tolist() == [[True, True, True, False]] * 4
    for row, label in np.ndindex(4, 3):
        y, x = (labels[row] == label).nonzero().float().mean(0).tolist()
        assert found[row, label].tolist() == pytest.approx([x / 3 - 1, y / 2 - 1], abs=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, lambda x: x / np.float32(255), lambda x: np.moveaxis(x, 3, 1)])
def test_a_small_object_gets_a_colour_however_frames_are_stored(convert):
    palette = auto_trainer(filmed(convert)).config.objectives["colours"]["palettes"]["camera"]
    assert np.abs(np.array(palette) - BLUE).max(1).min() < 30


def test_a_keypoint_follows_the_small_object_on_any_floor_though_no_action_depends_on_it():
    settings = {"train.steps": 300, "train.batch_size": 8, "optimizer.warmup_steps": 10, "eval.every": 0}
    policy = diffpolicy.train(filmed(), settings | {"device": "cpu"}, "run")
    palette = np.array(policy.spec.objectives["colours"]["palettes"]["camera"])
    places = np.random.default_rng(1).integers(2, 20, (20, 2, 2))
    for floor in (120, 230, (40, 90, 130)):
        frames = torch.tensor(np.stack([scene(*each, floor) for each in places]))[:, None]
        keypoints = policy.stream({"camera": frames}, {})[0]["camera"].view(20, -1, 2)
        found = (keypoints[:, np.abs(palette - BLUE).max(1).argmin()].numpy() + 1) / 2 * (SIZE - 1)
        assert np.abs(found - places[:, 0] - 1.5).mean() < 2  # a guess is 4.5 pixels off


def test_the_losses_of_a_batchs_shares_add_up():
    trainer = auto_trainer(filmed())
    policy = trainer.ema.policy
    keep_only_objectives(policy)
    batch = loss_batch(policy, trainer.windows, torch.arange(7) * 50)
    shares = [loss_of(policy, batch, rows=slice(*ends)).item() for ends in ((0, 1), (1, 3), (3, 7))]
    assert 0 < loss_of(policy, batch).item() == pytest.approx(sum(shares), 1e-5)


@pytest.mark.parametrize("settings", [{"encoder__keypoints": 2}, {"objectives__colours": None}])
def test_colours_are_left_out_where_they_cannot_teach(settings):
    assert not auto_trainer(filmed(), **settings).policy.objectives


def test_a_still_camera_has_no_palette():
    assert not auto_trainer(filmed(lambda frames: np.full_like(frames, 120))).policy.objectives


def test_a_palette_for_another_key_is_refused():
    with pytest.raises(UserError, match="'state' is no encoded camera"):
        auto_trainer(filmed(), objectives__colours={"name": "colour_centroids", "palettes": {"state": [BLUE]}})
