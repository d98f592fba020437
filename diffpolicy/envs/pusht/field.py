"""The size of Push-T's field, and the x, y and angle of its goal."""

import math

FIELD_SIZE, GOAL = 512, (256, 256, math.pi / 4)
