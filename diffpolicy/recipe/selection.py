"""Which observations each of several tasks may learn to ignore."""

from diffpolicy.modalities.text import MAX_SAVED_SENTENCES, Text
from diffpolicy.recipe.context import Choice, Context


def feature_selection(context: Context) -> Choice:
    """Never the robot's own state, whose use in recovering from a displacement is worth more than the loss shows."""
    dataset, profile = context.dataset, context.dataset.profile
    texts = [key for key in dataset.obs_keys if dataset.source.keys[key].modality is Text]
    if len(texts) != 1 or not 1 < len(dataset.tasks) < MAX_SAVED_SENTENCES:
        return None, ""
    own = {profile.state_columns[n][0] for kind in ("position", "increment") for n in profile.driven(kind).values()}
    keys = [key for key in dict.fromkeys(key for key, _ in profile.state_columns) if own and key not in own]
    if context["train.frozen_share"]:
        keys += [key for key in dataset.obs_keys if dataset.source.keys[key].modality.group == "frames"]
    if not keys:
        return None, ""
    objective = {"name": "feature_selection", "instruction": texts[0], "keys": keys}
    return objective, "each task learns to ignore the other tasks' objects"
