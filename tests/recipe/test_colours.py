from types import SimpleNamespace

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.models.encoders.observation import HEAT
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
    found, pixels = centroids(labels, 4)
    assert pixels.tolist() == [row.flatten().bincount(minlength=4).tolist() for row in labels]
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


def blue_with(heat):
    return {"name": "colour_centroids", "palettes": {"camera": [[120, 120, 120], list(BLUE)]}, "heat": heat}


def test_a_heat_map_is_drawn_to_the_cells_of_its_colour_and_to_no_others():
    (objective,) = auto_trainer(filmed(), objectives__colours=blue_with(1)).policy.objectives.values()
    frames = torch.tensor(scene(dot=(24, 4), box=(0, 20))).movedim(-1, 0)[None, None]
    heat = torch.zeros(1, 8, 8, 32, requires_grad=True)
    features = {"camera": torch.zeros(1, 1, 64), "camera" + HEAT: heat}
    objective.loss(SimpleNamespace(shifted={"camera": frames}, actions=frames), slice(None), features, None).backward()
    assert (heat.grad[0, :, :, 1] < 0).nonzero().tolist() == [[1, 6]]
    assert not heat.grad[..., 2:].any()


def test_keypoints_are_the_means_of_the_heat_maps():
    encoder = auto_trainer(filmed(), policy__n_obs_steps=2).policy.encoder.by_key["camera"]
    frames = torch.randn(3, 2, 3, 24, 32, generator=torch.Generator().manual_seed(0))
    keypoints, log_heat = encoder.with_heat_maps(frames)
    x, y = log_heat.exp().sum(1).mT @ torch.linspace(-1, 1, 8), log_heat.exp().sum(2).mT @ torch.linspace(-1, 1, 6)
    torch.testing.assert_close(keypoints.view(3, -1, 2), torch.stack([x, y], dim=-1))
    assert keypoints.equal(encoder(frames))


@pytest.mark.parametrize("settings", [{}, {"objectives__colours": blue_with(0.1)}])
def test_the_losses_of_a_batchs_shares_add_up(settings):
    trainer = auto_trainer(filmed(), **settings)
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


def test_heat_maps_are_refused_of_an_encoder_that_gives_none():
    with pytest.raises(UserError, match="heat needs encoder=causal_video"):
        auto_trainer(filmed(), encoder__name="small_cnn", objectives__colours=blue_with(0.1))


def table_top(tasks):
    """A puck that is placed anew for each episode, beside an arm in many shades of nearly its colour."""
    random, episodes, places = np.random.default_rng(0), velocity_episodes(), []
    for number, episode in enumerate(episodes):
        frames = np.full((len(episode["action"]), 48, 48, 3), 120, np.uint8)
        places.append(random.integers((26, 2), (44, 44)))
        frames[:, places[-1][0] :, places[-1][1] :][:, :3, :3] = 104, 0, 0
        for step, frame in enumerate(frames):
            frame[:20, step % 24 :][:, :20] = np.linspace((70, 25, 25), (160, 40, 40), 20)
            frame[20:24, step % 24 :][:, :20] = np.random.default_rng(step).integers(256, size=(20, 3))
        episode |= {"camera": frames, "task": tasks[number % len(tasks)]}
    return episodes, np.array(places)


@pytest.fixture
def _no_language_model(monkeypatch):
    monkeypatch.setattr("diffpolicy.modalities.text._embed", lambda model, sentences: np.eye(2)[: len(sentences)])


@pytest.mark.usefixtures("_no_language_model")
def test_with_several_tasks_an_object_gets_one_keypoint_though_the_arm_has_nearly_its_colour():
    episodes, places = table_top(["push", "lift"])
    policy = auto_trainer(episodes, data__val_fraction=0).policy
    (objective,) = policy.objectives.values()
    palette = objective.palettes["camera"]
    (puck,) = (number for number, colour in enumerate(palette) if len(colour) == 4)
    frames = torch.tensor(np.stack([each["camera"][15] for each in episodes])).movedim(-1, 1)[:, None]
    batch = SimpleNamespace(shifted={"camera": frames}, actions=frames)

    def loss(places_yx):
        keypoints = torch.zeros(len(frames), 1, 64, 2)
        keypoints[:, 0, puck] = torch.tensor(2 * (places_yx[:, ::-1] + 1) / 47 - 1)
        features = {"camera": keypoints.flatten(2), "camera" + HEAT: torch.zeros(len(frames), 12, 12, 64)}
        return objective.loss(batch, slice(None), features, None)

    assert all(loss(places) < loss(places + step) for step in ((3, 0), (-3, 0), (0, 3), (0, -3)))


@pytest.mark.usefixtures("_no_language_model")
@pytest.mark.parametrize("keypoints", [16, 17])
def test_objects_take_no_more_keypoints_than_there_are(keypoints):
    trainer = auto_trainer(table_top(["push", "lift"])[0], data__val_fraction=0, encoder__keypoints=keypoints)
    assert len(trainer.config.objectives["colours"]["palettes"]["camera"]) == keypoints
