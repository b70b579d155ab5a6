"""Category names: their assignment in training, their lookup in scoring, and tokenization."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fmchurn.data.labels import get_boolean_synonyms
from fmchurn.data.values import (
    CURRENCY_SYMBOLS,
    Value,
    format_value,
    get_canonical_key,
    normalize_text,
    normalize_value,
)

MULTI_VALUED_TYPES = ("set", "words")  # lists such as `tv|fiber`, and free text
# Applied before splitting: N/A is one word, and Chinese has no spaces between words.
TOKEN_REWRITES = {"set": [], "words": [(r"(?i)^\s*#?n/a\s*$", ""), (r"\p{Han}", r" \0 ")]}
TOKEN_SEPARATORS = {"set": r"[|;,；，、]|' '", "words": r"[^\pL\pM\pN_]+"}  # NumPy writes `' '`
TOKEN_WRAPPERS = "[]{}'\" "  # the brackets and quotes of Python, JSON and SQL lists
SAMPLE_SIZE = 5000  # unique values that `is_multi_valued` inspects
_CURRENCY = re.compile(f"[{CURRENCY_SYMBOLS}]")


def assign_categories(
    values: Sequence[Value], decimal: str | None = None, splits_missing: bool = False
) -> list[str]:
    """Return the category of each value, which is normally its canonical key.

    Values with one key stay distinct if they look like different codes: `1.1` and `1.10`, `$10`
    and `€10`, or `aB3x` and `Ab3X`. With `splits_missing`, so do `NA` and a blank.
    """
    names = [get_canonical_key(value, decimal) for value in values]
    key_counts, indices_by_key = Counter(names), defaultdict(list)
    for index, key in enumerate(names):
        if key_counts[key] > 1:
            indices_by_key[key].append(index)
    variants = {key: [values[i] for i in indices] for key, indices in indices_by_key.items()}
    # In a column of mixed-case codes, `ab3x` and `AB3X` are different codes too.
    is_case_sensitive = any(map(_has_case_sensitive_codes, variants.values())) and (
        2 * sum(_has_mixed_case(format_value(value)) for value in values) >= len(values)
    )
    for key, indices in indices_by_key.items():
        if key:
            split_names = _split_category(key, variants[key], is_case_sensitive)
        else:
            split_names = _split_missing(variants[key]) if splits_missing else [""] * len(indices)
        for index, name in zip(indices, split_names, strict=True):
            names[index] = name
    return names


def _split_category(key: str, variants: Sequence[Value], is_case_sensitive: bool) -> list[str]:
    """Return a category for each of the values whose canonical key is `key`."""
    texts = list(map(_trim_value, variants))
    if (is_case_sensitive or _has_case_sensitive_codes(variants)) and len(set(texts)) > 1:
        return texts
    texts = list(map(normalize_value, variants))
    if len(set(_CURRENCY.findall("".join(texts)))) > 1:
        return [symbol[0] + key if (symbol := _CURRENCY.search(text)) else key for text in texts]
    codes = {text for text in texts if re.fullmatch(r"\d[\d.e]*", text)}
    return [text if len(codes) > 1 and text in codes else key for text in texts]


def _split_missing(variants: Sequence[Value]) -> list[str]:
    """Map only one word to "". A blank is preferred, and `NA`, which is also a code, is last."""
    words = [normalize_text(format_value(value)) for value in variants]
    missing = min(words, key=lambda word: (word != "", word == "na", word))
    return ["" if word == missing else word for word in words]


def _has_case_sensitive_codes(variants: Sequence[Value]) -> bool:
    """Case conversion gives lower, upper or title case, so two mixed-case forms are two codes."""
    return len(set(filter(_has_mixed_case, set(map(_trim_value, variants))))) > 1


def _has_mixed_case(text: str) -> bool:
    words = re.findall(r"[^\W_]+", text)
    return any(word not in (word.lower(), word.upper(), word.capitalize()) for word in words)


def _trim_value(value: Value) -> str:
    return " ".join(format_value(value).split()).strip('"')


def count_categories(
    values: Sequence[Value],
    counts: Iterable[Any],
    decimal: str | None = None,
    splits_missing: bool = False,
) -> Counter[str]:
    """Return the sum of `counts` by category. Values with a count of 0 are ignored."""
    present = [(value, count) for value, count in zip(values, counts, strict=True) if count]
    names = assign_categories([value for value, _ in present], decimal, splits_missing)
    totals: Counter[str] = Counter()
    for name, (_, count) in zip(names, present, strict=True):
        totals[name] += count
    return totals


def get_display_names(
    values: Sequence[Value], counts: Any, decimal: str | None = None, splits_missing: bool = False
) -> dict[str, str]:
    """Return each category's most frequent original text, except that `7.0` is shown as `7`."""
    names, display_names = assign_categories(values, decimal, splits_missing), {}
    for index in np.argsort(counts, kind="stable").tolist():
        name, text = names[index], format_value(values[index]).strip()
        display_names[name] = name if re.fullmatch(r"-?\d+[.,]0+", text) else text
    return display_names


class CategoryLookup:
    """An index of category names by trimmed text, normalized text and canonical key."""

    def __init__(self, names: Collection[str], decimal: str | None = None) -> None:
        self._names = set(names)
        self._decimals = (",", ".") if decimal == "," else (".", ",")
        self._has_currencies = any(map(_CURRENCY.search, names))
        texts = {name: normalize_value(name) for name in names}
        keys = {name: get_canonical_key(name) for name in names}
        text_counts, key_counts = Counter(texts.values()), Counter(keys.values())
        index = {text: name for name, text in texts.items()}
        # Names that have the same normalized text are distinguished by their trimmed text.
        colliding_names = [name for name, text in texts.items() if text_counts[text] > 1]
        self.by_text: dict[str, str] = {}
        for name in colliding_names:
            if not texts[name]:
                self.by_text |= dict.fromkeys([name.upper(), name.title()], name)
            elif _has_mixed_case(name):
                index.pop(texts[name], None)  # another letter case could mean either code
        self.by_text |= {name: name for name in colliding_names}
        index |= {"": ""} if "" in texts else {}
        index = {
            key: name
            for name, key in keys.items()
            if key != texts[name] and not (key_counts[key] > 1 and _CURRENCY.search(name))
        } | index
        synonyms = get_boolean_synonyms(index.keys() - {""})
        self.by_normalized_text = index | {word: index[key] for word, key in synonyms.items()}

    def find(self, value: Value) -> str | None:
        """Return the name that `value` matches, or None."""
        if value in self._names:
            return value  # type: ignore[return-value]
        if self.by_text and (name := self.by_text.get(_trim_value(value))) is not None:
            return name
        text, index = normalize_value(value), self.by_normalized_text
        if text in index or text[:1].isalpha():
            return index.get(text)
        keys = [get_canonical_key(value, decimal) for decimal in self._decimals]
        if symbol := self._has_currencies and _CURRENCY.search(text):
            keys = [symbol[0] + key for key in keys] + keys
        name = next((index[key] for key in keys if key in index), None)
        is_other_currency = symbol and name and _CURRENCY.search(name) and symbol[0] not in name
        return None if is_other_currency else name


class TokenizedColumn(NamedTuple):
    """The tokens of multi-valued strings. A value that has none keeps its missing token."""

    tokens: list[str]  # unique before normalization, so two may have the same category
    token_indices: np.ndarray  # [occurrence_count], into `tokens`
    value_indices: np.ndarray  # [occurrence_count], ascending, into the tokenized values

    def to_matrix(self, column_indices: np.ndarray, column_count: int) -> sparse.csr_array:
        """Return a boolean [value_count, column_count] matrix, given each token's column."""
        coordinates = self.value_indices, column_indices[self.token_indices]
        shape = self.value_indices.max() + 1, column_count
        return sparse.csr_array((np.ones(len(self.token_indices), bool), coordinates), shape)


def tokenize_values(values: Sequence[Value], column_type: str, keeps_na: bool) -> TokenizedColumn:
    """Split the values, dropping missing tokens beside other tokens. `keeps_na` exempts `NA`."""
    import pyarrow.compute as pc  # imported late, as most tables do not need it

    texts = pa.array(list(map(format_value, values)), pa.large_string())
    for pattern, replacement in TOKEN_REWRITES[column_type]:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    lists = pc.split_pattern_regex(texts, TOKEN_SEPARATORS[column_type])
    encoded = pc.utf8_trim(lists.flatten(), TOKEN_WRAPPERS).dictionary_encode()
    tokens, token_indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    value_indices = lists.value_parent_indices().to_numpy()
    is_present = np.array(
        [bool(normalize_value(t)) or (keeps_na and normalize_text(t) == "na") for t in tokens]
    )[token_indices]
    is_kept = is_present | (np.bincount(value_indices, is_present) == 0)[value_indices]
    return TokenizedColumn(tokens, token_indices[is_kept], value_indices[is_kept])


def is_multi_valued(values: Sequence[Value]) -> bool:
    """Return whether tokens occur at several positions in the values, unlike in `Austin, TX`."""
    tokens, indices, value_indices = tokenize_values(values[:SAMPLE_SIZE], "set", keeps_na=True)
    positions = np.arange(len(indices)) - value_indices.searchsorted(value_indices)
    position_counts = np.bincount(np.unique(positions * len(tokens) + indices) % len(tokens))
    unordered_fraction = (position_counts > 1)[indices].mean()
    is_prose = np.array([token.count(" ") for token in tokens])[indices].mean() > 1.5
    has_separators = (positions > 0).sum() >= (positions == 0).sum() / 10
    return bool(has_separators and unordered_fraction > (0.8 if is_prose else 0.25))
