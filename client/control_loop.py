"""A control loop to copy. Put your robot in the place of `PretendRobot`, which suits a Push-T policy from state.

diffpolicy serve RUN_DIR
python control_loop.py ws://127.0.0.1:8000 100
"""

import sys
import time

import numpy as np

from diffpolicy_client import Client

HERTZ = 10  # the rate of the demonstrations


class PretendRobot:
    def __init__(self) -> None:
        self.state = np.array([256, 400, 200, 300, 0.5])

    def observe(self) -> dict:
        return {"state": self.state}

    def move(self, action: np.ndarray) -> None:
        self.state[:2] = action
        print("move to", action.round(1))


def main(address: str, steps: int) -> None:
    robot = PretendRobot()
    with Client(address) as client:
        agent = client.real_time_agent()
        for _ in range(steps):
            next_tick = time.monotonic() + 1 / HERTZ
            robot.move(agent.act(robot.observe()))
            time.sleep(max(0, next_tick - time.monotonic()))
    print(f"The robot waited for the policy {agent.pauses} times.")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
