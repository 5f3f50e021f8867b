"""Plain EM over the dense joint table."""

import numpy as np


def list_labels(frame):
    return {v: sorted(frame[v].dropna().unique()) for v in frame}


def build_allowed_cells(frame):
    """Return a Boolean array with an axis for the records, and one for each column's labels."""
    is_allowed = np.ones(len(frame), bool)
    for variable, labels in list_labels(frame).items():
        column = frame[variable]
        matches = np.stack([column.isna() | column.isin([label]) for label in labels], axis=1)
        shape = len(frame), *[1] * (is_allowed.ndim - 1), len(labels)
        is_allowed = is_allowed[..., None] & matches.reshape(shape)
    return is_allowed


def compute_expected_joint(is_allowed, weights, joint):
    """Return the expected count of each cell of `joint`."""
    posteriors = (is_allowed * joint).reshape(len(weights), -1)
    posteriors /= posteriors.sum(axis=1, keepdims=True)
    return (weights @ posteriors).reshape(joint.shape)


def run_plain_em(frame, weights, dag, prior=0.0):
    """Return the converged joint table of `dag`, whose axes are the columns of `frame`."""
    variables, is_allowed = list(frame), build_allowed_cells(frame)
    joint = np.ones(is_allowed.shape[1:])
    for _ in range(2000):
        counts = compute_expected_joint(is_allowed, weights, joint)
        previous, joint = joint, np.ones(joint.shape)
        for axis, child in enumerate(variables):
            family = {child, *dag.predecessors(child)}
            others = tuple(i for i, v in enumerate(variables) if v not in family)
            table = counts.sum(others, keepdims=True) + prior
            joint *= table / np.maximum(table.sum(axis, keepdims=True), 1e-300)
        if np.abs(joint - previous).max() < 1e-10:
            return joint
    raise AssertionError("Plain EM did not converge.")


def to_dense_joint(model, frame):
    """Return the joint table of `model`, with the axes of `run_plain_em`."""
    labels = list_labels(frame)
    joint = np.zeros([len(values) for values in labels.values()])
    for *row, p in model.to_pandas()[[*frame, "p"]].itertuples(index=False):
        joint[tuple(labels[v].index(label) for v, label in zip(frame, row, strict=True))] = p
    return joint
