"""Toy robots, their scripted demonstrations, and closed loops with a policy that was trained with the defaults."""

import numpy as np

import diffpolicy

FPS = 30


def trained(episodes, steps=400, fps=FPS):
    """Only the length of training is set, and that nothing is scored on the way."""
    return diffpolicy.train(episodes, {"train.steps": steps, "data.fps": fps, "eval.every": 0, "device": "cpu"})


def follow(joints, targets):
    return joints + 0.5 * (targets - joints)


def ease(start, end, steps):
    """From rest to rest, with minimum jerk."""
    time = np.linspace(0, 1, steps + 1)[1:, None]
    return start + (np.asarray(end) - start) * time**3 * (10 - 15 * time + 6 * time**2)


def hold(values, steps):
    return np.tile(np.asarray(values, float), (steps, 1))


def episode(commands, start, plant=follow, **scene):
    """`scene` has further observations, for each step or for all."""
    states = [np.asarray(start, float)]
    for command in commands[:-1]:
        states.append(plant(states[-1], command))
    scene = {key: values if np.ndim(values) == 2 else hold(values, len(commands)) for key, values in scene.items()}
    return {"state": np.array(states), "action": commands, **scene}


def drive(agent, start, steps, scene=lambda step, state: {}, plant=follow):
    """The commands, and the state before each."""
    agent.reset()
    states, commands = [np.asarray(start, float)], []
    for step in range(steps):
        commands.append(agent.act({"state": states[-1], **scene(step, states[-1])}))
        states.append(plant(states[-1], commands[-1]))
    return np.array(commands), np.array(states[:-1])


def roughness(commands):
    return np.abs(np.diff(commands, 2, axis=0)).mean()


def fastest(episodes):
    return np.max([np.abs(np.diff(each["action"], axis=0)).max(0) for each in episodes], axis=0)
