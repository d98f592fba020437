import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from diffpolicy.cli.main import main
from tests.interop.foreign import (
    Keypoints,
    denoised,
    frames,
    imported,
    lerobot_unet,
    new_unet,
    prefixed,
    unit,
    write_lerobot,
)

STATE, ENVIRONMENT = "observation.state", "observation.environment_state"
MODES = {"VISUAL": "MEAN_STD", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
KEYPOINT_FEATURES = {ENVIRONMENT: ("ENV", [16]), STATE: ("STATE", [2]), "action": ("ACTION", [2])}
IMPORT = ["import", "model", "--output", "imported"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def bounds(width, names=("min", "max")):
    return dict(zip(names, (-torch.rand(width) - 0.5, torch.rand(width) + 1), strict=True))


def scaled(values, statistics):
    low, high = statistics.values()
    return 2 * (values - low) / (high - low).clamp(min=1e-8) - 1


def unscaled(sample, statistics):
    low, high = statistics.values()
    return ((sample + 1) / 2 * (high - low) + low)[:, 1:5]


def keypoint_policy(folder="model", statistics=None, modes=MODES, **settings):
    unet, weights = new_unet(2, 36, scales=False)
    statistics = statistics or {STATE: bounds(2), "action": bounds(2)}
    write_lerobot(Path(folder), KEYPOINT_FEATURES, lerobot_unet(weights), statistics, modes, **settings)
    return unet


@pytest.mark.parametrize("processors", [True, False])
def test_both_layouts_act_as_before_with_constant_columns(processors):
    statistics = {STATE: bounds(2), "action": bounds(2)}
    for named in statistics.values():
        named["min"][0] = named["max"][0] = 0.25
    unet = keypoint_policy(statistics=statistics, processors=processors)
    policy, noise = imported("model"), torch.randn(2, 8, 2)
    obs = {STATE: torch.randn(2, 2, 2), ENVIRONMENT: torch.randn(2, 2, 16)}
    obs[STATE][..., 0] = 0.25
    cond = torch.cat([scaled(obs[STATE], statistics[STATE]), obs[ENVIRONMENT]], -1).flatten(1)
    expected = unscaled(denoised(lambda x, step: unet(x, step, cond), noise), statistics["action"])
    np.testing.assert_allclose(policy.predict(obs, noise=noise.numpy()), expected, atol=1e-4, rtol=0)
    obs[STATE][..., 0] += 1e-5  # LeRobot would show its network 2,000
    np.testing.assert_allclose(policy.predict(obs, noise=noise.numpy()), expected, atol=1e-3, rtol=0)


def test_ddpm_with_quantiles_deviations_and_a_wider_clip_acts_as_before():
    statistics = {STATE: bounds(2, ("q01", "q99")), "action": bounds(2, ("mean", "std"))}
    modes = {"STATE": "QUANTILES", "ACTION": "MEAN_STD"}
    unet = keypoint_policy("model", statistics, modes, noise_scheduler_type="DDPM", clip_sample_range=1.5)
    obs, generator = {STATE: torch.randn(1, 2, 2), ENVIRONMENT: torch.randn(1, 2, 16)}, torch.Generator().manual_seed(5)
    cond = torch.cat([scaled(obs[STATE], statistics[STATE]), obs[ENVIRONMENT]], -1).flatten(1)
    noise = torch.randn(1, 8, 2, generator=generator)
    sample = denoised(lambda x, step: unet(x, step, cond), noise, "DDPM", generator, clip_sample_range=1.5)
    assert sample[:, 1:5].abs().max() > 1
    expected = sample[:, 1:5] * statistics["action"]["std"] + statistics["action"]["mean"]
    np.testing.assert_allclose(imported("model").predict(obs, seed=5), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("new", [False, True], ids=["shared_and_cropped", "separate_and_resized"])
def test_cameras_act_as_before_each_with_its_own_statistics(new):
    keys = ["observation.images.wrist", "observation.images.top"]
    features = dict.fromkeys(keys, ("VISUAL", [3, 40, 48])) | {STATE: ("STATE", [2]), "action": ("ACTION", [3])}
    statistics = {key: {"mean": torch.rand(3, 1, 1), "std": torch.rand(3, 1, 1) + 0.2} for key in keys}
    statistics |= {STATE: bounds(2), "action": bounds(3)}
    (unet, weights), encoders = new_unet(3, 28), [Keypoints(batch_norm=new) for _ in range(1 + new)]
    weights = {name.replace("unet.", "unet._orig_mod."): value for name, value in lerobot_unet(weights).items()}
    for number, encoder in enumerate(encoders):
        own = encoder.weights("backbone.", "out.") | {"pool.pos_grid": torch.zeros(4, 2)}
        weights |= prefixed("diffusion.rgb_encoder." + f"{number}." * new, own)
    view = {"resize_shape": [38, 40], "crop_ratio": 0.9} if new else {"crop_shape": [36, 40]}
    write_lerobot(
        Path("model"), features, weights, statistics, MODES, new, use_separate_rgb_encoder_per_camera=new, **view
    )

    def seen(key, encoder):
        images = (unit(obs[key]) - statistics[key]["mean"]) / statistics[key]["std"]
        if not new:
            return encoder(images[..., 2:38, 4:44])
        images = interpolate(images.flatten(0, 1), (38, 40), mode="bilinear", antialias=True).unflatten(0, (2, 2))
        return encoder(images[..., 2:36, 2:38])

    obs, noise = {key: frames(40, 48) for key in keys} | {STATE: torch.randn(2, 2, 2)}, torch.randn(2, 8, 3)
    parts = [scaled(obs[STATE], statistics[STATE]), seen(keys[0], encoders[0]), seen(keys[1], encoders[-1])]
    sample = denoised(lambda x, step: unet(x, step, torch.cat(parts, -1).flatten(1)), noise)
    actions = imported("model").predict(obs, noise=noise.numpy())
    np.testing.assert_allclose(actions, unscaled(sample, statistics["action"]), atol=1e-4, rtol=0)


def test_a_pusht_policy_evaluates_under_lerobots_keys():
    keypoint_policy()
    assert set(imported("model").spec.obs_shapes) == {STATE, ENVIRONMENT}
    settings = ["eval.episodes=2", "eval.videos=0", "env.max_steps=6", "output_dir=scores"]
    assert main(["eval", "checkpoint=imported", *settings]) == 0
    assert len(json.loads(Path("scores/results.json").read_text())["episodes"]) == 2


def test_renamed_observations_keep_the_robots_names():
    rename = {"registry_name": "rename_observations_processor", "config": {"rename_map": {"joints": STATE}}}
    keypoint_policy(steps=[rename, {"registry_name": "relative_actions_processor", "config": {"enabled": False}}])
    assert set(imported("model").spec.obs_shapes) == {"joints", ENVIRONMENT}


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        ("run", [], "1000/pretrained_model_ema"),
        ("run", ["--no-ema"], "1000/pretrained_model"),
        ("run/checkpoints/900", [], "900/pretrained_model"),
        ("run/checkpoints/1000/pretrained_model/config.json", [], "1000/pretrained_model"),
    ],
)
def test_the_policy_is_found_in_a_run(path, options, expected):
    names = ["900/pretrained_model", "1000/pretrained_model", "1000/pretrained_model_ema"]
    unets = {name: keypoint_policy(f"run/checkpoints/{name}") for name in names}
    assert torch.equal(imported(path, *options).denoiser.final_conv[1].weight, unets[expected].final_conv[1].weight)


def test_a_hub_address_is_read_from_the_cache_when_offline(tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--owner--name", "a" * 40
    unet = keypoint_policy(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert torch.equal(imported("hf://owner/name").denoiser.final_conv[1].weight, unet.final_conv[1].weight)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"type": "act"}, "'act' policy"),
        ({"vision_backbone": "resnet101"}, "vision_backbone='resnet101'"),
        ({"noise_scheduler_type": "Euler"}, "noise_scheduler_type='Euler'"),
        ({"input_shapes": {}}, "input_shapes"),
        ({"horizon": None}, "no horizon"),
        ({"format_version": 1}, "own policies already"),
        ({"modes": {"STATE": "LOGARITHM"}}, "STATE='LOGARITHM'"),
        ({"modes": {"STATE": "MEAN_STD"}}, "mean of 'observation.state'"),
        ({"steps": [{"class": "my_robot.DeltaActions"}]}, "my_robot.DeltaActions"),
        ({"processors": False, "statistics": {STATE: {"min": torch.full((2,), torch.inf)}}}, "no usable min"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(refused, settings, cause):
    keypoint_policy(**settings)
    assert cause in refused(*IMPORT)
    assert not Path("imported").exists()


def test_any_missing_or_broken_file_is_refused(refused):
    keypoint_policy("whole")
    for file in Path("whole").iterdir():
        shutil.copytree("whole", "model", dirs_exist_ok=True)
        broken = Path("model", file.name)
        broken.write_bytes(file.read_bytes()[:-20])
        assert file.name in refused(*IMPORT)
        broken.unlink()
        assert file.name.removesuffix(".json") in refused(*IMPORT)
