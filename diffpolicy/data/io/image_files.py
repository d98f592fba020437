"""Frames stored as JPEG, PNG, WebP or TIFF files."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image

from diffpolicy.data import limits
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import reading
from diffpolicy.utils.errors import require

JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
SIGNATURES = (JPEG_START, b"\x89PNG\r\n", b"II*\0", b"MM\0*")
DEPTH_MODES = {"I;16": np.uint16, "I;16B": np.uint16, "I": np.int32, "F": np.float32}


def is_image(content: bytes) -> bool:
    return content.startswith(SIGNATURES) or (content[:4], content[8:12]) == (b"RIFF", b"WEBP")


def describe_image(content: bytes, where: object) -> KeyInfo:
    with reading(f"an image in {where}"):
        return _info(_open(content, where))


def decode_images(contents: Sequence[bytes], where: object) -> np.ndarray:
    """(N,H,W,3) uint8 RGB, or (N,H,W,1) of a wider type for depth."""
    frames = []
    with reading(f"an image in {where}"):
        for content in contents:
            # Zeros that pad a row would pass for the rest of a JPEG.
            is_whole = not content.startswith(JPEG_START) or JPEG_END in content
            require(is_whole, f"A JPEG in {where} is cut short. Copy the file again.")
            image = _open(content, where)
            info = _info(image)
            pixels = image if image.mode in (*DEPTH_MODES, "RGB") else image.convert("RGB")
            frames.append(np.asarray(pixels, info.dtype).reshape(info.shape))
    require(len({f.shape for f in frames}) == 1, f"The images in {where} differ in size. Store them at one size.")
    return np.stack(frames)


def decode_float_images(contents: Sequence[bytes], where: object) -> np.ndarray:
    """(N,H,W,1) float32, which TensorFlow Datasets keeps in the four channels of a PNG."""
    with reading(f"an image in {where}"):
        return np.stack([np.asarray(_open(content, where)) for content in contents]).view("<f4")


def _open(content: bytes, where: object) -> Image.Image:
    image = Image.open(BytesIO(content), formats=["JPEG", "PNG", "WEBP", "TIFF"])
    limits.check_array(f"An image in {where}", 1, _info(image))
    return image


def _info(image: Image.Image) -> KeyInfo:
    channels = 1 if image.mode in DEPTH_MODES else 3
    return KeyInfo((image.height, image.width, channels), np.dtype(DEPTH_MODES.get(image.mode, np.uint8)))
