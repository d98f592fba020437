"""Score an exported Push-T policy with ONNX Runtime and NumPy. Nothing here imports torch.

diffpolicy export RUN_DIR --output policy.onnx
python scripts/onnx_pusht.py policy.onnx --episodes 500
"""

import json
from argparse import ArgumentParser
from collections import deque

import numpy as np
import onnxruntime

from diffpolicy.cli.output import say
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.evaluation.statistics import bootstrap_mean, success_rate
from diffpolicy.utils.console import progress


def play(session: onnxruntime.InferenceSession, env: PushT, seed: int) -> tuple[float, bool]:
    """An episode's score and success."""
    about = {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}
    noise_shape = (1, *about["inputs"].pop("noise")["shape"][1:])
    keys, steps = [key for key in about["inputs"] if key != "previous_action"], about["n_obs_steps"]
    commands = deque([np.full(2, np.nan, np.float32)] * steps, maxlen=steps)
    random, score = np.random.default_rng(seed), 0.0
    env.reset(seed)
    history = deque([env.observe(keys)] * steps, maxlen=steps)
    while True:
        obs = {key: np.stack([moment[key] for moment in history])[None] for key in keys}
        if "previous_action" in about["inputs"]:
            obs["previous_action"] = np.stack(commands)[None]
        noise = about["noise_scale"] * random.standard_normal(noise_shape, np.float32)
        (chunk,) = session.run(["actions"], obs | {"noise": noise})[0]
        for number, action in enumerate(chunk):
            outcome = env.step(action)
            commands.append(action)
            score = max(score, outcome.score)
            if outcome.done:
                return score, outcome.success
            if number >= len(chunk) - steps:  # earlier frames would be dropped unseen
                history.append(env.observe(keys))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=100_000, help="of the first episode")
    options = parser.parse_args()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # more do not help one small chunk
    session, env = onnxruntime.InferenceSession(options.model, settings), PushT()
    seeds, results = range(options.seed, options.seed + options.episodes), []
    with progress("Rolling out", len(seeds)) as advance:
        for seed in seeds:
            results.append(play(session, env, seed))
            advance()
    scores, successes = zip(*results, strict=True)
    say(f"Episodes  {len(seeds)}, seeds {seeds[0]} to {seeds[-1]}")
    say(f"Score     {bootstrap_mean(scores).describe('.3f')}")
    say(f"Success   {success_rate(successes).describe('.1%')}")


if __name__ == "__main__":
    main()
