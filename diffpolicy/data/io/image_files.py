"""Frames stored as JPEG, PNG, WebP or TIFF files."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image

from diffpolicy.data import limits
from diffpolicy.data.io.read_errors import reading
from diffpolicy.data.keys import KeyInfo
from diffpolicy.utils.errors import require

JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
SIGNATURES = (JPEG_START, b"\x89PNG\r\n", b"II*\0", b"MM\0*")
DEPTH_MODES = {"I;16": np.uint16, "I;16B": np.uint16, "I": np.int32, "F": np.float32}


def is_picture(content: bytes) -> bool:
    return content.startswith(SIGNATURES) or (content[:4], content[8:12]) == (b"RIFF", b"WEBP")


def describe_picture(content: bytes, where: object) -> KeyInfo:
    with reading(f"a picture in {where}"):
        return _info(_open(content, where))


def decode_pictures(contents: Sequence[bytes], where: object) -> np.ndarray:
    """(N,H,W,3) uint8 RGB, or (N,H,W,1) of a wider type for depth."""
    frames = []
    with reading(f"a picture in {where}"):
        for content in contents:
            # Zeros that pad a row would pass for the rest of a JPEG.
            is_whole = not content.startswith(JPEG_START) or JPEG_END in content
            require(is_whole, f"A JPEG in {where} is cut short. Copy the file again.")
            picture = _open(content, where)
            info = _info(picture)
            pixels = picture if picture.mode in (*DEPTH_MODES, "RGB") else picture.convert("RGB")
            frames.append(np.asarray(pixels, info.dtype).reshape(info.shape))
    require(len({f.shape for f in frames}) == 1, f"The pictures in {where} differ in size. Store them at one size.")
    return np.stack(frames)


def _open(content: bytes, where: object) -> Image.Image:
    picture = Image.open(BytesIO(content), formats=["JPEG", "PNG", "WEBP", "TIFF"])
    limits.check_array(f"A picture in {where}", 1, _info(picture))
    return picture


def _info(picture: Image.Image) -> KeyInfo:
    channels = 1 if picture.mode in DEPTH_MODES else 3
    return KeyInfo((picture.height, picture.width, channels), np.dtype(DEPTH_MODES.get(picture.mode, np.uint8)))
