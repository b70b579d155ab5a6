"""Flag parsing, exit statuses, and the conversion of parameters to flags."""

from pathlib import Path

import pytest

from fmchurn.cli.parser import Command, format_flags
from fmchurn.exceptions import ParameterError


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass `drop`", "pass --drop"),
        ("`num_classes=3` conflicts", "--num_classes=3 conflicts"),
        ("try `a_b=0.01` `c=5`, or (`seed`)", "try --a_b=0.01 --c=5, or (--seed)"),
        ("pass `header=False`", "pass --noheader"),
        ("pass `positive_label='a b'`", "pass --positive_label='a b'"),
        (
            "the model's `seed` and the workers' `seed`",
            "the model's --seed and the workers' --seed",
        ),
        ("'a' needs `drop`, unlike 'b'", "'a' needs --drop, unlike 'b'"),
    ],
)
def test_format_flags_converts_parameters(message, expected):
    assert format_flags(message) == expected


@pytest.mark.parametrize("value", ["`drop`", "a `drop` b", "it's `drop`", "'\" `drop`", "(`a=1`)"])
def test_format_flags_preserves_quoted_value(value):
    message = f"the label {value!r} is unknown; pass"
    assert format_flags(f"{message} `positive_label`") == f"{message} --positive_label"


@pytest.mark.parametrize("message", ["use `fmchurn fit`", "`ulimit -v` allows", "`FM`", "a`b`.csv"])
def test_format_flags_preserves_other_backticks(message):
    assert format_flags(message) == message


@pytest.mark.parametrize(
    ("error", "status", "stderr"),
    [
        (ParameterError("seed", 1, "bad `seed=1`\nhere"), 1, "error: bad --seed=1 here\n"),
        (MemoryError(), 1, "error: out of memory\n"),
        (KeyboardInterrupt(), 130, "interrupted\n"),
        (KeyboardInterrupt("continue with `resume`"), 130, "continue with --resume\n"),
        (BrokenPipeError(), 141, ""),
        (SystemExit(), 0, ""),
    ],
)
def test_run_converts_exception_to_status(error, status, stderr, capsys):
    def main(_):
        raise error

    assert Command("usage").run(main, []) == status
    assert capsys.readouterr().err == stderr


def test_run_rejects_extra_file(capsys):
    assert Command("usage").run(pytest.fail, ["a.csv"]) == 1
    assert "['a.csv']" in capsys.readouterr().err


def test_run_expands_only_path_flags(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    command, values = Command("usage"), {}
    command.add_flag("output", None, "a path", Path)
    command.add_flag("label", None, "a name")
    command.run(lambda flags: values.update(flags.flag_values_dict()), ["--output=~", "--label=~"])
    assert values == {"output": "/home/user", "label": "~"}
