"""XLA's environment variables."""

from pathlib import Path

import pytest

from fmchurn.exceptions import ParameterError
from fmchurn.utils.tf_runtime import XLA_FLAGS, build_xla_environment


@pytest.mark.parametrize("value", ["--xla_dump_to=dump", "flags.txt"])
def test_build_xla_environment_appends_user_flags(value, monkeypatch):
    Path("flags.txt").write_text("--xla_dump_to=dump")
    monkeypatch.setenv("XLA_FLAGS", value)
    assert build_xla_environment() == {"XLA_FLAGS": f"{XLA_FLAGS} --xla_dump_to=dump"}


def test_build_xla_environment_rejects_missing_file(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "absent.txt")
    with pytest.raises(ParameterError) as caught:
        build_xla_environment()
    assert (caught.value.parameter, caught.value.value) == ("XLA_FLAGS", "absent.txt")
