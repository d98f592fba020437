"""Starts a new policy from a trained one, with every weight that still fits."""

from collections.abc import Mapping
from copy import deepcopy
from difflib import SequenceMatcher
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diffpolicy.config.design import Shape
from diffpolicy.data.units import Ranges, mismatch
from diffpolicy.models.encoders.observation import ObservationEncoder
from diffpolicy.models.encoders.sentences import SentenceProjection
from diffpolicy.models.weights import first_misfit
from diffpolicy.policy.normalizer import IGNORED, MIN_RANGE, ROUNDING, Normalizer
from diffpolicy.policy.objectives import Objective
from diffpolicy.policy.policy import Policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import DENOISERS
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError

WELL_OUTSIDE = 2.0
"""In the source's normalised units."""


class Match(NamedTuple):
    keys: dict[str, str]
    """For each observation that takes the place of one of the source's, that one's key."""
    is_same_robot: bool
    """Whether the source's vectors and actions mean what they did."""

    def earlier(self, key: str) -> str:
        """Also of a vector that a transform has made. Empty if there can be none."""
        return self.keys.get(key, key if self.is_same_robot else "")


def match_keys(observed: Mapping[str, tuple[str, Shape]], action_dim: int, source: PolicySpec) -> Match:
    """`observed` has each key's kind and shape. Keys of one kind are paired by how alike their names are."""
    keys: dict[str, str] = {}
    for new, old in sorted(product(observed, source.observations), key=lambda x: -SequenceMatcher(None, *x).ratio()):
        kind, shape = observed[new]
        fits = kind == source.observations[old]["name"] and source.vectors.get(old, shape) == shape
        is_free = new == old or (new not in source.observations and old not in observed)
        if fits and is_free and new not in keys and old not in keys.values():
            keys[new] = old
    vectors = {key for key, (kind, _) in observed.items() if kind == "vector"}
    has_other_state = vectors and source.vectors and vectors.isdisjoint(keys)
    if action_dim == source.action_dim and not has_other_state:
        return Match(keys, is_same_robot=True)
    return Match({new: old for new, old in keys.items() if new not in vectors}, is_same_robot=False)


def match_specs(new: PolicySpec, old: PolicySpec) -> Match:
    observed = {key: (new.observations[key]["name"], shape) for key, shape in new.obs_shapes.items()}
    return match_keys(observed, new.action_dim, old)


def start_from(policy: Policy, source: Policy) -> list[str]:
    """Give `policy`, whose normalisers have been fitted to the new data, what fits of `source`. Says what that was.

    The weights only make sense under the normalisation that they were trained with, so that is kept. What changes is
    the range that sampling may reach, and any column that was constant and now varies.
    """
    match, changes = match_specs(policy.spec, source.spec), _changes(policy.spec, source.spec)
    if source.sampler:
        log.warning("The critic of the improved policy is left behind, since it judges by features that will change.")
    fitted = {key: deepcopy(each) for key, each in policy.preprocessor.fitted.items()}
    ours, theirs = ((set(each.observations), each.vectors, each.action_dim) for each in (policy.spec, source.spec))
    has_same_inputs = ours == theirs
    kept = set[Tensor]()
    for network, weights in _counterparts(policy, source, match):
        if has_same_inputs and (misfit := first_misfit(weights, network)):
            raise UserError(
                f"The weights in init_from do not fit this run: {misfit}. Drop the overrides that change the networks. "
                f"These settings differ: {', '.join(f'{key} (was {value})' for key, value in changes.items())}."
            )
        own = network.state_dict(keep_vars=True)
        weights = {name: values for name, values in weights.items() if name in own and own[name].shape == values.shape}
        network.load_state_dict(weights, strict=False)
        kept |= {own[name] for name in weights}
        if isinstance(network, SentenceProjection):
            network.fix_again_if_unsuited()

    for key, normalizer in policy.preprocessor.fitted.items():
        if old := source.preprocessor.fitted.get(match.earlier(key)):
            _keep_normalisation(normalizer, f"'{key}'", fitted[key], old, source.spec)
    if match.is_same_robot and (has_same_inputs or _transforms(policy.spec) == _transforms(source.spec)):
        own_actions = policy.action_normalizer
        _keep_normalisation(own_actions, "the action", deepcopy(own_actions), source.action_normalizer, source.spec)
    if match.is_same_robot:
        _keep_ranges(policy, source.spec, match)
    policy.process.check_limit(float(policy.action_normalizer.limit))
    for key in ("process.name", "process.prediction_type"):  # the weights fit, but predict something else
        if key in changes:
            log.warning(
                f"The policy in init_from was trained with {key}={changes[key]}, so its denoiser has much to relearn."
            )
    return _describe(policy, source.spec, match, kept)


def _counterparts(policy: Policy, source: Policy, match: Match) -> list[tuple[nn.Module, dict[str, Tensor]]]:
    """Each of the policy's networks that the source has too, and the weights for it."""
    denoiser, mlp = source.denoiser.state_dict(), source.encoder.mlp.state_dict()
    weights, readers = (mlp, ["0.weight"]) if mlp else (denoiser, _condition_layers(source))
    columns, width = _feature_columns(policy.encoder, source.encoder, match)
    for name in readers:  # a new input starts with no weight, so the policy at first acts as it did
        head, features = weights[name][:, :-width], weights[name][:, -width:]
        weights[name] = torch.cat([head, features[:, columns] * (columns >= 0)], dim=1)
    if (gates := mlp.get("gates.0.weight")) is not None:
        mlp["gates.0.weight"] = gates[columns] * (columns >= 0)[:, None]
    pairs = [(policy.denoiser, denoiser), (policy.encoder.mlp, mlp)]
    for key, encoder in policy.encoder.by_key.items():
        # A new camera has more to gain from another's encoder than from random weights.
        others = [source.encoder.by_key.get(match.earlier(key)), *source.encoder.by_key.values()]
        if old := next((each for each in others if type(each) is type(encoder)), None):
            pairs.append((encoder, old.state_dict()))
    for name, objective in policy.objectives.items():
        earlier = source.objectives.get(name)
        if earlier and match.is_same_robot and _head(policy, objective) == _head(source, earlier):
            pairs.append((objective, earlier.state_dict()))
    return pairs


def _feature_columns(new: ObservationEncoder, old: ObservationEncoder, match: Match) -> tuple[Tensor, int]:
    """For each column of the joined features, the source's or else -1. And how many the source has."""
    numbers, width = {}, 0
    for key, each in old.by_key.items():
        numbers[key] = width + torch.arange(each.steps * each.features).view(1, each.steps, each.features)
        width += numbers[key].numel()
    places, columns = old.join(numbers)[0].argsort(), {}
    for key, each in new.by_key.items():
        shape, earlier = (1, each.steps, each.features), numbers.get(match.earlier(key))
        columns[key] = places[earlier] if earlier is not None and earlier.shape == shape else torch.full(shape, -1)
    return new.join(columns)[0], width


def _condition_layers(policy: Policy) -> list[str]:
    """The denoiser's weights that read the condition, which is their last columns."""
    with torch.device("meta"):
        wider = DENOISERS.build(policy.spec.denoiser, policy.sample_dim, policy.encoder.output_dim + 1).state_dict()
    return [name for name, values in policy.denoiser.state_dict().items() if values.shape != wider[name].shape]


def _describe(policy: Policy, source: PolicySpec, match: Match, kept: set[Tensor]) -> list[str]:
    share = sum(p.numel() for p in policy.parameters() if p in kept) / sum(p.numel() for p in policy.parameters())
    lines = [f"Keeps     {share:.1%} of the weights"]
    if not match.is_same_robot:
        lines.append("Robot     another one: its vectors, actions, timing and limits come from this data alone")
    lines += [f"Renames   {old} to {new}" for new, old in match.keys.items() if new != old]
    lines += [f"Adds      {key}" for key in policy.spec.observations if key not in match.keys]
    return lines + [f"Drops     {key}" for key in source.observations if key not in match.keys.values()]


def _transforms(spec: PolicySpec) -> list[str]:
    return [each["name"] for each in spec.transforms.values() if each and each["name"] != "state_noise"]


def _keep_normalisation(own: Normalizer, name: str, fitted: Normalizer, old: Normalizer, source: PolicySpec) -> None:
    if own.center.shape == old.center.shape:
        own.load_state_dict(old.state_dict())
        if not source.action_columns:  # older and imported policies keep no other record of their data
            _check_units(own, name, fitted.center, fitted.spread)
        _widen(own, name, fitted.center, fitted.spread, fitted.limit)


def _keep_ranges(policy: Policy, source: PolicySpec, match: Match) -> None:
    """What was demonstrated before stays within bounds, and raises no alert."""
    spec, renamed = policy.spec, {old: new for new, old in match.keys.items()}
    columns = {key: each.covering(source.columns.get(match.earlier(key))) for key, each in spec.columns.items()}
    robot, actions = spec.robot, spec.action_columns and spec.action_columns.covering(source.action_columns)
    if robot and source.robot:
        earlier = source.robot.model_copy(deep=True)
        for column in earlier.columns:
            key, number = column.state or ("", 0)
            column.state = (renamed[key], number) if key in renamed else None
        robot = robot.covering(earlier)
    policy.set_dataset_stats(robot=robot, columns=columns, action_columns=actions)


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
