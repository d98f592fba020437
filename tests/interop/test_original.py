import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.nn.functional import interpolate

from diffpolicy.cli.main import main
from diffpolicy.interop.conversion import convert
from diffpolicy.interop.original import read_original
from diffpolicy.utils.errors import UserError
from tests.interop.foreign import (
    UNET,
    Keypoints,
    LinearNormalizer,
    denoised,
    frames,
    imported,
    low_dim_config,
    new_backbone,
    new_unet,
    original_config,
    prefixed,
    unit,
    write_ckpt,
)
from tests.limits import little_memory

IMPORT = ["import", "a.ckpt", "--output", "imported"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def low_dim_weights(obs_dim=5, action_dim=3):
    normalizer = LinearNormalizer(obs=obs_dim, action=action_dim)
    return prefixed("model.", new_unet(action_dim, 2 * obs_dim)[1]) | normalizer.weights()


def assert_acts(policy, obs, noise, expected):
    np.testing.assert_allclose(policy.predict(obs, noise=noise.numpy()), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("scales", "convention", "first"), [(True, True, 1), (False, False, 2)])
def test_a_low_dim_policy_acts_as_before(scales, convention, first):
    (unet, weights), normalizer = new_unet(3, 10, scales), LinearNormalizer(obs=5, action=3)
    config = OmegaConf.create(low_dim_config(oa_step_convention=convention))
    policy = imported(write_ckpt(config, model=prefixed("model.", weights) | normalizer.weights()))
    obs, noise = torch.randn(2, 2, 5), torch.randn(2, 8, 3)
    sample = denoised(lambda x, step: unet(x, step, normalizer.normalize("obs", obs).flatten(1)), noise)
    assert_acts(policy, {"obs": obs}, noise, normalizer.actions(sample)[:, first : first + 4])
    assert policy.spec.env is None


def test_an_inpainting_policy_acts_as_before():
    (unet, weights), normalizer = new_unet(8, None), LinearNormalizer(obs=5, action=3)
    config = low_dim_config(obs_as_global_cond=False)
    policy = imported(write_ckpt(config, model=prefixed("model.", weights) | normalizer.weights()))
    obs, noise = torch.randn(2, 2, 5), torch.randn(2, 8, 8)

    def predict(trajectory, step):
        trajectory[:, :2, 3:] = normalizer.normalize("obs", obs)
        return unet(trajectory, step)

    assert_acts(policy, {"obs": obs}, noise, normalizer.actions(denoised(predict, noise.clone())[:, 1:5, :3]))
    cond = normalizer.normalize("obs", obs).flatten(1)
    torch.testing.assert_close(policy.denoiser(noise, 3, cond), predict(noise.clone(), 3))


def test_a_hybrid_policy_acts_as_before():
    shapes = {"z": {"shape": [2]}, "top": {"shape": [3, 40, 48], "type": "rgb"}, "a": {"shape": [1]}}
    meta = {"obs": shapes, "action": {"shape": [3]}}
    config = original_config(
        "DiffusionUnetHybridImagePolicy", shape_meta=meta, crop_shape=[37, 43], eval_fixed_crop=True, **UNET
    )
    (unet, weights), camera = new_unet(3, 18), Keypoints(temperature=2.0)
    normalizer = LinearNormalizer(z=2, top=None, a=1, action=3)
    own = camera.weights("backbone.nets.", "nets.3.") | {"pool.temperature": torch.tensor([2.0])}
    own |= prefixed("nets.0.nets.", camera.backbone.state_dict()) | {"pool.pos_x": torch.zeros(1, 4)}
    weights = prefixed("model.", weights) | prefixed("obs_encoder.obs_nets.top.", own) | normalizer.weights()
    policy = imported(write_ckpt(OmegaConf.create(config), model=weights))

    obs, noise = {"z": torch.randn(2, 2, 2), "top": frames(40, 48), "a": torch.randn(2, 2, 1)}, torch.randn(2, 8, 3)
    seen = camera(2 * unit(obs["top"])[..., 2:39, 2:45] - 1)  # torchvision rounds margins of 1.5 and 2.5 to 2
    cond = torch.cat([normalizer.normalize("z", obs["z"]), seen, normalizer.normalize("a", obs["a"])], -1).flatten(1)
    assert_acts(policy, obs, noise, normalizer.actions(denoised(lambda x, step: unet(x, step, cond), noise))[:, 1:5])


def test_an_image_policy_acts_as_before_with_the_originals_quirks():
    """It never applies a fixed crop, leaves BatchNorm in a shared model, and scales pixels twice."""
    camera = {"shape": [3, 30, 50], "type": "rgb"}
    meta = {"obs": {"pos": {"shape": [2]}, "b": camera, "a": camera}, "action": {"shape": [3]}}
    encoder = {"_target_": "x.MultiImageObsEncoder", "shape_meta": "${..shape_meta}", "resize_shape": [36, 36]}
    encoder |= {"crop_shape": [20, 20], "random_crop": False, "use_group_norm": True}
    encoder |= {"share_rgb_model": True, "imagenet_norm": True}
    config = original_config("DiffusionUnetImagePolicy", shape_meta="${task.meta}", obs_encoder=encoder, **UNET)
    (unet, weights), backbone = new_unet(3, 2 * 1026), new_backbone(batch_norm=True)
    normalizer = LinearNormalizer(pos=2, a=None, b=None, action=3)
    weights = prefixed("model.", weights) | prefixed("obs_encoder.key_model_map.rgb.", backbone.state_dict())
    config = OmegaConf.create(config | {"task": {"meta": meta}})
    policy = imported(write_ckpt(config, model=weights | normalizer.weights()))

    def seen(frames):
        images = interpolate(2 * unit(frames).flatten(0, 1) - 1, (36, 36), mode="bilinear", antialias=True)
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return backbone((images - mean) / std).mean((2, 3)).view(2, 2, 512)

    obs, noise = {"pos": torch.randn(2, 2, 2), "b": frames(30, 50), "a": frames(30, 50)}, torch.randn(2, 8, 3)
    cond = torch.cat([seen(obs["a"]), seen(obs["b"]), normalizer.normalize("pos", obs["pos"])], -1).flatten(1)
    assert_acts(policy, obs, noise, normalizer.actions(denoised(lambda x, step: unet(x, step, cond), noise))[:, 1:5])
    assert len(policy.encoder.camera_encoders) == 1


@pytest.mark.parametrize(
    ("use_ema", "options", "expected"), [(True, [], "ema_model"), (True, ["--no-ema"], "model"), (False, [], "model")]
)
def test_it_takes_the_weights_that_the_original_evaluates(use_ema, options, expected):
    saved = {"model": low_dim_weights(), "ema_model": low_dim_weights()}
    policy = imported(write_ckpt(low_dim_config() | {"training": {"use_ema": use_ema}}, **saved), *options)
    assert torch.equal(policy.denoiser.final_conv[1].weight, saved[expected]["model.final_conv.1.weight"])


@pytest.mark.parametrize(("runner", "env"), [("PushTKeypointsRunner", "pusht"), ("RealPushTImageRunner", None)])
def test_a_pusht_policy_evaluates(runner, env):
    task = {"env_runner": {"_target_": f"x.{runner}", "max_steps": 6}}
    policy = imported(write_ckpt(low_dim_config(20, 2) | {"task": task}, model=low_dim_weights(20, 2)))
    assert policy.spec.env == (env and {"name": env, "max_steps": 6})
    if env:
        assert main(["eval", "checkpoint=imported", "eval.episodes=2", "eval.videos=0", "output_dir=scores"]) == 0
        assert len(json.loads(Path("scores/results.json").read_text())["episodes"]) == 2


def test_references_are_followed_and_the_usual_sum_is_recognised():
    config = low_dim_config(horizon="${task.horizon}", n_action_steps="${eval:'${steps}+${latency}'}")
    config |= {"task": {"horizon": "${.length}", "length": 12}, "steps": 4, "latency": 1}
    policy = imported(write_ckpt(OmegaConf.create(config), model=low_dim_weights()))
    assert (policy.horizon, policy.n_action_steps) == (12, 5)


class Canary:
    def __reduce__(self):
        return open, ("canary", "w")


def test_a_pickled_call_is_refused_and_not_made(refused):
    write_ckpt(low_dim_config(), pickles={"epoch": Canary()}, model=low_dim_weights())
    assert "open" in refused(*IMPORT)
    assert not Path("canary").exists()
    torch.load("a.ckpt", weights_only=False)["pickles"]["epoch"].close()
    assert Path("canary").exists()


def test_eval_is_never_resolved(refused):
    expression = """${eval:'open("canary", "w").close() or 8'}"""
    write_ckpt(OmegaConf.create(low_dim_config(horizon=expression)), model=low_dim_weights())
    assert "policy.horizon" in refused(*IMPORT)
    imported(write_ckpt(OmegaConf.create(low_dim_config() | {"unneeded": expression}), model=low_dim_weights()))
    assert not Path("canary").exists()


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("_target_", "x.DiffusionTransformerLowdimPolicy", "DiffusionTransformerLowdimPolicy"),
        ("obs_as_local_cond", True, "policy.obs_as_local_cond=True"),
        ("pred_action_steps_only", True, "policy.pred_action_steps_only=True"),
        ("eta", 0.5, "policy.eta=0.5"),
        ("from_a_fork", 1, "policy.from_a_fork"),
        ("horizon", "${policy.horizon}", "refers to itself"),
        ("horizon", "${absent}", "which is missing"),
        ("horizon", "long", "policy.horizon='long'"),
        ("obs_dim", 6, "normaliser has 5 numbers for 'obs'"),
        ("n_obs_steps", 3, "condition of 10 numbers"),
        ("noise_scheduler._target_", "x.EulerDiscreteScheduler", "EulerDiscreteScheduler"),
        ("noise_scheduler.variance_type", "fixed_large", "variance_type='fixed_large'"),
        ("noise_scheduler.trained_betas", [0.1], "trained_betas"),
        ("noise_scheduler.beta_schedule", "sigmoid", "beta_schedule=sigmoid"),
    ],
)
def test_unsupported_settings_are_refused_by_name(refused, setting, value, cause):
    config = OmegaConf.create(low_dim_config())
    OmegaConf.update(config.policy, setting, value)
    write_ckpt(config, model=low_dim_weights())
    assert cause in refused(*IMPORT)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("language.weight", torch.ones(2), "language.weight"),
        ("model.local_cond_encoder.0.weight", torch.ones(2), "local_cond_encoder"),
        ("model.final_conv.1.bias", torch.ones(4), "is [4], not [3]"),
        ("model.final_conv.1.bias", torch.full((3,), torch.nan), "NaN"),
        ("model.final_conv.1.bias", torch.ones(1).expand(10**12), "is damaged"),
        ("model.final_conv.1.bias", "text", "no tensor"),
        ("normalizer.params_dict.obs.scale", torch.zeros(5), "NaN or an infinity"),
    ],
)
def test_unsupported_weights_are_refused_by_name(refused, name, value, cause):
    write_ckpt(low_dim_config(), model=low_dim_weights() | {name: value})
    assert cause in refused(*IMPORT)


def test_other_files_are_refused(refused):
    assert "does not exist" in refused(*IMPORT)
    whole = Path(write_ckpt(low_dim_config(), model=low_dim_weights())).read_bytes()
    assert "such as a.ckpt" in refused("import", ".", "--output", "imported")
    for content, cause in [
        (whole[:-100], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        Path("a.ckpt").write_bytes(content)
        assert cause in refused(*IMPORT)
    torch.save(low_dim_weights(), "a.ckpt")
    assert "no `cfg`" in refused(*IMPORT)


def test_an_existing_output_is_left_alone(refused):
    imported(write_ckpt(low_dim_config(), model=low_dim_weights()))
    before = Path("imported/model.safetensors").read_bytes()
    write_ckpt(low_dim_config(), model=low_dim_weights())
    assert "already exists" in refused(*IMPORT)
    assert Path("imported/model.safetensors").read_bytes() == before


def test_a_damaged_pickle_is_read_or_refused_but_never_crashes():
    with zipfile.ZipFile(write_ckpt(OmegaConf.create(low_dim_config()), model=low_dim_weights())) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    name, draws, refusals = next(name for name in records if name.endswith("data.pkl")), random.Random(0), 0
    for _ in range(60):
        damaged = bytearray(records[name])
        damaged[draws.randrange(len(damaged))] ^= 1 << draws.randrange(8)
        with zipfile.ZipFile("b.ckpt", "w") as archive:
            for record, content in (records | {name: bytes(damaged)}).items():
                archive.writestr(record, content)
        try:
            convert(read_original(Path("b.ckpt")))
        except UserError:
            refusals += 1
    assert refusals > 20


def test_a_huge_index_in_a_pickle_takes_no_memory(refused):
    with zipfile.ZipFile("a.ckpt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02}r\xff\xff\xff\x7f.")  # an empty dict, remembered at 2**31 - 1
    with little_memory():
        assert "no `cfg`" in refused(*IMPORT)
