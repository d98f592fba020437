"""ROS 2 bags, in MCAP or sqlite, and ROS 1 bags. Their topics are resampled to one rate."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from diffpolicy.config.settings import DataSettings
from diffpolicy.data import limits
from diffpolicy.data.columns import Column, Columns, ColumnSource, Episode, array_column
from diffpolicy.data.formats.rosbag.bags import PLACE, Bag, bag_files, read_bags
from diffpolicy.data.formats.rosbag.health import Health
from diffpolicy.data.formats.rosbag.messages import camera_column, kind_of, short_type
from diffpolicy.data.formats.rosbag.roles import Roles, is_command
from diffpolicy.data.formats.rosbag.signals import Signal
from diffpolicy.data.formats.rosbag.timeline import Mark, Span, Timeline, marked_spans, marks_of
from diffpolicy.data.io.episode_files import holds_other_format, natural_order
from diffpolicy.data.problems import Cause, Conflict, Problem, attempt, group_by_cause
from diffpolicy.data.source import EpisodeSource, TopicRow, fitting_names
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import UserError, import_extra
from diffpolicy.utils.text import listed

TAKES_SETTINGS = True
MIN_SECONDS = 0.5  # of a piece between two gaps
ARM_JOINTS = 4  # or more
NO_OVERLAP = Problem("Its topics are never all there at once. Leave some out of data.obs_keys.", Cause.LENGTH)


def recognises(path: Path) -> bool:
    return bool(bag_files(path)) and not holds_other_format(path, "*.hdf5", "*.h5", "*.npz", "*/*.hdf5", "*/*.h5")


def open_source(path: Path, data: DataSettings) -> EpisodeSource:
    import_extra("rosbags", "ros")
    files, episodes = sorted(bag_files(path), key=natural_order), []
    limits.check_limit(path, len(files), limits.MAX_EPISODES, "files")
    with TemporaryFile() as spool:
        with progress("Reading bags", len(files)) as advance:
            bags, unread = read_bags(path if path.is_dir() else path.parent, files, spool, advance)
        if not bags:
            raise UserError(f"No bag of {path} can be read. {next(iter(group_by_cause(unread.items()).values()))}")
        roles = Roles(bags, data)
        topics = _topic_rows(bags, roles)
        if not (roles.actions or roles.observed) or not (fps := data.fps or roles.rate(bags)):
            raise UserError(
                f"{path} has no steady topic of joint states, trajectories, arrays, twists, poses, wrenches or images, "
                f"in ROS's standard types. It has {listed([f'{row.topic} ({row.type})' for row in topics])}."
            )
        health = Health(fps)
        for bag in bags:
            own = attempt(lambda bag: list(_episodes(bag, roles, fps, health)), bag) or NO_OVERLAP
            if isinstance(own, Problem):
                unread[bag.name] = own
            else:
                episodes += [Episode(bag.name if len(own) == 1 else f"{bag.name}/{n}", e) for n, e in enumerate(own)]

    source = ColumnSource(path, "rosbag", episodes, unread, lambda key: roles.skipped.get(key, ""), roles.actions)
    source.fps, source.topics, source.timed_by = fps, topics, roles.observed
    source.columns = fitting_names({k: v for k, v in roles.columns.items() if roles.kinds[k] != "camera"}, source.keys)
    source.problems += health.problems()
    if not (data.action_keys or data.action_from):
        source.problems += _incomplete_action(topics, roles)
    return source


def _incomplete_action(topics: Sequence[TopicRow], roles: Roles) -> Iterator[Conflict]:
    """Signs that the proposed action lacks some of the robot's commands."""
    unread = [row for row in topics if row.use.startswith("no: its type") and is_command(row.topic)]
    if unread:
        yield Conflict(
            f"{listed([f'{row.topic} ({row.type})' for row in unread])} may be part of the action, and cannot be read. "
            "Publish it in a standard type too, or name what to learn with data.action_keys or data.action_from."
        )
    arms = [key for key in roles.observed if roles.kinds[key] == "joints" and len(roles.columns[key]) >= ARM_JOINTS]
    if arms and sum(len(roles.columns[key]) for key in roles.actions) == 1:
        yield Conflict(
            f"The only command, '{roles.actions[0]}', is one number, so the policy would not move the joints of "
            f"{listed(arms)}. If they were moved by hand, add 'data.action_from=[{','.join(arms + roles.actions)}]'. "
            "Otherwise name the action with data.action_keys."
        )


def _episodes(bag: Bag, roles: Roles, fps: float, health: Health) -> Iterator[Columns]:
    signals, texts = bag.signals(roles.signals + roles.markers + roles.outcomes + roles.instructions), list(bag.texts)
    if signals.keys().isdisjoint(roles.actions + roles.observed):
        return
    timeline, marks = Timeline(signals, roles, fps), list[Mark]()
    for key in signals.keys() & roles.markers:
        is_flag = short_type(bag.topic_of[key].channel) == "std_msgs/Bool"
        marks += marks_of(key, signals[key], None if roles.kinds[key] == "scalar" else texts, is_flag)
    marked = marked_spans(sorted(marks))
    health.check(bag, signals, timeline, has_marker=not signals.keys().isdisjoint(roles.markers))
    spans = list(timeline.spans(list(marked)))
    for span, following in zip(spans, [*spans[1:], (np.inf, np.inf)], strict=False):
        messages = timeline.messages(span)
        if (length := len(messages[timeline.lead])) < (MIN_SECONDS * fps if len(spans) > 1 else 1):
            continue
        keys = [key for key in roles.signals if key in messages]
        columns = {key: _column(bag, signals[key], key, messages[key], roles) for key in keys}
        for key in signals.keys() & roles.instructions:
            (number,) = signals[key].values(signals[key].latest(np.array([np.mean(span)])).clip(0), [key])[0]
            columns[key] = array_column(np.broadcast_to(texts[int(number)], length))
        outcome = _outcome([signals[key] for key in roles.outcomes if key in signals], (span[0], following[0]))
        if any(marked.values()):
            outcome = not any(failed and start <= span[0] < stop for (start, stop), failed in marked.items())
        yield columns | ({} if outcome is None else {"success": array_column(np.array([outcome]))})


def _column(bag: Bag, signal: Signal, key: str, messages: np.ndarray, roles: Roles) -> Column | Problem:
    if not signal.is_known(messages).all():
        return Problem("It starts after the episode does.", Cause.NOT_RECORDED)
    if roles.kinds[key] == "camera":
        return attempt(camera_column, bag.files, signal.values(messages, PLACE).astype(np.int64))
    if lacking := [name for name in roles.columns[key] if name not in signal.names]:
        return Problem(f"It lacks {listed(lacking)}, which most bags have.", Cause.SHAPE)
    return array_column(signal.values(messages, roles.columns[key]))


def _outcome(flags: Sequence[Signal], span: Span) -> bool | None:
    """It may be sent after the episode's end, so the span runs until the next begins."""
    for flag in flags:
        if len(sent := np.flatnonzero((span[0] <= flag.arrivals) & (flag.arrivals < span[1]))):
            return bool(flag.values(sent, list(flag.names)).any())
    return None


def _topic_rows(bags: Sequence[Bag], roles: Roles) -> list[TopicRow]:
    uses: Mapping[str, Sequence[str]] = {
        "action": roles.actions,
        "observation": roles.observed + roles.instructions,
        "marks episodes": roles.markers,
        "outcome": roles.outcomes,
    }
    rows = []
    for name in sorted({name for bag in bags for name in bag.topics}, key=natural_order):
        found = [bag.topics[name] for bag in bags if name in bag.topics]
        count, seconds = sum(each.messages for each in found), sum(each.last - each.first for each in found)
        keys = {key for bag in bags for key, topic in bag.topic_of.items() if topic is bag.topics.get(name)}
        unused = roles.skipped.get(name, "not needed") if kind_of(found[0].channel) else "its type is not read"
        use = next((use for use, own in uses.items() if keys.intersection(own)), f"no: {unused}")
        rate = float(f"{(count - len(found)) / seconds:.3g}") if seconds else None
        rows.append(TopicRow(f"/{name}", short_type(found[0].channel), count, rate, use))
    return rows
