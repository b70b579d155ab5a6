"""Preparing a run before its graph is built: data, initial weights, batches and step schedule."""

import math
import os
import shutil
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fm_graph import FM
from fmchurn.data.dataset import NO_FIELD, find_feature_fields
from fmchurn.exceptions import ParameterError
from fmchurn.model.shapley import MAX_EXPLAINED_FEATURES, TrainingMeans
from fmchurn.model.tasks import get_task
from fmchurn.settings import Settings, require_model_memory
from fmchurn.training.batching import Batches, build_batches
from fmchurn.training.cluster import Cluster
from fmchurn.training.inputs import Inputs, MessageHandler, TrainingConfig, read_inputs
from fmchurn.training.layout import add_field_columns, choose_layout
from fmchurn.training.warm_start import WarmStart, load_warm_start, validate_warm_shapes
from fmchurn.utils.filesystem import find_writable_parent
from fmchurn.utils.resources import require_memory
from fmchurn.utils.tf_runtime import import_in_background

DEFAULT_EVAL_INTERVAL = 1000  # in steps; also the maximum of early stopping's default, one epoch
MIN_EVAL_INTERVAL = 10  # its minimum, so that Adam's initial oscillation does not stop the run
MAX_STEP_COUNT = 2**31 - 100  # step numbers are int32, and a chunk may extend past the last one
MIN_FREE_BYTES = 1 << 30  # with less under `log_dir`, temporary files may go under `export_dir`
FIELD_ARRAY_COUNT = 4  # a step's float32 arrays of the shape of `x.dot_fields(v)`
MAX_DENSE_FEATURES = 1024  # with more, `FM.input_x` is a sparse placeholder
# The stored keys of `Settings` in a fingerprint. They are the argument names of `FM`.
SETTING_KEYS = (
    "feature_size", "fm_v_size", "loss_fuc", "train_optimizer", "learning_rate", "reg_type",
    "reg_param_w", "reg_param_v", "decaylearning_rate", "num_classes", "sparse", "seed",
    "initializer",
)  # fmt: skip
# The other stored keys, each with the value that a checkpoint without that key implies.
LOOP_KEY_DEFAULTS = {
    "epoches": 100, "batch_size": 2048, "shuffle": True, "positive_label": [], "warm_start": None,
    "early_stopping": 0, "replicas": 1, "architecture": "fm",
}  # fmt: skip


@dataclass(frozen=True)
class DatasetStatistics:
    """Statistics of the training rows of all workers."""

    row_count: int
    checksums: list[int]  # one per worker
    test_checksum: int | None  # of the chief's test rows
    base_rate: np.ndarray
    used_features: np.ndarray  # [feature_size] mask
    means: TrainingMeans | None  # for feature attributions, if the model supports them
    libffm_fields: np.ndarray | None  # [feature_size], if the rows are libffm


@dataclass(frozen=True)
class TrainingJob:
    """Everything that the training loop needs, except the graph and the session."""

    config: TrainingConfig
    show_message: MessageHandler
    settings: Settings
    cluster: Cluster
    inputs: Inputs
    statistics: DatasetStatistics
    warm_start: WarmStart | None
    feature_fields: np.ndarray | None  # [feature_size]: field indices, if the fields are known
    batches: list[Batches]  # one per local replica
    last_step: int
    eval_every: int

    @property
    def replica_count(self) -> int:
        """The number of replicas on all workers together."""
        return self.cluster.size * self.config.replicas

    @property
    def arguments(self) -> dict[str, Any]:
        """`FM`'s arguments. N replicas use N batches a step, so the rate decays N times as fast."""
        decay = self.settings.decaylearning_rate**self.replica_count
        return asdict(self.settings) | {
            "decaylearning_rate": decay or 1e-300,  # after underflow
            "sparse": self.settings.feature_size > MAX_DENSE_FEATURES,
            "feature_fields": self.feature_fields,
        }

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The parameters and checksums that determine the weights, under their stored keys."""
        values = {key: getattr(self.settings, key) for key in SETTING_KEYS}
        values |= {key: getattr(self.config, key) for key in LOOP_KEY_DEFAULTS}
        if self.replica_count > 1:
            values["sync_every"] = self.config.sync_every
        if self.config.early_stopping:
            values["eval_every"] = self.eval_every
        if self.config.architecture != "fm":
            values["fields"] = (
                None if self.feature_fields is None else zlib.crc32(self.feature_fields)
            )
        statistics = self.statistics
        return values | {"data": statistics.checksums, "test_data": statistics.test_checksum}

    @property
    def fingerprint_defaults(self) -> dict[str, Any]:
        """The values of keys that an older checkpoint lacks. No `test_data` matches any data."""
        values = {key: getattr(Settings(feature_size=1), key) for key in SETTING_KEYS}
        return values | LOOP_KEY_DEFAULTS | {"test_data": self.statistics.test_checksum}

    @property
    def sync_intervals(self) -> list[int]:
        """Steps between averages. Early stopping saves what it evaluates, so it needs one too."""
        intervals = [self.config.sync_every, self.eval_every if self.config.early_stopping else 0]
        return intervals if self.replica_count > 1 else []

    def adapt_to_model(self, fm: FM) -> TrainingJob:
        """Return the job for `fm`, which may be a subclass. Raise if its shapes do not suit it."""
        config, layout = self.config, self.batches[0].layout
        if self.warm_start:
            validate_warm_shapes(self.warm_start, fm, str(config.warm_start))
        settings = replace(self.settings, fm_v_size=fm.factor_count)
        require_model_memory(settings, self.inputs.source, config.replicas)
        if not fm.uses_fields:
            return self
        shape = [layout.batch_size, fm.field_count, *fm.class_axis, fm.factor_count]
        subject = f"batches of {shape[0]:,} rows of {shape[1]:,} fields"
        byte_count = config.replicas * FIELD_ARRAY_COUNT * 4 * math.prod(shape)
        require_memory(byte_count, subject, "lower `batch_size`")
        layout = add_field_columns(layout, self.inputs.train, fm.feature_fields)
        return replace(self, batches=[replace(batches, layout=layout) for batches in self.batches])

    def is_sync_step(self, step: int) -> bool:
        """Return whether all replicas have the same state at the end of `step`."""
        is_averaged = any(is_due(step, interval) for interval in self.sync_intervals)
        return self.replica_count == 1 or is_averaged or step == self.last_step

    def is_evaluation_step(self, step: int) -> bool:
        """Return whether the test rows are evaluated at the end of `step`."""
        return bool(self.inputs.test) and (is_due(step, self.eval_every) or step == self.last_step)


def is_due(step: int, interval: int) -> bool:
    """Return whether `step` is a multiple of `interval`. An interval of 0 is never due."""
    return interval > 0 and step % interval == 0


def prepare_job(config: TrainingConfig, show_message: MessageHandler = print) -> TrainingJob:
    """Validate `config`, read its data and return the job. Every worker must call this."""
    settings, replicas = config.settings, config.replicas
    label_config = settings.get_label_config(config.positive_label, settings.num_classes)
    if config.early_stopping and config.eval_every == 0:
        message = "`early_stopping` needs evaluations; omit `eval_every=0`"
        raise ParameterError("eval_every", 0, message)
    cluster = Cluster(os.environ.get("TF_CONFIG", ""), config.peer_timeout)
    if cluster.is_evaluator:
        show_message("This is TF_CONFIG's evaluator. The chief evaluates, so it has nothing to do.")
        raise SystemExit
    if cluster.size > 1 and not config.distributed:
        message = (
            f"TF_CONFIG names {cluster.size} workers. Joining them opens a port on every interface "
            "that has no authentication and runs any graph that it is sent. On a private network, "
            "pass `distributed`; on one machine, unset TF_CONFIG and pass `replicas`"
        )
        raise ParameterError("distributed", False, message)
    temporary_directory = _select_temporary_directory(config) if cluster.is_chief else None
    import_in_background()

    inputs = read_inputs(config, label_config, cluster, temporary_directory, show_message)
    train = inputs.train
    warm = load_warm_start(config.warm_start, inputs) if config.warm_start else None
    inherited_count = len(warm.weights.w) if warm and not config.feature_size else 0
    settings = replace(settings, feature_size=max(inputs.feature_count, inherited_count))
    require_model_memory(settings, inputs.source, replicas)
    if train.row_count < replicas:
        message = f"{inputs.source} has too few rows for `replicas={replicas}`; use at most"
        raise ParameterError("replicas", replicas, f"{message} {train.row_count}")
    statistics = _aggregate_statistics(inputs, settings, cluster, warm)
    if cluster.is_chief:
        test_row_count = inputs.test.row_count if inputs.test else 0
        row_counts = f"{statistics.row_count:,} training rows, {test_row_count:,} test rows"
        show_message(f"{row_counts}, {settings.feature_size:,} features")

    schedule = _compute_schedule(config, statistics.row_count, cluster.size * replicas)
    layout = choose_layout(train, settings, min(config.batch_size, train.row_count // replicas))
    fields = _get_field_indices(inputs, statistics, settings.feature_size)
    batches = build_batches(train, layout, settings.seed if config.shuffle else None, replicas)
    return TrainingJob(
        config,
        show_message,
        settings,
        cluster,
        inputs,
        statistics,
        warm,
        fields,
        batches,
        *schedule,
    )


def _select_temporary_directory(config: TrainingConfig) -> Path:
    """Check that both output directories are writable, and return one for temporary files."""
    exports = find_writable_parent(Path(config.export_dir), "choose another `export_dir`")
    logs = find_writable_parent(Path(config.log_dir), "choose another `log_dir`", may_be_full=True)
    return max(logs, exports, key=lambda path: min(shutil.disk_usage(path).free, MIN_FREE_BYTES))


def _compute_schedule(config: TrainingConfig, row_count: int, replicas: int) -> tuple[int, int]:
    """Return the last step, and the steps between evaluations."""
    epoch_steps = max(row_count // (replicas * config.batch_size), 1)
    if (last_step := config.epoches * epoch_steps) >= MAX_STEP_COUNT:
        message = f"{last_step:,} steps are too many; lower `epoches`"
        raise ParameterError("epoches", config.epoches, message)
    per_epoch = min(max(epoch_steps, MIN_EVAL_INTERVAL), DEFAULT_EVAL_INTERVAL)
    default = per_epoch if config.early_stopping else DEFAULT_EVAL_INTERVAL
    return last_step, default if config.eval_every is None else config.eval_every


def _aggregate_statistics(
    data: Inputs, settings: Settings, cluster: Cluster, warm: WarmStart | None
) -> DatasetStatistics:
    train, size, task = data.train, settings.feature_size, get_task(settings)
    counts, checksums = zip(*cluster.gather((train.row_count, train.checksum)), strict=True)
    total = sum(counts)
    rates = [task.compute_base_rate(np.asarray(part.labels)) * len(part) / total for part in train]
    base_rate = np.sum(cluster.gather(np.sum(rates, axis=0).tolist()), axis=0)
    used = cluster.reduce_any(train.find_used_features(size))
    means, fields = None, _gather_libffm_fields(data, size, cluster)
    if fields is not None and warm and warm.libffm_fields is not None:
        inherited = fields[: len(warm.libffm_fields)]  # a view: these features have weights too
        np.copyto(inherited, warm.libffm_fields[:size], where=inherited == NO_FIELD)
    if data.encoder or fields is not None or size <= MAX_EXPLAINED_FEATURES:
        weighted_means = train.row_count / total * train.compute_feature_means(size)
        means = TrainingMeans(cluster.sum(weighted_means))
    test_checksum = cluster.gather(data.test.checksum if data.test else None)[0]
    return DatasetStatistics(total, list(checksums), test_checksum, base_rate, used, means, fields)


def _get_field_indices(data: Inputs, statistics: DatasetStatistics, size: int) -> np.ndarray | None:
    """Return each feature's field, counted from 0. A feature of no field has no weights, so 0."""
    if data.encoder:
        return np.pad(data.encoder.feature_fields, (0, size - data.encoder.feature_count))
    if (fields := statistics.libffm_fields) is None:
        return None
    return np.unique(fields[fields != NO_FIELD]).searchsorted(fields)


def _gather_libffm_fields(data: Inputs, feature_count: int, cluster: Cluster) -> np.ndarray | None:
    """Return each feature's field, from the first worker that has it; None unless it is libffm."""
    if data.encoder or not any(cluster.gather(data.train.has_fields)):
        return None
    local_fields = find_feature_fields(data.train, feature_count, data.source)
    fields = np.full(feature_count, NO_FIELD, np.int32)
    for worker in range(cluster.size):
        worker_fields = cluster.sum(local_fields * (worker == cluster.index))
        fields = np.where(fields == NO_FIELD, worker_fields, fields)
    return fields
