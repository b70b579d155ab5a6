"""Selecting a version among valid, defective and unreadable ones."""

from dataclasses import replace
from pathlib import Path

import pytest
from support.synthetic import make_customers, make_model, write_model

from fmchurn.exceptions import ModelError
from fmchurn.model import versions
from fmchurn.model.metadata import ValidationInfo


@pytest.fixture(scope="module")
def write_versions():
    """A function that writes a version, from 1, for each named state, and returns their paths."""
    valid = make_model(make_customers(50)[["plan", "churn"]])
    models = {
        "demo": replace(valid, training=replace(valid.training, is_demo=True)),
        "weak": replace(valid, validation=ValidationInfo({"log_loss": 0.9}, {"log_loss": 0.6})),
    }

    def write(*states):
        directories = [Path("models", str(i + 1)) for i in range(len(states))]
        for state, directory in zip(states, directories, strict=True):
            write_model(models.get(state, valid), directory)
            if state == "broken":
                (directory / "weights.npz").unlink()
        return directories

    return write


@pytest.mark.parametrize(
    ("states", "selected"),
    [
        (["valid", "valid"], 2),
        (["broken", "valid", "demo", "weak", "broken"], 2),
        (["weak", "weak", "demo"], 2),
        (["demo", "demo", "broken"], 2),
        (["weak", "broken", "demo"], 1),
    ],
)
def test_select_version_prefers_valid_then_weak_then_demo(write_versions, states, selected):
    directories = write_versions(*states)
    model, skipped = versions.select_version(directories)
    assert model.directory == directories[selected - 1]
    assert list(skipped) == directories[selected:][::-1]


@pytest.mark.parametrize(
    ("state", "reason"),
    [("demo", "demo data"), ("weak", "0.9 against 0.6"), ("broken", "damaged")],
)
def test_load_warns_of_skipped_version(write_versions, state, reason):
    write_versions("valid", state)
    with pytest.warns(UserWarning, match=f"skipped models/2: .*{reason}"):
        assert versions.load("models").directory == Path("models/1")


def test_load_accepts_defective_version_by_path(write_versions):
    assert versions.load(write_versions("valid", "demo")[1]).training.is_demo


def test_load_names_highest_version_if_none_is_readable(write_versions):
    write_versions("broken", "broken")
    with pytest.raises(ModelError, match="models/2 is damaged"):
        versions.load("models")


def test_versions_are_in_numeric_order(write_versions):
    assert write_versions(*["valid"] * 10) == versions.list_versions(Path("models"))
