"""Compares a dataset with the one that a trained policy learnt from."""

import numpy as np

from diffpolicy.data.clocks import rate_problem
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.joining import ColumnNames
from diffpolicy.data.profile import column_names
from diffpolicy.data.screening import report
from diffpolicy.data.source import rates_differ
from diffpolicy.data.units import Ranges, mismatch
from diffpolicy.policy.spec import PolicySpec


def column_order(spec: PolicySpec) -> ColumnNames:
    observations = {key: columns.names or () for key, columns in spec.columns.items()}
    actions = spec.action_columns.names or () if spec.action_columns else ()
    sentences = {sentence for each in spec.observations.values() for sentence in each.get("known", ())}
    return ColumnNames(observations, actions, spec.origins, sentences, spec.action_dim)


def warn_of_other_data(spec: PolicySpec, dataset: Dataset, stops: bool = False) -> None:
    """Of a rate or of units that are not those that a trained policy learnt from."""
    source = dataset.source
    if spec.fps and source.fps and rates_differ(spec.fps, source.fps):
        stride = round(source.fps / spec.fps)
        fix = (
            f"A data.stride {stride} times as large matches them." if stride > 1 else "Check data.stride and data.fps."
        )
        message = f"The policy runs at {spec.fps:g} Hz, and this data at {source.fps:g} Hz, so its steps differ. {fix}"
        report([rate_problem(spec.fps, source.fps, message)], stops)
    groups = [([key], columns) for key, columns in spec.columns.items()] + [(dataset.action_keys, spec.action_columns)]
    for keys, known in groups:
        if known and set(keys) <= dataset.ranges.keys():
            ours = Ranges(*np.hstack([dataset.ranges[key] for key in keys]))
            theirs = Ranges(*np.array([known.low, known.high, known.max_step]))
            if finding := mismatch(ours, theirs, column_names(source, keys)):
                message = f"'{', '.join(keys)}' in {source.path} is unlike what the policy learnt from: {finding}."
                report([type(finding)(message)], stops)
