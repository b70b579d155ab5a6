"""The usual way to serve a SavedModel without TensorFlow Serving. gunicorn runs `app`."""

import flask
import numpy as np
import tensorflow as tf

app = flask.Flask(__name__)
model = tf.saved_model.load("FM_churn.pb/1")


@app.post("/v1/models/FM:predict")
def predict() -> dict:
    """Return the predictions for the dense rows in the request."""
    x = np.array(flask.request.get_json(force=True)["instances"], np.float32)
    output = model.signatures["serving_default"](input_x=tf.constant(x))["output"]
    return {"predictions": output.numpy().tolist()}
