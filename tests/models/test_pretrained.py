import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import diffpolicy
from diffpolicy.models.encoders.dinov2 import Dinov2Encoder
from diffpolicy.models.encoders.pretrained import IMAGENET_MEAN, IMAGENET_STD
from diffpolicy.models.encoders.resnet import ResNet, ResNetEncoder
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.utils.errors import UserError
from tests.helpers import make_policy, random_obs

TINY_DINO = {"freeze": True, "keypoints": 4, "width": 16, "depth": 1, "heads": 2}


@pytest.fixture(scope="module")
def timm_folder(tmp_path_factory):
    folder, backbone = tmp_path_factory.mktemp("timm"), ResNet("resnet18", nn.BatchNorm2d)
    backbone(torch.randn(2, 3, 33, 33))  # moves the statistics
    save_file(backbone.state_dict() | {"fc.weight": torch.zeros(10, 512)}, folder / "model.safetensors")
    stated = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 1.0]}
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": stated}))
    return folder


@pytest.fixture
def dino(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=518)
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(tmp_path / "dino")
    return model


def from_hub(encoder):
    try:
        encoder.load_pretrained()
    except UserError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"{encoder.pretrained} is not cached and the Hub cannot be reached")
    return encoder


@pytest.mark.parametrize(("name", "size"), [("resnet34", 21_284_672), ("resnet50", 23_508_032)])
def test_deeper_backbones_have_their_published_size(name, size):
    with torch.device("meta"):
        network = ResNet(name, nn.BatchNorm2d)
    assert sum(parameter.numel() for parameter in network.parameters()) == size


def test_a_resnet_takes_a_folders_weights_and_pixel_figures_and_keeps_its_statistics(timm_folder):
    encoder = ResNetEncoder(1, None, "auto", str(timm_folder))
    encoder.load_pretrained()
    plain = ResNet("resnet18", nn.BatchNorm2d).eval()
    plain.load_state_dict(load_file(timm_folder / "model.safetensors"), strict=False)
    images = torch.rand(3, 3, 33, 40)
    scaled = (images - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / torch.tensor([0.5, 0.25, 1.0])[:, None, None]
    torch.testing.assert_close(
        encoder.train()(2 * images[:, None] - 1)[:, 0], plain(scaled).mean((2, 3)), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(encoder.backbone.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert set(encoder.pretrained_parameters()) == set(encoder.backbone.parameters())


def test_a_frozen_resnet_trains_its_keypoints_alone():
    encoder = ResNetEncoder(1, 4, "auto", "not/needed", freeze=True)
    trained = {name.split(".")[0] for name, parameter in encoder.named_parameters() if parameter.requires_grad}
    assert trained == {"pool", "out"}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", '{"architecture": "resnet50"}', "is a 'resnet50' model"),
        ("config.json", "{", "Cannot read"),
        ("pytorch_model.bin", "", "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "as safetensors"),
        ("model.safetensors", {"conv1.weight": torch.zeros(64, 1, 7, 7)}, r"conv1.weight. is \[64, 1, 7, 7\], not"),
    ],
)
def test_an_unsuitable_folder_is_refused(tmp_path, file, content, cause):
    (tmp_path / file).write_text(content) if isinstance(content, str) else save_file(content, tmp_path / file)
    with torch.device("meta"):
        encoder = ResNetEncoder(1, 4, "auto", str(tmp_path))
    with pytest.raises(UserError, match=cause):
        encoder.load_pretrained()


def test_offline_an_uncached_name_is_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with torch.device("meta"):
        encoder = ResNetEncoder(1, 4, "auto", "nobody/nothing")
    with pytest.raises(UserError, match="give a folder"):
        encoder.load_pretrained()


def test_pretrained_weights_and_group_norm_exclude_each_other():
    with pytest.raises(UserError, match=r"encoder\.norm=frozen"):
        ResNetEncoder(1, 4, "group", "timm/resnet18.a1_in1k")


def test_dinov2_pools_what_transformers_computes(dino):
    encoder = Dinov2Encoder(1, "dino", **TINY_DINO)
    encoder.load_pretrained()
    images = torch.rand(2, 3, 28, 42)
    scaled = (images - torch.tensor(IMAGENET_MEAN)[:, None, None]) / torch.tensor(IMAGENET_STD)[:, None, None]
    maps = dino(scaled).last_hidden_state[:, 1:].reshape(2, 2, 3, 16).movedim(-1, 1)
    torch.testing.assert_close(encoder(2 * images[:, None] - 1)[:, 0], encoder.pool(maps))
    assert not any(parameter.requires_grad for parameter in encoder.backbone.parameters())


def test_dinov2_of_another_size_names_the_settings(dino):
    with pytest.raises(UserError, match=r"Add encoder\.heads=2$"):
        Dinov2Encoder(1, "dino", **TINY_DINO | {"heads": 4}).load_pretrained()


def test_a_dinov2_policy_stands_alone_under_the_published_names(dino, robot, tmp_path):
    settings = [f"encoder.{key}={value}" for key, value in TINY_DINO.items()]
    policy = make_policy(robot, "encoder=dinov2", "encoder.pretrained=dino", *settings)  # frames of 16 x 20
    save_policy(policy, tmp_path / "policy")
    shutil.rmtree("dino")
    obs = random_obs(policy, 2, 2)
    np.testing.assert_array_equal(diffpolicy.load("policy", "cpu").predict(obs, seed=0), policy.predict(obs, seed=0))
    assert any("attention.attention.query" in name for name in load_file("policy/model.safetensors"))


def test_timms_resnet18_loads_by_name():
    encoder = from_hub(ResNetEncoder(1, 4, "auto", "timm/resnet18.a1_in1k"))
    assert encoder.backbone.bn1.running_var.std() > 0
    assert encoder(torch.rand(1, 1, 3, 64, 64)).isfinite().all()


def test_dinov2_small_loads_by_name():
    pytest.importorskip("transformers")
    encoder = from_hub(Dinov2Encoder(1, "facebook/dinov2-small", True, 4, width=384, depth=12, heads=6))
    assert encoder.backbone.layernorm.weight.std() > 0
    assert encoder(torch.rand(1, 1, 3, 30, 50)).isfinite().all()
