"""Thins what the camera sees to an even cloud of the workspace."""

import numpy as np

POINTS = 512
WORKSPACE = np.array([[-0.6, 0.3, 0.005], [0.6, 0.97, 0.7]])  # above the table and inside its rim, in metres


def workspace_cloud(points: np.ndarray) -> np.ndarray:
    """(N,3) -> (POINTS,3) float32. Points repeat if there are too few, and are zeros if there are none."""
    inside = points[((points > WORKSPACE[0]) & (points < WORKSPACE[1])).all(axis=1)].astype(np.float32)
    return farthest_points(inside, POINTS) if len(inside) else np.zeros((POINTS, 3), np.float32)


def farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Starts from the first point, and keeps adding the one that is farthest from those taken."""
    # |a - b|^2 = [a, |a|^2, 1] . [-2b, 1, |b|^2]: one product for each point taken.
    squares, ones = np.square(points).sum(axis=1), np.ones(len(points), points.dtype)
    rows, columns = np.column_stack([points, squares, ones]), np.vstack([-2 * points.T, ones, squares])
    taken, distances = [0], rows[0] @ columns
    while len(taken) < count:
        taken.append(int(distances.argmax()))
        np.minimum(distances, rows[taken[-1]] @ columns, out=distances)
    return points[taken]
