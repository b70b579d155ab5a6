"""Local paths and atomic writes."""

import os
from pathlib import Path

import pytest
from support.commands import get_command_error, run_command
from support.synthetic import make_customers, make_model, write_model

import fmchurn
from fmchurn.exceptions import ResourceError
from fmchurn.utils.filesystem import create_numbered_directory, expand_local_path, open_atomic


@pytest.mark.parametrize("url", ["s3://bucket/rows.csv", "gs://bucket/model", "hdfs:///log"])
def test_expand_local_path_rejects_url(url):
    with pytest.raises(ResourceError, match="is a URL"):
        expand_local_path(url)


@pytest.mark.parametrize(
    "command",
    [
        ("predict", "s3://bucket/rows.csv"),
        ("predict", "rows.csv", "--output=gs://bucket/scores.csv"),
        ("transform", "rows.csv", "gs://bucket/rows.svm"),
    ],
)
def test_scoring_and_transform_reject_url_before_writing(command):
    assert "is a URL" in get_command_error(*command)
    assert os.listdir() == []


def test_predict_and_load_expand_home_directory(monkeypatch, tmp_path):
    table, home = make_customers(50).drop(columns="customer"), tmp_path / "home"
    write_model(make_model(table), home / "model/1")
    table.to_csv(home / "new.csv", index=False)
    monkeypatch.setenv("HOME", str(home))
    run_command("predict", "~/new.csv", "--model=~/model", "--output=~/scores.csv")
    assert fmchurn.load("~/model/1").directory == home / "model/1"
    assert os.listdir() == ["home"]
    assert sorted(os.listdir(home)) == ["model", "new.csv", "scores.csv"]


def test_open_atomic_keeps_previous_content_after_error():
    Path("out.txt").write_text("previous")
    with pytest.raises(KeyboardInterrupt), open_atomic(Path("out.txt")) as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert os.listdir() == ["out.txt"] and Path("out.txt").read_text() == "previous"


def test_create_numbered_directory_follows_highest_number():
    for name in ("2", "10", "notes"):
        Path("models", name).mkdir(parents=True)
    directory = create_numbered_directory(Path("models"), lambda path: (path / "file").touch())
    assert directory == Path("models/11") and os.listdir(directory) == ["file"]
