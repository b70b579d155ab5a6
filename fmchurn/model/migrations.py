"""Upgrading the model.json or the pickle of an earlier format to the current one."""

import re
from typing import Any

from fmchurn.data.values import get_canonical_key

MODEL_FORMAT = 3
# Formats 1 and 2 named a token of a list by its `repr`, such as `np.str_('tv')`.
TOKEN_REPR = re.compile(r"(?i)(?:np\.[a-z]+\d*_?|decimal)\('?(.*?)'?\)")


def migrate_description(stored: dict[str, Any]) -> None:
    """Upgrade the content of a model.json in place. The model keeps its scores."""
    encoder = stored["encoder"] or {"fields": []}
    if stored["format"] < 2:
        stored["precise_output"] = False
        if stored["labels"] and stored["labels"]["negative"] is not None:
            stored["labels"] = stored["labels"] | {"negative": [stored["labels"]["negative"]]}
        for field in encoder["fields"]:
            field["counts_ticks"] = field["kind"] == "number"
    if stored["format"] < 3:
        stored.update({"warnings": [], "held_out": {}} | stored)
        encoder.update({"written_labels": None, "snapshot": None} | encoder)
        for field in filter(None, [*encoder["fields"], encoder["snapshot"]]):
            _migrate_format_2_field(field)


def migrate_pickle_state(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a pickled model's description and arrays. Format 1 pickled its attributes instead."""
    if not isinstance(state, dict):
        return state
    parts = {key: state[key] and vars(state[key]) for key in ("settings", "labels")}
    weights = dict(zip(("b", "w", "v"), state["weights"], strict=True))
    return state | parts | {"format": 1}, weights | state["means"]


def _migrate_format_2_field(field: dict[str, Any]) -> None:
    field["is_before_format_3"] = True
    vocabulary, display_names = field["levels"], field.setdefault("spellings", {})
    for name in list(vocabulary) if field["kind"] == "set" else []:
        match = TOKEN_REPR.fullmatch(display_names.get(name, name))
        if match and (token := get_canonical_key(match[1])) not in vocabulary:
            vocabulary[token], display_names[token] = vocabulary.pop(name), match[1]
            display_names.pop(name, None)
