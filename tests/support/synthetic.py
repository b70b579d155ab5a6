"""Synthetic tables, and models that need no training."""

from pathlib import Path

import numpy as np
import pandas as pd

from fm_graph import Weights
from fmchurn.data.column import Column
from fmchurn.data.labels import Labels
from fmchurn.model.metadata import TrainingInfo
from fmchurn.model.model import build_model
from fmchurn.preprocessing.column_types import infer_column_type
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.preprocessing.vocabulary import EncoderConfig, fit_fields
from fmchurn.settings import Settings
from support.references import sigmoid

YES_NO = Labels(["yes"], ["no"])


def make_customers(rows=1500, seed=0):
    """Return a DataFrame whose `churn` depends on `plan` and `region` only as an interaction."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "customer": [f"{i:06}" for i in range(rows)],
            "plan": rng.choice(["Basic", "Gold"], rows),
            "region": rng.choice(["North", "South"], rows),
            "colour": rng.choice(["red", "green", "blue"], rows),
            "tenure": rng.integers(0, 60, rows),
            "spend": (1e6 + 1000 * rng.normal(size=rows)).round(2),
            "joined": (np.datetime64("2024-01-01") + rng.integers(0, 400, rows)).astype(str),
        }
    )
    score = 3.0 * ((table.plan == "Gold") == (table.region == "North")) - table.tenure / 20
    score += (table.spend - 1e6) / 1000
    return table.assign(churn=np.where(rng.random(rows) < sigmoid(score), "Yes", "No"))


def make_model(table, label="churn", labels=YES_NO, id_columns=(), seed=0):
    """Return a model of a DataFrame's columns, with seeded random weights. It needs no TensorFlow.

    `labels` is a `Labels`, a `MulticlassLabels`, or None for regression.
    """
    columns = [
        Column.from_series(name, table[name]) for name in table if name not in (label, *id_columns)
    ]
    rows, weights = np.arange(len(table)), np.ones(len(table))
    column_types = list(map(infer_column_type, columns))
    fields = fit_fields(columns, column_types, rows, weights, EncoderConfig(8, True, False))[0]
    encoder = Encoder(fields, list(id_columns), label, is_fitted=True)
    task = {"num_classes": labels.num_classes} if labels else {"loss_fuc": "Squared_error"}
    settings = Settings(encoder.feature_count, fm_v_size=4, **task)
    rng, shape = np.random.default_rng(seed), (encoder.feature_count, *settings.class_axis)
    b, w, v = (
        rng.normal(0, 0.3, size).astype(np.float32) for size in (shape[1:], shape, (*shape, 4))
    )
    training = TrainingInfo("synthetic data", len(table), step_count=0, batch_size=1)
    batches = [encoder.transform(columns).rows]
    return build_model(
        Weights(b, w, v), settings, training, batches, labels=labels, encoder=encoder
    )


def write_model(model, directory="FM_churn.pb/1"):
    """Write a version without graphs, which every scoring command and `load` accept."""
    Path(directory).mkdir(parents=True)
    model.write(Path(directory))
    return Path(directory)
