"""Notes which episodes a run trains on and holds out, so that evaluation knows them again."""

from pathlib import Path

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.fingerprints import FILE, read_split, write_split
from diffpolicy.policy.io.storage import find_policy
from diffpolicy.utils.console import log
from diffpolicy.utils.text import episodes_named


def record_split(run_dir: Path, dataset: Dataset, init_from: str | None, step: int) -> None:
    if step and (run_dir / FILE).exists():
        return
    earlier = read_split(find_policy(init_from)) if init_from and not step else None
    known, fingerprints = earlier.trained if earlier else frozenset(), dataset.fingerprints
    if seen := [dataset.source.label(episode) for episode in dataset.validation if fingerprints[episode] in known]:
        log.warning(
            f"The policy in init_from was trained on {episodes_named(seen)}, so holding that out flatters this one. "
            "data.val_episodes chooses others."
        )
    trained = known.union(fingerprints[episode] for episode in dataset.training)
    write_split(run_dir, trained, (fingerprints[episode] for episode in dataset.validation))
