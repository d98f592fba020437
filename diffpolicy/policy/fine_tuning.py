"""Starts a new policy from a trained one."""

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.units import Ranges, mismatch
from diffpolicy.models.weights import first_misfit
from diffpolicy.policy.normalizer import IGNORED, MIN_RANGE, ROUNDING, Normalizer
from diffpolicy.policy.objectives import Objective
from diffpolicy.policy.policy import Policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require

WELL_OUTSIDE = 2.0
"""In the source's normalised units."""


def start_from(policy: Policy, source: Policy) -> None:
    """Give `policy`, whose normalisers have been fitted to the new data, the weights and normalisation of `source`.

    The weights only make sense under the normalisation that they were trained with, so that is kept. What changes is
    the range that sampling may reach, and any column that was constant and now varies.
    """
    weights = source.state_dict_without_sampler()
    if source.sampler:
        log.warning("The critic of the improved policy is left behind, since it judges by features that will change.")
    for name in policy.objectives.keys() | source.objectives.keys():
        new, old = policy.objectives.get(name), source.objectives.get(name)
        if _head(policy, new) != _head(source, old):
            weights = {key: value for key, value in weights.items() if not key.startswith(f"{name}.")}
            weights |= new.state_dict(prefix=f"{name}.") if new else {}
    changes = _changes(policy.spec, source.spec)
    if misfit := first_misfit(weights, policy):
        raise UserError(
            f"The weights in init_from do not fit this run: {misfit}. Drop the overrides that change the networks. "
            f"These settings differ: {', '.join(f'{key} (was {value})' for key, value in changes.items())}."
        )
    fitted = {name: (n.center.clone(), n.spread.clone(), n.limit.clone()) for name, n in _normalizers(policy).items()}
    policy.load_state_dict(weights)
    for name, normalizer in _normalizers(policy).items():
        if not source.spec.action_columns:  # older and imported policies keep no other record of their data
            _check_units(normalizer, name, *fitted[name][:2])
        _widen(normalizer, name, *fitted[name])
    _keep_ranges(policy, source.spec)
    policy.process.check_limit(float(policy.action_normalizer.limit))
    for key in ("process.name", "process.prediction_type"):  # the weights fit, but predict something else
        if key in changes:
            log.warning(
                f"The policy in init_from was trained with {key}={changes[key]}, so its denoiser has much to relearn."
            )


def check_inputs(new: PolicySpec, old: PolicySpec) -> None:
    """Refuse data that does not have the source's observations and actions."""
    wanted, given = old.obs_shapes, new.obs_shapes
    selection = f"'data.obs_keys=[{','.join(wanted)}]'"
    require(
        wanted.keys() == given.keys(),
        f"The policy in init_from observes {list(wanted)}, but this run would observe {list(given)}. "
        f"Set {selection}, and give your keys those names with '+data.aliases={{NAME:KEY}}'.",
    )
    for key, modality in new.modalities.items():
        was, kind = old.observations[key]["name"], new.observations[key]["name"]
        require(was == kind, f"'{key}' is {kind} in this data, but {was} in the policy in init_from. See data.kinds.")
        modality.check_fine_tune(old.modalities[key])
    require(
        [key for key in given if key not in new.vectors] == [key for key in wanted if key not in old.vectors],
        f"The policy in init_from takes its observations in another order. Set {selection}.",
    )
    require(
        new.action_dim == old.action_dim,
        f"Actions have {new.action_dim} columns in this data, but {old.action_dim} in the policy in init_from. "
        "Choose matching data.action_keys, or train without init_from.",
    )


def _keep_ranges(policy: Policy, source: PolicySpec) -> None:
    """What was demonstrated before stays within bounds, and raises no alert."""
    columns = {key: each.covering(source.columns.get(key)) for key, each in policy.spec.columns.items()}
    actions = policy.spec.action_columns
    robot = policy.spec.robot.covering(source.robot) if policy.spec.robot and source.robot else policy.spec.robot
    policy.set_dataset_stats(
        robot=robot, columns=columns, action_columns=actions and actions.covering(source.action_columns)
    )


def _head(policy: Policy, objective: Objective | None) -> object:
    """What an objective that only training uses predicts. If that changes, its layers start afresh."""
    if not objective or objective.provides:
        return None
    return [(key, policy.spec.labels[key]) for key in objective.labels]


def _changes(new: PolicySpec, old: PolicySpec) -> dict[str, object]:
    """The old value of each setting that differs."""
    changes: dict[str, object] = {}
    now, before = new.model_dump(mode="json"), old.model_dump(mode="json")
    for section in ("policy", "image", "denoiser", "encoder", "process", "transforms", "cloud", "locator"):
        ours, theirs = now[section] or {}, before[section] or {}
        keys = ["name"] if ours.get("name") != theirs.get("name") else ours | theirs
        changes |= {f"{section}.{key}": theirs.get(key) for key in keys if ours.get(key) != theirs.get(key)}
    return changes


def _normalizers(policy: Policy) -> dict[str, Normalizer]:
    observed = {f"'{key}'": normalizer for key, normalizer in policy.preprocessor.fitted.items()}
    return observed | {"the action": policy.action_normalizer}


def _true_spread(spread: Tensor) -> Tensor:
    return spread.where(spread != IGNORED, 0.0)


def _check_units(old: Normalizer, name: str, center: Tensor, spread: Tensor) -> None:
    def ranges(center: Tensor, spread: Tensor) -> Ranges:
        middle, reach = (np.atleast_2d(values.numpy())[-1].ravel() for values in (center, _true_spread(spread).abs()))
        return Ranges(middle - reach, middle + reach, reach)

    new = ranges(center, spread)
    if finding := mismatch(new, ranges(old.center, old.spread), [f"column {n}" for n in range(len(new.low))]):
        log.warning(f"In this data, {name} is unlike what the policy in init_from learnt from: {finding}.")


def _widen(old: Normalizer, name: str, center: Tensor, spread: Tensor, limit: Tensor) -> None:
    """Make room in `old` for data that was fitted as `center`, `spread` and `limit`."""
    is_ignored, spread = spread == IGNORED, _true_spread(spread)
    offset = (center - old.center).abs()
    reach = offset + spread
    # The old constant stays at zero, which is all that the network has seen of this column.
    freed = (_true_spread(old.spread) == 0) & ~is_ignored & (reach > MIN_RANGE + ROUNDING * center.abs())
    old.spread.copy_(torch.where(freed, reach, old.spread))

    unit = torch.where(old.spread == 0, torch.inf, old.spread.abs())
    scaled = reach / unit
    if scaled.max() > max(WELL_OUTSIDE, 1.1 * float(old.limit)):
        column = int(scaled.argmax()) % torch.atleast_1d(scaled).shape[-1]
        log.warning(
            f"Column {column} of {name} reaches {float(scaled.max()):.3g} under init_from's normalisation, whose "
            f"own data stayed within {float(old.limit):.3g}. Check the units and the order of the columns."
        )
    old.limit.copy_(old.limit.maximum(((offset + spread * limit) / unit).max()))
