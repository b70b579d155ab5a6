"""An HTTP server for TensorFlow Serving's REST protocol."""
