"""The SavedModel's `records` signature, compared with the NumPy encoder and scorer."""

import json
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support.commands import predict_scores, run_command
from support.fitting import fit_random_weights
from support.paths import ROOT, SHARED, needs_shared
from support.synthetic import make_model

import fmchurn
from fm_graph import Weights
from fmchurn.data.values import normalize_text
from fmchurn.model.encoder_graph import WHITESPACE, normalize_characters
from fmchurn.model.metadata import TrainingInfo
from fmchurn.model.model import build_model
from fmchurn.model.saved_model import export_model, get_input_keys
from fmchurn.model.shapley import TrainingMeans
from fmchurn.preprocessing.feature_index import read_feature_index
from fmchurn.settings import Settings

CATEGORIES = {
    "home town": ["Straße", "İzmir", "ΟΔΟΣ", "Café", "서울", "New  York", "ｶﾞｽ", "", "مُحَّمد"],
    "套餐 类型": ["月付（自动）", "年付", "ＶＩＰ", "5%", "$1,000"],
    "zip": ["01234", "7", "1.5", "0.00001", "-3", "12345678901234567890", "1.1", "1.10"],
    "autopay": ["Yes", "No"],
}
UNSEEN_VALUES = [
    "",
    " ",
    "NA",
    "n/a",
    "#DIV/0!",
    "?",
    "Mars",
    "火星",
    "é",
    "😀",
    "a\nb",
    "TRUE",
    "0",
]
UNSEEN_VALUES += ["007", "7.0", "1.50", "1234", "1e-5", "-0", "0012345678901234567890", '"年付"']
TAGS = ["tv", "Fibre", "手机", "Crème brûlée", "7"]
WORDS = ["slow", "Réseau", "网络很慢", "can't", "x_1", "N/A", "नमस्ते"]
COLUMN_FLAGS = ["--label=churn", "--categorical=" + ",".join(CATEGORIES), "--numeric=月数,age"]
COLUMN_FLAGS += ["--multi_valued=tags,extras,remark"]
MODEL_FLAGS = {
    "ages": ["--reg_type=l2_reg", "--positive_label=1", "--time_column=month"],
    "bins": ["--num_classes=3"],
    "knots": ["--reg_type=l2_reg", "--loss_fuc=Squared_error"],
}
PUBLIC_TABLE_FLAGS = {
    "telco.csv": ["--label=Churn"],
    "iranian.csv": ["--label=Churn"],
    "orange.csv": ["--label=Churn"],
    "orange-french-excel.csv": ["--label=Churn", "--positive_label=VRAI"],
    "bank_marketing.csv.gz": ["--label=y"],
    "adult.data.gz": ["--label=c14", "--positive_label=>50K"],
    "diabetes.csv.gz": [
        "--label=readmitted",
        "--positive_label=<30,>30",
        "--categorical=diag_1,diag_2,diag_3",  # as inferred from the entire table
    ],
    "shoppers.csv.gz": ["--label=Revenue"],
    "coupon.csv.gz": ["--label=Y"],
}


def load_records_signature(directory):
    """Return a function from columns to predictions. A session loads faster than TensorFlow 2."""
    session = tf.compat.v1.Session(graph=tf.Graph())
    meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(directory))
    signature = meta_graph.signature_def["records"]

    def score_columns(columns):
        feed = {info.name: columns[key] for key, info in signature.inputs.items()}
        return session.run(signature.outputs["output"].name, feed)

    return score_columns


def to_request_columns(model, table, decimal="."):
    """Return a table of text as a client sends it, with numbers only for purely numeric fields."""
    columns = table.to_dict("list")
    for field in model.encoder.inputs:
        if field.is_purely_numeric:
            texts = table[field.name].str.replace(decimal, ".")
            columns[field.name] = pd.to_numeric(texts, errors="coerce").tolist()
    return columns


def export_index_model(path):
    """Export random weights for the feature index at `path`, and return the directory."""
    encoder, rng = read_feature_index(path), np.random.default_rng(0)
    n, training = encoder.feature_count, TrainingInfo("synthetic data", 1, 0, 1)
    weights = Weights(*(np.float32(rng.normal(0, 0.1, shape)) for shape in [(), n, (n, 8)]))
    model = build_model(weights, Settings(n), training, TrainingMeans(np.ones(n)), encoder=encoder)
    return export_model(model, Path("FM_churn.pb"))


def make_text_variant(rng, text):
    forms = [str, str.upper, str.lower, str.title, " {}\t".format, "\u3000{}\xa0".format]
    return unicodedata.normalize(rng.choice(["NFC", "NFD"]), rng.choice(forms)(text))


def make_text_table(rng, row_count, has_unseen):
    """Return text columns of every type. With `has_unseen`, add values that training lacks."""

    def draw_timestamps(span):
        offsets = rng.integers(-span, span, row_count).astype("m8[s]")
        forms = ["{:.10}", "{}", "{}Z", "{}.75+05:30", "{}-0330", "{:.16}", " {} ", "{:.7}"]
        forms = forms if has_unseen else forms[:2]
        return [rng.choice(forms).format(str(t)) for t in np.datetime64("2023-01-01") + offsets]

    def draw_lists(values, forms):
        values = values + UNSEEN_VALUES * has_unseen
        lists = (rng.choice(values, rng.integers(5)).tolist() for _ in range(row_count))
        return [rng.choice(forms)(tokens) for tokens in lists]

    def replace_some(values, replacements, fraction=0.2):
        is_replaced = rng.random(row_count) < fraction
        return np.where(is_replaced, rng.choice(replacements, row_count), values).tolist()

    def add_unseen(seen, unseen=()):
        return seen + ["", "inf", "-inf", *unseen] * has_unseen

    table = {name: rng.choice(values, row_count).tolist() for name, values in CATEGORIES.items()}
    months = np.repeat(pd.date_range("2026-01", periods=6, freq="MS").astype(str), row_count // 6)
    if has_unseen:
        for name, values in table.items():
            table[name] = replace_some([make_text_variant(rng, v) for v in values], UNSEEN_VALUES)
        months = rng.choice(["2026-07-01", "2026-08-01"], row_count)
        months = replace_some(months, add_unseen([]), 0.1)
    fees = rng.normal(50, 20 + 30 * has_unseen, row_count).round(2)
    ages = (rng.integers(21, 50, row_count) / rng.choice([1, 2], row_count)).astype(str)
    age_words = add_unseen(["50plus", "below21", ""], ["50PLUS ", "60plus", " 3e1", "NA", "火星"])
    date_words = add_unseen(["", "never"], ["Soon", "2023-02-29", "0000-00-00", "1900-03-01"])
    spans = pd.to_timedelta(rng.integers(0, 10**6 * (1 + has_unseen), row_count), "s")
    waits = [rng.choice([str, pd.Timedelta.isoformat])(span) for span in spans]
    table |= {
        "fee ($)": replace_some(fees, add_unseen([""])),
        "月数": replace_some(rng.integers(0, 40, row_count), add_unseen(["0"])),
        "age": replace_some(ages, age_words, 0.3),
        "joined on": replace_some(draw_timestamps(10**8 * (1 + 9 * has_unseen)), date_words),
        "month": months,
        "wait": replace_some(waits, add_unseen([""], ["P", "5", "-1 days +23:00:00", "4:00:00"])),
        "tags": draw_lists(TAGS, ["|".join, "， ".join, str]),
        "extras": draw_lists(TAGS[:3], [";".join, json.dumps]),
        "remark": draw_lists(WORDS, [" ".join, "! ".join]),
        "churn": rng.integers(0, 3, row_count).astype(str),
    }
    return pd.DataFrame(table)


@pytest.fixture(scope="module")
def unseen_table():
    return make_text_table(np.random.default_rng(1), 1000, has_unseen=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each of `MODEL_FLAGS`' models, with its loaded `records` signature."""
    directory, result = tmp_path_factory.mktemp("records"), {}
    table = make_text_table(np.random.default_rng(0), 600, has_unseen=False)
    table.to_csv(path := directory / "train.csv", index=False)
    for name, flags in MODEL_FLAGS.items():
        fit_random_weights(path, *COLUMN_FLAGS, *flags, f"--export_dir={directory / name}")
        model = fmchurn.load(directory / name)
        result[name] = model, load_records_signature(model.directory)
    return result


@pytest.fixture(scope="module")
def decimal_comma_model(tmp_path_factory):
    """The model and signature for a column of numbers with decimal commas, and of words."""
    directory = tmp_path_factory.mktemp("decimal_comma")
    sizes = [*(f"{n},5" for n in range(40)), *["unknown", "1-5"] * 10]
    lines = [f"{size};{i % 2}\n" for i, size in enumerate(sizes)]
    (directory / "t.csv").write_text("".join(["size;label\n", *lines]))
    flags = ["--numeric=size", "--reg_type=l2_reg", f"--export_dir={directory}/model"]
    fit_random_weights(directory / "t.csv", *flags)
    return fmchurn.load(directory / "model"), load_records_signature(directory / "model/1")


def test_models_cover_every_field_type(models):
    fields = [field for model, _ in models.values() for field in model.encoder.fields]
    types = {(field.column_type, field.is_age, field.is_binned) for field in fields}
    expected = {"category", "number", "date", "duration", "set", "words"}
    assert {field.column_type for field in fields} == expected
    assert {("date", True, False), ("date", False, True), ("number", False, False)} <= types


@pytest.mark.parametrize("name", MODEL_FLAGS)
def test_records_equal_predict_on_missing_unseen_and_non_ascii_values(models, unseen_table, name):
    model, score_columns = models[name]
    with pytest.warns(UserWarning):
        expected = model.predict(unseen_table)
    actual = score_columns(to_request_columns(model, unseen_table))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["joined on", "month"])
def test_records_reject_non_iso_date_and_name_its_field(models, unseen_table, name):
    model, score_columns = models["ages"]
    columns = to_request_columns(model, unseen_table[:2]) | {name: ["2024-12-31", "31/12/2024"]}
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{name}: 31/12/2024"):
        score_columns(columns)


@needs_shared
@pytest.mark.parametrize("name", PUBLIC_TABLE_FLAGS)
def test_records_equal_predict_on_public_table(name):
    sep = ";" if name.startswith(("orange-", "bank", "coupon")) else ","
    options = {"sep": sep, "dtype": str, "keep_default_na": False, "nrows": 12_500}
    if name.startswith("adult"):
        options["names"] = [f"c{i}" for i in range(15)]
    table = pd.read_csv(SHARED / "tables" / name, **options)
    table.sample(500, random_state=0).to_csv("sample.csv", sep=sep, index=False)
    fit_random_weights("sample.csv", *PUBLIC_TABLE_FLAGS[name])
    table = table.sample(min(len(table), 3000), random_state=1)
    table.to_csv("all.csv", sep=sep, index=False)  # which has values that the sample lacks
    expected, model = predict_scores("all.csv"), fmchurn.load("FM_churn.pb")
    assert expected.std() > 0.01
    columns = to_request_columns(model, table, "," if "french" in name else ".")
    actual = load_records_signature(model.directory)(columns)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_records_parse_numbers_with_training_decimal_separator(decimal_comma_model):
    model, score_columns = decimal_comma_model
    columns = {"size": ["7,25", " 8 ", "-,5", "Unknown", "1-5"]}
    expected = model.predict(pd.DataFrame(columns))
    assert len(set(expected)) == 5
    np.testing.assert_allclose(score_columns(columns), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("text", ["1.000", "7.25", "$5", "(5)", "5%", "1 000"])
def test_records_reject_formatted_number(decimal_comma_model, text):
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(f"size: {text}")):
        decimal_comma_model[1]({"size": ["1", text]})


def test_records_accept_empty_batch(decimal_comma_model):
    assert decimal_comma_model[1]({"size": []}).shape == (0,)


def test_records_equal_predict_with_named_feature_index():
    score_columns = load_records_signature(export_index_model(ROOT / "churn_featindex.txt"))
    run_command("demo", "--rows=300")
    table = pd.read_csv("churn_test.csv", dtype=str, keep_default_na=False)
    actual = score_columns(table.to_dict("list"))
    np.testing.assert_allclose(actual, predict_scores("churn_test.csv"), rtol=0, atol=1e-6)
    assert score_columns(table[:0].to_dict("list")).shape == (0,)


def test_records_equal_predict_with_positional_feature_index():
    Path("index.txt").write_text("0:other 3\n0:A 0\n0:a 1\n0:NULL 2\n0:1,5 4\n")
    values = ["A", "a", " A", "", "b", "OTHER", "1.5", "1,5"]
    actual = load_records_signature(export_index_model(Path("index.txt")))({"field 0": values})
    assert len(set(actual)) == 5
    pd.DataFrame({"id": range(8), "x": values}).to_csv("new.csv", index=False)
    np.testing.assert_allclose(actual, predict_scores("new.csv"), rtol=0, atol=1e-6)


def test_records_load_with_names_that_are_invalid_python_parameters():
    names = ["class", "class_", "self", "area m²", "fee ($)", "fee (%)", "ids", "1", "a/b:0"]
    rng, keys = np.random.default_rng(0), get_input_keys(names)
    table = pd.DataFrame({name: rng.choice(["a", "b", "c"], 60) for name in names})
    model = make_model(table)
    loaded = tf.saved_model.load(str(export_model(model, Path("FM_churn.pb"))))
    actual = loaded.signatures["records"](**{keys[n]: tf.constant(list(table[n])) for n in names})
    np.testing.assert_allclose(actual["output"], model.predict(table), rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def assigned_characters():
    return [c for c in map(chr, range(sys.maxunicode)) if unicodedata.category(c)[0] != "C"]


def test_normalize_characters_equals_decomposed_normalize_text(assigned_characters):
    text = "x".join(["", *assigned_characters, ""])
    assert normalize_characters(text) == unicodedata.normalize("NFKD", normalize_text(text))


def test_whitespace_pattern_equals_isspace(assigned_characters):
    characters = [*map(chr, range(0xA0)), *assigned_characters]
    is_space = tf.strings.regex_full_match(characters, WHITESPACE).numpy().tolist()
    assert is_space == list(map(str.isspace, characters))
