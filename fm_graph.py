"""The article's factorization machine (FM). This file needs only TensorFlow, so it can be copied.

The class `FM` is the whole model. Its helpers follow it, and the last section is for wide data.

Shapes: B rows in a batch, n features (`feature_size`) and k factors (`fm_v_size`). With C > 2
classes, each has its own FM: b is [C], w is [n, C], V is [n, C, k], and the scores are [B, C].
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

type Tensor = Any  # TensorFlow ships no type information

CHOICES = {
    "loss_fuc": ("Cross_entropy", "Squared_error"),
    "train_optimizer": ("Adam", "Adagrad", "Momentum", "gd", "LazyAdam", "Ftrl"),
    "reg_type": ("l2_reg", "l1_reg", "l2_activation"),
    "initializer": ("glorot_normal", "truncated_normal"),
}


@dataclass(eq=False)
class FM:
    """The model, built in the default graph.

    Feed `input_x` and `input_y`, and fetch any of `train_step`, `global_step`, `loss`, `logit`,
    `auc_score` and `summary_op` together. The loss and the histograms precede the step's update;
    the AUC includes the step's batch.
    """

    feature_size: int
    fm_v_size: int = 8
    loss_fuc: str = "Cross_entropy"  # or Squared_error
    train_optimizer: str = "Adam"  # or Adagrad, Momentum, gd, LazyAdam, Ftrl
    learning_rate: Any = None  # 0.1, or 0.001 for LazyAdam
    reg_type: str = "l2_reg"  # or l1_reg, l2_activation
    reg_param_w: float = 0.0
    reg_param_v: float = 0.0
    decaylearning_rate: Any = None  # the decay factor per 100 steps: 0.9, or 1 for Ftrl
    _: KW_ONLY
    num_classes: int = 2  # two classes use a sigmoid, and more use a softmax
    sparse: bool = False  # whether `input_x` takes a SparseTensorValue
    seed: int = 23
    initializer: str = "glorot_normal"  # or truncated_normal
    feature_fields: Any = None  # each feature's field index, shape [n], for `Batch.dot_fields`

    def __post_init__(self) -> None:
        validate_arguments(self)
        self.class_axis = [self.num_classes] if self.num_classes > 2 else []
        self.is_regularized = self.reg_param_w > 0 or self.reg_param_v > 0
        self.is_row_wise = uses_row_updates(self)
        self.added_variables: list[Tensor] = []  # those of a subclass; `build` finds them
        self.uses_fields = False  # whether `forward` calls `x.dot_fields`; `build` finds that too
        self.build()

    def build(self) -> None:
        """Add the placeholders, the variables and the ops to the default graph."""
        n, k, class_axis = self.feature_size, self.factor_count, self.class_axis

        placeholder = tf.sparse_placeholder if self.sparse else tf.placeholder
        self.input_x = placeholder(tf.float32, [None, n], name="input_x")
        self.input_y = tf.placeholder(tf.float32, [None, 1], name="input_y")
        labels = tf.reshape(self.input_y, [-1])  # [B]
        ones = tf.ones_like(labels)
        self.input_weight = tf.placeholder_with_default(ones, [None], name="input_weight")
        self.is_training = tf.placeholder_with_default(False, [], name="is_training")

        # A reference variable, so that fetching it with `train_step` returns the updated value.
        self.global_step = tf.Variable(0, name="global_step", trainable=False, use_resource=False)
        init_w, init_v = (make_initializer(self.initializer, self.seed + i) for i in (0, 1))
        w = tf.get_variable("fm_beta1", [n, *class_axis], initializer=init_w, use_resource=True)
        v = tf.get_variable("fm_beta2", [n, *class_axis, k], initializer=init_v, use_resource=True)

        with tf.name_scope("fm_layers"):
            b = tf.Variable(tf.zeros(class_axis), name="fm_bias", use_resource=True)
            self.weights = Weights(b, w, v)
            x = (RowWiseBatch if self.is_row_wise else MatrixBatch)(self, self.input_x)
            weights = self.read_weights(x)
            self.output = tf.identity(self.forward(x, weights), name="output")

        with tf.name_scope("predict"):
            self.logit = tf.identity(self.compute_predictions(self.output), name="logit")
            self.metric_name, update = self.build_metric(labels)
            self.auc_score = synchronize_metric(update)

        with tf.name_scope("loss"):
            self.loss = self.compute_loss(x, weights, self.output, labels, self.input_weight)

        self.added_variables = find_added_variables(self)
        w_sample, v_sample = sample_histogram_rows(w), sample_histogram_rows(v)
        with tf.name_scope("optimizer"):
            # Every step assigns the rate, so no collection needs to initialize or save it.
            options = {"trainable": False, "collections": [], "use_resource": True}
            self.rate = tf.Variable(0.0, name="rate", **options)
            self.optimizer = self.make_optimizer(self.rate)
            self.updater = Updater(self)
            with tf.control_dependencies([self.loss, w_sample, v_sample, self.updater.initializer]):
                update = self.apply_gradients(self.loss, x, weights, self.global_step)
            with tf.control_dependencies([update]):
                self.train_step = tf.assign_add(self.global_step, 1).op

        with tf.name_scope("summaries"):
            tf.summary.scalar("loss", self.loss)
            tf.summary.scalar(self.metric_name, self.auc_score[1])
            tf.summary.histogram("FM_W", w_sample)
            tf.summary.histogram("FM_V", v_sample)
            self.summary_op = tf.summary.merge_all()

    def forward(self, x: Batch, weights: Weights) -> Tensor:
        """Return the scores b + Σᵢ wᵢxᵢ + Σᵢ<ⱼ ⟨vᵢ, vⱼ⟩xᵢxⱼ, shape [B], in O(nk).

        Training, evaluation and the export all call this method.
        """
        b, w, v = weights
        first_order = x.dot(w)  # Σᵢ wᵢxᵢ
        sum_square = x.sum_factors(x.dot(v) ** 2)  # Σ_f (Σᵢ vᵢf·xᵢ)²
        square_sum = x.dot(x.sum_factors(v * v), power=2)  # Σ_f Σᵢ vᵢf²·xᵢ²
        return b + first_order + 0.5 * (sum_square - square_sum)

    def compute_predictions(self, scores: Tensor) -> Tensor:
        """Return the class probabilities, or the scores for regression, in the scores' shape."""
        if self.loss_fuc == "Squared_error":
            return scores
        return tf.nn.softmax(scores) if self.num_classes > 2 else tf.sigmoid(scores)

    def build_metric(self, labels: Tensor) -> tuple[str, Tensor]:
        """Return the streaming metric's name, and the op that adds a batch to it."""
        predictions, weights = self.logit, self.input_weight
        if self.loss_fuc == "Squared_error":
            return "rmse", tf.metrics.root_mean_squared_error(labels, predictions, weights)[1]
        if self.num_classes > 2:
            return "accuracy", tf.metrics.accuracy(labels, tf.argmax(predictions, 1), weights)[1]
        return "auc", tf.metrics.auc(labels, predictions, weights)[1]

    def compute_loss(
        self, x: Batch, weights: Weights, scores: Tensor, labels: Tensor, row_weights: Tensor
    ) -> Tensor:
        """Return the batch's mean error plus the penalties on w and V, as a scalar."""
        if self.loss_fuc == "Squared_error":
            errors = tf.square(labels - scores)
        elif self.num_classes > 2:
            classes = tf.cast(labels, tf.int32)
            errors = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=classes, logits=scores)
        else:
            errors = tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=scores)
        loss = tf.reduce_mean(row_weights * errors)
        if self.is_regularized:
            loss += self.reg_param_w * self.compute_penalty(x, weights.w)
            loss += self.reg_param_v * self.compute_penalty(x, weights.v)
        return loss

    def compute_penalty(self, x: Batch, table: Tensor) -> Tensor:
        """Return the `reg_type` penalty of w or V, as a scalar."""
        if self.reg_type == "l1_reg":
            return tf.reduce_sum(tf.abs(table))
        return tf.nn.l2_loss(x.dot(table) if self.reg_type == "l2_activation" else table)

    def make_optimizer(self, rate: Tensor) -> Any:
        """Return the TensorFlow optimizer for the dense updates."""
        if self.train_optimizer == "Adagrad":
            return tf.train.AdagradOptimizer(rate)
        if self.train_optimizer == "Momentum":
            return tf.train.MomentumOptimizer(rate, momentum=0.95)
        if self.train_optimizer == "gd":
            return tf.train.GradientDescentOptimizer(rate)
        if self.train_optimizer == "Ftrl":
            return tf.train.FtrlOptimizer(rate)
        return tf.train.AdamOptimizer(rate)

    def apply_gradients(self, loss: Tensor, x: Batch, weights: Weights, step: Tensor) -> Tensor:
        """Return the update op of `step`, counted from 0. `weights` are from `read_weights(x)`."""
        rate = self.learning_rate * self.decaylearning_rate ** (tf.cast(step, tf.float32) / 100)
        added = [variable for variable in self.added_variables if variable.trainable]
        gradients = tf.gradients(loss, [*weights, *added], unconnected_gradients="zero")
        # Dense gradients, because Momentum would skip the rows that a sparse gradient lacks.
        pairs = zip(map(tf.convert_to_tensor, gradients), [*self.weights, *added], strict=True)
        with tf.control_dependencies([self.rate.assign(rate, read_value=False)]):
            return self.updater.update_variables(list(pairs), x, rate, step)

    def read_weights(self, x: Batch) -> Weights:
        """Return the current weights. On wide data, w and V have only the batch's features."""
        b, w, v = (variable.read_value() for variable in self.weights)
        return Weights(b, x.gather_rows(w), x.gather_rows(v))

    # The rest of the class is for subclasses.

    @property
    def factor_count(self) -> int:
        """The size of V's last axis."""
        return self.fm_v_size

    @property
    def field_count(self) -> int:
        """The number of fields, F. Reading it raises `ArgumentError` if the fields are unknown."""
        if self.feature_fields is None:
            raise ArgumentError(
                "feature_fields",
                f"{type(self).__name__} needs each feature's field: pass `featindex`, or train on "
                "libffm rows (field:index:value). The class takes them as feature_fields",
            )
        return int(self.feature_fields.max()) + 1

    def apply_dropout(self, tensor: Tensor, rate: float, layer_index: int = 0) -> Tensor:
        """Return `tensor` with dropout if `is_training`. Unlike that of `tf.nn.dropout`, the mask
        depends only on `seed`, `layer_index` and the step, so a run is repeatable."""
        key = tf.stack([self.seed ^ (layer_index << 16), self.global_step])

        def drop_values() -> Tensor:
            # Random integers, because XLA and TensorFlow turn the same bits into different floats.
            options = {"minval": None, "dtype": tf.uint32, "alg": "philox"}
            bits = tf.random.stateless_uniform(tf.shape(tensor), key, **options)
            is_kept = tf.cast(bits, tf.float32) >= rate * 2**32
            return tensor * (tf.cast(is_kept, tensor.dtype) / (1 - rate))

        return tf.cond(self.is_training, drop_values, lambda: tensor)


class Weights(NamedTuple):
    b: Tensor  # []
    w: Tensor  # [n]
    v: Tensor  # [n, k]


class Batch:
    """B rows of x, as `FM.forward` takes them. A table is an array with a row for each feature."""

    feature_indices: Tensor | None = None  # if set, the weights have rows for these features only

    def __init__(self, fm: FM) -> None:
        self.fm = fm

    def dot(self, table: Tensor, power: int = 1) -> Tensor:
        """Return Σᵢ xᵢ^power·tableᵢ, shape [B, ...]."""
        raise NotImplementedError

    def dot_fields(self, table: Tensor) -> Tensor:
        """Return Σᵢ xᵢ·tableᵢ over the features of each field, shape [B, F, ...]."""
        raise NotImplementedError

    def sum_factors(self, array: Tensor) -> Tensor:
        """Return the sum over the last axis."""
        return tf.reduce_sum(array, axis=-1)

    def gather_rows(self, table: Tensor) -> Tensor:
        """Return `table` with the same rows as the weights that `forward` gets."""
        return tf.gather(table, self.feature_indices) if self.needs_gather(table) else table

    def get_fields(self) -> Tensor:
        """Return the field index of each of those rows."""
        return Batch.gather_rows(self, tf.constant(self.fm.feature_fields))

    def needs_gather(self, table: Tensor) -> bool:
        return self.feature_indices is not None and table.shape.as_list()[0] == self.fm.feature_size


class MatrixBatch(Batch):
    """A dense or sparse [B, n] tensor."""

    # In float32, the summation order makes dense and sparse inputs disagree in the sixth digit.
    sum_dtype = "float64"

    def __init__(self, fm: FM, x: Tensor) -> None:
        self.fm, self.x, self.is_sparse = fm, x, isinstance(x, tf.SparseTensor)

    def dot(self, table: Tensor, power: int = 1) -> Tensor:
        multiply = tf.sparse.sparse_dense_matmul if self.is_sparse else tf.matmul
        x, row_shape = tf.cast(self.x, self.sum_dtype), table.shape.as_list()[1:]
        if power > 1:
            x = x.with_values(x.values**power) if self.is_sparse else x**power
        matrix = tf.reshape(self.gather_rows(table), [-1, math.prod(row_shape)])
        sums = multiply(x, tf.cast(matrix, self.sum_dtype))
        return tf.reshape(tf.cast(sums, table.dtype), [-1, *row_shape])

    def dot_fields(self, table: Tensor) -> Tensor:
        field_count, self.fm.uses_fields = self.fm.field_count, True
        x = self.x if self.is_sparse else tf.sparse.from_dense(self.x)
        rows, columns = tf.unstack(x.indices, 2, axis=1)
        rows = rows * field_count + tf.cast(tf.gather(self.get_fields(), columns), tf.int64)
        shape = x.dense_shape * [field_count, 1]
        by_field = tf.SparseTensor(tf.stack([rows, columns], 1), x.values, shape)
        sums = MatrixBatch(self.fm, by_field).dot(self.gather_rows(table))  # [B·F, ...]
        return tf.reshape(sums, [-1, field_count, *sums.shape.as_list()[1:]])


def find_added_variables(fm: FM) -> list[Tensor]:
    """Return the variables that the loss or the predictions read, besides b, w, V and the step."""
    own_names = {variable.name for variable in [*fm.weights, fm.global_step]}
    names = {op.name for op in list_ancestors([fm.loss, fm.logit])}
    return [x for x in tf.global_variables() if x.op.name in names and x.name not in own_names]


def list_ancestors(tensors: list[Tensor]) -> list[Tensor]:
    """Return the ops that compute `tensors`."""
    ops, stack = {}, [tensor.op for tensor in tensors]
    while stack:
        if (op := stack.pop()).name not in ops:
            ops[op.name] = op
            stack += [tensor.op for tensor in op.inputs] + op.control_inputs
    return list(ops.values())


def make_initializer(name: str, seed: int) -> Any:
    """Return the TensorFlow initializer for a name in `CHOICES["initializer"]`."""
    if name == "truncated_normal":
        return tf.truncated_normal_initializer(stddev=0.3, seed=seed)
    return tf.glorot_normal_initializer(seed=seed)


def synchronize_metric(update: Tensor) -> tuple[Tensor, Tensor]:
    """Return a metric's (value, update). The value from `tf.metrics` races with its update."""
    local = [tf.GraphKeys.LOCAL_VARIABLES]
    value = tf.Variable(0.0, name="value", trainable=False, collections=local, use_resource=False)
    return value, tf.assign(value, update)


def sample_histogram_rows(table: Tensor) -> Tensor:
    """Return at most 4,096 evenly spaced rows of a variable."""
    return table.read_value()[:: math.ceil(table.shape.as_list()[0] / 4096)]


class ArgumentError(ValueError):
    """The argument `name` of `FM` is invalid."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def validate_arguments(fm: FM) -> None:
    """Normalize the arguments in place, or raise `ArgumentError`. Letter case is ignored."""

    def require(name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ArgumentError(name, f"`{name}` must be {expected}, not {getattr(fm, name)!r}")

    for name, choices in CHOICES.items():
        canonical = {choice.lower(): choice for choice in choices}
        key = str(getattr(fm, name)).lower()
        require(name, key in canonical, "one of " + ", ".join(choices))
        setattr(fm, name, canonical[key])
    if fm.learning_rate is None:
        # LazyAdam changes a rare feature's weight by the full rate or more at each occurrence.
        fm.learning_rate = 0.001 if fm.train_optimizer == "LazyAdam" else 0.1
    if fm.decaylearning_rate is None:
        # Ftrl's weights are proportional to the rate, so they would decay to 0 with it.
        fm.decaylearning_rate = 1 if fm.train_optimizer == "Ftrl" else 0.9
    for name, minimum in [("feature_size", 1), ("fm_v_size", 1), ("num_classes", 2), ("seed", 0)]:
        value = getattr(fm, name)
        is_valid = isinstance(value, Integral) and minimum <= int(value) < 2**31 - 1
        require(name, is_valid, f"an integer from {minimum} to {2**31 - 2}")
    for name in ["learning_rate", "decaylearning_rate", "reg_param_w", "reg_param_v"]:
        value = getattr(fm, name)
        require(name, isinstance(value, Real) and math.isfinite(value), "a finite number")
        setattr(fm, name, float(value))
    require("learning_rate", fm.learning_rate > 0, "above 0")
    require("decaylearning_rate", 0 < fm.decaylearning_rate <= 1, "in (0, 1]")
    require("reg_param_w", fm.reg_param_w >= 0, "0 or more")
    require("reg_param_v", fm.reg_param_v >= 0, "0 or more")
    if fm.loss_fuc == "Squared_error":
        require("num_classes", fm.num_classes == 2, "omitted for Squared_error")
    if fm.feature_fields is not None:
        fm.feature_fields = fields = np.asarray(fm.feature_fields, np.int32)
        is_valid = fields.shape == (fm.feature_size,) and bool(fields.min() >= 0)
        require("feature_fields", is_valid, f"{fm.feature_size} field indices, counted from 0")


class _LazyTensorFlow:
    """`tensorflow.compat.v1`, imported on first use. That takes seconds, and scoring needs none."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow").compat.v1, name)


tf: Any = _LazyTensorFlow()


# Wide data. A step updates only the rows of w and V for the features in its batch.

WIDE_FEATURE_COUNT = 1 << 15  # above this, row-wise updates are faster
# Each optimizer's state variables for a weight, and their initial values.
OPTIMIZER_STATE: dict[str, dict[str, float]] = {
    "Adam": {"mean": 0.0, "square": 0.0},
    "Adagrad": {"square": 0.1},
    "Momentum": {"velocity": 0.0},
    "gd": {},
    "LazyAdam": {"mean": 0.0, "square": 0.0},
    "Ftrl": {"square": 0.1, "linear": 0.0},
}


def uses_row_updates(fm: FM) -> bool:
    """Return whether a step updates only the rows of w and V for the features in its batch."""
    # These optimizers leave a row unchanged if its gradient is 0, so it can be skipped.
    can_skip = fm.train_optimizer in ("gd", "Adagrad", "Ftrl")
    can_skip &= not fm.is_regularized or fm.reg_type == "l2_activation"
    return fm.train_optimizer == "LazyAdam" or (can_skip and fm.feature_size > WIDE_FEATURE_COUNT)


class RowWiseBatch(MatrixBatch):
    """A dense or sparse [B, n] tensor, without its columns that are all 0."""

    def __init__(self, fm: FM, x: Tensor) -> None:
        if isinstance(x, tf.SparseTensor):
            x = tf.sparse.retain(x, tf.not_equal(x.values, 0))
            self.feature_indices, columns = tf.unique(x.indices[:, 1], out_idx=tf.int64)
            shape = [x.dense_shape[0], tf.size(self.feature_indices, out_type=tf.int64)]
            x = tf.SparseTensor(tf.stack([x.indices[:, 0], columns], axis=1), x.values, shape)
        else:
            self.feature_indices = tf.where(tf.reduce_any(tf.not_equal(x, 0), axis=0))[:, 0]
            x = tf.gather(x, self.feature_indices, axis=1)
        super().__init__(fm, x)

    def update_blocks(self, update: Callable[[Batch, Tensor], Tensor], gradient: Tensor) -> Tensor:
        """Return `update(batch, rows)` for blocks of the features and their rows of `gradient`."""
        return update(self, gradient)


class Updater:
    """Applies `fm.optimizer`, except that w and V get its row-wise form if `fm.is_row_wise`.

    That form is written out, because XLA cannot compile TensorFlow's sparse updates.
    """

    def __init__(self, fm: FM) -> None:
        def create_state(table: Tensor, key: str) -> Tensor:
            initializer = tf.constant_initializer(OPTIMIZER_STATE[self.name][key])
            options = {"initializer": initializer, "trainable": False, "use_resource": True}
            return tf.get_variable(f"{table.op.name}/{key}", table.shape, **options)

        self.name, self.optimizer = fm.train_optimizer, fm.optimizer
        tables, keys = fm.weights[1:] if fm.is_row_wise else [], OPTIMIZER_STATE[self.name]
        self.state = {table.name: [create_state(table, key) for key in keys] for table in tables}
        self.row_variables = [x for table in tables for x in (table, *self.state[table.name])]
        self.initializer = self.build_ftrl_initializer(fm) if self.name == "Ftrl" else tf.no_op()

    def update_variables(self, pairs: list[Any], x: Any, rate: Tensor, step: Tensor) -> Tensor:
        """Return the op that applies each (gradient, variable)."""
        dense = [pair for pair in pairs if pair[1].name not in self.state]
        updates = [
            x.update_blocks(partial(self.update_rows, table, rate, step), gradient)
            for gradient, table in pairs
            if table.name in self.state
        ]
        return tf.group(self.optimizer.apply_gradients(dense), *updates)

    def update_rows(
        self, table: Tensor, rate: Tensor, step: Tensor, x: Batch, gradient: Tensor
    ) -> Tensor:
        """Return the op that updates the rows `x.feature_indices`, which `gradient` is for."""
        variables, indices = self.state[table.name], x.feature_indices
        state = [x.gather_rows(variable) for variable in variables]
        if self.name == "gd":
            delta = -rate * gradient
        elif self.name == "Adagrad":
            state = [state[0] + gradient**2]
            delta = -rate * (gradient * tf.rsqrt(state[0]))
        elif self.name == "Ftrl":
            square, weights = state[0] + gradient**2, x.gather_rows(table)
            linear = state[1] + gradient - (tf.sqrt(square) - tf.sqrt(state[0])) / rate * weights
            state, delta = [square, linear], -rate * linear / tf.sqrt(square) - weights
        else:
            state = [0.9 * state[0] + 0.1 * gradient, 0.999 * state[1] + 0.001 * gradient**2]
            step_count = tf.cast(step + 1, tf.float32)
            correction = tf.sqrt(1 - 0.999**step_count) / (1 - 0.9**step_count)
            delta = -rate * (correction * state[0] / (tf.sqrt(state[1]) + 1e-8))
        # Raw ops, because `tf.scatter_update` also reads the whole table back.
        add, replace = tf.raw_ops.ResourceScatterAdd, tf.raw_ops.ResourceScatterUpdate
        updates = [add(resource=table.handle, indices=indices, updates=delta)]
        for variable, rows in zip(variables, state, strict=True):
            updates.append(replace(resource=variable.handle, indices=indices, updates=rows))
        return tf.group(updates)

    def build_ftrl_initializer(self, fm: FM) -> Tensor:
        """Return the op that, at step 0, sets Ftrl's linear accumulators to match the weights.

        Ftrl sets a weight to −rate·linear/√square, so TensorFlow's zeros would discard it.
        """
        variables = [x for x in (*fm.weights, *fm.added_variables) if x.trainable]
        dense = [x for x in variables if x.name not in self.state]
        self.optimizer.apply_gradients((tf.zeros_like(x), x) for x in dense)  # creates the state
        pairs = [(x, self.optimizer.get_slot(x, "linear")) for x in dense]
        pairs += [(x, self.state[x.name][1]) for x in variables if x.name in self.state]
        factor = -math.sqrt(OPTIMIZER_STATE["Ftrl"]["square"]) / fm.learning_rate

        def assign_accumulators() -> Tensor:
            return tf.group([linear.assign(factor * x, read_value=False) for x, linear in pairs])

        return tf.group(tf.cond(tf.equal(fm.global_step, 0), assign_accumulators, tf.no_op))
