"""Prints LeRobot's own count of late ticks, for a default policy on a mock arm with two 640 x 480 cameras at 30 Hz.

python plugins/lerobot_policy_diffpolicy/tests/cadence.py SECONDS
"""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from mock_arm import arm, dataset, leader, lerobot

import diffpolicy
from diffpolicy.cli.main import main

with TemporaryDirectory() as name, chdir(folder := Path(name)):
    robot = arm(folder, "--robot.views=front,wrist", "--robot.height=480", "--robot.width=640")
    lerobot("record", *robot, *leader(folder), *dataset(folder / "demos", episodes=4, seconds=2))
    diffpolicy.train("demos", {"train.steps": 4, "train.batch_size": 4, "device": "cpu"}, run_dir="run")
    main(["export", "run", "--format", "lerobot", "--output", "exported"])
    lerobot("rollout", "--policy.path=exported", *robot, f"--duration={sys.argv[1]}")
