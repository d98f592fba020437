"""A LIBERO suite: a folder with a file in robomimic's layout for each task, which has its own instruction."""

from pathlib import Path

from diffpolicy.data.columns import ColumnSource, Episode
from diffpolicy.data.formats import robomimic
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.problems import Problem, attempt
from diffpolicy.data.source import EpisodeSource

TASK_FILES = "[!.]*.hdf5"


def recognises(path: Path) -> bool:
    """A single task is read as any robomimic file is."""
    files = sorted(path.glob(TASK_FILES))
    verdicts = (attempt(robomimic.is_libero, file) for file in files)
    return len(files) > 1 and next((each for each in verdicts if not isinstance(each, Problem)), False)


def open_source(path: Path) -> EpisodeSource:
    episodes, unread, rates = [], {}, set()
    for file, demos in open_all("Opening tasks", robomimic.read_demos, sorted(path.glob(TASK_FILES))).items():
        if isinstance(demos, Problem):
            unread[file.stem] = demos
            continue
        episodes += [Episode(f"{file.stem}/{each.label}", each.columns) for each in demos.episodes]
        unread |= {f"{file.stem}/{label}": problem for label, problem in demos.unread.items()}
        rates.add(robomimic.control_rate(demos.environment))
    source = ColumnSource(path, "libero", episodes, unread, robomimic.skip_reason)
    source.fps = rates.pop() if len(rates) == 1 else None
    return source
