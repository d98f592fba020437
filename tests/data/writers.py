"""Writes the same episodes in each format, as that format's own tools lay them out."""

import json
import shutil
from fractions import Fraction
from io import BytesIO

import av
import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.helpers import write_zarr

FPS = 30
CAMERA = "observation.images.top"


def make_episodes(lengths=(7, 12, 5), seed=0, size=(16, 32)):
    random = np.random.default_rng(seed)
    return [
        {
            "action": random.normal(size=(length, 7)).astype(np.float32),
            "state": random.normal(size=(length, 4)).astype(np.float32),
            "camera": random.integers(256, size=(length, *size, 3), dtype=np.uint8),
        }
        for length in lengths
    ]


def joined(episodes, key):
    return np.concatenate([episode[key] for episode in episodes])


def ends_of(episodes):
    return np.cumsum([len(episode["action"]) for episode in episodes])


def numbered_frames(numbers):
    """Frames that show their own number as twelve stripes, which survive lossy coding."""
    bits = (np.asarray(numbers)[:, None] >> np.arange(12)) & 1
    return np.broadcast_to((255 * bits).astype(np.uint8).repeat(8, 1)[:, None, :, None], (len(bits), 16, 96, 3))


def numbers_shown(frames):
    return ((frames[:, 8, 4::8, 1] > 127) @ (1 << np.arange(12))).tolist()


def write_video(path, frames, fps=FPS, lossless=True, ticks=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        codec, pixels = ("libx264rgb", "rgb24") if lossless else ("libx264", "yuv420p")
        stream = container.add_stream(codec, fps, {"crf": "0" if lossless else "25", "threads": "1"} | options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames.shape[1:3], pixels
        for tick, picture in zip(range(len(frames)) if ticks is None else ticks, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def encoded(picture, format="PNG"):
    content = BytesIO()
    Image.fromarray(picture).save(content, format)
    return content.getvalue()


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def edit_table(path, change):
    """`change` takes and returns a list of rows."""
    write_table(path, pa.Table.from_pylist(change(pq.read_table(path).to_pylist())))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _rows(episode, number, first, embedded):
    length = len(episode["action"])
    columns = {
        "observation.state": pa.FixedSizeListArray.from_arrays(episode["state"].ravel(), episode["state"].shape[1]),
        "action": pa.FixedSizeListArray.from_arrays(episode["action"].ravel(), episode["action"].shape[1]),
        "timestamp": (np.arange(length) / FPS).astype(np.float32),
        "frame_index": np.arange(length),
        "episode_index": np.full(length, number),
        "index": first + np.arange(length),
        "task_index": np.full(length, episode.get("task", 0)),
    }
    if embedded:
        columns[CAMERA] = [{"bytes": encoded(frame), "path": "frame.png"} for frame in episode["camera"]]
    return pa.table(columns)


def write_lerobot(root, episodes, version="v2.1", embedded=False, per_file=2, **video):
    """In v3.0, `per_file` episodes share a video, and all share a data file."""
    ends, tasks = ends_of(episodes).tolist(), ["lift the cube", "open the drawer"]
    starts = [0, *ends[:-1]]
    tables = [_rows(episode, number, starts[number], embedded) for number, episode in enumerate(episodes)]
    records = [{"episode_index": n, "tasks": tasks[:1], "length": len(table)} for n, table in enumerate(tables)]
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        videos = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        write_table(root / data.format(chunk_index=0, file_index=0), pa.concat_tables(tables), row_group_size=9)
        for number, record in enumerate(records):
            file, first = number // per_file, starts[number - number % per_file]
            record |= {"data/chunk_index": 0, "data/file_index": 0}
            if not embedded:
                place = {"chunk_index": 0, "file_index": file}
                place |= {
                    "from_timestamp": (starts[number] - first) / FPS,
                    "to_timestamp": (ends[number] - first) / FPS,
                }
                record |= {f"videos/{CAMERA}/{name}": value for name, value in place.items()}
                if number % per_file == 0:
                    frames = joined(episodes[number : number + per_file], "camera")
                    write_video(root / videos.format(video_key=CAMERA, chunk_index=0, file_index=file), frames, **video)
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(records))
        write_table(root / "meta/tasks.parquet", pa.table({"task_index": [0, 1], "__index_level_0__": tasks}))
    else:
        data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        videos = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for number, table in enumerate(tables):
            place = {"episode_chunk": number // 2, "episode_index": number, "video_key": CAMERA}
            write_table(root / data.format(**place), table)
            if not embedded:
                write_video(root / videos.format(**place), episodes[number]["camera"], **video)
        sentences = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
        for name, lines in (("episodes", records), ("tasks", sentences)):
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    features = {
        "observation.state": {"dtype": "float32", "shape": [4], "names": {"motors": list("abcd")}},
        "action": {"dtype": "float32", "shape": [7], "names": None},
        CAMERA: {"dtype": "image" if embedded else "video", "shape": episodes[0]["camera"].shape[1:]},
    }
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "data_path": data, "video_path": videos}
    info |= {"total_episodes": len(episodes), "total_frames": ends[-1], "splits": {"train": f"0:{len(episodes)}"}}
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    return root


def write_robomimic(path, episodes, masks=None):
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}})
        data.attrs["total"] = ends_of(episodes)[-1]
        for number, episode in enumerate(episodes):
            demo = data.create_group(f"demo_{number}")
            demo["actions"], demo["states"] = episode["action"], episode["state"] * 2
            demo["obs/arm/joints"] = demo["next_obs/arm/joints"] = episode["state"]
            demo.create_dataset("obs/agentview_image", data=episode["camera"], compression="gzip")
        for name, members in (masks or {}).items():
            file[f"mask/{name}"] = np.array([f"demo_{member}" for member in members], "S")
    return path


def write_aloha(folder, episodes, picture_format=None):
    folder.mkdir()
    for number, episode in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs["sim"], file.attrs["compress"] = False, bool(picture_format)
            file["action"], file["observations/qpos"], frames = episode["action"], episode["state"], episode["camera"]
            if picture_format:  # OpenCV takes the first channel for blue
                pictures = [encoded(frame[..., ::-1], picture_format) for frame in frames]
                file["compress_len"] = np.array([list(map(len, pictures))], np.float32)
                frames = np.array(pictures).view(np.uint8).reshape(len(pictures), -1)
            file["observations/images/top"] = frames
    return folder


def write_real_robot(root, episodes):
    """Control at 10 Hz, and video at 30 with other frames in between."""
    times = np.concatenate([1.67e9 + 100 * n + np.arange(len(e["action"])) / 10 for n, e in enumerate(episodes)])
    arrays = {"action": joined(episodes, "action"), "robot_joint": joined(episodes, "state"), "timestamp": times}
    write_zarr(root / "replay_buffer.zarr", arrays | {"stage": np.ones(len(times), int)}, ends_of(episodes))
    for number, episode in enumerate(episodes):
        frames = episode["camera"].repeat(3, 0)
        frames[np.arange(len(frames)) % 3 > 0] = 0
        write_video(root / f"videos/{number}/1.mp4", frames)
    return root


def write_umi(path, episodes, codec="jpegxl"):
    """The camera's chunks are written by hand, so that no codec gets registered here."""
    poses, frames = joined(episodes, "action"), joined(episodes, "camera")
    arrays = {"eef_pos": poses[:, :3], "eef_rot_axis_angle": poses[:, 3:6], "gripper_width": poses[:, 6:]}
    arrays = {f"robot0_{key}": values for key, values in (arrays | {"demo_end_pose": poses[:, :6] + 1}).items()}
    folder = write_zarr(path.with_name("unzipped"), arrays | {"state": joined(episodes, "state")}, ends_of(episodes))
    camera = folder / "data/camera0_rgb"
    camera.mkdir()
    settings = {"jpegxl": ["decodingspeed", "distance", "keeporientation"], "jpeg2k": ["mct", "tile", "verbose"]}[codec]
    compressor = {"id": f"imagecodecs_{codec}", "level": 99, "numthreads": 1} | dict.fromkeys(settings)
    array = {"shape": frames.shape, "chunks": (1, *frames.shape[1:]), "dtype": "|u1", "compressor": compressor}
    (camera / ".zarray").write_text(
        json.dumps(array | {"fill_value": 0, "filters": None, "order": "C", "zarr_format": 2})
    )
    for number, frame in enumerate(frames):
        lossless = {"jpegxl": {"lossless": True, "effort": 1}, "jpeg2k": {"reversible": True}}[codec]
        (camera / f"{number}.0.0.0").write_bytes(getattr(imagecodecs, f"{codec}_encode")(frame, **lossless))
    shutil.make_archive(str(path.with_suffix("")), "zip", folder)
    shutil.rmtree(folder)
    return path


def write_buffer(path, episodes):
    return write_zarr(path, {key: joined(episodes, key) for key in episodes[0]}, ends_of(episodes))


def write_npz(folder, episodes, save=np.savez):
    folder.mkdir()
    for number, episode in enumerate(episodes):
        save(folder / f"episode_{number}.npz", **episode)
    return folder


LEROBOT_KEYS = "observation.state", CAMERA
ALOHA_KEYS = "observations/qpos", "observations/images/top"
FORMATS = {
    "zarr": (lambda to, e: write_buffer(to / "d.zarr", e), ("state", "camera")),
    "npz": (lambda to, e: write_npz(to / "d", e), ("state", "camera")),
    "npz, compressed": (lambda to, e: write_npz(to / "d", e, np.savez_compressed), ("state", "camera")),
    "lerobot v2.0": (lambda to, e: write_lerobot(to / "d", e, "v2.0"), LEROBOT_KEYS),
    "lerobot v2.1, images": (lambda to, e: write_lerobot(to / "d", e, embedded=True), LEROBOT_KEYS),
    "lerobot v3.0": (lambda to, e: write_lerobot(to / "d", e, "v3.0"), LEROBOT_KEYS),
    "lerobot v3.0, images": (lambda to, e: write_lerobot(to / "d", e, "v3.0", embedded=True), LEROBOT_KEYS),
    "robomimic": (lambda to, e: write_robomimic(to / "d.hdf5", e), ("obs/arm/joints", "obs/agentview_image")),
    "aloha": (lambda to, e: write_aloha(to / "d", e), ALOHA_KEYS),
    "aloha, compressed": (lambda to, e: write_aloha(to / "d", e, "PNG"), ALOHA_KEYS),
    "real_robot": (lambda to, e: write_real_robot(to / "d", e), ("robot_joint", "camera_1")),
    "umi": (lambda to, e: write_umi(to / "d.zarr.zip", e), ("state", "camera0_rgb")),
    "umi, jpeg2k": (lambda to, e: write_umi(to / "d.zarr.zip", e, "jpeg2k"), ("state", "camera0_rgb")),
}
"""Name -> its writer, and its keys for the state and the camera."""
