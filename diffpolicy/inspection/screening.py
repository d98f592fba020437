"""The check of the cameras before training. It reads three frames an episode, and whole videos only where in doubt."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.screening import Spoilt
from diffpolicy.data.source import EpisodeSource
from diffpolicy.inspection.cameras import GOAL_IMAGE, check_camera, frames_in_a_second, grey_images, summarise, watch
from diffpolicy.inspection.sampling import SafeReader, Span, evenly_spaced
from diffpolicy.utils.parallel import in_parallel
from diffpolicy.utils.text import printable

SOUND_EPISODES = 6  # that are watched beside the suspects, to show what is usual
DARK_PROBES = 16  # frames, since a tactile camera is black but for a touch
SUSPECT, STILL = "suspect", "still"


def check_sensors(source: EpisodeSource, obs_keys: Sequence[str], episodes: Sequence[int]) -> Spoilt:
    reader, spoilt = SafeReader(source), {}
    vectors = [key for key in obs_keys if source.keys[key].kind == "vector"]
    for key in obs_keys:
        if source.keys[key].kind not in ("image", "depth", "point_cloud") or GOAL_IMAGE.search(key):
            continue
        verdicts = in_parallel(f"Checking {printable(key)}", partial(_probe, reader, key), episodes)
        found = dict(zip(episodes, verdicts, strict=True))
        spoilt[key] = {episode: verdict for episode, verdict in found.items() if verdict in ("black", "blank")}
        suspects, still, sound = ([e for e in episodes if found[e] == verdict] for verdict in (SUSPECT, STILL, ""))
        # What most episodes show is how this camera sees this task, unless that is one picture throughout.
        is_usual = len(suspects) + len(still) > len(sound)
        if sound and (watched := still if is_usual else suspects + still):
            spoilt[key] |= _watch(reader, key, vectors, watched, evenly_spaced(sound, SOUND_EPISODES), is_usual)
    return spoilt


def _probe(reader: SafeReader, key: str, episode: int) -> str:
    """A camera that fails seldom recovers, so the last frame is among those read."""
    length, info = reader.source.episode_lengths[episode], reader.source.keys[key]
    read = [reader.frames(key, Span(episode, n, n + 1)) for n in sorted({length // 4, length // 2, length - 1})]
    if len(readable := [frame for frame in read if frame is not None]) < len(read):
        return ""  # training will say what is wrong
    frames = np.concatenate(readable)
    if info.kind != "image":
        return "" if np.nan_to_num(frames, posinf=0, neginf=0).any() else "blank"
    holds, black = summarise(grey_images(frames, info))
    if black.all():
        numbers = evenly_spaced(range(length // 4, length), DARK_PROBES)
        more = (reader.frames(key, Span(episode, n, n + 1)) for n in numbers)
        is_black = all(each is None or summarise(grey_images(each, info)).black.all() for each in more)
        return "black" if is_black else SUSPECT
    return "" if len(holds) == len(frames) and not black.any() else STILL if len(holds) == 1 else SUSPECT


def _watch(
    reader: SafeReader, key: str, vectors: Sequence[str], suspects: list[int], sound: list[int], is_usual: bool
) -> dict[int, str]:
    source = reader.source
    if not (footage := watch(reader, key, [*suspects, *sound])):
        return {}
    paths = {e: np.nan_to_num(read_trajectory(source, vectors, (), e).states) for e in footage}
    ranges = np.ptp(np.concatenate(list(paths.values())), axis=0)
    camera = check_camera(footage, lambda e: paths[e][:, ranges > 0] / ranges[ranges > 0], frames_in_a_second(source))
    judged = {e for e in suspects if e in footage and (not is_usual or len(footage[e].holds) == 1)}
    return {fault.episode: fault.kind for fault in camera.faults if fault.is_serious and fault.episode in judged}
