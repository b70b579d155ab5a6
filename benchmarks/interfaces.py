"""Every interface on small and large synthetic inputs of other shapes than the demo's."""

import os
import sys
import time
from itertools import product

import numpy as np
import pandas as pd
from common import ROOT, append_libsvm, run_fmchurn, use_temporary_directory, write_real_valued

rng = np.random.default_rng(0)


def measure_training() -> None:
    """Print the throughput of train.py for each data shape, batch size and variant."""
    print("train.py, M rows/s: for k = 4, 10 and 32; then for k = 10, Ftrl and two replicas")
    variants = [f"--fm_v_size={k}" for k in (4, 10, 32)]
    variants += ["--train_optimizer=Ftrl", "--replicas=2"]
    for name, batch_size in product(("churn_train", "real", "ragged", "dense"), (256, 8192)):
        flags = [f"--train_file={name}.svm", "--feature_size=0", f"--batch_size={batch_size}"]
        flags += ["--epoches=30", "--learning_rate=0.01", "--fm_v_size=10", "--export_dir=others"]
        runs = [run_fmchurn("train", *flags, variant) for variant in variants]
        rates = [batch_size * run.steps_per_second / 1e6 for run in runs]
        rates[-1] *= 2  # each replica has its own batch
        print(f"  {name}, batch {batch_size}:", *(f"{rate:.1f}" for rate in rates), flush=True)


def write_libffm() -> None:
    """Convert churn_train.svm to libffm. Each of its rows has all 36 fields, in order."""
    with open("churn_train.svm") as rows, open("churn_train.ffm", "w") as file:
        for label, *entries in map(str.split, rows):
            print(label, *(f"{i}:{entry}" for i, entry in enumerate(entries)), file=file)


def measure_commands(row_count: int) -> None:
    """Print the time and the peak memory of each command on the demo data."""
    run_fmchurn("demo", f"--rows={row_count * 5 // 4}")
    run_fmchurn("transform")
    write_libffm()
    print(f"seconds for {row_count:,} rows")
    for command in [
        "transform churn_train.csv churn_train.svm",
        "train --epoches=10",
        "train --epoches=10 --replicas=2",
        "predict churn_train.svm --output=scores.csv",
        "train --epoches=10 --train_file=churn_train.ffm",
        "predict churn_train.ffm --output=scores.csv --reasons=3",
        "fit churn_train.ffm",
        "fit churn_train.csv",
        "predict churn_train.csv --output=scores.csv",
        "predict churn_train.csv --output=scores.csv --reasons=3",
        "recommend churn_train.csv --output=scores.csv --field=signup_channel",
        "evaluate churn_train.csv",
        "fit churn_train.csv --label=usual_channel",
        "predict churn_train.csv --output=scores.csv",
        "predict churn_train.csv --output=scores.csv --reasons=3",
    ]:
        run = run_fmchurn(*command.split())
        print(f"  {command}: {run.seconds:.1f} ({run.peak_gb:.2f} GB)", flush=True)


def measure_python_api() -> None:
    """Print the times of the estimators, and the throughput of `FM` with feed_dict."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    sys.path.insert(0, str(ROOT))
    import tensorflow.compat.v1 as tf

    from fm_graph import FM
    from fmchurn import FMClassifier

    tf.logging.set_verbosity(tf.logging.ERROR)
    for row_count in (1000, 200_000):
        x = rng.normal(size=(row_count, 20))
        y = x[:, 0] * x[:, 1] + x[:, 2] + rng.normal(size=row_count) > 0
        start = time.perf_counter()
        estimator = FMClassifier().fit(x, y)
        fit_end = time.perf_counter()
        estimator.predict_proba(x)
        seconds = f"fit {fit_end - start:.1f} s, predict {time.perf_counter() - fit_end:.3f} s"
        print(f"FMClassifier, {row_count:,} x 20: {seconds}")
    for repetition in ("first", "second"):
        start = time.perf_counter()
        FMClassifier().fit(x[:500, :10], y[:500])
        print(f"FMClassifier, 500 x 10, {repetition} fit: {time.perf_counter() - start:.2f} s")
    table = pd.read_csv("churn_train.csv")
    for row_count in (1000, len(table)):
        frame, start = table[:row_count].drop(columns="label"), time.perf_counter()
        estimator = FMClassifier().fit(frame, table.label[:row_count])
        fit_end = time.perf_counter()
        estimator.explain(frame)
        seconds = f"fit {fit_end - start:.1f} s, explain {time.perf_counter() - fit_end:.2f} s"
        print(f"FMClassifier, a DataFrame of {row_count:,} rows: {seconds}")
    for sparse in (False, True):
        for batch_size in (256, 2048, 8192):
            x = (rng.random((batch_size, 186)) < 36 / 186).astype(np.float32)
            feed = tf.SparseTensorValue(np.argwhere(x).copy(), x[x != 0], x.shape) if sparse else x
            with tf.Graph().as_default(), tf.Session() as session:
                model = FM(186, sparse=sparse)
                session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
                times = []
                for _ in range(101):
                    fetches = [model.train_step, model.loss, model.auc_score, model.summary_op]
                    session.run(fetches, {model.input_x: feed, model.input_y: x[:, :1]})
                    times.append(time.perf_counter())
            rate = 100 * batch_size / (times[-1] - times[0]) / 1e6
            print(f"FM under feed_dict, sparse={sparse}, batch {batch_size}: {rate:.2f} M rows/s")


with use_temporary_directory():
    measure_commands(1000)
with use_temporary_directory():
    measure_commands(400_000)
    write_real_valued("real.svm", 300_000, ragged=False)
    write_real_valued("ragged.svm", 300_000, ragged=True)
    values = rng.normal(size=(300_000, 28)).round(3)
    append_libsvm("dense.svm", values[:, 0] > values[:, 1], np.indices(values.shape)[1], values)
    measure_training()
    measure_python_api()
