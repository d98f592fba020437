"""DINOv2 (Oquab et al., 2023) through transformers, with keypoints learnt on its patch features."""

from functools import partial
from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn

from diffpolicy.core import pad_to_multiple
from diffpolicy.models.encoders.camera import CameraEncoder, SpatialSoftmax
from diffpolicy.models.encoders.pretrained import PixelNormalization, backbone_config, load_backbone
from diffpolicy.registry import ENCODERS
from diffpolicy.utils.errors import import_extra, require

PATCH, TRAINED_SIZE = 14, 518
PUBLISHED_NAMES = {
    ".attention.q_proj.": ".attention.attention.query.",
    ".attention.k_proj.": ".attention.attention.key.",
    ".attention.v_proj.": ".attention.attention.value.",
    ".attention.o_proj.": ".attention.output.dense.",
}
"""transformers has renamed these layers. Weights are stored as they were published, and so load in any release."""
CURRENT_NAMES = {published: current for current, published in PUBLISHED_NAMES.items()}


@ENCODERS.register("dinov2")
class Dinov2Encoder(CameraEncoder):
    """The sizes are settings so that a saved policy can be built without the Hub. Frames may have any size."""

    def __init__(
        self,
        history: int,
        pretrained: str = "facebook/dinov2-small",  # on the Hugging Face Hub, or a folder that transformers saved
        freeze: bool = True,  # false trains it further at optimizer.pretrained_lr
        keypoints: PositiveInt = 32,
        width: PositiveInt = 384,  # with depth and heads. dinov2-base: 768, 12, 12. dinov2-large: 1024, 24, 16
        depth: PositiveInt = 12,
        heads: PositiveInt = 6,
    ) -> None:
        super().__init__()
        require(width % heads == 0, f"encoder.width={width} does not split into encoder.heads={heads}.")
        transformers = import_extra("transformers", "pretrained")
        config = transformers.Dinov2Config(
            hidden_size=width,
            num_hidden_layers=depth,
            num_attention_heads=heads,
            patch_size=PATCH,
            image_size=TRAINED_SIZE,
        )
        self.steps, self.features, self.pretrained = history, 2 * keypoints, pretrained
        self.pixels = PixelNormalization()
        self.backbone = transformers.Dinov2Model(config).requires_grad_(not freeze)
        self.backbone.embeddings.mask_token.requires_grad_(False)  # only pre-training uses it
        if any(".q_proj." in name for name, _ in self.backbone.named_parameters()):
            self.backbone.register_state_dict_post_hook(partial(_rename, PUBLISHED_NAMES))
            self.backbone.register_load_state_dict_pre_hook(partial(_rename, CURRENT_NAMES))
        self.pool = SpatialSoftmax(width, keypoints)

    def load_pretrained(self) -> None:
        advice = "Give facebook/dinov2-small, -base or -large, or a folder that transformers saved from one."
        config, own = backbone_config(self.pretrained, "dinov2", advice), self.backbone.config
        sizes = {"width": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}
        needed = [
            f"encoder.{ours}={config[theirs]}"
            for ours, theirs in sizes.items()
            if theirs in config and config[theirs] != getattr(own, theirs)
        ]
        require(not needed, f"encoder.pretrained={self.pretrained} has another size. Add {' '.join(needed)}")
        load_backbone(self.pretrained, self.backbone, advice)

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters())

    def forward(self, frames: Tensor) -> Tensor:
        images, _ = pad_to_multiple(self.pixels(frames.flatten(0, 1)), PATCH, axes=(-2, -1), side="both")
        patches_BPC = self.backbone(pixel_values=images).last_hidden_state[:, 1:]  # less the class token
        maps = patches_BPC.transpose(1, 2).unflatten(2, (images.shape[-2] // PATCH, images.shape[-1] // PATCH))
        return self.pool(maps).unflatten(0, frames.shape[:2])


def _rename(names: dict[str, str], module: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in [name for name in weights if name.startswith(prefix)]:
        for old, new in names.items():
            if old in name:
                weights[name.replace(old, new)] = weights.pop(name)
