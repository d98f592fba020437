"""Starts a new policy from a trained one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from diffpolicy.models.weights import first_misfit
from diffpolicy.policy.normalizer import MIN_RANGE, ROUNDING, Normalizer
from diffpolicy.policy.policy import Policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.console import warn
from diffpolicy.utils.errors import UserError, require

WELL_OUTSIDE = 2.0
"""In the source's normalised units."""


def start_from(policy: Policy, source: Policy) -> None:
    """Give `policy`, whose normalisers have been fitted to the new data, the weights and scaling of `source`.

    The weights only make sense under the scaling that they were trained with, so that is kept. What changes is
    the range that sampling may reach, and any column that was constant and now varies.
    """
    check_inputs(policy.spec, source.spec)
    require(
        policy.spec.depth_ranges == source.spec.depth_ranges,
        f"Depth must keep the ranges of the policy in init_from, {source.spec.depth_ranges}.",
    )
    weights = source.state_dict()
    same_labels = all(source.spec.labels.get(key) == policy.spec.labels[key] for key in policy.spec.auxiliary.keys)
    if policy.spec.auxiliary.keys != source.spec.auxiliary.keys or not same_labels:  # a head that only training uses
        weights = {name: value for name, value in weights.items() if not name.startswith("auxiliary.")}
        weights |= policy.auxiliary.state_dict(prefix="auxiliary.") if policy.auxiliary else {}
    _check_weights(policy, weights, source.spec)
    fitted = {name: (n.center.clone(), n.spread.clone(), n.limit.clone()) for name, n in _normalizers(policy).items()}
    policy.load_state_dict(weights)
    for name, normalizer in _normalizers(policy).items():
        _widen(normalizer, name, *fitted[name])
    policy.process.check_limit(float(policy.action_normalizer.limit))
    _warn_about_meaning(policy.spec, source.spec)


def check_inputs(new: PolicySpec, old: PolicySpec) -> None:
    """Refuse data that does not have the source's observations and actions. Frames and clouds may differ in size."""
    wanted, given = old.obs_shapes, new.obs_shapes
    selection = f"'data.obs_keys=[{','.join(wanted)}]'"
    require(
        wanted.keys() == given.keys(),
        f"The policy in init_from observes {list(wanted)}, but this run would observe {list(given)}. "
        f"Set {selection}, and give your keys those names with '+data.aliases={{NAME:KEY}}'.",
    )
    for key, shape in wanted.items():
        require(
            given[key] == shape or (key in old.cameras and key in new.cameras) or _same_cloud(key, new, old),
            f"'{key}' has shape {list(given[key])} in this data, but the policy in init_from takes {list(shape)}. "
            "Choose matching columns with data.aliases, or train without init_from.",
        )
    require(
        list(new.cameras) == list(old.cameras),
        f"The policy in init_from takes its cameras in the order {list(old.cameras)}. Set {selection}.",
    )
    for kind in ("depth_ranges", "clouds", "texts"):
        keys = list(getattr(old, kind))
        require(
            list(getattr(new, kind)) == keys,
            f"The policy in init_from has {kind} for {keys}, but this run for {list(getattr(new, kind))}. "
            f"Set {selection}, with data of the same kinds.",
        )
    require(
        not old.texts or new.text.model == old.text.model,
        f"The policy in init_from reads text through text.model={old.text.model}. Keep it.",
    )
    require(
        new.action_dim == old.action_dim,
        f"Actions have {new.action_dim} columns in this data, but {old.action_dim} in the policy in init_from. "
        "Choose matching data.action_keys, or train without init_from.",
    )


def _same_cloud(key: str, new: PolicySpec, old: PolicySpec) -> bool:
    return key in old.clouds and key in new.clouds and new.thinned_shape(key)[1] == old.thinned_shape(key)[1]


def _check_weights(policy: Policy, weights: Mapping[str, Tensor], old: PolicySpec) -> None:
    if misfit := first_misfit(weights, policy.state_dict()):
        raise UserError(
            f"The weights in init_from do not fit this run: {misfit.name} is {misfit.given} there and "
            f"{misfit.own} here. Drop the overrides that change the networks. These settings differ: "
            f"{', '.join(f'{key} (was {value})' for key, value in _changes(policy.spec, old).items())}."
        )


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
    observed = [*zip([*policy.encoder.vector_keys, *policy.spec.clouds], policy.obs_normalizers, strict=True)]
    observed += policy.auxiliary.normalizers.items() if policy.auxiliary else []
    named = {f"'{key}'": normalizer for key, normalizer in observed if isinstance(normalizer, Normalizer)}
    return named | {"the action": policy.action_normalizer}


def _widen(old: Normalizer, name: str, center: Tensor, spread: Tensor, limit: Tensor) -> None:
    """Make room in `old` for data that was fitted as `center`, `spread` and `limit`."""
    offset = (center - old.center).abs()
    reach = offset + spread
    # The old constant stays at zero, which is all that the network has seen of this column.
    freed = (old.spread == 0) & (reach > MIN_RANGE + ROUNDING * center.abs())
    old.spread.copy_(torch.where(freed, reach, old.spread))

    unit = torch.where(old.spread == 0, torch.inf, old.spread.abs())
    scaled = reach / unit
    if scaled.max() > max(WELL_OUTSIDE, 1.1 * float(old.limit)):
        column = int(scaled.argmax()) % torch.atleast_1d(scaled).shape[-1]
        warn(
            f"Column {column} of {name} reaches {float(scaled.max()):.3g} under the scaling of init_from, whose own "
            f"data stayed within {float(old.limit):.3g}. Check the units and the order of the columns."
        )
    old.limit.copy_(old.limit.maximum(((offset + spread * limit) / unit).max()))


def _warn_about_meaning(new: PolicySpec, old: PolicySpec) -> None:
    """Changes under which the weights fit, but see or predict something else."""
    for key, was in _changes(new, old).items():
        if key in ("process.name", "process.prediction_type"):
            warn(f"The policy in init_from was trained with {key}={was}, so its denoiser has much to relearn.")
    for key, shape in old.cameras.items():
        was, size = old.image.resize or shape[:2], new.image.resize or new.cameras[key][:2]
        if was != size:
            warn(f"Frames of '{key}' are {list(size)}; init_from learnt from {list(was)}. See image.resize.")
