"""Parquet Periods in a process where pandas has not registered its Arrow extension type."""

import numpy as np
import pandas as pd
from support.commands import parse_scores, predict_scores, start_command, wait_for_process
from support.synthetic import make_customers, make_model, write_model


def test_predict_reads_periods_without_pandas():
    table = make_customers(200)[["joined", "plan"]]
    write_model(make_model(table))
    table.to_csv("t.csv", index=False)
    table.assign(joined=pd.to_datetime(table.joined).dt.to_period("D")).to_parquet("t.parquet")
    result = wait_for_process(start_command("predict", "t.parquet"))
    np.testing.assert_array_equal(parse_scores(result.out), predict_scores("t.csv"))
