"""Selecting the version to serve, and replacing it with a newer one that is compatible."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fmchurn.data.labels import Labels
from fmchurn.data.values import normalize_text
from fmchurn.exceptions import InputError, ModelError, ParameterError, format_names
from fmchurn.io.table import normalize_name
from fmchurn.model.model import Model
from fmchurn.model.versions import DEMO_DEFECT, find_defect, load_complete_version, select_version
from fmchurn.serving.servable import Servable, get_version
from fmchurn.utils.filesystem import list_numbered_directories, open_atomic

CONTRACT_FILE_NAME = ".served.json"  # beside the version directories
POLL_SECONDS = 0.5  # between scans of the version directories

logger = logging.getLogger("fmchurn")


class OutputContract(NamedTuple):
    """What a model's scores mean to its clients. It is stored, so that it survives a restart."""

    label_column: str | None
    is_regression: bool
    classes: list[str]  # empty unless there are more than two
    binary_labels: Labels | None

    @classmethod
    def from_model(cls, model: Model) -> OutputContract:
        """Return the model's contract, with the labels as they were before any transform."""
        encoder, labels = model.encoder, model.labels if isinstance(model.labels, Labels) else None
        original = encoder.transform_labels if encoder else None  # it wrote these as 1 and 0
        if original and labels and labels.positive != ["1"]:
            original = Labels(original.negative or [], original.positive)
        is_regression = model.settings.loss_fuc == "Squared_error"
        label_column = encoder.label if encoder else None
        return cls(label_column, is_regression, model.classes, original or labels)

    def find_difference(self, model: Model) -> str | None:
        """Return how the scores of `model` differ in meaning from this contract, or None."""
        candidate, prefix = self.from_model(model), "it has other outputs:"
        if candidate.classes != self.classes:
            return f"{prefix} its classes differ"
        names = [candidate.label_column, self.label_column]
        if all(names) and len({normalize_text(str(name)) for name in names}) > 1:
            return f"{prefix} it predicts {names[0]!r}, not {names[1]!r}"
        if candidate.is_regression != self.is_regression:
            output = "a number" if candidate.is_regression else "a probability, not a number"
            return f"{prefix} it predicts {output}"
        new, old = candidate.binary_labels, self.binary_labels
        if new and old and not (_has_positives_of(new, old) and _has_positives_of(old, new)):
            actual, expected = format_names(new.positive), format_names(old.positive)
            return f"{prefix} its positive label is {actual}, not {expected}"
        return None


def read_contract(base: Path) -> OutputContract | None:
    """Return the contract of the version that was last served from `base`, if it is stored."""
    if not (path := base / CONTRACT_FILE_NAME).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        labels = stored["positive"] and Labels(stored["positive"], stored["negative"])
        return OutputContract(stored["label"], stored["is_regression"], stored["classes"], labels)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path} is damaged ({error}); pass `accept_version`") from None


def write_contract(base: Path, contract: OutputContract) -> None:
    """Store `contract` in `base`, atomically."""
    label_column, is_regression, classes, labels = contract
    stored = {"label": label_column, "is_regression": is_regression, "classes": classes}
    binary = {"positive": labels and labels.positive, "negative": labels and labels.negative}
    with open_atomic(base / CONTRACT_FILE_NAME) as file:
        file.write(json.dumps(stored | binary).encode())


def find_incompatibility(
    current: Model, candidate: Model, is_rollback: bool, has_feature_clients: bool
) -> str | None:
    """Return why the clients of `current` cannot be switched to `candidate`, or None.

    A rollback is requested by deleting `current`, so it may have more fields or a weak test loss.
    """
    if candidate.training.is_demo and not current.training.is_demo:
        return DEMO_DEFECT
    if difference := OutputContract.from_model(current).find_difference(candidate):
        return difference
    if difference := _compare_inputs(current, candidate, is_rollback, has_feature_clients):
        return f"it has other inputs: {difference}"
    return None if is_rollback or not candidate.base_rate_deficit else find_defect(candidate)


def _has_positives_of(first: Labels, second: Labels) -> bool:
    return bool((first.encode_labels(second.positive, strict=False) == 1).all())


def _compare_inputs(
    current: Model, candidate: Model, is_rollback: bool, has_feature_clients: bool
) -> str | None:
    if old := current.encoder:
        new, known_names = candidate.encoder, set(map(normalize_name, old.input_names))
        if not new or not (is_rollback or known_names >= {*map(normalize_name, new.input_names)}):
            return "its fields differ"
        if old.is_fitted and not has_feature_clients:
            return None  # every fit renumbers the features, which does not affect records
        if old.get_feature_layout() != new.get_feature_layout():
            hint = (
                ", and a client has sent feature indices (input_x, or the signature sparse). "
                "A refitted model is accepted only while clients send records alone"
            )
            return "its feature layout differs" + (hint if old.is_fitted else "")
    actual, expected = candidate.settings.feature_size, current.settings.feature_size
    return None if actual == expected else f"{actual} features, not {expected}"


class VersionManager:
    """Holds the `current` servable of `base`, which is a version directory or their parent."""

    def __init__(self, base: Path) -> None:
        self._base, self._is_single_version = base, not list_numbered_directories(base)
        self.ended: dict[int, str] = {}  # version -> why it was rejected, or "" if it was replaced

    def start(self, accepted_version: int | None = None) -> None:
        """Serve the initial version. `accepted_version` overrides the stored contract."""
        self._snapshots = {path: _take_snapshot(path) for path in self._list_directories()}
        if self._is_single_version:
            servable = Servable(load_complete_version(self._base))
        else:
            servable = Servable(self._select_initial(list(self._snapshots), accepted_version))
        servable.start()
        self._set_current(servable)

    async def poll(self) -> None:
        """Scan the directories once, and switch to a new version if one is acceptable."""
        try:
            new = await asyncio.to_thread(self._load_replacement)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # expected while a version is deleted
                logger.warning("cannot scan for versions: %s", error)
            return
        if new:
            old = self.current
            self.ended.setdefault(old.version, "")
            new.has_feature_clients = old.has_feature_clients
            self._set_current(new)
            await asyncio.to_thread(old.close, wait=True)

    def _select_initial(self, directories: list[Path], accepted_version: int | None) -> Model:
        """Return the highest version whose scores mean what they did before this start."""
        contract: OutputContract | None
        if accepted := _find_accepted(directories, accepted_version):
            directories = directories[directories.index(accepted) :]
            contract = OutputContract.from_model(load_complete_version(accepted))
        else:
            contract = read_contract(self._base) or _find_first_contract(directories)
        if model := self._select(directories, lambda m: contract and contract.find_difference(m)):
            return model
        reason = self.ended[get_version(directories[-1])]
        raise ModelError(f"no version in {self._base} can be served; {directories[-1]}: {reason}")

    def _load_replacement(self) -> Servable | None:
        """A rejected directory is retried when it changes, as it may have been partly copied."""
        is_deleted, current, previous = self._is_current_deleted(), self.current, self._snapshots
        min_version = 0 if is_deleted else current.version + 1
        paths = [path for path in self._list_directories() if get_version(path) >= min_version]
        self._snapshots = {path: _take_snapshot(path) for path in paths}
        changed = [path for path in paths if self._snapshots[path] != previous.get(path)]

        def check_model(model: Model) -> str | None:
            assert model.directory
            is_rollback = get_version(model.directory) < current.version
            has_feature_clients = current.has_feature_clients
            return find_incompatibility(current.model, model, is_rollback, has_feature_clients)

        if not (model := self._select(changed, check_model)):
            return None
        servable = Servable(model)
        try:
            servable.start()
        except Exception as error:
            servable.close(wait=False)
            self._reject(servable.directory, str(error))
            return None
        return servable

    def _select(self, directories: list[Path], check_model: Callable) -> Model | None:
        """Return the best version for which `check_model` returns no incompatibility."""

        def load_compatible(directory: Path) -> Model:
            if reason := check_model(model := load_complete_version(directory)):
                override = f"`accept_version={get_version(directory)}`"
                raise ModelError(f"{reason}. To serve it, restart with {override}")
            return model

        model, skipped = select_version(directories, load_compatible)
        for directory, reason in skipped.items():
            self._reject(directory, reason)
        return model

    def _set_current(self, servable: Servable) -> None:
        self.current, model, version = servable, servable.model, servable.version
        self._current_snapshot = self._snapshots[servable.directory]
        self._snapshots = {p: s for p, s in self._snapshots.items() if get_version(p) > version}
        self.ended.pop(version, None)
        logger.info("serving %s", model.describe())
        for warning in model.warnings:
            logger.warning("warning: %s", warning)
        if not (self._is_single_version or model.training.is_demo):
            try:
                write_contract(self._base, OutputContract.from_model(model))
            except (InputError, OSError) as error:
                logger.info("a restart will compare versions with the lowest one: %s", error)

    def _list_directories(self) -> list[Path]:
        return [self._base] if self._is_single_version else list_numbered_directories(self._base)

    def _is_current_deleted(self) -> bool:
        """Return whether the current version's directory is gone, or holds another model."""
        snapshot = _take_snapshot(self.current.directory)
        if snapshot != self._current_snapshot and self.current.is_still_stored():
            self._current_snapshot = snapshot
        return snapshot != self._current_snapshot

    def _reject(self, directory: Path, reason: str) -> None:
        logger.warning("not serving %s: %s", directory, reason)
        self.ended[get_version(directory)] = reason


def _find_accepted(directories: list[Path], version: int | None) -> Path | None:
    """Return the directory of `version`. One below all the others is ignored: it may have been
    deleted while `accept_version` stayed in a start script."""
    if version is None or version < get_version(directories[0]):
        return None
    for directory in directories:
        if get_version(directory) == version:
            return directory
    message = f"`accept_version`: {directories[0].parent} has no version {version}"
    raise ParameterError("accept_version", version, message)


def _find_first_contract(directories: list[Path]) -> OutputContract | None:
    """Return the contract that a server would hold had it never stopped: that of the lowest
    version that is not of demo data."""
    for directory in directories:
        with suppress(Exception):  # `select_version` reports a damaged version
            if not (model := load_complete_version(directory)).training.is_demo:
                return OutputContract.from_model(model)
    return None


def _take_snapshot(directory: Path) -> list[tuple]:
    """Return a value that changes whenever a file in `directory` does."""
    files = ((path, path.stat()) for path in directory.rglob("*") if path.is_file())
    return sorted((path, stat.st_ino, stat.st_size, stat.st_ctime_ns) for path, stat in files)
