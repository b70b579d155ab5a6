"""A factorization machine for customer churn, from a CSV to a served model."""

from importlib import import_module
from typing import Any

_MODULES = {"FMClassifier": "estimators", "FMRegressor": "estimators", "load": "model.versions"}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that commands start without it."""
    if name not in _MODULES:
        raise AttributeError(f"module 'fmchurn' has no attribute {name!r}")
    return getattr(import_module(f"fmchurn.{_MODULES[name]}"), name)
