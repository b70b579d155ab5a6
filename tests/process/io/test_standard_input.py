"""Reading a table from a pipe on standard input."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.commands import parse_scores, predict_scores, start_command
from support.synthetic import make_customers, make_model, write_model


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_predict_reads_piped_table(name):
    table = make_customers(600).drop(columns="customer")
    write_model(make_model(table))
    table.to_csv("t.csv", index=False)
    process = start_command("predict", name, stdin=subprocess.PIPE)
    out, _ = process.communicate(Path("t.csv").read_text(), timeout=60)
    np.testing.assert_array_equal(parse_scores(out), predict_scores("t.csv"))
