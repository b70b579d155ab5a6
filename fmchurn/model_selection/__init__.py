"""The stages of `fit_model` around the solver: group detection, encoding, splits, validation."""
