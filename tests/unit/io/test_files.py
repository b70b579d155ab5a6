"""Which files a path, a glob, an archive or a pipe resolves to."""

import bz2
import gzip
import lzma
import os
import shutil
import threading
import zipfile
from compression import zstd
from pathlib import Path

import pandas as pd
import pytest

from fmchurn.exceptions import DataError
from fmchurn.io.files import exclude_test_files, resolve_input_files
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import TableOptions


def write_part(name, number):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame({"number": [number], "plan": ["gold"]})
    (table.to_csv if ".csv" in name else table.to_parquet)(name, index=False)


def read_column(pattern, name="number"):
    table = InMemoryTable.read(resolve_input_files(pattern), TableOptions(), [])
    [column] = (column for column in table.columns if column.name == name)
    return [str(column.get_value(row)) for row in range(len(column.value_indices))]


@pytest.mark.parametrize("pattern", ["parts/**/*.parquet", "parts/**", "parts/**/*", "parts"])
def test_recursive_glob_reads_every_depth_once(pattern):
    for number, name in enumerate(["a.parquet", "b/c.parquet", "b/d/e.parquet"]):
        write_part(f"parts/{name}", number)
    write_part("parts/_temporary/0/f.parquet", 9)
    assert read_column(pattern) == ["0", "1", "2"]


def test_directory_skips_markers_and_documentation():
    write_part("parts/a.csv", 1)
    for name in ("_SUCCESS", ".a.csv.crc", "README.md"):
        Path("parts", name).write_text("text")
    assert list(map(str, resolve_input_files("parts"))) == ["parts/a.csv"]


def test_directory_of_mixed_formats_is_rejected():
    write_part("parts/a.csv", 1)
    write_part("parts/b.parquet", 2)
    with pytest.raises(DataError, match=".csv and .parquet"):
        resolve_input_files("parts")


@pytest.mark.parametrize("name", ["b.txt", "b.csv.7z", "part-0001", "b.json", "_old/b.csv"])
def test_file_that_may_be_data_is_reported(name):
    write_part("parts/a.csv", 1)
    Path("parts", name).parent.mkdir(exist_ok=True)
    shutil.copy("parts/a.csv", Path("parts", name))
    with pytest.raises(DataError, match=f"parts/{name}"):
        resolve_input_files("parts")


def test_symlinked_partition_is_read():
    write_part("parts/month=1/a.parquet", 1)
    write_part("archive/b.parquet", 2)
    Path("parts/month=2").symlink_to("../archive")
    assert read_column("parts", "month") == ["1", "2"]


def test_symlink_cycle_and_alias_add_no_rows():
    write_part("parts/month=1/a.parquet", 1)
    Path("parts/latest").symlink_to("month=1")
    Path("parts/month=1/up").symlink_to("..")
    assert read_column("parts", "month") == ["1"]


def test_broken_symlink_is_reported():
    write_part("parts/a.csv", 1)
    Path("parts/b.csv").symlink_to("missing.csv")
    with pytest.raises(DataError, match="parts/b.csv is a broken symbolic link"):
        resolve_input_files("parts")


@pytest.mark.parametrize("pattern", ["parts", "parts/*"])
def test_partition_name_may_start_with_underscore(pattern):
    write_part("parts/_v=1/a.parquet", 1)
    write_part("parts/_v=2/a.parquet", 2)
    assert read_column(pattern, "_v") == ["1", "2"]


@pytest.mark.parametrize("pattern", ["lake", "lake/t/data", "lake/t/data/*.parquet", "lake/**/a*"])
@pytest.mark.parametrize(
    ("marker", "table_format"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_versioned_table_is_rejected(pattern, marker, table_format):
    write_part("lake/t/data/a.parquet", 1)
    Path("lake/t", marker).parent.mkdir()
    Path("lake/t", marker).write_text("{}")
    with pytest.raises(DataError, match=f"lake/t is an? {table_format} table"):
        resolve_input_files(pattern)


@pytest.mark.parametrize("name", ["x.parquet.gzip", "x.parquet.gz", "000000_0"])
def test_parquet_is_recognized_under_any_name(name):
    write_part("parts/a.parquet", 1)
    write_part("b.parquet", 2)
    Path("b.parquet").rename(f"parts/{name}")
    assert read_column(f"parts/{name}") == ["2"]
    assert sorted(read_column("parts")) == ["1", "2"]


@pytest.mark.parametrize(
    ("suffix", "module"), [("bz2", bz2), ("xz", lzma), ("zst", zstd), ("gzip", gzip)]
)
def test_compressed_part_is_read(suffix, module):
    write_part("parts/a.csv", 1)
    Path(f"parts/b.csv.{suffix}").write_bytes(module.compress(b"number,plan\n2,gold\n"))
    assert read_column("parts") == ["1", "2"]


def test_archive_of_two_tables_is_rejected():
    with zipfile.ZipFile("two.zip", "w") as archive:
        for name in ("a.csv", "b.csv", "__MACOSX/._a.csv", "README.txt"):
            archive.writestr(name, "a\n1\n")
    with pytest.raises(DataError, match="two.zip contains 2 files"):
        resolve_input_files("two.zip")


def test_named_pipe_can_be_read_repeatedly():
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=["a,b\n1,2\n"], daemon=True).start()
    [file] = resolve_input_files("pipe")
    for _ in range(2):
        assert InMemoryTable.read([file], TableOptions(), []).part_offsets == [0, 1]


def test_named_pipe_without_writer_times_out(monkeypatch):
    monkeypatch.setattr("fmchurn.io.files.PIPE_TIMEOUT_SECONDS", 0)
    os.mkfifo("pipe")
    with pytest.raises(DataError, match="pipe is empty"):
        resolve_input_files("pipe")


def test_empty_standard_input_is_rejected(monkeypatch):
    with open(os.devnull) as stdin, pytest.raises(DataError, match="standard input is empty"):
        monkeypatch.setattr("sys.stdin", stdin)
        resolve_input_files("-")


def test_device_is_rejected():
    with pytest.raises(DataError, match="is a device"):
        resolve_input_files("/dev/zero")


@pytest.mark.parametrize("test_file", ["parts/b.csv", "./parts/b.csv", "copy.csv"])
def test_exclude_test_files_compares_contents_and_prints_nothing(test_file, capsys):
    for name, number in [("parts/a.csv", 1), ("parts/b.csv", 2), ("copy.csv", 2)]:
        write_part(name, number)
    files = exclude_test_files(resolve_input_files("parts"), resolve_input_files(test_file))
    assert list(map(str, files)) == ["parts/a.csv"]
    assert capsys.readouterr() == ("", "")
