"""Writing the top-k values of one field for every row of a table, in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from fmchurn.exceptions import DataError, format_count
from fmchurn.inference.output import IdColumns, ScoringJob, join_columns, to_string_array
from fmchurn.io.files import InputFile
from fmchurn.io.libsvm import is_libsvm_file
from fmchurn.io.readers import open_tables
from fmchurn.model.recommender import Recommender, find_user_field, read_exclusions
from fmchurn.preprocessing import batches


def recommend_files(
    recommender: Recommender, job: ScoringJob, top: int, exclude: Sequence[InputFile], dtype: type
) -> list[str]:
    """Write `top` values for each row, with scores of `dtype`. Return notes to print."""
    if is_libsvm_file(job.files[0]):
        raise DataError(f"{job.files[0]} is libsvm; recommend needs a table with named columns")
    encoder, field = recommender.context_encoder, recommender.field.name
    required_columns, exclusions, excluded_counts = {}, None, []
    if recommender.is_multi_valued:
        required_columns[field] = "it is required, as a recommended value is added to the row's set"
    if exclude:
        names = next(open_tables(job.files, job.table_options, encoder.input_names)).names
        parts = open_tables(exclude, replace(job.table_options, sheet=None), [field])
        exclusions = read_exclusions(parts, recommender, names)
        required_columns |= dict.fromkeys(exclusions.key_columns, "check `exclude`")
    source, report = job.make_source(required_columns), batches.InputReport(encoder)

    def iter_tables() -> Iterator[pa.Table]:
        id_columns = IdColumns(job, True, find_user_field(encoder), encoder.time_names)
        values = to_string_array(recommender.values)
        for batch in batches.iter_encoded_batches(source, batches.InputSpec(encoder), report):
            ids, mask = id_columns.extract(batch), None
            if exclusions:
                keys = list(filter(None, map(batch.get_column, exclusions.key_columns)))
                mask = exclusions.get_mask(keys, len(batch.rows))
                excluded_counts.append(mask.nnz)
            current_sets = batch.get_column(field) if recommender.is_multi_valued else None
            for result in recommender.select_top_k(batch.rows, current_sets, mask, top):
                name = batches.resolve_name_collision(("rank", "score"), field)
                columns = {"rank": result.ranks, name: values.take(result.values)}
                columns["score"] = result.predictions.astype(dtype)
                yield join_columns({key: ids[key].take(result.rows) for key in ids}, columns)

    notes = job.write_output(iter_tables(), report, *exclude) + report.get_notes()
    notes += [exclusions.format_note(sum(excluded_counts))] if exclusions else []
    value_count, row_count = len(recommender.values), report.unknown_values.row_count
    summary = f"ranked {format_count(value_count, 'value')} of {field!r}"
    return [*notes, f"{summary} for {format_count(row_count, 'row')}"]
