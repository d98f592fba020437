"""What `eval.record` and `serve --record` write: `rollouts.json`, beside a folder of `.npz` episodes."""

from pathlib import Path

from diffpolicy.data.formats import npz
from diffpolicy.data.io.recorder import DESCRIPTION, EPISODES, FORMAT_VERSION
from diffpolicy.data.source import EpisodeSource, View, fitting_names, frame_rate
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import check_version, read_json


def recognises(path: Path) -> bool:
    return (path / DESCRIPTION).is_file()


def open_source(path: Path) -> EpisodeSource:
    description = read_json(path / DESCRIPTION)
    check_version(path / DESCRIPTION, description.get("format_version"), FORMAT_VERSION)
    require(npz.recognises(path / EPISODES), f"{path} has no episode yet. One is written when it ends.")
    columns = description.get("columns")
    require(isinstance(columns, dict), f"{path / DESCRIPTION} has lost its columns. Restore it from a copy.")
    source = View(npz.open_source(path / EPISODES))
    source.path, source.format, source.fps = path, "rollouts", frame_rate(description.get("fps"))
    source.columns = fitting_names(columns, source.keys)
    return source
