"""A scripted Push-T expert: choose a contact, walk round the block to it, push.

The simulator's shapes are frictionless and its block stops as soon as it is let go, so a push moves the block
along the face's normal and turns it in proportion to the lever arm. The expert takes the contact whose motion
points most nearly at the goal, discounted by the walk there. The discount stands in for memory: it keeps the
pusher at a contact while that is useful, and every step towards the next one confirms the choice.

Points are complex numbers x + iy, in pixels. Unless noted they are in the block's frame, where the bar spans
[-60, 60] x [0, 30] and the stem [-15, 15] x [30, 120].
"""

import numpy as np

from diffpolicy.envs.pusht.field import FIELD_SIZE, GOAL

# The simulator.
GOAL_POSITION, GOAL_ANGLE = complex(*GOAL[:2]), GOAL[2]  # in the field's frame
PUSHER_RADIUS = 15.0
CENTRE_OF_GRAVITY = 45j
INERTIA_PER_MASS = 3000.0  # the simulator counts the bar twice and the stem not at all
BOXES = ((15j, 60 + 15j), (75j, 15 + 45j))  # centre and half size of the bar and of the stem

# Where to push: first point, last point, inward normal, number of contacts. The ends stop short of the
# corners, where the pusher would slip off.
FACES = (
    (-54 + 0j, 54 + 0j, 1j, 19),  # top of the bar
    (60 + 6j, 60 + 24j, -1, 4),  # ends of the bar
    (-60 + 6j, -60 + 24j, 1, 4),
    (36 + 30j, 54 + 30j, -1j, 4),  # underside of the bar
    (-36 + 30j, -54 + 30j, -1j, 4),
    (15 + 48j, 15 + 114j, -1, 12),  # sides of the stem
    (-15 + 48j, -15 + 114j, 1, 12),
    (-9 + 120j, 9 + 120j, -1j, 5),  # foot of the stem
)

# The behaviour. A lead is how far the target lies ahead of the pusher, which covers about 40% of it a step.
TURN_WEIGHT = 85.0  # pixels of error that one radian is worth
WALK_DISCOUNT = 250.0  # a walk this long halves a contact's merit
WALK_LEAD = 35.0  # about 140 pixels a second
PUSH_LEAD = 20.0  # at most; less as the error shrinks
PUSH_GAIN = 1.5  # lead per pixel of pushing left to do
STANDOFF = 12.0  # gap between pusher and block while lining up
CORNER_MARGIN = 29.0  # how far the pusher's centre swings out round a corner, along each axis
MIN_GAP = 6.0  # a straight walk that passes closer than this is blocked
FUNNEL_WIDTH = 24.0  # the push starts once the pusher is this near to the contact's normal
PATH_SAMPLES = np.linspace(0, 1, 13)[1:]  # fractions of a walk at which its gap is checked
BLOCKED = 1e4  # the cost of an impossible walk: finite, so that a cornered pusher still has a best option


def _gap(points: np.ndarray) -> np.ndarray:
    """Return the distance (...) between the block and a pusher at each of `points` (...)."""
    squares = []
    for centre, half in BOXES:
        dx = np.maximum(np.abs(points.real - centre.real) - half.real, 0)
        dy = np.maximum(np.abs(points.imag - centre.imag) - half.imag, 0)
        squares.append(dx * dx + dy * dy)
    return np.sqrt(np.minimum(*squares)) - PUSHER_RADIUS


def _straight_walks(start: complex, ends: np.ndarray) -> np.ndarray:
    """Return the distance (n,) from `start` to each of `ends` (n,), plus BLOCKED if the block is between."""
    gaps = _gap(start + np.outer(ends - start, PATH_SAMPLES))
    # A pusher that is already close may slide along the block or leave it.
    allowed = min(MIN_GAP, float(_gap(np.array(start))) - 1)
    return np.abs(ends - start) + BLOCKED * (gaps.min(axis=1) < allowed)


def _contacts() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each contact's pusher position (n,), push direction (n,), and turn per pixel pushed (n,)."""
    points = np.concatenate([np.linspace(first, last, count) for first, last, _, count in FACES])
    normals = np.concatenate([np.full(count, normal, complex) for _, _, normal, count in FACES])
    lever_arms = (np.conj(points - CENTRE_OF_GRAVITY) * normals).imag
    return points - PUSHER_RADIUS * normals, normals, lever_arms / INERTIA_PER_MASS


CONTACTS, NORMALS, TURNS = _contacts()
ENTRIES = CONTACTS - STANDOFF * NORMALS  # where the walk to each contact ends
_RIGHT_CORNERS = np.array([60, 60 + 30j, 15 + 120j]) + CORNER_MARGIN * np.array([1 - 1j, 1 + 1j, 1 + 1j])
CORNERS = np.concatenate([_RIGHT_CORNERS, -_RIGHT_CORNERS.conj()])  # where a walk may turn
CORNER_TO_ENTRY = np.array([_straight_walks(corner, ENTRIES) for corner in CORNERS])
CORNER_TO_CORNER = np.array([_straight_walks(corner, CORNERS) for corner in CORNERS])


def _outside_field(points: np.ndarray) -> np.ndarray:
    """Return whether (n,) each of `points` (n,), in the field's frame, is out of the pusher's reach."""
    return (np.minimum(points.real, points.imag) < 0) | (np.maximum(points.real, points.imag) > FIELD_SIZE)


def _routes(pusher: complex, closed: np.ndarray) -> np.ndarray:
    """Return the shortest walks (7, n) to the contacts that avoid the `closed` (6,) corners.

    Row 0 goes straight there; the others set out for one corner each.
    """
    tolls = BLOCKED * closed[:, None]
    onward = CORNER_TO_ENTRY + tolls
    for _ in range(len(CORNERS) - 2):  # each pass allows one more turn
        onward = np.minimum(onward, (CORNER_TO_CORNER[:, :, None] + onward).min(axis=1) + tolls)
    return np.vstack([_straight_walks(pusher, ENTRIES), _straight_walks(pusher, CORNERS)[:, None] + onward])


def _pushes(shift: complex, turn: float) -> tuple[np.ndarray, np.ndarray]:
    """Rate every contact for moving the centre of gravity by `shift` and the angle by `turn`.

    Returns the pixels of error (n,) along each contact's motion, and how far (n,) to push to remove them.
    """
    speeds = np.hypot(1, TURN_WEIGHT * TURNS)
    progress = ((shift * NORMALS.conj()).real + TURN_WEIGHT**2 * turn * TURNS) / speeds
    # The contact outruns the centre of gravity, because the block also turns.
    return progress, progress / speeds * (1 + INERTIA_PER_MASS * TURNS**2)


def _push_target(pusher: complex, contact: int, distance: float) -> complex:
    """Return a target that closes in on `contact` and, as the pusher lines up, goes on to push `distance`."""
    sideways = abs(((pusher - CONTACTS[contact]) / NORMALS[contact]).imag)
    lead = min(PUSH_GAIN * distance, PUSH_LEAD)
    depth = np.interp(sideways, [0, FUNNEL_WIDTH, 2 * FUNNEL_WIDTH], [lead, 0, -STANDOFF])
    return CONTACTS[contact] + depth * NORMALS[contact]


def expert_action(state: np.ndarray) -> np.ndarray:
    """Return the pusher's target (2,) for `state` (5,): pusher x, y, block x, y, angle."""
    origin, heading = complex(state[2], state[3]), np.exp(1j * float(state[4]))
    pusher = (complex(state[0], state[1]) - origin) / heading
    goal_centre = GOAL_POSITION + CENTRE_OF_GRAVITY * np.exp(1j * GOAL_ANGLE)
    shift = (goal_centre - origin) / heading - CENTRE_OF_GRAVITY
    turn = (GOAL_ANGLE - float(state[4]) + np.pi) % (2 * np.pi) - np.pi

    progress, distances = _pushes(shift, turn)
    routes = _routes(pusher, closed=_outside_field(origin + heading * CORNERS))
    walks = routes.min(axis=0) + BLOCKED * _outside_field(origin + heading * CONTACTS)
    contact = int(np.argmax(progress / (WALK_DISCOUNT + walks)))

    route = int(np.argmin(routes[:, contact]))
    if route == 0:  # the contact is in sight
        lead = _push_target(pusher, contact, distances[contact]) - pusher
        lead *= WALK_LEAD / max(abs(lead), WALK_LEAD)
    else:  # full speed: the next leg comes into sight before the corner is reached
        lead = WALK_LEAD * np.exp(1j * np.angle(CORNERS[route - 1] - pusher))
    target = origin + heading * (pusher + lead)
    return np.clip([target.real, target.imag], 0, FIELD_SIZE)
