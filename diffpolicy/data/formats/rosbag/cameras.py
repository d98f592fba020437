"""Image topics. Their frames stay in the bag until they are read."""

from collections.abc import Sequence
from contextlib import closing
from hashlib import sha256
from struct import unpack_from
from typing import Any

import av
import numpy as np

from diffpolicy.data.columns import Column
from diffpolicy.data.formats.rosbag.containers import Container
from diffpolicy.data.formats.rosbag.messages import deserialise
from diffpolicy.data.io.image_files import decode_images, is_image
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause, DataError, reading
from diffpolicy.utils.errors import require

ENCODINGS = {
    "rgb8": ("u1", 3, [0, 1, 2]),
    "rgba8": ("u1", 4, [0, 1, 2]),
    **dict.fromkeys(("bgr8", "8UC3"), ("u1", 3, [2, 1, 0])),
    **dict.fromkeys(("bgra8", "8UC4"), ("u1", 4, [2, 1, 0])),
    **dict.fromkeys(("mono8", "8UC1"), ("u1", 1, [0])),
    **dict.fromkeys(("mono16", "16UC1"), ("u2", 1, [0])),
    "32FC1": ("f4", 1, [0]),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, [0, 1])),
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, [1, 0])),
}
"""Each one's type, its channels, and those to take."""
METRES = {np.dtype(np.uint16): 0.001, np.dtype(np.float32): 1.0}  # as REP 118 has it
DEPTH_HEADER_BYTES = 12


def camera_column(files: Sequence[Container], places: np.ndarray) -> Column:
    """`places` is (frames, 3): the file's number, and the message's place in it."""

    def read(start: int, stop: int) -> np.ndarray:
        wanted, frames = [tuple(place) for place in places[start:stop].tolist()], {}
        for number in sorted({place[0] for place in wanted}):
            own, file = {place[1:] for place in wanted if place[0] == number}, files[number]
            with reading(file.path), closing(file.messages(min(own)[0])) as messages:
                while own:
                    if (message := next(messages)).place in own:
                        own.remove(message.place)
                        frames[number, *message.place] = _pixels(deserialise(message), file.path)
        require(len({f.shape for f in frames.values()}) == 1, f"The images in {file.path} differ in size.")
        return np.stack([frames[place] for place in wanted])

    (first,) = read(0, 1)
    info = KeyInfo(first.shape, first.dtype, metres=METRES.get(first.dtype))
    return Column(info, len(places), read, [file.path for file in files], sha256(places.tobytes()).hexdigest())


def _pixels(image: Any, where: object) -> np.ndarray:
    """(H,W,C): RGB, grey or depth."""
    if hasattr(image, "format"):
        return _decompressed(image.format, image.data.tobytes(), where)
    if image.encoding not in ENCODINGS:
        raise DataError(f"{where} has '{image.encoding:.30}' images. Record them as rgb8.", Cause.UNREADABLE)
    dtype, channels, taken = ENCODINGS[image.encoding]
    rows = np.frombuffer(image.data, ">" + dtype if image.is_bigendian else dtype).reshape(image.height, -1)
    pixels = rows[:, : image.width * channels].reshape(image.height, image.width, channels)[..., taken]
    pixels = np.ascontiguousarray(pixels, dtype)
    return av.VideoFrame.from_ndarray(pixels, "yuyv422").to_ndarray(format="rgb24") if channels == 2 else pixels


def _decompressed(format: str, data: bytes, where: object) -> np.ndarray:
    """`format` is as image_transport writes it, such as `rgb8; jpeg compressed bgr8`."""
    has_header = "compressedDepth" in format and not is_image(data)
    if not is_image(content := data[DEPTH_HEADER_BYTES * has_header :]):
        raise DataError(f"{where} has '{format:.50}' images. Record them as JPEG or PNG.", Cause.UNREADABLE)
    (pixels,) = decode_images([content], where)
    if has_header and format.startswith("32FC1"):  # the PNG holds inverse depth
        scale, offset = unpack_from("<ff", data, 4)
        return np.where(pixels > 0, scale / (pixels.astype(np.float32) - offset), 0).astype(np.float32)
    # OpenCV took whatever it was given for BGR.
    return np.ascontiguousarray(pixels[..., ::-1]) if "compressed rgb" in format else pixels
