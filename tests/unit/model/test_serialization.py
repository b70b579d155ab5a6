"""The stored keys, round trips and checksums of model.json and weights.npz."""

import json
import pickle
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from support.synthetic import YES_NO, make_customers, make_model, write_model

import fmchurn
from fmchurn.data.labels import MulticlassLabels
from fmchurn.exceptions import ModelError
from fmchurn.model.metadata import FeatureMeans, SplitInfo, TrainingInfo, ValidationInfo
from fmchurn.model.probes import make_probes
from fmchurn.model.serialization import ModelState, read_npz_weights, verify_checksums
from fmchurn.preprocessing.encoder import Field

TABLE = make_customers(100).drop(columns="customer")
FIELD_KEYS = (
    "name other levels kind knots unknown_share convention counts_ticks is_age binned whole "
    "spellings first_year is_before_format_3 cycle max_value"
)


@pytest.fixture(scope="module")
def model():
    """A model in which every optional attribute is set."""
    model = make_model(TABLE)
    n, reference_time = model.settings.feature_size, Field("month", 0, {}, "date", [0.0])
    columns = {"group_column": "customer", "time_column": "month", "weight_column": "weight"}
    columns |= {"reference_month": Field("m", 0, {}, "month", [0.0]), "is_time_shared": True}
    split = SplitInfo("Held out 20 rows.", 20, 10, True, 0.05)
    return replace(
        model,
        encoder=replace(
            model.encoder, transform_labels=YES_NO, reference_time=reference_time, **columns
        ),
        training=TrainingInfo("t.csv", 100, 30, 16, True, "sgd", "Clipped", True),
        validation=ValidationInfo({"auc": 0.8}, {"auc": 0.5}, {"auc": 0.7}, split),
        offset=np.arange(n) / 2,
        has_float64_output=True,
        libffm_fields=np.arange(n) // 2,
        warnings=("a warning",),
        leak_columns=("plan",),
        latest_means=FeatureMeans(np.arange(n) / n, 40),
        added_variables={"deep/kernel": np.eye(2)},
        probes=make_probes(model.weights),
    )


@pytest.fixture
def directory(model):
    return write_model(model)


def read_description(directory):
    return json.loads((directory / "model.json").read_text())


def assert_same_state(actual, expected):
    for field in fields(ModelState):
        np.testing.assert_equal(getattr(actual, field.name), getattr(expected, field.name))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (
            [],
            "format settings trained_on warnings held_out metrics precise_output labels encoder "
            "leak_columns checksums checksum",
        ),
        (
            ["settings"],
            "feature_size fm_v_size loss_fuc train_optimizer learning_rate reg_type reg_param_w "
            "reg_param_v decaylearning_rate num_classes sparse seed initializer",
        ),
        (["trained_on"], "source demo rows steps batch_size sampled subclass chosen_by_test_rows"),
        (["held_out"], "how rows customers by_time auc_margin"),
        (["labels"], "positive negative"),
        (
            ["encoder"],
            "fields id_columns label by_position learnt written_labels snapshot group_column "
            "time_column weight_column month is_time_shared",
        ),
        (["encoder", "written_labels"], "positive negative"),
        (["encoder", "snapshot"], FIELD_KEYS),
        (["encoder", "fields", 0], FIELD_KEYS),
    ],
    ids=lambda value: ".".join(map(str, value)) if isinstance(value, list) else "",
)
def test_description_has_exactly_the_pinned_keys(directory, path, expected):
    stored = read_description(directory)
    for key in path:
        stored = stored[key]
    assert set(stored) == set(expected.split())


def test_weights_file_has_exactly_the_pinned_arrays(directory):
    with np.load(directory / "weights.npz") as file:
        assert set(file) == {
            *("b", "w", "v", "slot_means", "field_means", "centre", "fields"),
            *("probe_ids", "probe_values", "probe_scores", "variables/deep/kernel"),
            *("latest_means", "latest_row_count"),
        }


def test_unset_training_attributes_are_not_stored():
    stored = read_description(write_model(make_model(TABLE)))
    assert list(stored["trained_on"]) == ["source", "demo", "rows", "steps", "batch_size"]


def test_files_round_trip_every_attribute(model, directory):
    assert_same_state(fmchurn.load(directory), model)


def test_pickle_round_trips_every_attribute(model):
    assert_same_state(pickle.loads(pickle.dumps(model)), model)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(None, None), (MulticlassLabels(["A", "b", "c"]), {"names": ["A", "b", "c"]})],
)
def test_files_round_trip_other_tasks(labels, expected):
    model = make_model(TABLE, labels=labels)
    assert read_description(directory := write_model(model))["labels"] == expected
    assert_same_state(fmchurn.load(directory), model)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "holds no fmchurn model"), ("{", "damaged"), ('{"format": 99}', "format 99; upgrade")],
)
def test_load_rejects_unreadable_description(text, message):
    Path("model").mkdir()
    if text:
        Path("model/model.json").write_text(text)
    with pytest.raises(ModelError, match=f"^model.*{message}"):
        fmchurn.load("model")


def test_load_rejects_weights_of_another_shape(model):
    settings, training = (
        replace(model.settings, fm_v_size=5),
        replace(model.training, subclass=None),
    )
    directory = write_model(replace(model, settings=settings, training=training))
    with pytest.raises(ModelError, match="v has shape"):
        fmchurn.load(directory)


def test_checksum_ignores_indentation_and_line_endings(model, directory):
    text = json.dumps(read_description(directory), indent=4)
    (directory / "model.json").write_text(text, newline="\r\n")
    assert_same_state(fmchurn.load(directory), model)


def test_checksum_detects_changed_weights(directory):
    with np.load(directory / "weights.npz") as file:
        arrays = dict(file)
    np.savez(directory / "weights.npz", **arrays | {"w": -arrays["w"]})
    with pytest.raises(ModelError, match="weights.npz does not match its checksum"):
        fmchurn.load(directory)


def test_checksum_detects_changed_encoder(directory):
    stored = read_description(directory)
    next(field for field in stored["encoder"]["fields"] if field["knots"])["knots"][0] -= 1
    (directory / "model.json").write_text(json.dumps(stored))
    with pytest.raises(ModelError, match="model.json does not match its checksum"):
        fmchurn.load(directory)


def test_verify_checksums_detects_changed_graph(model, tmp_path):
    Path("saved_model.pb").write_text("graph")
    model.write(tmp_path)
    verify_checksums(tmp_path)
    Path("saved_model.pb").write_text("changed")
    with pytest.raises(ModelError, match="saved_model.pb is missing or damaged"):
        verify_checksums(tmp_path)


@pytest.mark.parametrize("w", [[np.nan, 0], [0, 0, 0]])
def test_read_npz_weights_rejects_invalid_array(w):
    np.savez("weights.npz", b=0, w=w, v=np.zeros((2, 4)))
    with pytest.raises(ModelError, match="weights.npz must hold finite"):
        read_npz_weights(Path("weights.npz"))
