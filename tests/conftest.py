"""Fixtures for every test. Importing this file does not import TensorFlow."""

import fcntl
import gc
import os
from contextlib import chdir

import pytest
from support import cases as case_generator
from support.commands import MCMC_FLAGS, QUICK_TRAIN_FLAGS, run_command
from support.fitting import fit_random_weights, patch_solvers
from threadpoolctl import threadpool_limits

from fmchurn.utils.tf_runtime import enable_compilation_cache

os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # each worker has one core


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function that runs `build()` in a directory called `name`, once for all xdist workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def build_directory(name, build):
        directory, marker = root / name, root / f"{name}.done"
        with open(root / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not marker.exists():
                directory.mkdir(exist_ok=True)
                with chdir(directory):
                    build()
                marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def case_files(build_once):
    """The directory of the input files that support/cases.py writes."""
    return build_once("cases", case_generator.write)


@pytest.fixture
def plans(monkeypatch):
    """Replace the solvers by random weights. The result is the list of their future plans."""
    return patch_solvers(monkeypatch)


@pytest.fixture(scope="session")
def quick_run(build_once):
    """The export directory of train.py with `QUICK_TRAIN_FLAGS` and a report."""
    flags = [*QUICK_TRAIN_FLAGS, "--report"]
    return build_once("quick_run", lambda: run_command("train", *flags)) / "FM_churn.pb"


@pytest.fixture(scope="session")
def monthly(build_once):
    """A small copy of the tutorial's files, with the trained model `churn` (binary), and with
    the random models `fee` (regression) and `region` (four classes)."""

    def train_models():
        run_command("demo", "--monthly", "--rows=11000")
        run_command("fit", "history", "--label=churn", "--export_dir=churn", *MCMC_FLAGS)
        for label, loss in [("fee", "Squared_error"), ("region", "Cross_entropy")]:
            flags = [f"--label={label}", f"--export_dir={label}", f"--loss_fuc={loss}"]
            fit_random_weights("history", *flags, "--drop=churn", "--solver=sgd")

    return build_once("monthly", train_models)


@pytest.fixture
def churn(monthly):
    """The flag that selects `monthly`'s binary model."""
    return f"--model={monthly}/churn"


def pytest_collection_finish(session):
    """Tune the worker process, which has one core, once the tests have imported their libraries."""
    threadpool_limits(1)  # idle BLAS threads spin, and take the other worker's core
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)  # as the commands do: building graphs allocates many objects
    # Share compiled steps among the tests that train. XLA reads the setting at its first use.
    if any(
        "unit" not in item.path.relative_to(session.config.rootpath).parts for item in session.items
    ):
        enable_compilation_cache()
