"""What all commands share: absl flags, short help, and one-line errors that name flags."""

import os
import re
import signal
import sys
import textwrap
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from absl import flags

from fm_graph import ArgumentError
from fmchurn.cli.runtime import configure_process
from fmchurn.exceptions import InputError
from fmchurn.io.table import TableOptions
from fmchurn.settings import DEFAULTS, HYPERPARAMETER_HELP, LOOP_DEFAULTS
from fmchurn.utils.filesystem import expand_local_path, remove_partial_files

if TYPE_CHECKING:
    from fmchurn.model.model import Model

# `format_flags` rewrites a parameter in backticks, unless it is inside a user's quoted value.
QUOTED_VALUE = r"""(?<![^\s(\[=])(['"])(?:\\.|(?!\1)[^\\\n])*\1(?!\w)"""
PARAMETER = r"(?<![^\s(])`(?P<name>[a-z_]+)(?P<value>=[^`]*)?`"

Flags = Any  # the parsed values, as attributes


class Command:
    """The flags of one command. They are not absl's global flags, which have their own `log_dir`.

    `file_counts` are the valid numbers of positional arguments. The rest are `configure_process`'s.
    """

    def __init__(
        self,
        usage: str | None,
        file_counts: Sequence[int] = (0,),
        is_training: bool = False,
        thread_count: int = 1,
    ) -> None:
        self._usage, self._file_counts = (usage or "").strip(), file_counts
        self._is_training, self._thread_count = is_training, thread_count
        self._flags = flags.FlagValues()
        self._flags.set_gnu_getopt()
        self._flag_types: dict[str, type] = {}

    def add_flag(
        self, name: str, default: Any, description: str, value_type: Any = None, **options: Any
    ) -> None:
        """Define a flag of `value_type`, or of the default's type. A `Path` is parsed as `str`."""
        self._flag_types[name] = value_type = value_type or type(default)
        define: Any = {
            bool: flags.DEFINE_boolean,
            int: flags.DEFINE_integer,
            float: flags.DEFINE_float,
            list: flags.DEFINE_list,
        }.get(value_type, flags.DEFINE_enum if options else flags.DEFINE_string)
        define(name, default, help=description, flag_values=self._flags, **options)

    def add_hyperparameter_flags(self, with_defaults: bool = True) -> None:
        """Define the flags that train.py and `fit` share."""
        for name, text in HYPERPARAMETER_HELP.items():
            default = DEFAULTS[name]
            value_type = float if default is None else type(default)
            bounds = {"lower_bound": 1} if name in LOOP_DEFAULTS else {}  # `FM` checks its own
            self.add_flag(name, default if with_defaults else None, text, value_type, **bounds)

    def add_model_flags(self) -> None:
        """Define the flags that select a model and its score."""
        self.add_flag("model", "FM_churn.pb", "a version, or a directory of versions", Path)
        self.add_flag("rank_by", None, "for a multiclass model, the class whose score ranks")

    def add_output_flags(self) -> None:
        """Define the flags of a command that writes scores."""
        self.add_flag("output", None, "the CSV or .parquet file to write, instead of stdout", Path)
        self.add_flag("keep", [], "columns to copy to the output, in addition to the IDs")
        self.add_flag("allow_unknown", False, "accept a column whose values are mostly unknown")

    def add_table_flags(self) -> None:
        """Define the flags that `get_table_options` reads."""
        self.add_flag("encoding", TableOptions.encoding, "the table's text encoding")
        self.add_flag("sep", None, "the separator, if not , ; | or tab")
        self.add_flag("sheet", None, "the workbook's sheet")
        self.add_flag("header", True, "with --noheader, columns are c0, c1, ...")
        self.add_flag("decimal", None, "the decimal separator", enum_values=[".", ","])
        self.add_flag("date_order", None, "how to read 01/02/2024", enum_values=["dmy", "mdy"])

    def run(self, main: Callable[..., None], arguments: Sequence[str]) -> int:
        """Call `main(flags, *files)`, and return the exit status."""
        if {"-h", "--help"} & set(arguments):
            print(self._format_help())
            return 0
        try:
            self._flags.unparse_flags()
            files = self._flags(["fmchurn", *arguments])[1:]
            if len(files) not in self._file_counts:
                counts = " or ".join(map(str, self._file_counts))
                raise flags.Error(f"expected {counts} file name(s), not {files}; see --help")
            for name, value_type in self._flag_types.items():
                if value_type is Path and (path := self._flags[name].value):
                    self._flags[name].value = expand_local_path(path)
            main(self._flags, *map(expand_local_path, files))
            sys.stdout.flush()
            return 0
        except SystemExit as error:
            return int(error.code or 0)
        except BrokenPipeError:
            return 128 + 13  # SIGPIPE, which Windows does not define
        except KeyboardInterrupt as error:
            print(format_flags(str(error)) or "interrupted", file=sys.stderr)
            return 128 + signal.SIGINT
        except (InputError, ArgumentError, flags.Error, OSError, MemoryError) as error:
            message = format_flags(str(error) or "out of memory")
            print("error:", *message.splitlines(), file=sys.stderr)
            return 1

    def run_and_exit(self, main: Callable[..., None]) -> NoReturn:
        """Configure this process, run `main` with its command line, and exit."""
        configure_process(self._is_training, self._thread_count)
        status = 1
        try:
            status = self.run(main, sys.argv[1:])
        except Exception:
            traceback.print_exc()
        finally:
            remove_partial_files()  # a second Ctrl-C may have interrupted their removal
        with suppress(OSError):  # `run` has reported it
            sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # without waiting for TensorFlow to finish importing, or to unload

    def _format_help(self) -> str:
        lines = [self._usage, ""]
        for flag in map(self._flags.__getitem__, self._flag_types):
            default = "" if flag.default in (None, []) else f"={flag.default}"
            name = f"--[no]{flag.name}" if flag.boolean else f"--{flag.name}{default}"
            lines += textwrap.wrap(f"  {name:<29} {flag.help}", 100, subsequent_indent=" " * 32)
        return "\n".join(lines)


def format_flags(message: str) -> str:
    """Return a library message with each parameter, such as `num_classes=3`, written as a flag."""

    def format_match(match: re.Match[str]) -> str:
        if not (name := match["name"]):
            return match[0]
        return f"--no{name}" if match["value"] == "=False" else f"--{name}{match['value'] or ''}"

    return re.sub(f"{QUOTED_VALUE}|{PARAMETER}", format_match, message)


def print_message(message: str) -> None:
    """Print a library message, with its parameters written as flags."""
    print(format_flags(message))


def set_default_flags(parsed_flags: Flags, values: Mapping[str, Any]) -> None:
    """Give each flag that is not on the command line its entry in `values`, unless that is None."""
    for name, value in values.items():
        if value is not None and not parsed_flags[name].present:
            parsed_flags[name].parse(value)


def select_flags(cls: Any, parsed_flags: Flags) -> dict[str, Any]:
    """Return the values of the flags that are set and are fields of the dataclass `cls`."""
    values = {field.name: getattr(parsed_flags, field.name, None) for field in fields(cls)}
    return {name: value for name, value in values.items() if value is not None}


def get_table_options(parsed_flags: Flags) -> TableOptions:
    """Return the options that the flags of `Command.add_table_flags` specify."""
    return TableOptions(**select_flags(TableOptions, parsed_flags))


def load_and_describe_model(path: str) -> Model:
    """Return the model at `path`, after printing its version and its stored warnings to stderr."""
    from fmchurn.model.versions import load_with_notes  # `demo` and `transform` need no model

    model, notes = load_with_notes(path)
    lines = [*notes, f"model {model.describe()}", *(f"warning: {text}" for text in model.warnings)]
    print(*map(format_flags, lines), sep="\n", file=sys.stderr)
    return model
