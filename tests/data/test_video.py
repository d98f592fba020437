import av
import numpy as np

from diffpolicy.data.io.video import Video


def test_a_video_opens_whatever_the_encoding_of_its_tags(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    path = tmp_path / "camera.mp4"
    with av.open(str(path), "w") as container:
        container.metadata["title"] = "cam?ra"
        stream = container.add_stream("libx264rgb", 10, {"crf": "0"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 16, 16, "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    path.write_bytes(path.read_bytes().replace(b"cam?ra", "caméra".encode("latin-1")))
    np.testing.assert_array_equal(Video(path).read(np.arange(3)), frames)
