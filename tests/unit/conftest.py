"""A unit test fails if it uses TensorFlow or starts a subprocess."""

import subprocess

import pytest

import fm_graph


@pytest.fixture(autouse=True)
def forbid_tensorflow_and_subprocesses(monkeypatch):
    def reject_call(*_, **__):
        pytest.fail("a test in tests/unit used TensorFlow or a subprocess")

    monkeypatch.setattr(type(fm_graph.tf), "__getattr__", reject_call)
    monkeypatch.setattr(subprocess.Popen, "__init__", reject_call)
