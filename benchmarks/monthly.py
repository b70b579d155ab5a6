"""`predict --top`, `evaluate` and `recommend` against `predict` alone, on synthetic data."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import ROOT, run_fmchurn, use_temporary_directory

ROW_COUNT, USER_COUNT, ITEM_COUNT = 1_000_000, 100_000, 10_000
PAIRWISE_USER_COUNT = 500  # users whose pairs `predict` scores; the time is extrapolated to all
REPETITION_COUNT = 5


def measure_commands(commands: dict[str, str]) -> dict[str, float]:
    """Run the commands in alternation, and print and return the median seconds of each."""
    runs = [
        [run_fmchurn(*command.split()) for command in commands.values()]
        for _ in range(REPETITION_COUNT)
    ]
    seconds = {}
    for name, repetitions in zip(commands, zip(*runs, strict=True), strict=True):
        seconds[name] = statistics.median(run.seconds for run in repetitions)
        ratio = seconds[name] / next(iter(seconds.values()))
        print(f"  {name}: {seconds[name]:.2f} s, {ratio:.2f} times")
    return seconds


def measure_scoring(title: str, data: str) -> None:
    """Compare the scoring commands on the labeled table `data`."""
    print(f"{title}, {ROW_COUNT:,} labeled rows")
    predict = f"predict {data} --output=out.csv"
    measure_commands(
        {
            "predict": predict,
            "--top=5%": f"{predict} --top=5%",
            "--top=5% --reasons=3": f"{predict} --top=5% --reasons=3",
            "evaluate": f"evaluate {data} --contact_cost=5 --save_value=60",
            "evaluate --report": f"evaluate {data} --report=out.html",
        }
    )


def measure_shoppers() -> None:
    run_fmchurn("demo", f"--rows={ROW_COUNT * 5 // 4}")
    run_fmchurn("fit", "churn_test.csv")
    measure_scoring("the demo's 36 categories", "churn_train.csv")


def measure_subscribers() -> None:
    run_fmchurn("demo", "--monthly", f"--rows={ROW_COUNT * 11 // 10}")
    run_fmchurn("fit", "history/2025-0[1-3].csv", "--label=churn")
    measure_scoring("the monthly demo", "history")


def measure_recommendations() -> None:
    """Compare `recommend` with scoring every (user, item) pair."""
    rng = np.random.default_rng(0)
    user_factors = rng.normal(size=(USER_COUNT, 2))
    item_factors = rng.normal(size=(ITEM_COUNT, 2))
    user = np.arange(10 * USER_COUNT) % USER_COUNT
    item = rng.integers(ITEM_COUNT, size=10 * USER_COUNT)
    users = pd.Series(range(USER_COUNT)).map("u{}".format)
    items = pd.Series(range(ITEM_COUNT)).map("i{}".format)
    ratings = pd.DataFrame({"user": users[user].array, "item": items[item].array})
    ratings["label"] = (user_factors[user] * item_factors[item]).sum(axis=1).round(2)
    ratings.to_csv("ratings.csv", index=False)
    users.rename("user").to_csv("users.csv", index=False)
    pairs = pd.merge(users[:PAIRWISE_USER_COUNT].rename("user"), items.rename("item"), how="cross")
    pairs.to_csv("pairs.csv", index=False)
    pairs[:1].to_csv("pair.csv", index=False)
    run_fmchurn("fit", "ratings.csv", "--loss_fuc=Squared_error")

    print(f"{USER_COUNT:,} users among {ITEM_COUNT:,} items")
    recommend = "recommend users.csv --field=item --output=out.csv"
    seconds = measure_commands(
        {
            "recommend": recommend,
            "with --exclude and --top=10": f"{recommend} --exclude=ratings.csv --top=10",
            "predict, one pair": "predict pair.csv --output=out.csv",
            "predict, some pairs": "predict pairs.csv --output=out.csv",
        }
    )
    scale = USER_COUNT / PAIRWISE_USER_COUNT
    pairwise_seconds = (seconds["predict, some pairs"] - seconds["predict, one pair"]) * scale
    ratio = pairwise_seconds / seconds["recommend"]
    print(f"  predict, all pairs: {pairwise_seconds:.0f} s, {ratio:.0f} times")

    sys.path.insert(0, str(ROOT))
    from fmchurn import load

    model, start = load(Path("FM_churn.pb")), time.perf_counter()
    model.recommend(users.to_frame("user"), "item")
    top_k_end = time.perf_counter()
    model.predict(pairs)
    top_k_seconds, pairwise_seconds = top_k_end - start, (time.perf_counter() - top_k_end) * scale
    ratio = pairwise_seconds / top_k_seconds
    print(
        f"  in Python: {top_k_seconds:.2f} s, against {pairwise_seconds:.0f} s, {ratio:.0f} times"
    )
    print("  the model has {:,} items with {} factors".format(*model.embeddings("item").shape))


if __name__ == "__main__":
    for run_benchmark in (measure_shoppers, measure_subscribers, measure_recommendations):
        with use_temporary_directory():
            run_benchmark()
