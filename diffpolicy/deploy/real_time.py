"""Control without pauses, on the robot's own computer."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from diffpolicy.deploy.session import Session
from diffpolicy.policy import Policy
from diffpolicy.utils.errors import as_user_errors
from diffpolicy_client import ChunkAgent, Limits
from diffpolicy_client.controller import Join


class RealTimeAgent(ChunkAgent):
    """`Client.real_time_agent` with no server between. The policy runs in a thread of its own."""

    def __init__(
        self,
        policy: Policy,
        seed: int | None = None,
        latency: int | None = None,
        join: Join = "rtc",
        limits: Limits | None = None,
        strict: bool = False,
    ) -> None:
        with as_user_errors():
            super().__init__(Session(policy, seed, limits, strict=strict), seed, latency, join)

    def act(self, observation: Mapping[str, ArrayLike]) -> np.ndarray:
        on_cpu = {key: v.detach().cpu() if isinstance(v, Tensor) else v for key, v in observation.items()}
        with as_user_errors():
            return super().act(on_cpu)
