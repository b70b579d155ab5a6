"""The inputs of a training run: its configuration, and its validated libsvm datasets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from fmchurn import datasets
from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.data.labels import LabelConfig, LabelMapping, Labels, format_number
from fmchurn.exceptions import DataError, InputError, LabelError, ParameterError, format_count
from fmchurn.io.files import TABLE_SUFFIXES, InputFile, exclude_test_files, resolve_input_files
from fmchurn.io.libsvm import make_index_validator, read_libsvm
from fmchurn.model.metrics import compute_auc
from fmchurn.preprocessing import feature_index
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.preprocessing.targets import fit_label_mapping
from fmchurn.settings import Settings
from fmchurn.training.cluster import Cluster

MAX_FEATURE_COUNT = 2**31  # feature indices are int32

type MessageHandler = Callable[[str], None]  # shows a line, whose parameters are in backticks


@dataclass(frozen=True)
class TrainingConfig:
    """The parameters of a run. `python train.py --help` describes each of them."""

    parameters: Mapping[str, Any]  # the input of `from_mapping`, which flags.json records
    settings: Settings  # its `feature_size` is a placeholder until the data has been read
    feature_size: int
    architecture: str
    epoches: int
    batch_size: int
    train_file: str | None
    test_file: str | None
    featindex: str | None
    positive_label: list[str]
    shuffle: bool
    warm_start: str | None
    early_stopping: int
    log_every: int
    eval_every: int | None
    summary_every: int
    checkpoint_every: int
    resume: bool
    replicas: int
    distributed: bool
    sync_every: int
    peer_timeout: float
    report: bool
    record_trace: str | None
    check_trace: str | None
    log_dir: str
    export_dir: str

    @classmethod
    def from_mapping(cls, parameters: Mapping[str, Any]) -> Self:
        """Return the configuration of `parameters`, which also holds the arguments of `FM`."""
        settings = Settings.from_mapping({**parameters, "feature_size": 1})
        values = {**parameters, "parameters": parameters, "settings": settings}
        return cls(**{field.name: values[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class Inputs:
    """The datasets of one worker."""

    train: Dataset  # this worker's shard
    test: Dataset | None  # only the chief has it
    feature_count: int
    source: str
    encoder: Encoder | None = None
    is_demo: bool = False
    best_auc: float | None = None  # of the true probabilities, which only the demo data has


@dataclass(frozen=True)
class DatasetReader:
    """Reads labeled libsvm files, and validates each row against the fields below."""

    feature_count: int = 0  # 0 for no limit
    encoder: Encoder | None = None  # of a feature index
    temporary_directory: Path | None = None  # for rows that exceed memory
    dtype: type = np.float32

    def read(
        self,
        files: Sequence[InputFile],
        labels: LabelMapping | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> Dataset:
        """Return shard (index, count) of the rows of `files`. One of several may be empty."""
        hint = "check `featindex`" if self.encoder else "raise `feature_size`, or set it to 0"
        validate_indices = make_index_validator(self.feature_count or MAX_FEATURE_COUNT, hint)

        def validate_rows(rows: SparseBatch) -> None:
            validate_indices(rows)
            if self.encoder:
                feature_index.require_one_hot_fields(self.encoder, rows)
            if labels and rows.labels is not None:
                labels.encode_numeric_labels(rows.labels)

        if table := next((file for file in files if file.suffix in TABLE_SUFFIXES), None):
            raise DataError(f"{table} is a table; use libsvm_transform.py on it, or `fmchurn fit`")
        batches = read_libsvm(files, validate_rows, dtype=self.dtype, shard=shard)
        dataset = Dataset(batches, self.temporary_directory)
        if not dataset.row_count and shard[1] == 1:
            raise DataError(f"{files[0]} has no rows; check that it is the right file")
        dataset.labels = labels
        return dataset

    def fit_labels(
        self, files: Sequence[InputFile], counts: Mapping[str, int], config: LabelConfig | None
    ) -> LabelMapping | None:
        """Return the classes, given each label's row count in `files`; None for regression."""
        try:
            return fit_label_mapping(counts, config) if config else None
        except LabelError as error:
            label_error = error
        except InputError as error:
            raise error.add_context(files[0]) from None

        def reject_label(rows: SparseBatch) -> None:
            if label_error.label in map(format_number, np.unique(np.asarray(rows.labels))):
                raise label_error

        for _ in read_libsvm(files, reject_label, dtype=self.dtype):  # adds the line number
            pass
        raise label_error


def format_source_name(files: Sequence[InputFile]) -> str:
    """Return a name for `files`, such as `a.svm and 2 other files`."""
    suffix = f" and {format_count(len(files) - 1, 'other file')}" if files[1:] else ""
    return Path(files[0].name).name + suffix


def read_inputs(
    config: TrainingConfig,
    label_config: LabelConfig | None,
    cluster: Cluster,
    temporary_directory: Path | None,
    show_message: MessageHandler,
) -> Inputs:
    """Return this worker's validated data, or the demo data if there is no training file."""
    train_file, test_file = select_files(config.train_file, config.test_file)
    shard = cluster.index, cluster.size
    if train_file is None:
        if config.featindex or config.positive_label or config.settings.num_classes > 2:
            raise DataError("there is no churn_train.svm for these parameters; pass `train_file`")
        inputs = load_demo_inputs(config.feature_size, label_config, shard)
        show_message("Training on synthetic demo data, as this directory has no churn_train.svm.")
        return inputs
    for name, value in {"report": config.report, "early_stopping": config.early_stopping}.items():
        if value and not test_file and cluster.is_chief:
            raise ParameterError(name, value, f"`{name}` needs test data; pass `test_file`")

    encoder = _read_encoder(config.featindex, config.feature_size) if config.featindex else None
    feature_count = encoder.feature_count if encoder else config.feature_size
    reader = DatasetReader(feature_count, encoder, temporary_directory)
    files = resolve_input_files(train_file)
    test_files = resolve_input_files(test_file) if test_file and cluster.is_chief else []
    files = _exclude_test_files(files, test_files, cluster, show_message)
    train = reader.read(files, shard=shard)
    if 0 in (row_counts := cluster.gather(train.row_count)):
        raise DataError(f"{files[0]} has no rows for worker {row_counts.index(0)}; check the file")
    if encoder and feature_index.is_one_based(encoder, train.find_used_features(feature_count)):
        raise DataError(
            f"{files[0]}: the rows do not have one feature of each field of {config.featindex}, "
            f"as every index is 1 too high; {feature_index.MISMATCH_HINT}"
        )
    counts: Counter[str] = sum(map(Counter, cluster.gather(dict(train.label_counts))), Counter())
    train.labels = reader.fit_labels(files, counts, label_config)
    test = reader.read(test_files, train.labels) if test_files else None
    local_count = max(train.feature_count, test.feature_count if test else 0)
    feature_count = feature_count or max(cluster.gather(local_count))
    return Inputs(train, test, feature_count, format_source_name(files), encoder)


def load_demo_inputs(
    feature_size: int, label_config: LabelConfig | None, shard: tuple[int, int] = (0, 1)
) -> Inputs:
    """Return the demo data. Shard (i, n) has training rows i::n, and shard 0 the test rows too."""
    encoder, (start, stride) = datasets.build_demo_index(), shard
    if 0 < feature_size < encoder.feature_count:
        message = f"the demo data has {encoder.feature_count} features; raise `feature_size`"
        raise ParameterError("feature_size", feature_size, message)
    train_blocks, test_blocks = map(list, datasets.generate_demo_split().values())
    train_blocks = [datasets.Shoppers(*(a[start::stride] for a in block)) for block in train_blocks]
    train, test = (Dataset(map(datasets.encode_shoppers, b)) for b in (train_blocks, test_blocks))
    best_auc, source = None, "synthetic demo data"
    if label_config:
        train.labels = test.labels = Labels(["1"], ["0"])
        probabilities = np.concatenate([block.probabilities for block in test_blocks])
        best_auc = compute_auc(test.get_targets(), probabilities)
    feature_count = feature_size or encoder.feature_count
    return Inputs(train, None if start else test, feature_count, source, encoder, True, best_auc)


def select_files(train_file: str | None, test_file: str | None) -> tuple[str | None, str | None]:
    """Return the given files, or else the article's files that the working directory has."""
    if train_file is not None:
        return train_file, test_file
    if Path("churn_train.svm").exists():
        default_test_file = "churn_test.svm" if Path("churn_test.svm").exists() else None
        return "churn_train.svm", test_file or default_test_file
    if Path("churn_train.csv").exists():
        hint = "run `python libsvm_transform.py` (or `fmchurn transform`) first"
        raise DataError(f"churn_train.csv has no churn_train.svm; {hint}")
    for name in (test_file, "churn_test.svm", "churn_test.csv"):
        if name and (name == test_file or Path(name).exists()):
            raise DataError(f"{name} has no churn_train.svm to go with it; pass `train_file`")
    return None, None


def _read_encoder(path: str, feature_size: int) -> Encoder:
    encoder = feature_index.read_feature_index(Path(path))
    if feature_size not in (0, count := encoder.feature_count):
        message = f"{path} has {count} features, but `feature_size={feature_size}`; make them equal"
        raise ParameterError("feature_size", feature_size, message)
    return encoder


def _exclude_test_files(
    files: list[InputFile], test_files: list[InputFile], cluster: Cluster, show: MessageHandler
) -> list[InputFile]:
    """Return `files` without the chief's `test_files`, unless that would leave none."""
    kept = exclude_test_files(files, test_files)
    if not kept:
        show("warning: `test_file` is the training data, so the test metrics are training metrics")
    excluded = [file for file in files if kept and file not in kept]
    for file in excluded:
        show(f"{file} is test data, so it is excluded from training")
    excluded_names = cluster.gather([file.name for file in excluded])[0]
    return [file for file in files if file.name not in excluded_names]
