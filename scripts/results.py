"""Rerun the tables of docs/results.md, row by row, and draw success against training time.

    python scripts/results.py data/pusht/pusht_cchi_v7_replay.zarr                  # every row
    python scripts/results.py data/pusht/pusht_cchi_v7_replay.zarr state_0 general  # some rows

Finished rows are kept, and an interrupted one resumes. Rows are independent, so several can run side
by side, each with OMP_NUM_THREADS=1.
"""

import json
import shlex
import sys
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from diffpolicy.cli.main import main as diffpolicy
from diffpolicy.training.metrics import read_metrics

TEST_SEED, DEVELOPMENT_SEED = 100_000, 200_000
GENERAL = "task=custom data.obs_keys=[state] +env.name=pusht"
GENERAL_IMAGE = f"""{GENERAL} data.obs_keys=[image,agent_pos] '+data.aliases={{image:img,agent_pos:"state[:2]"}}'"""
SHORT = "train.steps=1500 eval.every=0 eval.episodes=0"


class Row(NamedTuple):
    overrides: str
    first_seed: int = TEST_SEED
    sampling: str = ""
    """Overrides for the evaluation. Such a row shares the training of `short`."""


HEADLINE = {
    **{f"state_{seed}": Row(f"recipe=best seed={seed}") for seed in range(3)},
    "keypoints": Row("recipe=best task=pusht_keypoints"),
    "keypoints_90": Row("recipe=best task=pusht_keypoints data.max_train_episodes=90"),
    "few_demos_90": Row("recipe=few_demos task=pusht_keypoints data.max_train_episodes=90"),
    "general": Row(GENERAL),
    **{f"image_best_{seed}": Row(f"recipe=best task=pusht_image seed={seed}") for seed in range(2)},
}
DEFAULTS = {
    "default": Row("task=pusht_state"),
    "image": Row("task=pusht_image"),
    "small_cnn": Row("task=pusht_image encoder=small_cnn"),
    "image_general": Row(GENERAL_IMAGE),
    "image_auxiliary": Row(f"{GENERAL_IMAGE} auxiliary.keys=[keypoint]"),
}
INGREDIENTS = {
    name: Row(f"{SHORT} {change}", DEVELOPMENT_SEED)
    for name, change in {
        "short": "",
        "no_hindsight": "transforms.goal.hindsight=false",
        "no_mirror": "transforms.mirror=null",
        "short_general": GENERAL,
        "relative": f"{GENERAL} +transforms.relative={{name:relative_actions,anchor:state,columns:2}}",
        "adamw": "optimizer.name=adamw",
        "flow": "process=flow",
        **{name: f"denoiser={name}" for name in ("mlp", "transformer", "causal_unet")},
        **{mode: f"denoiser.padding_mode={mode}" for mode in ("replicate", "reflect", "symmetric", "circular")},
    }.items()
}
SAMPLING = {
    name: Row(SHORT, DEVELOPMENT_SEED, change)
    for name, change in {"five_actions": "policy.n_action_steps=5", "full_noise": "process.noise_scale=1"}.items()
}
ROWS = HEADLINE | DEFAULTS | INGREDIENTS | SAMPLING


def run_folder(folder: Path, name: str) -> Path:
    return folder / ("short" if ROWS[name].sampling else name)


def results_file(folder: Path, name: str) -> Path:
    return folder / name / "final" / "results.json"


def run_row(name: str, data: Path, folder: Path) -> None:
    row, run_dir = ROWS[name], run_folder(folder, name)
    fresh = [*shlex.split(row.overrides), f"data.path={data}", f"run_dir={run_dir}"]
    train = ["train", *([f"resume={run_dir}"] if (run_dir / "config.yaml").exists() else fresh)]
    output = f"output_dir={results_file(folder, name).parent}"
    evaluate = ["eval", f"checkpoint={run_dir}", f"eval.seed={row.first_seed}", output, *row.sampling.split()]
    for command in (train, evaluate):
        if status := diffpolicy(command):
            sys.exit(status)


def print_table(folder: Path) -> None:
    print("| Row | Seeds from | Training, s | Score | Success (95% interval) |\n| --- | --- | --- | --- | --- |")
    for name, row in ROWS.items():
        if (path := results_file(folder, name)).exists():
            results, seconds = json.loads(path.read_text()), read_metrics(run_folder(folder, name))[-1]["seconds"]
            success = "{:.1%} ({:.1%} to {:.1%})".format(results["success_rate"], *results["success_interval"])
            print(f"| {name} | {row.first_seed} | {seconds:.0f} | {results['score']:.3f} | {success} |")


def draw(folder: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in HEADLINE:
        if records := [record for record in read_metrics(folder / name) if "success" in record]:
            axes.plot([r["seconds"] / 60 for r in records], [100 * r["success"] for r in records], "o-", label=name)
    if axes.lines:
        axes.set(xlabel="Minutes of training", ylabel="Success on development seeds, %", ylim=(0, 102), xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(folder / "success_against_time.png", dpi=110)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the human demonstrations, from `diffpolicy download pusht`")
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--output", type=Path, default=Path("outputs/results"))
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row named {unknown.pop()}; --help lists them")
    for name in options.rows or ROWS:
        if not results_file(options.output, name).exists():
            run_row(name, options.data, options.output)
    print_table(options.output)
    draw(options.output)


if __name__ == "__main__":
    main()
