"""The process of a command: imports, signals, standard output, GPUs and full disks."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import (
    ENVIRONMENT,
    QUICK_TRAIN_FLAGS,
    run_command,
    run_python,
    start_command,
    wait_for_process,
)
from support.files import read_exported_weights
from support.synthetic import make_customers, make_model, write_model

LOGGING_FLAGS = [*QUICK_TRAIN_FLAGS, "--summary_every=1", "--checkpoint_every=2"]


@pytest.fixture(scope="module")
def scoring_files(tmp_path_factory):
    """A table, and the directory of a model of it."""
    directory, table = tmp_path_factory.mktemp("scoring"), make_customers()
    table.to_csv(directory / "table.csv", index=False)
    model = make_model(table[["customer", "plan", "tenure", "churn"]], id_columns=["customer"])
    return directory / "table.csv", write_model(model, directory / "1")


@pytest.fixture
def predict_flags(scoring_files):
    return [scoring_files[0], f"--model={scoring_files[1]}"]


@pytest.fixture
def make_disk_prefix():
    """A function that returns a command prefix under which `disk` is a tmpfs of `size` KiB."""
    Path("disk").mkdir()

    def make_prefix(size, script='exec "$@"'):
        mount = f"mount -t tmpfs -o size={size}k none disk"
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", f"{mount} && {script}", "sh"]

    if not shutil.which("unshare") or subprocess.run([*make_prefix(4), "true"]).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    return make_prefix


def test_parser_does_not_import_model_package():
    modules = run_python("import sys, fmchurn.cli.parser; print(*sys.modules)").split()
    assert not {"fmchurn.model", "fmchurn.training", "tensorflow"} & set(modules)


def test_library_import_does_not_change_process():
    code = """
        import os, sys
        import fmchurn.utils.resources

        fmchurn.utils.resources.get_address_space_limit = lambda: 1 << 40
        environment, register_at_fork, hooks = dict(os.environ), os.register_at_fork, []
        os.register_at_fork = lambda **functions: hooks.extend(functions.values())
        import fmchurn.training.runner, fmchurn.utils.tf_runtime

        assert not [hook for hook in hooks if "fmchurn" in (hook.__module__ or "")]
        assert os.environ == environment and "unittest.mock" not in sys.modules
        import fmchurn.cli

        print(os.environ["ARROW_DEFAULT_MEMORY_POOL"])
    """
    assert run_python(code) == "system\n"


def test_command_hides_gpus():
    code = """
        import os
        from fmchurn.cli.parser import Command
        Command.run = lambda *_: print(os.environ["CUDA_VISIBLE_DEVICES"]) or 0
    """
    process = start_command("train", first=code, environment={"CUDA_VISIBLE_DEVICES": "0"})
    assert wait_for_process(process).out == "-1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has sched_setaffinity")
def test_thread_and_worker_counts_follow_cpu_affinity():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from fmchurn.serving.servable import WORKER_COUNT
        from fmchurn.utils.resources import THREAD_COUNT
        print(THREAD_COUNT, WORKER_COUNT)
    """
    assert run_python(code) == "1 1\n"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1"])
def test_signal_leaves_no_partial_file_or_directory(name, predict_flags):
    code = f"""
        import os, pathlib, signal, time
        from fmchurn.inference import output
        from fmchurn.utils.filesystem import create_numbered_directory

        def send_signal(directory):
            (directory / "partial").touch()
            os.kill(os.getpid(), signal.{name})
            time.sleep(60)

        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup, or with &
        signal.signal(signal.SIGINT, signal.default_int_handler)
        output.write_csv = lambda *_: create_numbered_directory(pathlib.Path(), send_signal)
    """
    Path("scores.csv").write_text("previous")
    process = start_command("predict", *predict_flags, "--output=scores.csv", first=code)
    assert wait_for_process(process).status == (130 if name == "SIGINT" else -signal.Signals[name])
    assert os.listdir() == ["scores.csv"] and Path("scores.csv").read_text() == "previous"


@pytest.mark.parametrize(
    ("path", "mode"), [("/dev/stdout", "a"), ("/dev/fd/1", "w"), ("link", "w")]
)
def test_output_to_stdout_path_does_not_truncate(path, mode, predict_flags):
    Path("link").symlink_to("/dev/stdout")
    with open("out.txt", mode) as file:
        print("before", file=file, flush=True)
        process = start_command("predict", *predict_flags, f"--output={path}", stdout=file)
        assert wait_for_process(process).status == 0
        print("after", file=file)
    expected = run_command("predict", *predict_flags).out
    assert Path("out.txt").read_text() == f"before\n{expected}after\n"


def test_transform_to_stdout_prints_messages_to_stderr():
    run_command("demo", "--rows=50")
    run_command("transform")
    status, out, err = wait_for_process(start_command("transform", "churn_test.csv", "/dev/stdout"))
    assert (status, out) == (0, Path("churn_test.svm").read_text()) and "wrote" in err


@pytest.mark.parametrize(
    "script",
    ['exec "$@"', '{ cat /dev/zero > disk/filler; } 2> /dev/null; exec "$@" > disk/stdout'],
    ids=["fills_during_run", "full_and_holds_stdout"],
)
def test_train_exports_model_despite_full_log_disk(script, make_disk_prefix, quick_run):
    prefix = make_disk_prefix(64, script)
    process = start_command("train", *LOGGING_FLAGS, "--log_dir=disk", prefix=prefix)
    status, _, err = wait_for_process(process)
    assert status == 0 and "No space left" in err and err.count("\n") == 1
    expected = read_exported_weights(1, quick_run)
    np.testing.assert_allclose(read_exported_weights()[2], expected[2], atol=1e-3)


def test_export_to_full_disk_raises_one_error_and_leaves_nothing(make_disk_prefix, scoring_files):
    code = f"""
import os, pathlib, fmchurn
from fmchurn.cli.runtime import configure_process
from fmchurn.model.saved_model import export_model
from fmchurn.model.serialization import verify_checksums

configure_process(True, 1)
model = fmchurn.load("{scoring_files[1]}")
for free_kib in [0, 4, 8, 12, 50, 100, *range(150, 800, 50)]:
    pathlib.Path("disk/filler").write_bytes(bytes(800 - free_kib << 10))
    try:
        directory = export_model(model, pathlib.Path("disk"))
        break
    except OSError as error:
        print(type(error).__name__, os.listdir("disk"), error)
verify_checksums(directory)
"""
    command = [*make_disk_prefix(800), sys.executable, "-c", code]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    [line] = set(result.stdout.splitlines())
    assert line.startswith("DiskFullError ['filler'] disk: ") and "No space left" in line


def test_predict_reports_full_output_disk(make_disk_prefix, predict_flags):
    flags = [*predict_flags, "--output=disk/scores.csv"]
    status, _, err = wait_for_process(start_command("predict", *flags, prefix=make_disk_prefix(4)))
    assert status == 1 and err.splitlines()[-1].startswith("error: disk/scores.csv: cannot write")
