"""Select the reader for each file's format, and load a table of one or more parts into memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fmchurn.data.column import Column
from fmchurn.exceptions import DataError
from fmchurn.io.csv import CsvReader
from fmchurn.io.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, InputFile, translate_read_errors
from fmchurn.io.table import ParquetReader, RowLocator, TableOptions, TableReader
from fmchurn.utils.resources import require_memory

# The memory that `fit` needs: for its libraries, and for each row, value and unique value.
LIBRARY_BYTES, ROW_BYTES, VALUE_BYTES, UNIQUE_VALUE_BYTES = 1.2e9, 150, 12, 120


def open_tables(
    files: Sequence[InputFile], options: TableOptions, expected: Sequence[str] = ()
) -> Iterator[TableReader]:
    """Yield a reader for each file. The `expected` column names identify its header row."""
    # Spark writes a zero-byte file for an empty part.
    for file in [file for file in files if file.size] or files:
        reader_class = _select_reader_class(file)
        with translate_read_errors(file):
            reader = reader_class(file, options, expected)
        yield reader


def _select_reader_class(file: InputFile) -> type[TableReader]:
    if file.suffix == ".numbers":
        raise DataError(f"{file}: .numbers is not supported; export the table as .xlsx or .csv")
    if file.suffix in WORKBOOK_SUFFIXES:
        from fmchurn.io.excel import WorkbookReader  # a slow import that other formats do not need

        return WorkbookReader
    return ParquetReader if file.suffix in PARQUET_SUFFIXES else CsvReader


def make_no_rows_error(files: Sequence[InputFile]) -> DataError:
    """Return the error for input files that have no data rows."""
    return DataError(f"{files[0]} has no data rows; check that it is the right file")


class InMemoryTable(RowLocator):
    """The rows of all the parts of a table, with the column names and order of the first part."""

    def __init__(self, parts: Iterable[TableReader], files: Sequence[InputFile] = ()) -> None:
        """`files` are those of the parts, for the memory check. Omit them for a DataFrame."""
        self.parts: list[TableReader] = []
        self.part_offsets = [0]  # each part's first row, and then the row count
        blocks: defaultdict[int, list[Column]] = defaultdict(list)  # by column index
        for part in parts:
            self.parts.append(part)
            indices, row_count = part.align_columns(self.parts[0]), 0
            for columns in part.iter_blocks():
                if files and not blocks:
                    _require_table_memory(columns, part, files)
                for i, part_index in enumerate(indices):
                    blocks[i] = _merge_blocks([*blocks[i], columns[part_index]])
                row_count += len(columns[0].value_indices)
            self.part_offsets.append(self.part_offsets[-1] + row_count)
        if not blocks:
            raise make_no_rows_error(files or [self.parts[0].file])
        self.columns = [Column.concatenate(blocks.pop(i)) for i in list(blocks)]
        pa.default_memory_pool().release_unused()

    @classmethod
    def read(
        cls, files: Sequence[InputFile], options: TableOptions, expected: Sequence[str]
    ) -> InMemoryTable:
        """Return the table in `files`. The `expected` column names identify the header row."""
        return cls(open_tables(files, options, expected), files)

    def locate_row(self, row: int) -> str:
        part = int(np.searchsorted(self.part_offsets, row, "right")) - 1
        return self.parts[part].locate_row(row - self.part_offsets[part])


def _merge_blocks(blocks: list[Column]) -> list[Column]:
    """Merge a column's blocks at geometric intervals, to store each repeated value only once."""
    first, *later = (len(block.unique_values) for block in blocks)
    return [Column.concatenate(blocks)] if sum(later) > 3 * first and len(later) > 2 else blocks


def _require_table_memory(
    block: Sequence[Column], part: TableReader, files: Sequence[InputFile]
) -> None:
    """Extrapolate from the first block, so that a table that is too large fails immediately."""
    total_size = sum(file.size for file in files)
    block_count = max(part.estimate_block_count(), 1) * total_size / part.file.size
    row_count = block_count * len(block[0].value_indices)
    unique_count = sum(_estimate_unique_count(column, block_count) for column in block)
    size = row_count * (ROW_BYTES + VALUE_BYTES * len(block)) + UNIQUE_VALUE_BYTES * unique_count
    subject = f"{files[0]}: about {float(f'{row_count:.2g}'):,.0f} rows of {len(block):,} columns"
    require_memory(size, subject, "fit a sample of the rows, or fewer columns", LIBRARY_BYTES)


def _estimate_unique_count(column: Column, block_count: float) -> float:
    """Return Chao's estimate of the unique values in `block_count` blocks like `column`."""
    singletons, doubletons = (np.count_nonzero(column.counts == count) for count in (1, 2))
    unseen_count = min(singletons**2 / (2 * doubletons + 1), singletons * (block_count - 1))
    return len(column.unique_values) + unseen_count
