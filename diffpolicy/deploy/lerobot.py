"""Exports a folder for LeRobot's `--policy.path`: the plugin's `config.json`, around a copy of the policy folder."""

import shutil
from pathlib import Path

from diffpolicy.policy.io.storage import CONFIG, WEIGHTS, find_policy, load_policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import read_json, remove_folder, staged, write_json

FORMAT_VERSION = 1
POLICY_TYPE = "diffpolicy"


def export_for_lerobot(location: str, output: Path, inference_steps: int | None, overwrite: bool) -> PolicySpec:
    folder = find_policy(location)
    steps = {} if inference_steps is None else {"inference_steps": inference_steps}
    spec = load_policy(folder, "cpu", process=steps).spec
    if output.exists() and (output.is_file() or any(output.iterdir())):
        is_export = (output / CONFIG).is_file() and read_json(output / CONFIG).get("type") == POLICY_TYPE
        require(is_export, f"{output} is in use, and is no earlier export. Choose another --output.")
        require(overwrite, f"{output} already exists. Choose another --output, or --overwrite.")
    with staged(output) as draft:
        action = {"type": "ACTION", "shape": [spec.action_dim]}
        config = {"type": POLICY_TYPE, "format_version": FORMAT_VERSION, "output_features": {"action": action}}
        write_json(draft / CONFIG, config)
        stored = read_json(folder / CONFIG)
        write_json(draft / "policy" / CONFIG, stored | {"process": stored["process"] | steps})
        shutil.copyfile(folder / WEIGHTS, draft / "policy" / WEIGHTS)
        if (card := folder / "README.md").is_file():
            shutil.copyfile(card, draft / card.name)
        if output.exists():
            remove_folder(output)
    return spec
