"""Builds the MuJoCo model, and changes how it looks. Lengths are in metres; x is away from the arm, and z is up."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.utils.errors import import_extra

CUBE = 0.025
ARM_COLLISION_BIT = 1
COLOURS = {"red": "0.85 0.12 0.1 1", "green": "0.12 0.65 0.2 1", "blue": "0.12 0.25 0.85 1"}
TRAY_CENTRE, TRAY_HALF_WIDTH, TRAY_HEIGHT, TRAY_WALL = np.array([0.2, -0.135]), 0.04, 0.018, 0.004
LIGHT_LEVELS, TINT = (0.6, 1.3), 0.12
KNOCK_DISTANCE, KNOCK_ANGLE = 0.02, np.radians(3)
CLUTTER_AREAS = [  # the corners of one for each box: beside the base and beyond the cubes, where no task takes the arm
    [(-0.02, 0.1), (0.06, 0.2)],
    [(0.0, -0.22), (0.07, -0.11)],
    [(0.12, 0.17), (0.2, 0.19)],
]


def change_light(model: Any, usual: Any, random: np.random.Generator) -> None:
    colour = random.choice(LIGHT_LEVELS) * random.uniform(1 - TINT, 1 + TINT, 3)
    model.light_ambient[:], model.light_diffuse[:] = usual.light_ambient * colour, usual.light_diffuse * colour


def knock_camera(model: Any, usual: Any, random: np.random.Generator) -> None:
    shift, axis = (direction / np.linalg.norm(direction) for direction in random.normal(size=(2, 3)))
    camera = model.camera("front")
    camera.pos, camera.quat = usual.camera("front").pos + KNOCK_DISTANCE * shift, usual.camera("front").quat
    import_extra("mujoco", "so101").mju_quatIntegrate(camera.quat, axis, KNOCK_ANGLE)


def add_clutter(model: Any, random: np.random.Generator) -> None:
    """Boxes of any colour, which are only drawn: nothing collides with them."""
    for number, (low, high) in enumerate(CLUTTER_AREAS):
        box = model.geom(f"clutter{number}")
        box.group, box.size = 0, random.uniform(0.01, 0.02, 3)
        box.pos, box.quat = [*random.uniform(low, high), box.size[2]], yaw_quaternion(random.uniform(0, np.pi))
        box.rgba = [*random.uniform(0.05, 0.95, 3), 1]


def yaw_quaternion(yaw: float) -> list[float]:
    return [np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]


@cache
def compiled(cubes: int, has_tray: bool) -> Any:
    """Shared, so copy it to change it. `qpos` has the six joints, and then each cube's position and quaternion."""
    objects = _tray() if has_tray else ""
    for colour in list(COLOURS)[:cubes]:
        geom = f'<geom name="{colour}" class="cube" size="{f"{CUBE / 2} " * 3}" rgba="{COLOURS[colour]}"/>'
        objects += f'<body><joint type="free" damping="0" frictionloss="0" armature="0"/>{geom}</body>'
    text = Path(__file__).with_name("scene.xml").read_text().replace("</worldbody>", f"{objects}</worldbody>")
    model = import_extra("mujoco", "so101").MjModel.from_xml_string(text)
    model.tex_data[:] = _wood(model.tex_width[0]).ravel()
    return model


def _tray() -> str:
    (x, y), half_height, half_wall = TRAY_CENTRE, TRAY_HEIGHT / 2, TRAY_WALL / 2
    middle, outside = TRAY_HALF_WIDTH + half_wall, TRAY_HALF_WIDTH + TRAY_WALL
    # Its floor is only drawn, since a cube rests more cheaply on the table's plane than on a box.
    geoms = f'<geom type="plane" pos="{x} {y} 0.0005" size="{middle} {middle} 1" rgba="0.8 0.8 0.78 1"/>'
    for side in (-middle, middle):
        geoms += f'<geom class="tray" pos="{x + side} {y} {half_height}" size="{half_wall} {outside} {half_height}"/>'
        geoms += f'<geom class="tray" pos="{x} {y + side} {half_height}" size="{outside} {half_wall} {half_height}"/>'
    return geoms


def _wood(size: int) -> np.ndarray:
    """(size, size, 3) uint8 that tiles: noise that is smoothed far more along the grain than across it."""
    along, across = np.meshgrid(*[np.fft.fftfreq(size, 1 / size)] * 2, indexing="ij")
    spectrum = np.fft.fft2(np.random.default_rng(0).normal(size=(size, size)))
    grain = np.fft.ifft2(spectrum * np.exp(-((along / 2) ** 2) - (across / 24) ** 2)).real
    return np.multiply.outer(1 + 0.07 * grain / grain.std(), [215, 160, 104]).clip(0, 255).astype(np.uint8)
