"""A policy knows its robot, and takes observations as robots and openpi's clients really give them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.core import resize
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.deploy.session import Session
from diffpolicy_client.frames import shrink
from diffpolicy_client.keys import gather
from tests.deploy.arm import JOINTS, observations, policy_for
from tests.helpers import TINY, make_policy

same = np.testing.assert_array_equal
TOP, SIDE = "images.top", "images.side"
NOW = observations(seed=0)[20]
BY_NAME = dict(zip(JOINTS, NOW["state"].tolist(), strict=True))


@pytest.fixture(scope="module")
def run(arm, tmp_path_factory):
    """Trained on every third frame, and through an alias."""
    folder = tmp_path_factory.mktemp("aliased") / "run"
    settings = ["data.stride=3", "+data.aliases={joints:'state[:1]+state[2:]'}", "data.obs_keys=[joints]"]
    settings += ["data.val_fraction=0", "denoiser=mlp", "process.inference_steps=2", "policy.horizon=4"]
    assert (
        main(
            [
                "train",
                "task=custom",
                f"data.path={arm}",
                f"run_dir={folder}",
                *TINY,
                *settings,
                "policy.n_action_steps=2",
            ]
        )
        == 0
    )
    return folder


def test_the_rate_names_ranges_and_aliases_are_in_the_policy_the_card_the_metadata_and_the_export(run):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = diffpolicy.load(run)
    assert main(["export", str(run), "--dataset-keys"]) == 0
    graph = onnxruntime.InferenceSession("policy.onnx")
    exported = {name: json.loads(value) for name, value in graph.get_modelmeta().custom_metadata_map.items()}
    for about in (Session(policy, 0).metadata, exported):
        assert about["fps"] == policy.fps == 10
        assert about["columns"]["joints"]["names"] == JOINTS[::2]
        assert about["action_columns"]["high"] == policy.spec.action_columns.high
        assert [part["key"] for part in about["aliases"]["joints"]] == ["state", "state"]
    (card,) = run.glob("checkpoints/*/policy/README.md")
    assert all(text in card.read_text() for text in ("10 Hz", "`elbow.pos`", "`state[0:1]+state[2:3]`"))

    history, noise = np.float32([[NOW["state"]] * 2]), np.ones((1, 4, 3), np.float32)
    expected = policy.predict({"joints": history[..., ::2]}, noise=noise)
    np.testing.assert_allclose(graph.run(None, {"state": history, "noise": noise})[0], expected, atol=1e-3)


def test_the_datasets_own_keys_and_named_joints_do_for_an_alias(run):
    policy = diffpolicy.load(run)
    expected = policy.agent(0).act({"joints": NOW["state"][::2]})
    for observation in (NOW, BY_NAME, {"joints": BY_NAME}):
        same(policy.agent(0).act(observation), expected)
        same(RealTimeAgent(policy, 0).act(observation), expected)
        same(Session(policy, 0).infer(observation)["actions"][0], expected)
    same(policy.predict({"state": [[NOW["state"]] * 2]}, seed=0)[0, 0], expected)
    assert (
        policy.agent().named(expected)
        == RealTimeAgent(policy).named(expected)
        == dict(zip(JOINTS, expected, strict=True))
    )
    with pytest.raises(UserError, match=r"lacks the joints \['wrist.pos'\]"):
        policy.agent().act({"shoulder.pos": 1})
    with pytest.raises(UserError, match=r"'state' has shape \(2,\)"):
        policy.agent().act({"state": [1, 2]})


def test_a_fine_tune_need_not_repeat_the_alias(run, arm):
    policy = make_policy(arm, f"init_from={run}", "data.stride=3")
    assert policy.spec.obs_shapes == {"joints": (2,)}
    same(policy.agent(0).act(NOW), policy.agent(0).act({"joints": NOW["state"][::2]}))


def test_a_name_that_could_mean_two_keys_is_not_guessed():
    vector, named = {"shape": [1]}, {"names": ["a"]}
    about = {"observations": {"obs/state": vector, "speed": vector}, "columns": {"obs/state": named, "speed": named}}
    assert gather({"a": 1, "goal/state": [2]}, about) == {}
    assert gather({"state": [1], "observation.state": [2], "observation/speed": [3]}, about) == {"speed": [3]}


@pytest.mark.parametrize("size", [(96, 128), (30, 70), (97, 131)])
def test_the_client_shrinks_frames_as_the_policy_does(size):
    frame = np.random.default_rng(0).integers(256, size=(120, 200, 3), dtype=np.uint8)
    difference = shrink(frame, size).astype(int) - resize(torch.tensor(frame).movedim(2, 0), size).movedim(0, 2).numpy()
    assert np.abs(difference).max() <= 1
    assert np.abs(difference).mean() < 0.005


def padded(frame):
    """As openpi's `resize_with_pad` gives a 3:4 frame."""
    square = Image.new("RGB", (224, 224))
    square.paste(Image.fromarray(frame).resize((224, 168), Image.Resampling.BILINEAR), (0, 28))
    return np.asarray(square)


@pytest.mark.parametrize("letterbox", [[], ["image.letterbox=true", "image.resize=[24,24]"]])
def test_frames_may_come_shrunk_padded_or_channels_first(arm, letterbox):
    policy = policy_for(arm, "policy.bounded=false", *letterbox, cameras=True)
    session, expected = (
        Session(policy, 0),
        policy.predict({key: [[value] * 2] for key, value in NOW.items()}, seed=0)[0],
    )

    def error(change):
        request = NOW | {key: change(NOW[key]) for key in (TOP, SIDE)} | {"diffpolicy/reset": True}
        return np.abs(session.infer(request)["actions"] - expected).max()

    assert error(lambda frame: frame) == error(lambda frame: frame.transpose(2, 0, 1)) == 0
    wrong = error(lambda frame: frame[::-1])
    assert error(lambda frame: shrink(frame, session.metadata["frame_sizes"][TOP])) < wrong / 50
    assert error(padded) == error(lambda frame: padded(frame).transpose(2, 0, 1)) < wrong / 3
    with pytest.raises(UserError, match="without black bars"):
        error(lambda frame: np.asarray(Image.fromarray(frame).resize((224, 224))))


def test_our_client_sends_shrunk_frames(seeing, monkeypatch):
    shapes, infer = [], Session.infer
    monkeypatch.setattr(
        Session, "infer", lambda self, request: shapes.append(request[TOP].shape) or infer(self, request)
    )
    np.testing.assert_allclose(RealTimeAgent(seeing, 0).act(NOW), seeing.agent(0).act(NOW), atol=0.01)
    assert shapes == [(2, 18, 24, 3)]


def test_nested_maps_and_other_names_reach_the_policy(seeing):
    expected = Session(seeing, 0).infer(NOW)["actions"]
    nested = {"observation/state": NOW["state"], "images": {"top": NOW[TOP], "side": NOW[SIDE]}}
    same(Session(seeing, 0).infer(nested)["actions"], expected)
    theirs = {"qpos": NOW["state"], "images": {"side": NOW[TOP], "cam_low": NOW[SIDE]}}
    rename = {"qpos": "state", "images/side": TOP, "images/cam_low": SIDE}
    same(Session(seeing, 0, rename=rename).infer(theirs)["actions"], expected)


def test_a_rename_to_nothing_is_refused(run, refused):
    assert "Did you mean 'joints'" in refused("serve", run, "--port", 0, "--rename", "qpos=joint")
    assert "THEIRS=OURS" in refused("serve", run, "--rename", "qpos")


def test_the_export_for_lerobot_holds_the_policy_and_replaces_only_an_export(run, refused, tmp_path):
    export = ["export", str(run), "--format", "lerobot", "--output"]
    assert main([*export, "out"]) == main([*export, "out", "--overwrite", "--inference-steps", "1"]) == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["type"] == "diffpolicy"
    assert diffpolicy.load("out/policy").process.inference_steps == 1
    assert "--overwrite" in refused(*export, "out")
    assert "no earlier export" in refused(*export, run, "--overwrite")
