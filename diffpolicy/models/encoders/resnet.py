"""The paper's camera encoder: ResNet-18 and a spatial softmax. Layer names follow torchvision's."""

from collections.abc import Callable
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from diffpolicy.models.encoders.camera import CameraEncoder, SpatialSoftmax, group_norm
from diffpolicy.registry import ENCODERS

Norm = Callable[[int], nn.Module]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = norm(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Sequential):
    """(B,3,H,W) -> (B,512,H/32,W/32)."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = norm(64)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
            blocks = BasicBlock(inputs, width, width // inputs, norm), BasicBlock(width, width, 1, norm)
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


@ENCODERS.register("resnet18")
class ResNetEncoder(CameraEncoder):
    def __init__(self, history: int, keypoints: PositiveInt, norm: Literal["group", "batch"]) -> None:
        super().__init__()
        self.steps, self.features = history, 2 * keypoints
        self.backbone = ResNet18(group_norm if norm == "group" else nn.BatchNorm2d)
        self.pool = SpatialSoftmax(512, keypoints)
        self.out = nn.Linear(self.features, self.features)

    def forward(self, frames: Tensor) -> Tensor:
        keypoints = self.pool(self.backbone(frames.flatten(0, 1)))
        return self.out(keypoints).relu().unflatten(0, frames.shape[:2])
