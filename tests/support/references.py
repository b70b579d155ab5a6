"""Naive NumPy implementations, as independent expected values."""

import itertools
import math

import numpy as np
import pytest


def sigmoid(score):
    return 1 / (1 + np.exp(-score))


def score_by_pairs(x, b, w, v):
    """Return the raw scores [rows] of `x` [rows, n] by the model's definition, in O(n²k)."""
    x, v = x.astype(float), v.astype(float)
    pairs = itertools.combinations(range(len(w)), 2)
    return b + x @ w + sum(v[i] @ v[j] * x[:, i] * x[:, j] for i, j in pairs)


def compute_shapley_by_enumeration(model, row, training):
    """Return each field's Shapley value for `row` [n], by name.

    The fields outside a coalition take their values from each row of `training` [rows, n].
    """
    names, feature_fields = model.field_names, model.feature_fields
    b, w, v = (array.astype(float) for array in model.weights)
    pair_weights, players = np.triu(v @ v.T, 1), range(len(names))

    def compute_mean_score(coalition):
        x = np.where(np.isin(feature_fields, coalition), row, training)
        return b + x.mean(axis=0) @ w + (pair_weights * (x.T @ x / len(x))).sum()

    def compute_shapley_value(player):
        return sum(
            (compute_mean_score([*coalition, player]) - compute_mean_score(coalition))
            / (len(names) * math.comb(len(names) - 1, size))
            for size in players
            for coalition in itertools.combinations(set(players) - {player}, size)
        )

    row_score = score_by_pairs(row[None], b, w, v)[0]
    assert compute_mean_score(players) == pytest.approx(row_score, abs=1e-4)
    return {names[player]: compute_shapley_value(player) for player in players}


def compute_gradients(x, y, b, w, v, error=None):
    """Return the gradients of the mean cross-entropy with respect to b, w and V.

    For another loss, pass its derivatives with respect to the raw scores as `error` [rows].
    """
    x = x.astype(float)
    pair_weights = np.triu(v @ v.T, 1)
    if error is None:
        error = (sigmoid(b + x @ w + ((x @ pair_weights) * x).sum(axis=1)) - y) / len(y)
    v_jacobian = x[:, :, None] * ((x @ v)[:, None, :] - v * x[:, :, None])
    return error.sum(), error @ x, np.tensordot(error, v_jacobian, 1)


def score_ffm(x, fields, arrays):
    """Return the raw scores [rows, outputs] of a field-aware FM, one pair of features at a time."""
    b, w, v = (arrays[name] for name in ("fm_layers/fm_bias", "fm_beta1", "fm_beta2"))
    v = v.reshape(len(w), b.size, max(fields) + 1, -1)
    scores = b + x @ w.reshape(len(w), -1)
    for i, j in itertools.combinations(range(len(w)), 2):
        scores += np.outer(x[:, i] * x[:, j], (v[i, :, fields[j]] * v[j, :, fields[i]]).sum(axis=1))
    return scores


def score_deepfm(x, fields, arrays):
    """Return the raw scores [rows, outputs] of a DeepFM with two hidden layers."""
    b, w, v = (arrays[name] for name in ("fm_layers/fm_bias", "fm_beta1", "fm_beta2"))
    b, w, v = b.reshape(-1), w.reshape(len(w), -1), v.reshape(len(w), b.size, -1)
    scores = np.column_stack([score_by_pairs(x, b[c], w[:, c], v[:, c]) for c in range(len(b))])
    masks = (fields == field for field in range(max(fields) + 1))
    hidden = np.hstack([(x * mask) @ v.reshape(len(w), -1) for mask in masks])
    for index in range(3):
        affine = hidden @ arrays[f"deep/kernel_{index}"] + arrays[f"deep/bias_{index}"]
        hidden = np.maximum(affine, 0)
    return scores + affine
