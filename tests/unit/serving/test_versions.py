import asyncio
import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.serving import make_feature_model, make_record_model
from support.synthetic import make_customers, make_model, write_model

from fmchurn.data.labels import Labels, MulticlassLabels
from fmchurn.exceptions import ModelError, ParameterError
from fmchurn.model.metadata import ValidationInfo
from fmchurn.serving.versions import VersionManager, find_incompatibility

BASE = Path("FM_churn.pb")
MODEL, RETRAINED, TABLE_MODEL = make_feature_model(), make_feature_model(1), make_record_model()
FLIPPED = replace(MODEL, labels=Labels(["0"], ["1"]))
DEMO = replace(MODEL, training=replace(MODEL.training, is_demo=True))
WEAK = replace(MODEL, validation=ValidationInfo({"log_loss": 0.9}, {"log_loss": 0.6}))
NO_YES, ONE_ZERO = Labels(["no"], ["yes"]), Labels(["1"], ["0"])


def write_versions(models):
    for version, model in models.items():
        write_model(model, BASE / str(version))


def start_manager(models, accepted_version=None):
    write_versions(models)
    manager = VersionManager(BASE)
    manager.start(accepted_version)
    return manager


def poll_version(manager):
    asyncio.run(manager.poll())
    return manager.current.version


def is_serving(manager, model):
    return (manager.current.model.weights.w == model.weights.w).all()


def replace_encoder(**changes):
    return {"encoder": replace(TABLE_MODEL.encoder, **changes)}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (replace_encoder(label="complained"), "'complained', not 'churn'"),
        ({"labels": NO_YES}, "positive label is 'no'"),
        (replace_encoder(transform_labels=NO_YES) | {"labels": ONE_ZERO}, "positive label"),
        ({"labels": MulticlassLabels(["a", "b", "c"])}, "its classes differ"),
        (
            {"labels": None, "settings": replace(TABLE_MODEL.settings, loss_fuc="Squared_error")},
            "predicts a number",
        ),
        ({"encoder": None}, "its fields differ"),
    ],
)
def test_changed_meaning_is_incompatible(changes, reason):
    assert reason in find_incompatibility(
        TABLE_MODEL, replace(TABLE_MODEL, **changes), False, False
    )


def test_equivalent_label_is_compatible():
    candidate = replace(TABLE_MODEL, labels=ONE_ZERO, **replace_encoder(label="CHURN"))
    assert find_incompatibility(TABLE_MODEL, candidate, False, False) is None


def test_additional_field_is_compatible_only_in_rollback():
    current = make_model(make_customers(200)[["plan", "churn"]])
    assert "its fields differ" in find_incompatibility(current, TABLE_MODEL, False, False)
    assert find_incompatibility(current, TABLE_MODEL, True, False) is None


def test_field_name_with_other_separators_is_compatible():
    table = make_customers(200)[["plan", "churn"]]
    current, candidate = (
        make_model(table.rename(columns={"plan": name})) for name in ("price_plan", "Price Plan")
    )
    assert find_incompatibility(current, candidate, False, False) is None


def test_other_feature_count_is_incompatible():
    candidate = replace(MODEL, settings=replace(MODEL.settings, feature_size=200))
    assert "other inputs: 200 features" in find_incompatibility(MODEL, candidate, False, False)


def test_poll_switches_to_higher_version():
    manager = start_manager({1: MODEL})
    write_versions({2: RETRAINED})
    assert poll_version(manager) == 2 and is_serving(manager, RETRAINED)
    assert manager.ended == {1: ""}


@pytest.mark.parametrize(
    ("model", "reason"),
    [(DEMO, "demo"), (FLIPPED, "positive label is '0', not '1'"), (WEAK, "worse than the base")],
)
def test_poll_rejects_unsuitable_version_once(model, reason, caplog):
    manager = start_manager({1: MODEL})
    write_versions({2: model})
    assert poll_version(manager) == poll_version(manager) == 1 and reason in manager.ended[2]
    assert caplog.text.count("not serving") == 1


def test_poll_retries_partly_copied_version():
    manager = start_manager({1: MODEL})
    (directory := BASE / "2").mkdir()
    (graph := directory / "saved_model.pb").write_text("graph")
    RETRAINED.write(directory)
    graph.unlink()
    assert poll_version(manager) == 1 and "missing" in manager.ended[2]
    graph.write_text("graph")
    assert poll_version(manager) == 2


def test_poll_rejects_altered_model_json():
    manager = start_manager({1: TABLE_MODEL})
    path = write_model(TABLE_MODEL, BASE / "2") / "model.json"
    stored = json.loads(path.read_text())
    next(field for field in stored["encoder"]["fields"] if field["knots"])["knots"][1] += 1
    path.write_text(json.dumps(stored))
    assert poll_version(manager) == 1 and "checksum" in manager.ended[2]


@pytest.mark.parametrize("is_in_worker", [False, True])
def test_refit_is_accepted_until_client_sends_feature_indices(is_in_worker):
    manager = start_manager({1: TABLE_MODEL})
    write_versions({2: make_record_model(1)})
    assert poll_version(manager) == 2
    body = b'{"signature_name": "sparse", "instances": [{"ids": [1], "values": [1]}]}'
    if is_in_worker:
        asyncio.run(manager.current.answer_in_worker(body, False))
    else:
        manager.current.answer(body)
    write_versions({3: TABLE_MODEL})
    assert poll_version(manager) == 2
    assert "feature layout differs, and a client has sent feature indices" in manager.ended[3]


def test_deletion_rolls_back_to_compatible_version():
    manager = start_manager({1: MODEL, 2: FLIPPED, 3: WEAK, 4: RETRAINED})
    shutil.rmtree(BASE / "4")
    assert poll_version(manager) == 1 and manager.ended[4] == ""
    write_versions({4: RETRAINED})
    assert poll_version(manager) == 4 and 4 not in manager.ended


def test_unrelated_file_does_not_reload_version(caplog):
    caplog.set_level(logging.INFO, "fmchurn")
    manager = start_manager({1: MODEL})
    (BASE / "1/notes.txt").write_text("unrelated")
    assert poll_version(manager) == 1 and caplog.text.count("serving FM_churn.pb/1, ") == 1


def test_new_model_under_current_number_is_served():
    manager = start_manager({4: MODEL})
    (BASE / "4").rename("previous")
    write_versions({4: RETRAINED})
    assert poll_version(manager) == 4 and is_serving(manager, RETRAINED)


def test_deleted_base_keeps_model_until_new_version_appears():
    manager = start_manager({4: MODEL})
    shutil.rmtree(BASE)
    assert poll_version(manager) == 4
    write_versions({1: RETRAINED})
    assert poll_version(manager) == 1 and is_serving(manager, RETRAINED)


@pytest.mark.parametrize("model", [DEMO, WEAK], ids=["demo", "worse_than_base_rate"])
def test_start_skips_defective_version(model):
    assert start_manager({1: MODEL, 2: model}).current.version == 1


def test_start_skips_empty_directory():
    (BASE / "2").mkdir(parents=True)
    assert start_manager({1: MODEL}).current.version == 1


def test_first_start_rejects_flipped_version():
    manager = start_manager({1: MODEL, 2: FLIPPED})
    assert manager.current.version == 1
    assert "is '0', not '1'" in manager.ended[2] and "`accept_version=2`" in manager.ended[2]


def test_restart_keeps_contract_after_its_version_is_deleted():
    start_manager({1: MODEL})
    shutil.rmtree(BASE / "1")
    assert start_manager({2: FLIPPED, 3: RETRAINED, 4: FLIPPED}).current.version == 3


def test_restart_without_compatible_version_raises():
    start_manager({1: MODEL})
    shutil.rmtree(BASE / "1")
    with pytest.raises(ModelError, match="no version in FM_churn.pb can be served"):
        start_manager({2: FLIPPED})


def test_accepted_version_sets_contract_for_later_starts():
    assert start_manager({1: MODEL, 2: FLIPPED}, accepted_version=2).current.version == 2
    assert start_manager({}).current.version == 2


def test_missing_accepted_version_raises():
    with pytest.raises(ParameterError, match="has no version 3") as raised:
        start_manager({1: MODEL}, accepted_version=3)
    assert (raised.value.parameter, raised.value.value) == ("accept_version", 3)
