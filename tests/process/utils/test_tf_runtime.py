"""XLA's compilation cache, and calls after a fork."""

from pathlib import Path

import pytest
from support.commands import ENVIRONMENT, run_python


def test_compilation_cache_accepts_special_characters_and_restores_environment():
    (directory := Path.cwd() / 'a\\b "c').mkdir()
    code = """
        import os
        from fmchurn.utils.tf_runtime import enable_compilation_cache

        environment = dict(os.environ)
        print(len(os.listdir(enable_compilation_cache().name)))
        assert os.environ == environment
    """
    environment = ENVIRONMENT | {"TMPDIR": str(directory), "XLA_FLAGS": ""}
    assert int(run_python(code, env=environment)) > 0


@pytest.mark.parametrize("is_imported", [False, True])
def test_call_fork_safe_starts_interpreter_only_if_tensorflow_is_inherited(is_imported):
    code = f"""
        import os, sys
        from fmchurn.utils.tf_runtime import call_fork_safe

        if {is_imported}:
            sys.modules["tensorflow"] = sys  # a stub suffices
        assert call_fork_safe(os.getpid) == os.getpid()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        print(call_fork_safe(os.getpid) != os.getpid())
        sys.modules["tensorflow"] = sys  # as after the first fit
        print(call_fork_safe(os.getpid) != os.getpid())
    """
    assert run_python(code) == f"{is_imported}\n" * 2
