"""`Encoder.transform` and its value parsers in TensorFlow ops, for the `records` signature.

The F fields of one column type share their ops on tensors [F, B], which keeps the graph small.
"""

import re
import string
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from fm_graph import Tensor, tf
from fmchurn.data import categories
from fmchurn.data.calendar import MONTH_NUMBERS
from fmchurn.data.datetimes import DURATION_PATTERNS, SECONDS_PER_DAY
from fmchurn.data.values import MISSING_WORDS
from fmchurn.preprocessing.encoder import Encoder, Field

type Entries = tuple[Tensor, Tensor]  # feature indices and values, both [B, L]

ISO_DATE = (
    r"(\d{4})-(0\d|1[0-2])(?:-(\d\d)"
    r"(?:[t ]([01]\d|2[0-3]):([0-5]\d)(?::([0-5]\d)(?:[.,]\d+)?)?"
    r" ?(?:z|utc|([-+]\d\d):?(\d\d)?)?)?)?"
)
WHITESPACE = r"[\t-\r\x1c-\x1f\x85\pZ]+"  # the characters of `str.isspace`
DECIMAL_NUMBER = r"[-+]?(\d{1,15}(\.\d*)?|\.\d+)(e[-+]?\d\d?)?"
FORMATTED_NUMBER = r"\PL*[\pN∞]\PL*([eE]\PL+)?"  # also matches some other text without letters
MEAN_MONTH_DAYS = 365.2425 / 12
MAX_NUMBER_LENGTH = 31  # `tf.strings.to_number` rejects longer text


def build_encoder_graph(encoder: Encoder, columns: Mapping[str, Tensor]) -> Entries:
    """Return the encoded rows, from a tensor [B] for each of the encoder's inputs."""
    vocabulary, entries = _Vocabulary(encoder.fields), []
    groups: dict[tuple[str, bool], list[Field]] = {}
    for field in encoder.fields:
        if not field.cycle:
            groups.setdefault((field.column_type, field.is_purely_numeric), []).append(field)
    times = _parse_times(encoder, columns, vocabulary) if encoder.uses_time else None
    days = dict.fromkeys(encoder.time_names, times)  # [1, B], by column name
    for (column_type, is_purely_numeric), fields in groups.items():
        inputs = tf.stack([columns[field.name] for field in fields])  # [F, B]
        if column_type in categories.MULTI_VALUED_TYPES:
            entries.append(_encode_tokens(fields, inputs, vocabulary, encoder.feature_count))
            continue
        if is_purely_numeric:
            missing = [[field.vocabulary.get("", field.oov_index)] for field in fields]
            entries.append(_encode_numbers(fields, inputs, np.array(missing, np.int64)))
            continue
        oov_indices = np.array([[field.oov_index] for field in fields], np.int64)
        normalized = vocabulary.normalizer.normalize(inputs)
        ids = vocabulary.lookup_indices(inputs, normalized, oov_indices)
        is_known = tf.not_equal(ids, oov_indices)
        if column_type == "category":
            entries.append((tf.transpose(ids), tf.ones_like(tf.transpose(ids), tf.float32)))
            continue
        if column_type == "number":
            numbers = _require_numbers(fields, inputs, is_known)
        elif column_type == "duration":
            numbers = _parse_durations(normalized)
        else:
            numbers = _require_dates(fields, normalized, is_known)
            days |= {field.name: numbers[i : i + 1] for i, field in enumerate(fields)}
            if times is not None:
                numbers = tf.where_v2([[f.is_age] for f in fields], times - numbers, numbers)
        entries.append(_encode_numbers(fields, numbers, ids))
    if fields := [field for field in encoder.fields if field.cycle]:
        positions = tf.concat([_compute_positions(f, days[f.name]) for f in fields], 0)
        oov_indices = np.array([[field.oov_index] for field in fields], np.int64)
        entries.append(_encode_numbers(fields, positions, oov_indices))
    ids, values = zip(*entries, strict=True)
    return tf.concat(ids, 1), tf.concat(values, 1)


def normalize_characters(text: str) -> str:
    """Return `normalize_text(text)` in NFKD form, as a graph cannot compose letters and accents."""
    folded = text.lower() if text.isascii() else text.translate(_get_folded_characters())
    return " ".join(folded.split()).strip('"')


@cache
def _get_folded_characters() -> dict[int, str]:
    """Return the case-folded NFKD form of each code point that it changes."""

    def normalize(text: str) -> str:
        return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())

    # Most blocks of 128 code points have none, and neither has any plane after the third.
    blocks = np.arange(0x30000, dtype=np.uint32).view("U128").tolist()
    characters = "".join(block for block in blocks if normalize(block) != block)
    return {ord(c): form for c in characters if (form := normalize(c)) != c}


class _TextNormalizer:
    """`normalize_value`, for only those characters that can result in one of `words`."""

    def __init__(self, words: Iterable[str]) -> None:
        alphabet, all_forms = set(string.printable).union(*words), _get_folded_characters()
        forms = {chr(c): form for c, form in all_forms.items() if alphabet.issuperset(form)}
        self._forms = _make_hash_table(forms, "")

    def normalize(self, texts: Tensor) -> Tensor:
        """Return the normalized texts, in the same shape. A missing value becomes empty."""
        distinct, inverse = tf.unique(tf.reshape(texts, [-1]))  # a batch repeats most values
        characters = tf.strings.unicode_split(distinct, "UTF-8")
        forms = self._forms.lookup(characters.values)
        forms = tf.where_v2(tf.equal(forms, ""), characters.values, forms)
        rows = characters.value_rowids()
        result = _trim_texts(tf.strings.unsorted_segment_join(forms, rows, tf.size(distinct)))
        missing = "|".join(map(re.escape, sorted(MISSING_WORDS)))
        for pattern, rewrite in [(r"^(-?\d+)\.0+$", r"\1"), (f"^({missing})$", "")]:
            result = tf.strings.regex_replace(result, pattern, rewrite)
        return tf.reshape(tf.gather(result, inverse), tf.shape(texts))


class _Vocabulary:
    """The categories of all fields in one hash table. A key starts with its field's OOV index."""

    def __init__(self, fields: Sequence[Field]) -> None:
        indices = {"": -1}  # a hash table cannot be empty
        for field in fields:
            lookup, names = field.category_lookup, field.vocabulary
            displayed = {text: name for name, text in field.display_names.items() if name in names}
            unique = {text: name for text, name in displayed.items() if name not in lookup.by_text}
            for text, name in (unique | lookup.by_normalized_text).items():
                indices[f"{field.oov_index}:{normalize_characters(text)}"] = names[name]
            for text, name in lookup.by_text.items():
                indices[f"{field.oov_index}={text}"] = names[name]
        self.normalizer, self._table = _TextNormalizer(indices), _make_hash_table(indices, -1)

    def lookup_indices(self, texts: Tensor, normalized: Tensor, oov_indices: Tensor) -> Tensor:
        """Return feature indices by exact text, else by normalized text, else by numeric value."""
        prefix, ids = tf.strings.as_string(oov_indices), oov_indices
        for key in [":" + _to_numeric_keys(normalized), ":" + normalized, "=" + _trim_texts(texts)]:
            matches = self._table.lookup(prefix + key)
            ids = tf.where_v2(matches >= 0, matches, ids)
        return ids


def _encode_numbers(fields: Sequence[Field], values: Tensor, nan_indices: Tensor) -> Entries:
    """Return two entries per value: interpolation weights at its knots, or 1 and 0 for a bin."""
    knots, widths = np.full((2, len(fields), max(len(field.knots) for field in fields)), np.inf)
    for row, field in enumerate(fields):
        knots[row, : len(field.knots)] = field.knots
        if field.is_interpolated:
            widths[row, : len(field.knots) - 1] = np.diff(field.knots)
    first, last = knots[:, :1], np.array([field.knots[-1:] for field in fields], np.float64)
    is_nan = tf.is_nan(values)
    values = tf.maximum(tf.minimum(tf.where_v2(is_nan, first, values), last), first)

    lower = tf.searchsorted(knots, values, side="right", out_type=tf.int64) - 1
    start, width = (tf.gather(table, lower, batch_dims=1) for table in (knots, widths))
    fraction = tf.cast((values - start) / width, tf.float32)
    ids = tf.where_v2(is_nan, nan_indices, lower + [[field.oov_index + 1] for field in fields])
    ids = tf.concat([ids, ids + tf.cast(fraction > 0, tf.int64)], 0)
    return tf.transpose(ids), tf.transpose(tf.concat([1 - fraction, fraction], 0))


def _parse_times(
    encoder: Encoder, columns: Mapping[str, Tensor], vocabulary: _Vocabulary
) -> Tensor:
    """Return `Encoder.parse_times`, shape [1, B]."""
    *months, time = (columns[field.name][None] for field in encoder.time_inputs)
    if not months:
        return _require_dates(encoder.time_inputs, vocabulary.normalizer.normalize(time))
    years = time if time.dtype == tf.float64 else _parse_numbers(time, False)
    table = _make_hash_table(MONTH_NUMBERS, np.float64("nan"))
    numbers = table.lookup(vocabulary.normalizer.normalize(months[0]))
    days = _compute_month_start(12 * tf.floor(years) + numbers)
    return tf.where_v2((years >= 1) & (years <= 9999), days, np.float64("nan"))


def _compute_positions(field: Field, days: Tensor) -> Tensor:
    """Return each time's position in the field's cycle, and NaN for a non-finite time."""
    if field.cycle == "month":
        months = tf.floor(days / MEAN_MONTH_DAYS + 0.5) + 12 * 1970 + 1  # the nearest month start
        units = months - 1 - tf.cast(days < _compute_month_start(months), tf.float64)
    else:
        seconds = tf.round(days * SECONDS_PER_DAY)
        units = seconds // SECONDS_PER_DAY + 3 if field.cycle == "weekday" else seconds // 3600
    return units % len(field.knots) + field.knots[0]


def _encode_tokens(fields: list[Field], texts: Tensor, vocabulary: _Vocabulary, n: int) -> Entries:
    """Return the distinct features, of `n`, for a row's tokens as `tokenize_values` splits them."""
    column_type, texts = fields[0].column_type, tf.reshape(tf.transpose(texts), [-1])  # row-major
    separator = categories.TOKEN_SEPARATORS[column_type]
    for pattern, rewrite in [*categories.TOKEN_REWRITES[column_type], (separator, "|")]:
        texts = tf.strings.regex_replace(texts, pattern, rewrite)
    lists = tf.strings.split(texts, "|", result_type="RaggedTensor")
    wrappers = f"[{re.escape(categories.TOKEN_WRAPPERS)}]+"
    tokens = tf.strings.regex_replace(lists.values, f"^{wrappers}|{wrappers}$", "")
    normalized, list_ids = vocabulary.normalizer.normalize(tokens), lists.value_rowids()
    by_field = np.array([field.oov_index for field in fields], np.int64)
    ids = vocabulary.lookup_indices(tokens, normalized, tf.gather(by_field, list_ids % len(fields)))

    is_present = tf.strings.length(normalized) > 0
    if not fields[0].is_before_format_3:
        is_present |= tf.equal(tf.strings.lower(_trim_texts(tokens)), "na")
    counts = tf.unsorted_segment_sum(tf.cast(is_present, tf.int32), list_ids, tf.size(texts))
    is_kept = is_present | tf.equal(tf.gather(counts, list_ids), 0)  # an empty list is missing
    distinct = tf.unique(tf.boolean_mask(list_ids // len(fields) * n + ids, is_kept)).y
    rows = tf.RaggedTensor.from_value_rowids(distinct % n, distinct // n, validate=False)
    ids = rows.to_tensor(default_value=-1)
    return tf.maximum(ids, 0), tf.cast(ids >= 0, tf.float32)


def _require_numbers(fields: Sequence[Field], texts: Tensor, is_known: Tensor) -> Tensor:
    """Return the numbers in columns that also have categories, which become NaN."""
    numbers = _parse_numbers(texts, [[field.locale_format == ","] for field in fields])
    is_invalid = tf.strings.regex_full_match(texts, FORMATTED_NUMBER) & tf.is_nan(numbers)
    hint = "write numbers as digits with the training file's decimal mark"
    with tf.control_dependencies([_assert_valid(is_invalid & ~is_known, fields, texts, hint)]):
        return tf.where_v2(is_known & tf.is_inf(numbers), np.float64("nan"), numbers)


def _require_dates(fields: Sequence[Field], texts: Tensor, is_known: Tensor = False) -> Tensor:
    has_digits = tf.strings.regex_full_match(texts, r".*\d\d.*")
    is_valid = tf.strings.regex_full_match(texts, ISO_DATE) | is_known
    hint = "write dates as 2024-12-31 or 2024-12-31T23:59:59Z"
    with tf.control_dependencies([_assert_valid(has_digits & ~is_valid, fields, texts, hint)]):
        return _parse_dates(tf.identity(texts))


def _assert_valid(is_invalid: Tensor, fields: Sequence[Field], texts: Tensor, hint: str) -> Tensor:
    """Return an op that fails on `31/12/2024` or `$5`, whose score as unknown would be wrong."""
    invalid = tf.boolean_mask(tf.constant([[f"{f.name}: "] for f in fields]) + texts, is_invalid)
    return tf.Assert(tf.equal(tf.size(invalid), 0), [f"{hint}, and not as in", invalid])


def _parse_numbers(texts: Tensor, has_decimal_comma: Tensor) -> Tensor:
    """Return unformatted numbers and infinities, and NaN for other text."""
    texts = tf.strings.lower(tf.strings.regex_replace(texts, f"^{WHITESPACE}|{WHITESPACE}$", ""))
    converted = tf.strings.regex_replace(tf.strings.regex_replace(texts, r"\.", "_"), ",", ".")
    numbers = _parse_decimals(tf.where_v2(has_decimal_comma, converted, texts))
    return tf.where_v2(tf.is_nan(numbers), _parse_infinities(texts), numbers)


def _parse_dates(texts: Tensor) -> Tensor:
    """Return ISO 8601 dates as days since 1970 in UTC, and NaN for other text."""
    is_date, numbers = _parse_groups(texts, ISO_DATE, defaults=[0, 0, 1, 0, 0, 0, 0, 0])
    year, month, day, hour, minute, second, zone_hours, zone_minutes = numbers
    months = 12 * year + month
    days = _compute_month_start(months) + day - 1
    is_date &= (year > 0) & (month > 0) & (day > 0) & (days < _compute_month_start(months + 1))
    minute -= tf.where_v2(zone_hours < 0, -zone_minutes, zone_minutes)
    seconds = SECONDS_PER_DAY * days + 3600 * (hour - zone_hours) + 60 * minute + second
    return tf.where_v2(is_date, seconds / SECONDS_PER_DAY, _parse_infinities(texts))


def _compute_month_start(months: Tensor) -> Tensor:
    """Return the first day of month 12·year + month, in days since 1970."""
    year, month = (months - 3) // 12, (months - 3) % 12  # from March, so that a leap day is last
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719468


def _parse_durations(texts: Tensor) -> Tensor:
    """Return durations in days, and NaN for other text."""
    durations, has_digits = _parse_infinities(texts), tf.strings.regex_full_match(texts, r".*\d.*")
    for regex in DURATION_PATTERNS:
        is_match, (days, hours, minutes, seconds) = _parse_groups(texts, regex.pattern, [0] * 4)
        in_days = (SECONDS_PER_DAY * days + 3600 * hours + 60 * minutes + seconds) / SECONDS_PER_DAY
        durations = tf.where_v2(is_match & has_digits, in_days, durations)
    return durations


def _parse_groups(texts: Tensor, pattern: str, defaults: Sequence[int]) -> tuple[Tensor, Any]:
    """Return whether each text matches `pattern`, and a tensor of numbers for each group."""
    is_match = tf.strings.regex_full_match(texts, pattern)
    groups = ",".join(rf"\{i + 1}" for i in range(len(defaults)))
    lines = tf.strings.regex_replace(tf.where_v2(is_match, texts, ""), f"^(?:{pattern})?$", groups)
    return is_match, tf.io.decode_csv(lines, [np.float64(default) for default in defaults])


def _parse_decimals(texts: Tensor) -> Tensor:
    is_number = tf.strings.regex_full_match(texts, DECIMAL_NUMBER)
    is_number &= tf.strings.length(texts) <= MAX_NUMBER_LENGTH
    return tf.strings.to_number(tf.where_v2(is_number, texts, "nan"), tf.float64)


def _parse_infinities(texts: Tensor) -> Tensor:
    is_infinite = tf.strings.regex_full_match(texts, "[-+]?inf(inity)?")
    return tf.strings.to_number(tf.where_v2(is_infinite, texts, "nan"), tf.float64)


def _to_numeric_keys(texts: Tensor) -> Tensor:
    """Return `get_canonical_key` of unformatted numbers: `7` for `007`, and `1.5` for `1.50`."""
    numbers = _parse_decimals(texts)
    numbers = tf.where_v2(tf.equal(numbers, 0), tf.abs(numbers), numbers)  # −0 becomes 0
    keys = tf.strings.as_string(numbers, precision=15, shortest=True)
    is_exact = tf.equal(tf.strings.to_number(keys, tf.float64), numbers)
    return tf.where_v2(is_exact, keys, texts)


def _trim_texts(texts: Tensor) -> Tensor:
    """Return `trim_text` of each text."""
    collapsed = tf.strings.regex_replace(texts, WHITESPACE, " ")
    return tf.strings.regex_replace(collapsed, '^ ?"*|"* ?$', "")


def _make_hash_table(entries: Mapping[str, Any], default: Any) -> Any:
    keys, values = np.array(list(entries), object), np.array(list(entries.values()))
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)
