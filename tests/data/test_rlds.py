"""The files are encoded here by hand, so that they share no code with the reader."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from diffpolicy import UserError
from diffpolicy.data.formats import open_source
from tests.data.reading import dataset, everything, problem_with, whole
from tests.data.test_damage import overwritten
from tests.data.writers import encoded, joined, make_episodes

EPISODES = make_episodes([7, 12, 5, 6])
DEPTH = np.random.default_rng(0).random((40, 40, 1), "f4")


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    if isinstance(values, list):
        return field(1, b"".join(field(1, each) for each in values))
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(varint(int(each)) for each in values.ravel())))


def tensor(dtype, *shape, encoding="none"):
    return {
        "tensor": {
            "shape": {"dimensions": list(map(str, shape))} if shape else {},
            "dtype": dtype,
            "encoding": encoding,
        }
    }


def group(**features):
    return {"featuresDict": {"features": features}}


OBSERVATION = group(
    state=tensor("float64", 4, encoding="zlib"),
    contact=tensor("int32", 1),
    image={"image": {"dtype": "uint8"}},
    depth={"image": {"dtype": "float32"}},
    natural_language_embedding=tensor("float32", 512),
)
ACTION = group(gripper=tensor("float32"), world_vector=tensor("float32", 6))
STEP = group(action=ACTION, observation=OBSERVATION, language_instruction={"text": {}}, is_last=tensor("bool"))
METADATA = group(success=tensor("bool"))


def example(number, episode):
    steps = len(episode["action"])
    stored = {
        "steps/action/gripper": episode["action"][:, 0],
        "steps/action/world_vector": episode["action"][:, 1:],
        "steps/observation/state": [zlib.compress(row.astype("<f8").tobytes()) for row in episode["state"]],
        "steps/observation/contact": -np.arange(steps),
        "steps/observation/image": list(map(encoded, episode["camera"])),
        "steps/observation/depth": [encoded(DEPTH.view(np.uint8))] * steps,
        "steps/observation/natural_language_embedding": np.full((steps, 512), float(number)),
        "steps/language_instruction": [f"stapel {number} Würfel".encode()] * steps,
        "steps/is_last": np.arange(steps) == steps - 1,
        "episode_metadata/success": np.array([number != 1]),
    }
    return field(1, b"".join(field(1, field(1, key.encode()) + field(2, feature(v))) for key, v in stored.items()))


def write(episodes=EPISODES):
    (folder := Path("d/arm/1.0.0")).mkdir(parents=True)
    (folder / "dataset_info.json").write_text("{}")
    (folder / "features.json").write_text(
        json.dumps(group(steps={"sequence": {"feature": STEP}}, episode_metadata=METADATA))
    )
    shards = {
        "train.tfrecord-00000-of-00002": [0, 1],
        "train.tfrecord-00001-of-00002": [2],
        "val.tfrecord-00000-of-00001": [3],
    }
    for name, numbers in shards.items():
        with (folder / f"arm-{name}").open("wb") as file:
            for number in numbers:
                RecordWriter(file).write(example(number, episodes[number]))
    return sorted(folder.glob("*.tfrecord*"))


def test_every_kind_of_feature_is_read_and_the_splits_and_outcomes_are_kept():
    write()
    found = dataset("d")
    source = found.source
    assert (source.format, source.episode_lengths, found.training, found.validation) == (
        "rlds",
        [7, 12, 5, 6],
        [0, 2],
        [3],
    )
    assert [key.split("/")[-1] for key in found.obs_keys] == [
        "language_instruction",
        "contact",
        "depth",
        "image",
        "state",
    ]
    actions = np.column_stack([everything(source, key) for key in found.action_keys])
    np.testing.assert_array_equal(actions, joined(EPISODES, "action"))
    np.testing.assert_array_equal(everything(source, "observation/state"), joined(EPISODES, "state"))
    np.testing.assert_array_equal(source.read("observation/image", 1, 3, 5), EPISODES[1]["camera"][3:5])
    np.testing.assert_array_equal(whole(source, "observation/depth", 2)[4], DEPTH)
    assert (
        whole(source, "observation/contact", 0)[-1] == -6
        and whole(source, "observation/natural_language_embedding", 3)[5, 511] == 3
    )
    assert whole(source, "language_instruction", 2)[0] == "stapel 2 Würfel"


def test_a_last_step_whose_action_is_padding_is_left_out():
    write([each | {"action": np.vstack([each["action"][:-1], np.zeros(7)])} for each in EPISODES])
    source = open_source("d")
    assert source.episode_lengths == [6, 11, 4, 5]
    np.testing.assert_array_equal(whole(source, "observation/image", 0), EPISODES[0]["camera"][:-1])


def test_a_partial_download_gives_its_whole_episodes_and_says_so():
    first, second, _ = write()
    first.write_bytes(first.read_bytes()[:-100])
    second.unlink()
    source = open_source("d")
    assert source.episode_lengths == [7, 6]
    assert problem_with(source, "middle of a record") and problem_with(source, "1 of the 2 files")


def test_any_damage_is_noticed():
    *_, file = write()
    content, random = file.read_bytes(), np.random.default_rng(0)
    for _ in range(10):
        file.write_bytes(overwritten(content, random))
        assert problem_with(open_source("d"), "checksum")


def test_a_record_past_the_limit_is_refused_unread():
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    length = struct.pack("<Q", 1 << 40)
    for file in write():
        file.write_bytes(length + struct.pack("<I", masked_crc32c(length)))
    with pytest.raises(UserError, match="bytes in one episode, past the limit"):
        open_source("d")
