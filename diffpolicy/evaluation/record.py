"""Keeps simulated rollouts as a dataset. A rollout observes only what its policy needs, so each is played again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from diffpolicy.data.io.recorder import EPISODES, Recorder, Step
from diffpolicy.envs.environment import Environment, close_env
from diffpolicy.evaluation.rollout import Episode
from diffpolicy.policy.metadata import names_by_key
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import require
from diffpolicy_client.protocol import ACTION, SUCCESS


@contextmanager
def recording(folder: Path, spec: PolicySpec, env: Mapping[str, Any]) -> Iterator[Callable[[Episode], None]]:
    """Yields what records a finished episode: the policy's observations, and any of its labels that `env` has."""
    require(not (folder / EPISODES).exists(), f"{folder} already holds rollouts. Choose another eval.record.")
    simulator = ENVS.build(env)
    try:
        keys = [key for key in (*spec.modalities, *spec.labels) if key in simulator.obs_shapes]
        columns = dict.fromkeys(keys) | names_by_key(spec)
        with closing(Recorder(folder, spec.fps or simulator.fps, columns)) as recorder:
            yield lambda episode: recorder.add(_replay(simulator, episode, keys))
    finally:
        close_env(simulator)


def _replay(simulator: Environment, episode: Episode, keys: list[str]) -> list[Step]:
    simulator.reset(episode.seed)
    steps = []
    for action in episode.actions:
        observation: Step = simulator.observe(keys)
        steps.append(observation | {ACTION: action, SUCCESS: bool(simulator.step(action).success)})
    return steps
