"""What serving, recording and exporting ask of a policy's spec."""

from diffpolicy.policy.spec import PolicySpec
from diffpolicy_client.protocol import ACTION


def names_by_key(spec: PolicySpec) -> dict[str, list[str] | None]:
    """The columns' names of each observation and of `action`. None where there are none."""
    described = spec.columns | {ACTION: spec.action_columns}
    return {key: columns.names if (columns := described.get(key)) else None for key in (*spec.observations, ACTION)}


def encodes_history(spec: PolicySpec) -> bool:
    """Whether the network sees more than the newest time step."""
    steps = spec.policy.history_steps
    return max(spec.image.history or 1, min(steps, spec.policy.encoded_steps or steps)) > 1
