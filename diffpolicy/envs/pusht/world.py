"""Push-T's bodies and its picture, with the sizes, masses and colours of Chi et al. (2023).

Tests hold both to gym-pusht's, bit for bit. That package is not used, since its OpenCV breaks the one that LeRobot has.
"""

import os
from collections.abc import Sequence
from typing import Any

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

import numpy as np
import pygame
import pymunk
from pymunk.pygame_util import DrawOptions

from diffpolicy.envs.pusht.field import FIELD_SIZE, GOAL

WALLS = [((5, 506), (5, 5)), ((5, 5), (506, 5)), ((506, 5), (506, 506)), ((5, 506), (506, 506))]
BAR, STEM = [(-60, 30), (60, 30), (60, 0), (-60, 0)], [(-15, 30), (-15, 120), (15, 120), (15, 30)]
PUSHER_RADIUS, STIFFNESS, DAMPING, TICK = 15, 100, 20, 0.01


class World:
    """`start` is the pusher's x and y, and the block's x, y and angle."""

    def __init__(self, start: Sequence[float]) -> None:
        self._space = space = pymunk.Space()
        space.damping = 0
        self.pusher = pymunk.Body(body_type=pymunk.Body.KINEMATIC)
        self.block = pymunk.Body(1, 2 * pymunk.moment_for_poly(1, BAR))  # as published: the bar's, twice
        self._halves = [pymunk.Poly(self.block, corners) for corners in (BAR, STEM)]
        self.block.center_of_gravity = (self._halves[0].center_of_gravity + self._halves[1].center_of_gravity) / 2
        space.add(*_coloured("LightGray", *(pymunk.Segment(space.static_body, *ends, 2) for ends in WALLS)))
        space.add(self.pusher, *_coloured("RoyalBlue", pymunk.Circle(self.pusher, PUSHER_RADIUS)))
        space.add(self.block, *_coloured("LightSlateGray", *self._halves))
        self.pusher.position, self.block.position = (start[0], start[1]), (start[2], start[3])
        self.block.angle = start[4]  # about its centre of gravity, which moves it
        space.step(TICK)

    def push(self, target: Sequence[float], seconds: float) -> None:
        (target_x, target_y), (velocity_x, velocity_y) = target, self.pusher.velocity
        for _ in range(round(seconds / TICK)):
            x, y = self.pusher.position
            velocity_x += (STIFFNESS * (target_x - x) - DAMPING * velocity_x) * TICK
            velocity_y += (STIFFNESS * (target_y - y) - DAMPING * velocity_y) * TICK
            self.pusher.velocity = velocity_x, velocity_y
            self._space.step(TICK)

    def corners(self) -> np.ndarray:
        """(8,2): the bar's and then the stem's, in the block's frame."""
        return np.array([corner for half in self._halves for corner in half.get_vertices()])

    def picture(self, size: int) -> np.ndarray:
        """(size, size, 3) uint8, as a policy sees it."""
        return _sampled(pygame.surfarray.pixels3d(self._drawn()), size)

    def video_frame(self, size: int, cross: Sequence[float] | None) -> np.ndarray:
        """The same for people, which is smoother and far quicker to shrink, with a red cross at that place."""
        canvas = self._drawn()
        if cross:
            for width, height in ((44, 6), (6, 44)):
                canvas.fill("red", pygame.Rect(0, 0, width, height).move(cross[0] - width / 2, cross[1] - height / 2))
        pixels = pygame.image.tobytes(pygame.transform.smoothscale(canvas, (size, size)), "RGB")
        return np.frombuffer(pixels, np.uint8).reshape(size, size, 3).copy()

    def _drawn(self) -> pygame.Surface:
        canvas = pygame.Surface((FIELD_SIZE, FIELD_SIZE))
        canvas.fill("white")
        for half in self._halves:
            at_goal = [corner.rotated(GOAL[2]) + GOAL[:2] for corner in half.get_vertices()]
            pygame.draw.polygon(canvas, "LightGreen", [each.int_tuple for each in at_goal])
        self._space.debug_draw(_Style(canvas))
        return canvas


class _Style(DrawOptions):
    """Bodies are lighter inside their edges."""

    def draw_circle(self, centre: Any, angle: float, radius: float, outline: Any, fill: Any) -> None:
        pygame.draw.circle(self.surface, fill.as_int(), centre.int_tuple, PUSHER_RADIUS)
        pygame.draw.circle(self.surface, _lighter(fill).as_int(), centre.int_tuple, PUSHER_RADIUS - 4)

    def draw_polygon(self, corners: Any, radius: float, outline: Any, fill: Any) -> None:
        super().draw_polygon(corners, 2, fill, _lighter(fill))


def _lighter(colour: Any) -> Any:
    return type(colour)(*(min(1.2 * level, 255) for level in colour))


def _coloured(name: str, *shapes: Any) -> tuple[Any, ...]:
    for shape in shapes:
        shape.color = pygame.Color(name)
    return shapes


def _sampled(pixels_WH3: np.ndarray, size: int) -> np.ndarray:
    """Bilinear and not antialiased, in the integer arithmetic that the demonstrations' frames were shrunk with."""
    before, share = np.divmod((np.arange(size) + 0.5) * FIELD_SIZE / size - 0.5, 1)
    places = (before[:, None] + (0, 1)).astype(int).ravel()
    weights = np.rint(2048 * np.stack([1 - share, share], axis=1)).astype(np.int32).ravel()
    across = pixels_WH3[places][:, places] * weights[:, None, None]
    down = ((across[::2] + across[1::2]) >> 4) * weights[:, None] >> 16
    return ((down[:, ::2] + down[:, 1::2] + 2) >> 2).astype(np.uint8).swapaxes(0, 1).copy()
