"""The import contracts in pyproject.toml."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import ROOT


def run_import_linter(directory):
    code = "from importlinter.cli import lint_imports_command as lint; lint(['--no-cache'])"
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_package_keeps_import_contracts():
    result = run_import_linter(ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        ("data/dataset.py", "import fmchurn.evaluation.drift"),
        ("model/metrics.py", "from . import tasks"),
        ("data/values.py", "import fm_graph"),
    ],
)
def test_forbidden_import_breaks_contract(file, statement):
    shutil.copytree(ROOT / "fmchurn", "fmchurn")
    shutil.copy(ROOT / "pyproject.toml", ".")
    Path("fmchurn", file).write_text(statement)
    assert "BROKEN" in run_import_linter(".").stdout
