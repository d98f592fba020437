"""`diffpolicy demos`"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from diffpolicy.cli.output import say
from diffpolicy.envs.demos import expert_for_task
from diffpolicy.utils.commands import command_line


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("diffpolicy demos", description="Record a scripted expert as a zarr replay buffer.")
    parser.add_argument(
        "--task",
        default="pusht",
        help="pusht (the default), so101, so101_stack, so101_colours, or a Meta-World task such as assembly-v3",
    )
    parser.add_argument("--episodes", type=int, help="successful episodes to record (default: 200; arms: 50)")
    parser.add_argument("--images", action="store_true", help="record the cameras too")
    parser.add_argument("--output", type=Path, help="a new folder (default: under data/, where training finds it)")
    options = parser.parse_args(arguments)

    expert = expert_for_task(options.task)
    episodes = expert.default_episodes if options.episodes is None else options.episodes
    path = expert.record(
        episodes, expert.cameras if options.images else [], options.output and options.output.expanduser()
    )
    say(f"{episodes} demonstrations are in {path}. To train on them:")
    say(f"  {command_line('train', **expert.train_settings(options.images), **{'data.path': path})}")
