"""Time diffpolicy beside its baselines, and print Markdown tables.

    python scripts/benchmark.py chunk backward
    python scripts/benchmark.py chunk image_step --lerobot /path/to/its/venv/bin/python
    python scripts/benchmark.py predict act steps start --baseline /path/to/an/earlier/checkout
    python scripts/benchmark.py rollouts --policies outputs/state_run outputs/image_run
    python scripts/benchmark.py first_step --recording /path/to/a/dataset

Contenders take turns, so that a change in the machine's load falls on all. Cells are medians with
quartiles. The ONNX Runtime baseline needs `pip install -e ".[benchmark]"`.
"""

from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

import torch

from benchmarks import bags, chunk, data_scale, first_step, padding, releases, rollouts, serving, streaming, training
from benchmarks.timing import Bench
from diffpolicy.utils.device import choose_device

CASES = {
    "chunk": chunk.run,
    "default_chunk": chunk.run_default,
    "weight_bits": releases.run_weight_bits,
    "predict": releases.run_predict,
    "act": releases.run_act,
    "steps": releases.run_steps,
    "start": releases.run_start,
    "first_step": first_step.run,
    "backward": training.run_backward,
    "default_step": training.run_default_step,
    "image_step": training.run_image_step,
    "rollouts": rollouts.run,
    "padding": padding.run,
    "streaming": streaming.run,
    "data_scale": data_scale.run,
    "bags": bags.run,
    "serving": serving.run,
    "soak": serving.run_soak,
}


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--device", type=choose_device, default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="per table; at least three rounds always run")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes")
    parser.add_argument("--lerobot", type=Path, help="the Python of an environment that has LeRobot")
    parser.add_argument("--baseline", type=lambda name: Path(name).resolve(), help="a checkout of an earlier commit")
    parser.add_argument("--policies", type=Path, nargs="+", default=[], help="trained Push-T runs")
    parser.add_argument("--recording", type=Path, help="a dataset with videos")
    options = parser.parse_args()
    if "first_step" in options.cases and not options.recording:
        parser.error("first_step needs --recording")
    if {"rollouts", "serving", "soak"} & set(options.cases) and not options.policies:
        parser.error("rollouts, serving and soak need --policies")
    others = options.lerobot, options.policies, options.baseline, options.recording
    bench = Bench(options.device, options.seconds, not options.no_compile, *others)
    print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads")
    for case in options.cases:
        CASES[case](bench)


if __name__ == "__main__":
    main()
