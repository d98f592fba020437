import pytest
import torch
from torch import nn

from diffpolicy.modalities.image import Image
from diffpolicy.models.encoders.camera import CameraEncoder, SpatialSoftmax, pixel_values
from diffpolicy.models.encoders.causal_video import CausalVideoEncoder
from diffpolicy.models.encoders.observation import Flatten, ObservationEncoder
from diffpolicy.models.encoders.resnet import ResNet
from diffpolicy.utils.random import BatchRandom
from tests.data.reading import design
from tests.helpers import make_policy, robot_data, write_zarr


class Pixels(CameraEncoder):
    """Hands on the red channel of what it is shown."""

    def __init__(self, steps, features):
        super().__init__()
        self.steps, self.features = steps, features

    def forward(self, frames):
        return ((frames[:, :, 0].flatten(2) + 1) * 127.5).round()


def test_spatial_softmax_finds_a_peak():
    pool = SpatialSoftmax(1, 1)
    nn.init.ones_(pool.heat.weight)
    maps = torch.zeros(1, 1, 5, 9)
    maps[0, 0, 0, 6] = 100
    torch.testing.assert_close(pool(maps), torch.tensor([[0.5, -1.0]]))


def test_the_backbone_has_resnet18s_size():
    assert sum(parameter.numel() for parameter in ResNet("resnet18", nn.BatchNorm2d).parameters()) == 11_176_512


@pytest.mark.parametrize("shared", [True, False])
def test_group_norm_leaves_no_batch_norm(tmp_path, shared):
    data = robot_data()
    path = write_zarr(tmp_path / "two.zarr", data | {"top": data["wrist.rgb"]}, [20])
    policy = make_policy(path, "encoder=resnet18", "image.resize=[33,33]", f"image.shared_encoder={shared}")
    assert len(policy.encoder.camera_encoders) == (1 if shared else 2)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in policy.modules())


def test_features_are_joined_oldest_step_first():
    encoder = ObservationEncoder({"camera": Pixels(1, 1), "a": Flatten(2, 1)}, [])
    obs = {"a": torch.tensor([[[1.0], [2.0]]]), "camera": pixel_values(torch.full((1, 1, 3, 1, 1), 9))}
    assert encoder(encoder.encode(obs)).tolist() == [[1, 9, 2]]


@pytest.mark.parametrize(("crop", "shift", "unchanged"), [((1, 2), 0, [5, 6]), (None, 1, list(range(12)))])
def test_crop_and_shift_are_random_in_training_only(crop, shift, unchanged):
    camera, encoder = Image("camera", design(crop=crop, shift=shift), (3, 4, 3)), Pixels(1, len(unchanged))
    frames = torch.arange(12, dtype=torch.uint8).view(3, 4).expand(200, 1, 3, 3, 4)
    assert encoder(camera.to_input(frames))[:, 0].unique(dim=0).tolist() == [unchanged]
    random = BatchRandom(torch.Generator().manual_seed(0), 200, slice(None))
    assert len(encoder(camera.to_input(camera.reframe(frames, random), random)).unique(dim=0)) == 9


@pytest.mark.parametrize("history", [1, 2, 3, 7, 16, 20])
def test_streaming_equals_the_window_whose_start_repeats_the_first_frame(history):
    encoder = CausalVideoEncoder(history, [4, 8], [2, 1], 3)
    video, state = torch.randn(2, history + 5, 3, 9, 12), None
    for step in range(video.shape[1]):
        streamed, state = encoder.stream(video[:, step : step + 1], state)
        window = video[:, torch.arange(step - history + 1, step + 1).clamp(min=0)]
        torch.testing.assert_close(streamed, encoder(window))


@pytest.mark.parametrize("history", [1, 2, 6, 16])
def test_the_video_encoder_reads_the_whole_history_and_nothing_later(history):
    encoder = CausalVideoEncoder(history, [4, 8], [2, 1], 3)
    video = torch.randn(1, 3, history + 4, 8, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(encoder.stack(video)[:, :, 2].square().sum(), video)
    assert gradient.abs().sum((0, 1, 3, 4)).nonzero().flatten().tolist() == list(range(2, 2 + history))


def test_only_the_gating_keys_newest_features_scale_the_inputs():
    encoder = ObservationEncoder({"a": Flatten(2, 1), "told": Flatten(2, 1), "b": Flatten(1, 2)}, [1], gating="told")
    (layer,), (gate,) = encoder.mlp.layers, encoder.mlp.gates
    for parameter, value in ((layer.weight, 1), (layer.bias, 0), (gate.weight, 1)):
        nn.init.constant_(parameter, value)
    obs = {"a": torch.tensor([[[1.0], [2.0]]]), "told": torch.tensor([[[3.0], [4.0]]]), "b": torch.ones(1, 1, 2)}
    assert encoder(encoder.encode(obs)).item() == (1 + 2 + 3 + 4 + 2) * (1 + 4)
