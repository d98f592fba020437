"""A made-up recording of a six-jointed arm with two cameras, for which no simulator or download is needed."""

import numpy as np

FPS, FRAMES, EPISODES, HEIGHT, WIDTH = 30, 120, 20, 96, 128
JOINTS, CUBE, CAMERAS = "joints", "cube", ("front", "wrist")
RECIPES = {"state": [JOINTS, CUBE], "camera": [*CAMERAS, JOINTS]}


def recording(keys: list[str]) -> list[dict[str, np.ndarray]]:
    """In each episode, the arm reaches for a cube and takes it to the same place."""
    random, episodes = np.random.default_rng(0), []
    time = np.linspace(0, 1, FRAMES)[:, None]
    reaching, carrying = ((1 - np.cos(np.pi * np.clip(2 * time - start, 0, 1))) / 2 for start in (0, 1))
    mixing, tray = random.normal(size=(2, 6)), np.array([0.8, -0.6])
    for _ in range(EPISODES):
        start = random.uniform(-0.5, 0.5, 2)
        cube = start + carrying * (tray - start)
        hand = np.array([-0.8, 0.8]) * (1 - reaching) + reaching * cube
        action = hand @ mixing + 0.1 * np.sin(np.pi * time * np.arange(1, 7)) + random.normal(0, 0.001, (FRAMES, 6))
        episode = {JOINTS: action[np.maximum(np.arange(FRAMES) - 2, 0)], CUBE: cube}
        if CAMERAS[0] in keys:
            episode |= dict(zip(CAMERAS, (_frames(cube, hand), _frames((cube - hand) / 2, 0 * hand)), strict=True))
        episodes.append({key: episode[key] for key in keys} | {"action": action})
    return episodes


def _frames(cube: np.ndarray, hand: np.ndarray) -> np.ndarray:
    """Places (N,2) from -1 to 1 -> (N,H,W,3)."""
    frames = np.full((len(cube), HEIGHT, WIDTH, 3), (150, 110, 70), np.uint8)
    for places, colour in ((cube, (220, 30, 30)), (hand, (230, 210, 40))):
        for frame, (row, column) in zip(frames, ((places + 1) / 2 * (HEIGHT - 8, WIDTH - 8)).astype(int), strict=True):
            frame[row : row + 8, column : column + 8] = colour
    return frames
