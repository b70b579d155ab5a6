"""Selecting one of the numbered versions in a directory, for every command and for `load`."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from fmchurn.exceptions import ModelError
from fmchurn.model.model import Model, load_version
from fmchurn.model.serialization import verify_checksums
from fmchurn.utils.filesystem import expand_local_path, list_numbered_directories

DEMO_DEFECT = "it was trained on demo data"


def load(path: str | Path) -> Model:
    """Return the model in a version directory, or the one that `select_version` chooses in their
    parent. Each higher version that is skipped gives a warning."""
    model, notes = load_with_notes(path)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return model


def load_with_notes(path: str | Path) -> tuple[Model, list[str]]:
    """Return the model as `load` does, and a line for each higher version that was skipped."""
    directories = list_versions(Path(expand_local_path(path)))
    if len(directories) == 1:
        return load_version(directories[0]), []
    model, skipped = select_version(directories)
    if model is None:
        raise ModelError(skipped[directories[-1]])
    return model, [f"skipped {directory}: {reason}" for directory, reason in skipped.items()]


def list_versions(base: Path) -> list[Path]:
    """Return the version directories in `base`, lowest first; or `[base]` if it is one itself."""
    return [base] if (base / "model.json").exists() else list_numbered_directories(base) or [base]


def load_complete_version(directory: Path) -> Model:
    """Return the model in `directory`, after verifying its graphs too."""
    model = load_version(directory)
    verify_checksums(directory)
    return model


def select_version(
    directories: Sequence[Path], load_model: Callable[[Path], Model] = load_complete_version
) -> tuple[Model | None, dict[Path, str]]:
    """Return the highest version that `load_model` accepts, and why each higher one was skipped.

    A model of demo data, or one that is worse than the base rate, is returned only if there is no
    other. `directories` are in ascending order.
    """
    best: Model | None = None
    reasons: dict[Path, str] = {}
    skipped = reasons  # all of them, until a version loads
    for directory in reversed(directories):
        try:
            model = load_model(directory)
        except Exception as error:  # whatever is in one directory, a lower version may be valid
            reasons[directory] = str(error)
            continue
        if not best or _get_priority(model) > _get_priority(best):
            best, skipped = model, dict(reasons)
        if not (defect := find_defect(model)):
            break
        reasons[directory] = defect
    return best, skipped


def find_defect(model: Model) -> str | None:
    """Return why any version without a defect is preferable to `model`, or None."""
    if model.training.is_demo:
        return DEMO_DEFECT
    comparison = model.base_rate_deficit
    return comparison and f"it is worse than the base rate: {comparison}"


def _get_priority(model: Model) -> tuple[bool, bool]:
    return not model.training.is_demo, not model.base_rate_deficit
