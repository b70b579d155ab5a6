"""A trained `FM`'s own equation as ops, which evaluate it and are copied into its export.

A subclass or an edit of fm_graph.py may compute anything, so nothing here assumes its formula.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fm_graph import FM, Batch, Tensor, list_ancestors, tf
from fmchurn.exceptions import ModelError

SCOPE, BIAS_NAME = "equation", "fm_layers/fm_bias"
INPUT_NAMES = [f"{SCOPE}/{name}:0" for name in ("ids", "values", "step")]
OUTPUT_NAMES = [f"{SCOPE}/{name}:0" for name in ("raw_scores", "predictions")]
# The methods that may create variables, and the name scope in which `FM.build` first calls each.
METHOD_SCOPES = {"forward": "fm_layers", "compute_predictions": "predict", "compute_loss": "loss"}
# Ops whose value changes with the batch or the step.
VARYING_OPS = {"Placeholder", "PlaceholderWithDefault", "ReadVariableOp", "ResourceGather"}


@dataclass(frozen=True)
class Equation:
    """The ops from `INPUT_NAMES` and the variables to `OUTPUT_NAMES`, apart from their graph."""

    graph_def: Any
    step: int = 0  # the value of `global_step`, which a subclass may read

    def import_ops(
        self, ids: Tensor, values: Tensor, variables: Mapping[str, Tensor]
    ) -> list[Tensor]:
        """Return the raw scores and the predictions, computed from `variables`."""
        inputs = [ids, tf.cast(values, tf.float32), tf.constant(self.step)]
        input_map = dict(zip(INPUT_NAMES, inputs, strict=True))
        input_map |= {f"{name}:0": variable.handle for name, variable in variables.items()}
        names = {f"{node.name}:0" for node in self.graph_def.node}
        input_map = {name: tensor for name, tensor in input_map.items() if name in names}
        return tf.import_graph_def(self.graph_def, input_map, OUTPUT_NAMES)


def build_equation(fm: FM) -> Equation:
    """Add the equation's ops to the default graph, which is that of `fm`, and return a copy."""
    with tf.name_scope(f"{SCOPE}/"):
        ids = tf.placeholder(tf.int64, [None, None], "ids")
        values = tf.placeholder(tf.float32, [None, None], "values")
        bound = bind_model(fm, False, tf.identity(fm.global_step, "step"))
        x = EntryBatch(fm, ids, values)
        weights = bound.read_weights(x if fm.is_row_wise else Batch(fm))  # as in training
        scores = bound.forward(x, weights)
        scores = tf.identity(scores, "raw_scores")
        predictions = tf.identity(bound.compute_predictions(scores), "predictions")
    require_self_contained(fm, predictions, SCOPE)
    _require_trained_variables(fm)
    nodes = map(_copy_node, list_ancestors([predictions, scores]))
    graph_def = tf.GraphDef(node=nodes, versions=ids.graph.graph_def_versions)
    if any(value.HasField("func") for node in graph_def.node for value in node.attr.values()):
        graph_def.library.CopyFrom(ids.graph.as_graph_def().library)  # such as `tf.cond`'s branches
    return Equation(graph_def)


def require_self_contained(fm: FM, output: Tensor, scope: str) -> None:
    """Raise if `output` needs a varying tensor from outside `scope`, or changes a variable."""
    for op in list_ancestors([output]):
        if op.type in VARYING_OPS and not op.name.startswith(f"{scope}/"):
            raise ModelError(
                f"a method of {type(fm).__name__} depends on {op.name} through a tensor that was "
                "computed outside it; use only its arguments and variables, as in x.dot(variable)"
            )
        if op.type.startswith("Assign"):
            message = f"{type(fm).__name__} assigns to {op.inputs[0].op.name} when it scores"
            raise ModelError(f"{message}; assign only under tf.cond(self.is_training, ...)")


def _require_trained_variables(fm: FM) -> None:
    """Raise if a subclass has a variable or a loss that `fm.train_step` does not know."""
    names = {op.name for op in list_ancestors(fm.train_step.outputs)}
    for tensor in [*tf.trainable_variables(), fm.loss]:
        if tensor.op.name not in names:
            raise ModelError(
                f"{type(fm).__name__} has {tensor.op.name}, which would have no effect on "
                "training; use it in forward or compute_loss, not after super().build()"
            )


def _copy_node(op: Any) -> Any:
    """Return the definition of `op`. A `tf.cond` on a constant becomes a call of that branch."""
    node = copy.copy(op.node_def)
    node.attr.pop("_class", None)  # colocation with variables that the export replaces
    if op.type.endswith("If") and (condition := tf.get_static_value(op.inputs[0])) is not None:
        attributes = {key: node.attr[key] for key in ("Tin", "Tout")}
        attributes["f"] = node.attr["then_branch" if condition else "else_branch"]
        inputs = node.input[1:]
        return tf.NodeDef(name=op.name, op="StatefulPartitionedCall", input=inputs, attr=attributes)
    return node


def bind_model(fm: FM, is_training: bool, step: Tensor) -> FM:
    """Return a copy of `fm` whose methods see these values, and reuse the variables that they
    created when `FM.build` called them."""
    bound = copy.copy(fm)
    bound.is_training, bound.global_step = tf.constant(is_training), step
    for name, scope in METHOD_SCOPES.items():
        created = [x for x in tf.global_variables(f"{scope}/") if x.op.name != BIAS_NAME]
        setattr(bound, name, _reuse_variables(getattr(bound, name), created))
    return bound


def _reuse_variables(method: Callable[..., Tensor], created: list[Tensor]) -> Callable[..., Tensor]:
    """Wrap `method`. `get_variable` finds its variable by name, and `tf.Variable` also by order."""

    def call_method(*arguments: Any, **keywords: Any) -> Tensor:
        remaining = list(created)

        def get_next_variable(_: Any, **options: Any) -> Tensor:
            name = options.get("name") or "Variable"
            for index, variable in enumerate(remaining):
                if re.search(rf"/{re.escape(name)}(_\d+)?$", variable.op.name):
                    return remaining.pop(index)
            message = f"{method.__qualname__} creates {name} again in each call"
            raise ModelError(f"{message}; create it in build, before super().build()")

        reuse = tf.variable_scope(
            tf.get_variable_scope(), reuse=tf.AUTO_REUSE, auxiliary_name_scope=False
        )
        with reuse, tf.variable_creator_scope(get_next_variable):
            return method(*arguments, **keywords)

    return call_method


class EntryBatch(Batch):
    """Feature indices and values, both [B, L]. Its weight tables have a row for each entry."""

    def __init__(
        self, fm: FM, ids: Tensor, values: Tensor, offset: np.ndarray | None = None
    ) -> None:
        # Gather rejects the index n, whereas some runtimes count a negative index from the end.
        ids = tf.where_v2(ids < 0, tf.constant(fm.feature_size, tf.int64), ids)
        x = tf.reshape(values, tf.shape(ids))
        if offset is not None:  # the M features that have one move to M new entries in every row
            x, features = tf.cast(x, tf.float64), np.flatnonzero(offset)
            matches = tf.cast(tf.equal(ids[:, :, None], features), tf.float64)  # [B, L, M]
            shifted = tf.reduce_sum(matches * x[:, :, None], 1) - offset[features]
            others = x * (1 - tf.reduce_sum(matches, 2))
            ids = tf.concat([ids, tf.zeros_like(shifted, tf.int64) + features], 1)
            x = tf.concat([others, shifted], 1)
        self.fm, self._x, self.feature_indices = fm, x, tf.reshape(ids, [-1])

    def dot(self, table: Tensor, power: int = 1) -> Tensor:
        shape = [*tf.unstack(tf.shape(self._x)), *table.shape.as_list()[1:]]
        return tf.reduce_sum(tf.reshape(self._compute_terms(table, power), shape), 1)

    def dot_fields(self, table: Tensor) -> Tensor:
        field_count, row_count = self.fm.field_count, tf.shape(self._x)[0]
        fields = tf.reshape(self.get_fields(), tf.shape(self._x))
        segments = tf.reshape(fields + field_count * tf.range(row_count)[:, None], [-1])
        sums = tf.unsorted_segment_sum(
            self._compute_terms(table), segments, row_count * field_count
        )
        return tf.reshape(sums, [row_count, field_count, *table.shape.as_list()[1:]])

    def _compute_terms(self, table: Tensor, power: int = 1) -> Tensor:
        x = tf.reshape(tf.cast(self._x, table.dtype), [-1] + [1] * (table.shape.rank - 1))
        return (x**power if power > 1 else x) * self.gather_rows(table)
