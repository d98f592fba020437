"""A LeRobot policy that hands each step to one of diffpolicy's agents, which keeps the history and the chunks."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from inspect import unwrap
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from torch import Tensor

from diffpolicy_client import ChunkAgent, Client
from lerobot_policy_diffpolicy.configuration_diffpolicy import NO_TRAINING, DiffpolicyConfig
from lerobot_policy_diffpolicy.robot import Wiring

POLICY_FOLDER = "policy"


class DiffpolicyPolicy(PreTrainedPolicy):
    """On a robot the next chunk is computed while the last one runs. An environment waits for each."""

    config_class = DiffpolicyConfig
    name = "diffpolicy"

    def __init__(self, config: DiffpolicyConfig, **unused: Any) -> None:
        super().__init__(config)
        self._new_agent = partial(_remote_agent, config.server) if config.server else _local_agents(config)
        self._agents: list[ChunkAgent] = []
        self._wiring: Wiring | None = None
        if rollout := sys.modules.get("lerobot.rollout.context"):
            _show_the_robot(rollout)

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: str | Path, *, config: Any = None, **unused: Any) -> Self:
        """The weights are diffpolicy's to load."""
        return cls(config or PreTrainedConfig.from_pretrained(pretrained_name_or_path))

    @property
    def alerts(self) -> list[Any]:
        return [alert for agent in self._agents for alert in agent.alerts]

    def fit_to_robot(self, features: dict[str, Any], action_names: list[str], fps: float) -> None:
        self._add_agent(latency=None, join=self.config.join).fit(features, action_names, fps, self.config.rename_joints)

    def reset(self) -> None:
        for agent in self._agents:
            agent.reset(_new_seed())

    def drop_queued_actions(self) -> None:
        for agent in self._agents:
            agent.drop_plan()

    def select_action(self, batch: dict[str, Any], **unused: Any) -> Tensor:
        rows = next(len(values) for key, values in batch.items() if key.startswith("observation."))
        while len(self._agents) < rows:
            self._add_agent(latency=0, join="plain")
        assert self._wiring
        actions = [self._agents[row].act(self._wiring.observation(batch, row)) for row in range(rows)]
        return torch.stack([self._wiring.action(action) for action in actions])

    def predict_action_chunk(self, batch: dict[str, Any], **unused: Any) -> Tensor:
        raise NotImplementedError("This policy does its own real-time chunking. Use --inference.type=sync.")

    def forward(self, batch: dict[str, Any]) -> Any:
        raise NotImplementedError(NO_TRAINING)

    def get_optim_params(self) -> Any:
        raise NotImplementedError(NO_TRAINING)

    def _add_agent(self, latency: int | None, join: str) -> Wiring:
        self._agents.append(agent := self._new_agent(seed=_new_seed(), latency=latency, join=join))
        self._wiring = self._wiring or Wiring(agent.metadata)
        return self._wiring


def _show_the_robot(rollout: ModuleType) -> None:
    """LeRobot tells a policy nothing of the robot. It does tell its inference engine, before anything is connected."""
    create = unwrap(rollout.create_inference_engine)

    @wraps(create)
    def create_for_robot(config: Any, **arguments: Any) -> Any:
        if isinstance(policy := arguments["policy"], DiffpolicyPolicy):
            steps = arguments["preprocessor"].steps
            renames = {old: new for step in steps for old, new in getattr(step, "rename_map", {}).items()}
            features = {renames.get(key, key): each for key, each in arguments["dataset_features"].items()}
            policy.fit_to_robot(features, arguments["ordered_action_keys"], arguments["fps"])
        return create(config, **arguments)

    rollout.create_inference_engine = create_for_robot  # type: ignore[attr-defined]


def _new_seed() -> int:
    """From torch's generator, which LeRobot's --seed sets."""
    return int(torch.randint(2**31, ()))


def _remote_agent(address: str, seed: int, latency: int | None, join: Any) -> ChunkAgent:
    return Client(address).real_time_agent(seed, latency, join)


def _local_agents(config: DiffpolicyConfig) -> Callable[..., ChunkAgent]:
    try:
        import diffpolicy
        from diffpolicy.deploy import RealTimeAgent
    except ImportError as error:
        raise ImportError(f"{error}. Install diffpolicy here, or serve it elsewhere: --policy.server=...") from error

    path = Path(config.pretrained_path)
    revision = f"@{config.pretrained_revision}" if config.pretrained_revision else ""
    location = path / POLICY_FOLDER if path.is_dir() else f"hf://{path.as_posix()}{revision}/{POLICY_FOLDER}"
    policy = diffpolicy.load(location, config.device)
    # The first prediction may compile a kernel, which a robot should not wait for.
    random, leading = np.random.default_rng(0), (1, policy.n_obs_steps)
    policy.predict({key: modality.example(random, leading) for key, modality in policy.spec.modalities.items()})
    return partial(RealTimeAgent, policy, strict=config.strict)
