"""Scoring exported graphs with TensorFlow."""

from pathlib import Path

import numpy as np
import tensorflow as tf


def score_exported_graphs(directory, x):
    """Return the predictions for `x` [rows, n] of the frozen graph and of each matrix signature."""
    signatures = tf.saved_model.load(str(directory)).signatures
    x = x.astype(signatures["my_signature"].inputs[0].dtype.as_numpy_dtype)
    reversed_ids = np.tile(np.arange(x.shape[1])[::-1], (len(x), 1))
    graph_def = tf.compat.v1.GraphDef.FromString(Path(directory, "frozen_graph.pb").read_bytes())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        frozen_predictions = session.run("predict/logit:0", {"input_x:0": x})
    return [
        frozen_predictions,
        signatures["my_signature"](input_x=x)["output"].numpy(),
        signatures["serving_default"](input_x=x)["output"].numpy(),
        signatures["sparse"](ids=reversed_ids, values=x[:, ::-1])["output"].numpy(),
    ]
