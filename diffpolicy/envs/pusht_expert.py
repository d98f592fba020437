"""A scripted Push-T expert: choose a contact, walk round the block to it, push.

The simulator's shapes are frictionless and its block stops as soon as it is let go, so a push moves the block
along the face's normal and turns it in proportion to the lever arm. The expert takes the contact whose motion
points most nearly at the goal, discounted by the walk there. The discount stands in for memory: it keeps the
pusher at a contact while that is useful, and every step towards the next one confirms the choice.

Points are complex numbers x + iy, in pixels. Unless noted they are in the block's frame, where the bar spans
[-60, 60] x [0, 30] and the stem [-15, 15] x [30, 120].
"""

import numpy as np

# The simulator.
FIELD_SIZE = 512.0
GOAL_POSITION = 256 + 256j  # in the field's frame
GOAL_ANGLE = np.pi / 4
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
TURN_WEIGHT = 55.0  # pixels of error that one radian is worth
WALK_DISCOUNT = 150.0  # a walk this long halves a contact's merit
WALK_LEAD = 45.0
PUSH_LEAD = 25.0
PUSH_GAIN = 1.0  # lead per pixel of pushing left to do
STANDOFF = 12.0  # gap between pusher and block while lining up
CORNER_GAP = 14.0  # the same, along each axis, when rounding a corner
MIN_GAP = 6.0  # a straight walk that passes closer than this is blocked
FUNNEL_WIDTH = 12.0  # the push starts once the pusher is this near to the contact's normal
PATH_SAMPLES = np.linspace(0, 1, 13)[1:]
LOG = 0
WALL = 0.0


def _gap(points: np.ndarray) -> np.ndarray:
    """Return the distance (...) between the block and a pusher at each of `points` (...)."""
    squares = []
    for centre, half in BOXES:
        dx = np.maximum(np.abs(points.real - centre.real) - half.real, 0)
        dy = np.maximum(np.abs(points.imag - centre.imag) - half.imag, 0)
        squares.append(dx * dx + dy * dy)
    return np.sqrt(np.minimum(*squares)) - PUSHER_RADIUS


def _straight_walks(start: complex, ends: np.ndarray) -> np.ndarray:
    """Return the distance (n,) from `start` to each of `ends` (n,), infinite where the block is in the way."""
    gaps = _gap(start + np.outer(ends - start, PATH_SAMPLES))
    # A pusher that is already close may slide along the block or leave it.
    allowed = min(MIN_GAP, float(_gap(np.array(start))) - 1)
    return np.where(gaps.min(axis=1) >= allowed, np.abs(ends - start), np.inf)


def _contacts() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each contact's pusher position (n,), push direction (n,), and turn per pixel pushed (n,)."""
    points = np.concatenate([np.linspace(first, last, count) for first, last, _, count in FACES])
    normals = np.concatenate([np.full(count, normal, complex) for _, _, normal, count in FACES])
    lever_arms = (np.conj(points - CENTRE_OF_GRAVITY) * normals).imag
    return points - PUSHER_RADIUS * normals, normals, lever_arms / INERTIA_PER_MASS


def _roadmap(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return waypoints round the block (m,) and the shortest walk (m, n) from each to each of `entries` (n,)."""
    margin = PUSHER_RADIUS + CORNER_GAP
    corners = np.array([60, 60 + 30j, 15 + 120j]) + margin * np.array([1 - 1j, 1 + 1j, 1 + 1j])
    waypoints = np.concatenate([entries, corners, -corners.conj()])
    walks = np.array([_straight_walks(waypoint, waypoints) for waypoint in waypoints])
    for via in range(len(entries), len(waypoints)):  # Floyd-Warshall, turning only at corners
        walks = np.minimum(walks, walks[:, [via]] + walks[[via]])
    walks[: len(entries), : len(entries)] = np.where(np.eye(len(entries)), 0, np.inf)
    return waypoints, walks[:, : len(entries)]


CONTACTS, NORMALS, TURNS = _contacts()
WAYPOINTS, WALKS = _roadmap(CONTACTS - STANDOFF * NORMALS)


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
    shift *= np.exp(-0.5j * turn * LOG)

    progress, distances = _pushes(shift, turn)
    routes = _straight_walks(pusher, WAYPOINTS)[:, None] + WALKS
    merits = progress / (WALK_DISCOUNT + routes.min(axis=0))
    in_field = origin + heading * CONTACTS - FIELD_SIZE / 2 * (1 + 1j)
    reachable = np.maximum(np.abs(in_field.real), np.abs(in_field.imag)) < FIELD_SIZE / 2 - WALL
    contact = int(np.argmax(merits * reachable))

    waypoint = int(np.argmin(routes[:, contact]))
    if waypoint == contact:
        lead = _push_target(pusher, contact, distances[contact]) - pusher
        lead *= WALK_LEAD / max(abs(lead), WALK_LEAD)
    else:
        lead = WALK_LEAD * np.exp(1j * np.angle(WAYPOINTS[waypoint] - pusher))
    target = origin + heading * (pusher + lead)
    return np.clip([target.real, target.imag], 0, FIELD_SIZE)
