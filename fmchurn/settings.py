"""Configuration as data: a model's `Settings`, and the `Hyperparameters` that a user has set."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from fm_graph import CHOICES, FM, OPTIMIZER_STATE, ArgumentError
from fmchurn.data.labels import LabelConfig, LabelMapping
from fmchurn.exceptions import ParameterError
from fmchurn.utils.resources import require_memory

# The hyperparameters that train.py and `fit` share: `FM`'s, and then the training loop's.
HYPERPARAMETER_HELP = {
    "fm_v_size": "factors per feature",
    "loss_fuc": "Cross_entropy for classification, or Squared_error for regression",
    "train_optimizer": ", ".join(CHOICES["train_optimizer"]),
    "learning_rate": "at step 0; train.py's is 0.1, or 0.001 for LazyAdam",
    "reg_type": ", ".join(CHOICES["reg_type"]),
    "reg_param_w": "penalty on the linear weights",
    "reg_param_v": "penalty on the factors",
    "decaylearning_rate": "decay factor per 100 steps; train.py's is 0.9, or 1 for Ftrl",
    "num_classes": "more than two use a softmax",
    "seed": "of the initial weights, the shuffling and any splits",
    "epoches": "passes over the training rows",
    "batch_size": "rows per step",
}
LOOP_DEFAULTS = {"epoches": 100, "batch_size": 2048}
DEFAULTS: dict[str, Any] = {item.name: item.default for item in fields(FM)} | LOOP_DEFAULTS
SOLVER_NAMES = ("auto", "mcmc", "sgd")
# Only the SGD solver takes these, so under `solver=auto` each of them selects it.
SGD_PARAMETERS = ["train_optimizer", "learning_rate", "decaylearning_rate"]
SGD_PARAMETERS += ["reg_type", "reg_param_w", "reg_param_v"]
REPLICA_BYTES = 0.2e9  # for each additional replica's compiled steps and buffered batches


class FMFormulas(FM):
    """`FM`'s methods without its graph. Constructing it does not import TensorFlow."""

    def build(self) -> None:
        pass


@dataclass(frozen=True)
class Settings:
    """The arguments of `FM`, validated and normalized by `FM`'s own rules."""

    feature_size: int
    fm_v_size: int = FM.fm_v_size
    loss_fuc: str = FM.loss_fuc
    train_optimizer: str = FM.train_optimizer
    learning_rate: Any = FM.learning_rate
    reg_type: str = FM.reg_type
    reg_param_w: float = FM.reg_param_w
    reg_param_v: float = FM.reg_param_v
    decaylearning_rate: Any = FM.decaylearning_rate
    num_classes: int = FM.num_classes
    sparse: bool = FM.sparse
    seed: int = FM.seed
    initializer: str = FM.initializer

    def __post_init__(self) -> None:
        try:
            formulas = self.formulas
        except ArgumentError as error:
            raise ParameterError(error.name, getattr(self, error.name), str(error)) from None
        vars(self).update({name: getattr(formulas, name) for name in asdict(self)})

    @cached_property
    def formulas(self) -> FM:
        """The equation, the link and the loss under these settings."""
        return FMFormulas(**asdict(self))

    @property
    def class_axis(self) -> list[int]:
        """`[num_classes]` for more than two classes, and otherwise empty."""
        return self.formulas.class_axis

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Settings:
        """Return the settings in `values`, ignoring keys that are not arguments of `FM`."""
        return cls(**{item.name: values[item.name] for item in fields(FM) if item.name in values})

    def get_label_config(
        self, positive_label: Sequence[str], class_count: int | None
    ) -> LabelConfig | None:
        """Return what the user has stated about the classes, or None for regression."""
        is_regression = self.loss_fuc == "Squared_error"
        if positive_label and (is_regression or self.num_classes > 2):
            conflict = "`num_classes`" if self.num_classes > 2 else "Squared_error"
            message = f"`positive_label` has no meaning for {conflict}; omit one of the two"
            raise ParameterError("positive_label", positive_label, message)
        return None if is_regression else LabelConfig(positive_label, class_count)


@dataclass(frozen=True)
class Hyperparameters:
    """The values that a user of `fit` or of an estimator has set. The solver chooses the rest."""

    values: dict[str, Any] = field(default_factory=dict)
    solver: str = "auto"

    def __post_init__(self) -> None:
        if self.solver not in SOLVER_NAMES:
            message = f"`solver` must be one of {', '.join(SOLVER_NAMES)}, not {self.solver!r}"
            raise ParameterError("solver", self.solver, message)
        if self.solver == "mcmc" and (name := self._sgd_parameter):
            message = f"`solver=mcmc` does not take `{name}`; omit it, or use `solver=sgd`"
            raise ParameterError(name, self.values[name], message)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Hyperparameters:
        """Return the hyperparameters in `values` that are not None, ignoring other keys."""
        names = [name for name in HYPERPARAMETER_HELP if values.get(name) is not None]
        return cls({name: values[name] for name in names}, values.get("solver", "auto"))

    @property
    def seed(self) -> int:
        return self.values.get("seed", FM.seed)

    @property
    def uses_sgd(self) -> bool:
        """Whether the user has selected SGD. Data that is too wide for MCMC gets it regardless."""
        return self.solver == "sgd" or self._sgd_parameter is not None

    @property
    def _sgd_parameter(self) -> str | None:
        return next((name for name in SGD_PARAMETERS if name in self.values), None)

    def describe_solver_selection(self) -> str | None:
        """Return a note if a hyperparameter selects SGD under `solver=auto`, and else None."""
        name = self._sgd_parameter if self.solver == "auto" else None
        return name and f"`{name}` selects the SGD solver; the default, MCMC, does not take it"

    def add_class_count(self, labels: LabelMapping | None) -> Hyperparameters:
        """Return a copy with the `num_classes` of `labels`, which are None for regression."""
        class_count = {"num_classes": labels.num_classes} if labels else {}
        return replace(self, values=self.values | class_count)

    def to_settings(self, **defaults: Any) -> Settings:
        """Return the settings in which the user's values override `defaults`."""
        return Settings.from_mapping(defaults | self.values)


def require_model_memory(settings: Settings, source: str, replicas: int = 1) -> None:
    """Raise `ResourceError` if training a model of this size would exceed the memory."""
    # In tables of the weights' size. 5 more are for a gradient, or for the copies that are scored.
    state_count = 1 + len(OPTIMIZER_STATE[settings.train_optimizer])
    # Each additional replica has its own state, a copy of it for averaging, and a gradient.
    table_count = state_count + 5 + (replicas - 1) * (2 * state_count + 1)
    byte_count = 4 * settings.feature_size * (settings.fm_v_size + 1) * table_count
    size = f"{settings.feature_size:,} features with {settings.fm_v_size} factors"
    for class_count in settings.class_axis:
        byte_count, size = byte_count * class_count, f"{size} for each of {class_count} classes"
    hint = "renumber or hash the indices into a smaller range"
    if replicas > 1:
        size, hint = f"{replicas} replicas of {size}", f"lower `replicas`, or {hint}"
    require_memory(byte_count, f"{source}: {size}", hint, (replicas - 1) * REPLICA_BYTES)
