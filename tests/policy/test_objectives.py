"""Labels that training has and prediction does not: the auxiliary loss and the locator."""

import av
import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.envs.pusht.locator import Locator, _move
from diffpolicy.evaluation.overlay import camera_keypoints
from diffpolicy.policy.datasets import loss_batch
from tests.helpers import keep_only_objectives, loss_of, make_trainer

BEST = ["task=pusht_image", "recipe=best", "locator.every=3"]


def spots(count, height, width, generator):
    """Frames with one bright pixel, and its place from -1 to 1."""
    rows, columns = (torch.randint(5, size - 5, (count,), generator=generator) for size in (height, width))
    frames = torch.zeros(count, 3, height, width, dtype=torch.uint8)
    frames[torch.arange(count), :, rows, columns] = 255
    return frames, torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], dim=-1)[:, None]


@pytest.mark.parametrize("size", [(16, 16), (14, 20)])
def test_augmentation_moves_points_with_their_pixels(size):
    generator = torch.Generator().manual_seed(0)
    moved = _move(*spots(40, *size, generator), torch.rand(40, 3, generator=generator))
    for frame, point in zip(*moved, strict=True):
        column, row = ((point[0] + 1) / 2 * torch.tensor(size[::-1])).long()
        assert frame[0, row, column] == 255


def test_the_locator_learns_to_find_a_point_in_the_labels_units():
    torch.manual_seed(0)
    generator, locator = (
        torch.Generator().manual_seed(0),
        Locator("point", "top", [[0, 300], [100, 100]], [16, 16], [1, 1]),
    )
    locator.add_layers(points=1)
    optimizer = torch.optim.Adam(locator.parameters(), 0.005)
    for _ in range(60):
        frames, places = spots(8, 16, 16, generator)
        points = places * torch.tensor([50, -100]) + torch.tensor([50, 200])
        optimizer.zero_grad()
        locator.errors(frames, points, torch.rand(8, 3, generator=generator)).mean().backward()
        optimizer.step()
    assert (locator(frames[:, None])[:, 0] - points).abs().max() < 3  # a pixel is 6 by 12


@pytest.mark.parametrize(
    "settings", [[*BEST, "transforms.mirror=null"], ["task=pusht_image", "auxiliary.keys=[keypoint]"]]
)
def test_the_losses_of_a_batchs_shares_add_up(pusht, settings):
    trainer = make_trainer(pusht, *settings)
    policy, indices = trainer.ema.policy, torch.arange(len(trainer.windows))[-21::3]
    keep_only_objectives(policy)
    batch = loss_batch(policy, trainer.windows, indices)
    shares = [loss_of(policy, batch, rows=slice(*ends)).item() for ends in ((0, 1), (1, 3), (3, 7))]
    assert 0 < loss_of(policy, batch).item() == pytest.approx(sum(shares), 1e-5)


def test_the_auxiliary_loss_teaches_the_camera_encoder(robot):
    trainer = make_trainer(robot, "auxiliary.keys=[joints]")
    policy = trainer.policy
    assert list(policy.spec.obs_shapes) == ["wrist.rgb"]
    keep_only_objectives(policy)
    policy.compute_loss(trainer.windows.batch(torch.arange(4)), torch.Generator()).backward()
    assert all(
        parameter.grad.any()
        for parameter in policy.encoder.camera_encoders[0].pool.heat.parameters()
        if parameter.ndim > 1
    )


@pytest.mark.parametrize(("points", "warned"), [("[agent_pos]", True), ("[agent_pos,keypoint]", False)])
def test_a_label_that_is_not_mirrored_with_its_frame_is_warned_about(pusht, capsys, points, warned):
    mirror = f"+transforms.mirror={{name:mirror,through:[256,256],line_degrees:135,points:{points}}}"
    make_trainer(pusht, "task=pusht_image", "auxiliary.keys=[keypoint]", mirror)
    assert ("the label 'keypoint' is not" in capsys.readouterr().out) == warned


def test_the_best_pixel_policy_takes_only_the_image_and_the_pusher(train, pusht, tmp_path):
    run_dir = train(*BEST, f"data.path={pusht}")
    policy = diffpolicy.load(run_dir)
    assert policy.spec.obs_shapes == {"image": (96, 96, 3), "agent_pos": (2,)}
    image = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    obs = {"image": image, "agent_pos": [100, 200]}
    action = policy.agent(0).act(obs)
    np.testing.assert_array_equal(action, policy.agent(0).act(obs | {"keypoint": np.ones((9, 2))}))
    assert not np.allclose(action, policy.agent(0).act(obs | {"image": image[::-1]}))
    assert camera_keypoints(policy, {"image": torch.tensor(image).expand(1, 2, -1, -1, -1)})["image"].shape == (9, 2)

    short = ["eval.episodes=1", "env.max_steps=7", "eval.overlay=true", "output_dir=out"]
    assert main(["eval", f"checkpoint={run_dir}", *short]) == 0
    with av.open(next(tmp_path.glob("out/*.mp4"))) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert [frame.shape for frame in frames] == [(384, 768, 3)] * 7


def test_an_encoders_keypoints_are_those_that_it_gives_the_denoiser(robot):
    policy = make_trainer(robot, "image.crop=[12,16]").ema.policy
    frames = torch.randint(256, (1, 2, 16, 20, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    keypoints = camera_keypoints(policy, {"wrist.rgb": frames})["wrist.rgb"]
    features = policy.encoder.encode(policy.preprocessor.normalize(policy.preprocessor.prepare({"wrist.rgb": frames})))[
        "wrist.rgb"
    ]
    torch.testing.assert_close(keypoints.flatten(), features[0, -1])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("auxiliary.keys=[joint]", "Did you mean 'joints'"),
        ("auxiliary.keys=[joints] data.obs_keys=[joints,wrist.rgb]", "Take it out of data.obs_keys"),
        ("auxiliary.keys=[action] data.obs_keys=[joints]", "this policy has none"),
        ("auxiliary.keys=[joints] +transforms.r={name:relative_actions,anchor:joints,columns:1}", "only training has"),
        ("locator={key:joints,camera:wrist.rgb,view:[[0,0],[1,1]]}", "must be points"),
        ("locator={key:joints,camera:top,view:[[0,0],[1,1]]}", "not among the cameras"),
    ],
)
def test_mistakes_are_named(robot, refused, settings, named):
    assert named in refused("train", "task=custom", f"data.path={robot}", *settings.split())


def test_an_encoder_that_the_locator_displaces_is_pointed_out(pusht, capsys):
    make_trainer(pusht, *BEST)
    assert "unused" not in capsys.readouterr().out
    make_trainer(pusht, *BEST, "encoder=small_cnn")
    assert "unused" in capsys.readouterr().out
