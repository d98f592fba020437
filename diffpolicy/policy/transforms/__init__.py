"""Changes of observations and actions that make a task easier to learn. They are saved with the policy."""

from diffpolicy.policy.transforms.transform import Transform

__all__ = ["Transform"]
