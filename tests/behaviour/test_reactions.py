"""Robots wait for what their demonstrators waited for, and react to what they reacted to."""

import numpy as np

from tests.behaviour.plants import FPS, drive, ease, episode, follow, hold, trained

HOME = np.array([0.1, -0.4])


def test_a_base_that_is_sent_velocities_stops_when_it_is_blocked():
    random, episodes = np.random.default_rng(0), []
    for _ in range(30):
        cruise, blocked = random.uniform([0.4, -0.2], [0.6, 0.2]), random.integers(50, 130)
        share = np.interp(np.arange(blocked + 40), [0, 10, blocked - 1, blocked + 2], [0, 1, 1, 0])[:, None]
        episodes.append(episode(share * cruise, [0, 0], blocked=(np.arange(len(share)) >= blocked)[:, None] * 1.0))
    policy = trained(episodes)
    for seed, blocked in enumerate(range(60, 120, 7)):
        commands, _ = drive(
            policy.agent(seed), [0, 0], blocked + 40, lambda step, _, at=blocked: {"blocked": step >= at}
        )
        assert commands[20:blocked, 0].min() > 0.3
        late = min(policy.n_action_steps + 3, round(0.6 * FPS))  # the demonstrations take 3 steps to stop
        assert np.abs(commands[blocked + late :]).max() < 0.05


def through_door(random, scene):
    opens, goal = random.integers(FPS, 3 * FPS), random.uniform([0.9, 0.3], [1.1, 0.5])
    path = np.vstack([hold(HOME, opens + random.integers(6)), ease(HOME, goal, 50), hold(goal, 10)])
    return episode(path + 0.001 * random.normal(size=path.shape), HOME) | scene(np.arange(len(path)) >= opens)


def assert_waits(policy, scene, starts):
    for seed in range(starts):
        opens = 25 + 20 * seed
        _, states = drive(policy.agent(seed), HOME, opens + 90, lambda step, _, at=opens: scene(step >= at))
        assert np.abs(states[: opens + 1] - HOME).max() < 0.05
        assert states[-1, 0] > 0.8


def test_it_waits_at_home_until_the_door_is_open():
    def flag(is_open):
        return {"open": np.asarray(is_open, float)[..., None]}

    random = np.random.default_rng(0)
    assert_waits(trained([through_door(random, flag) for _ in range(30)]), flag, starts=10)


def test_it_waits_for_a_door_that_only_a_camera_shows():
    def camera(is_open):
        frames = np.full((*np.shape(is_open), 32, 32, 3), 90, np.uint8)
        frames[..., 4:12, 20:28, :] = np.where(np.asarray(is_open)[..., None, None, None], [20, 220, 20], [220, 20, 20])
        return {"camera": frames}

    random = np.random.default_rng(0)
    assert_waits(trained([through_door(random, camera) for _ in range(30)]), camera, starts=5)


def test_half_way_it_waits_for_a_cue_but_not_where_the_demonstrator_only_dawdled():
    random, episodes, stops = np.random.default_rng(0), [], HOME + np.array([[0.6, 0.2], [0.7, 0.9], [1.4, 1.0]])
    for _ in range(30):
        path = [ease(HOME, stops[0], 35), hold(stops[0], random.integers(120)), ease(stops[0], stops[1], 35)]
        path.append(hold(stops[1], random.integers(FPS, 3 * FPS)))
        ready = sum(map(len, path))
        path = np.vstack([*path, ease(stops[1], stops[2], 35), hold(stops[2], 10)])
        episodes.append(episode(path, HOME, part=(np.arange(len(path)) >= ready)[:, None] * 0.02))
    policy = trained(episodes, steps=600)
    for seed in range(5):
        _, states = drive(policy.agent(seed), HOME, 330, lambda step, _: {"part": [0.02 * (step >= 250)]})
        assert np.abs(states[200:251] - stops[1]).max() < 0.08
        assert np.abs(states[-1] - stops[2]).max() < 0.08


def test_steady_driving_is_no_wait_and_it_stops_where_the_demonstrations_did():
    def sensed(distance):
        return np.minimum([distance], 2.0)

    def driven(act, distance, steps):
        readings, speeds = [], []
        for _ in range(steps):
            readings.append(sensed(distance))
            speeds.append(act(readings[-1]))
            distance -= speeds[-1][0] / FPS
        return {"range": np.array(readings), "action": np.array(speeds)}

    def demonstrator(reading):
        return (reading - 0.5).clip(0, 0.25) * 2

    starts = np.random.default_rng(0).uniform(4, 7, 30)
    agent = trained([driven(demonstrator, start, round(2 * FPS * start) + 40) for start in starts]).agent(0)
    for start in (4.5, 6.5):
        agent.reset()
        readings = driven(lambda reading: agent.act({"range": reading}), start, round(2 * FPS * start) + 80)["range"]
        assert abs(readings[-1, 0] - 0.5) < 0.1


def test_it_rises_once_a_noisy_force_passes_its_threshold():
    random = np.random.default_rng(0)

    def force(height, surface):
        return np.array([600 * max(surface - height, 0) + 0.4 * random.normal()])

    def demonstration(surface):
        heights, forces, targets, direction = [np.array([0.3])], [], [np.array([0.3])], -1
        while direction < 0 or targets[-1][0] < 0.35:
            forces.append(force(heights[-1][0], surface))
            direction = 1 if forces[-1][0] > 2 else direction
            targets.append(targets[-1] + 0.003 * direction)
            heights.append(follow(heights[-1], targets[-1]))
        return {"state": np.array(heights[:-1]), "force": np.array(forces), "action": np.array(targets[1:])}

    policy = trained([demonstration(surface) for surface in random.uniform(0.05, 0.2, 40)], steps=600)
    for seed, surface in enumerate(np.linspace(0.07, 0.18, 8)):
        _, heights = drive(policy.agent(seed), [0.3], 200, lambda _, now, at=surface: {"force": force(now[0], at)})
        assert surface - 0.04 < heights.min() < surface
        assert heights[heights.argmin() :].max() > 0.3
