"""What a model records of its training and its validation."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fmchurn.model.metrics import Metrics
from fmchurn.model.tasks import Task


@dataclass(frozen=True)
class TrainingInfo:
    """The data and the solver that produced a model."""

    source: str
    row_count: int
    step_count: int
    batch_size: int
    is_demo: bool = False
    solver: str | None = None  # "mcmc" or "sgd"; None for train.py and for early models of `fit`
    subclass: str | None = None  # the name of the class, if its equation is not the article's
    is_selected_on_test_data: bool = False  # by early stopping
    legacy_entries: dict[str, Any] = field(default_factory=dict)  # stored keys that nothing reads


class FeatureMeans(NamedTuple):
    """The distribution of a set of rows, for measuring drift."""

    means: np.ndarray  # [n]: each feature's weighted mean
    row_count: int


@dataclass(frozen=True)
class SplitInfo:
    """The validation rows of `fit_model`."""

    description: str
    row_count: int
    group_count: int
    is_by_time: bool
    ci_half_width: float | None  # of the 95% interval of the task's primary metric


@dataclass(frozen=True)
class ValidationInfo:
    """The metrics of a model and of its baselines, on rows that were excluded from training."""

    metrics: Metrics
    base_rate_metrics: Metrics
    linear_metrics: Metrics | None = None  # train.py fits no linear baseline
    split: SplitInfo | None = None

    def get_named_metrics(self, task: Task) -> dict[str, Metrics]:
        """Return each set of metrics under the name that the output and model.json use."""
        named = {"test": self.metrics}
        if self.linear_metrics is not None:
            named = {"FM": self.metrics, task.linear_model_name: self.linear_metrics}
        return named | {"base rate": self.base_rate_metrics}

    def describe_base_rate_deficit(self, task: Task) -> str | None:
        """Return both losses as a phrase if the model's exceeds the base rate's, and else None."""
        name = task.loss_name
        loss, base_rate_loss = self.metrics[name] or 0, self.base_rate_metrics[name] or 0
        if loss <= base_rate_loss:
            return None
        return f"its test {name} is {loss:.4g} against {base_rate_loss:.4g}"
