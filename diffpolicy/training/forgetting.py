"""What a fine-tune has forgotten of its source's data."""

from diffpolicy.config.settings import OfflineDataSettings
from diffpolicy.evaluation.offline import action_errors
from diffpolicy.evaluation.recordings import open_recordings
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable, windows_for
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.utils.console import silenced
from diffpolicy.utils.errors import UserError


def describe_forgetting(policy: Policy, init_from: str) -> str:
    """Both policies' errors on the episodes that the source's run held out."""
    try:
        with silenced():
            folder = find_policy(init_from)
            source = load_policy(folder, str(policy.device), policy={"n_action_steps": policy.n_action_steps})
            dataset, episodes = open_recordings(OfflineDataSettings(), None, folder, source)
            check_readable(policy.spec, dataset)
            before, after = (
                action_errors(each, dataset, windows_for(each, dataset, episodes, dataset.cache_dir, with_labels=False))
                for each in (source, policy)
            )
    except (UserError, OSError):
        return f"Old data  that of {init_from} is not at hand, so what was forgotten is not measured"
    return f"Old data  action_error {before['action_error']:.3g} before fine-tuning, {after['action_error']:.3g} now"
