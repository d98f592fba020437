"""Noise schedules from diffusers' DDPMScheduler. It takes seconds to import, so its answers are kept on disk."""

import json
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel

from diffpolicy.core.fused.build import cache_folder
from diffpolicy.utils.files import write_text


class Schedule(BaseModel):
    alphas_cumprod: list[float]
    timesteps: list[int]
    """That sampling visits."""


def schedule_for(settings: Mapping[str, Any], inference_steps: int) -> Schedule:
    digest = sha256(json.dumps([version("diffusers"), settings, inference_steps]).encode()).hexdigest()
    name = f"schedule_{digest[:16]}.json"
    with suppress(OSError, RuntimeError, ValueError):  # not there yet, or damaged
        return Schedule.model_validate_json((cache_folder() / name).read_bytes())
    from diffusers import DDPMScheduler

    scheduler = DDPMScheduler(**settings)
    scheduler.set_timesteps(inference_steps)
    timesteps = scheduler.timesteps[:inference_steps].tolist()
    schedule = Schedule(alphas_cumprod=scheduler.alphas_cumprod.tolist(), timesteps=timesteps)
    with suppress(OSError, RuntimeError):  # no home folder to write to
        write_text(cache_folder() / name, schedule.model_dump_json())
    return schedule
