"""The paper's camera encoder: a ResNet and a spatial softmax. Layer names follow torchvision's and timm's."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import interpolate

from diffpolicy.models.encoders.camera import CameraEncoder, SpatialSoftmax, group_norm
from diffpolicy.models.encoders.pretrained import PixelNormalization, backbone_config, load_backbone
from diffpolicy.registry import ENCODERS
from diffpolicy.utils.errors import require

Norm = Callable[[int], nn.Module]
Size = tuple[PositiveInt, PositiveInt]


class FrozenBatchNorm(nn.BatchNorm2d):
    """Keeps its statistics in training too, so that a sample's result never depends on what shares its batch."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


NORMS: dict[str, Norm] = {"group": group_norm, "batch": nn.BatchNorm2d, "frozen": FrozenBatchNorm}


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = norm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        narrow = outputs // 4
        self.conv1 = nn.Conv2d(inputs, narrow, 1, bias=False)
        self.bn1 = norm(narrow)
        self.conv2 = nn.Conv2d(narrow, narrow, 3, stride, padding=1, bias=False)
        self.bn2 = norm(narrow)
        self.conv3 = nn.Conv2d(narrow, outputs, 1, bias=False)
        self.bn3 = norm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride, norm)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(narrow)) + self.downsample(x)).relu()


def _shortcut(inputs: int, outputs: int, stride: int, norm: Norm) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs))


ARCHITECTURES = {  # the block, then each stage's width and depth
    "resnet18": (BasicBlock, (64, 128, 256, 512), (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (64, 128, 256, 512), (3, 4, 6, 3)),
    "resnet50": (Bottleneck, (256, 512, 1024, 2048), (3, 4, 6, 3)),
}


class ResNet(nn.Sequential):
    """(B,3,H,W) -> (B, `widths[-1]`, H/32, W/32)."""

    def __init__(self, architecture: str, norm: Norm) -> None:
        super().__init__()
        block, self.widths, depths = ARCHITECTURES[architecture]
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = norm(64)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        stages = zip((64, *self.widths), self.widths, depths, strict=False)
        for number, (inputs, width, depth) in enumerate(stages, start=1):
            first = block(inputs, width, 1 if number == 1 else 2, norm)
            rest = (block(width, width, 1, norm) for _ in range(depth - 1))
            self.add_module(f"layer{number}", nn.Sequential(first, *rest))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


@ENCODERS.register("resnet18")
class ResNetEncoder(CameraEncoder):
    """Without `keypoints`, the features are the last map's mean.

    `resize`, `antialias` and `center_crop` repeat torchvision's arithmetic for imported policies: the resized frame is
    not rounded to bytes, as with `image.resize`, and an odd margin may be split the other way than by `image.crop`.
    """

    architecture = "resnet18"

    def __init__(
        self,
        history: int,
        keypoints: PositiveInt | None = 32,  # null: the mean of the last feature map instead
        norm: Literal["auto", "group", "batch", "frozen"] = "auto",  # auto: frozen BatchNorm if pretrained, else group
        pretrained: str | None = None,  # a timm model on the Hugging Face Hub, or a folder with its weights
        freeze: bool = False,  # true trains the keypoints alone
        standardize: bool = False,
        resize: Size | None = None,
        antialias: bool = True,
        center_crop: Size | None = None,
    ) -> None:
        super().__init__()
        require(not (pretrained and norm == "group"), "Pretrained ResNets need their BatchNorm: encoder.norm=frozen.")
        require(not (freeze and norm == "batch"), "encoder.freeze=true needs fixed statistics: encoder.norm=frozen.")
        if norm == "auto":
            norm = "frozen" if pretrained else "group"
        self.pretrained, self.resize, self.antialias, self.center_crop = pretrained, resize, antialias, center_crop
        self.pixels = PixelNormalization() if standardize or pretrained else None
        self.backbone = ResNet(self.architecture, NORMS[norm]).requires_grad_(not freeze)
        self.steps, self.features = history, 2 * keypoints if keypoints else self.backbone.widths[-1]
        self.pool = SpatialSoftmax(self.backbone.widths[-1], keypoints) if keypoints else None
        if keypoints:
            self.out = nn.Linear(self.features, self.features)

    def load_pretrained(self) -> None:
        if not (self.pretrained and self.pixels):
            return
        advice = f"Give one of timm's plain {self.architecture} models, or choose the matching encoder."
        stated = backbone_config(self.pretrained, self.architecture, advice).get("pretrained_cfg", {})
        load_backbone(self.pretrained, self.backbone, advice)
        self.pixels.set_stats(stated.get("mean"), stated.get("std"))

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters()) if self.pretrained else []

    def forward(self, frames: Tensor) -> Tensor:
        maps = self.backbone(self._prepared(frames.flatten(0, 1)))
        features = self.out(self.pool(maps)).relu() if self.pool else maps.mean((-2, -1))
        return features.unflatten(0, frames.shape[:2])

    def _prepared(self, images: Tensor) -> Tensor:
        if self.resize:
            images = interpolate(images, self.resize, mode="bilinear", antialias=self.antialias)
        if self.center_crop:
            (height, width), size = self.center_crop, [int(side) for side in images.shape[-2:]]
            fits = height <= size[0] and width <= size[1]
            require(fits, f"encoder.center_crop={[height, width]} is larger than the frames, {size}. Set it to null.")
            top, left = round((size[0] - height) / 2), round((size[1] - width) / 2)
            images = images[..., top : top + height, left : left + width]
        return self.pixels(images) if self.pixels else images


@ENCODERS.register("resnet34")
class ResNet34Encoder(ResNetEncoder):
    architecture = "resnet34"


@ENCODERS.register("resnet50")
class ResNet50Encoder(ResNetEncoder):
    architecture = "resnet50"
