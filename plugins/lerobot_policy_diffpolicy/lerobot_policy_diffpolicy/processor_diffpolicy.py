"""The policy normalises for itself, so LeRobot's processors only apply `--rename_map`."""

from typing import Any

from lerobot.processor import RenameObservationsProcessorStep, make_policy_processor_pipelines


def make_diffpolicy_pre_post_processors_from_pretrained(
    preprocessor_overrides: dict[str, Any] | None = None, **unused: Any
) -> tuple[Any, Any]:
    rename = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    return make_policy_processor_pipelines([RenameObservationsProcessorStep(**rename)], [])
