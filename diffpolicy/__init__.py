"""Train Diffusion Policies on robot demonstrations, and run them.

policy = diffpolicy.load("outputs/my_run")
chunk = policy.predict(obs, seed=0)
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from diffpolicy.utils.errors import UserError

if TYPE_CHECKING:
    from pathlib import Path

    from diffpolicy.policy import Policy

__all__ = ["UserError", "load"]


def load(path: str | Path, device: str = "auto") -> Policy:
    """Load a run folder (its newest checkpoint), a checkpoint, a policy folder, or `hf://owner/name`."""
    from diffpolicy.policy.io.storage import load_policy  # here, so that importing the package stays quick

    return load_policy(path, device)
