"""FFM and DeepFM: against NumPy in both loops, and through train.py on synthetic data."""

import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax
from support.commands import (
    QUICK_TRAIN_FLAGS,
    get_command_error,
    parse_logged_metrics,
    predict_scores,
    run_command,
)
from support.files import are_weights_equal
from support.graphs import score_exported_graphs
from support.references import score_deepfm, score_ffm, sigmoid

import fmchurn
import train
from fm_graph import CHOICES, tf
from fmchurn.architectures.deepfm import DeepFM
from fmchurn.architectures.ffm import FFM
from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.model.equation import INPUT_NAMES, OUTPUT_NAMES, build_equation
from fmchurn.model.graph_scorer import GraphScorer
from fmchurn.settings import Settings
from fmchurn.training.batching import build_batches
from fmchurn.training.layout import add_field_columns, choose_layout
from fmchurn.training.steps import CompiledSteps, FedSteps
from fmchurn.training.trainer import Trainer
from fmchurn.utils.tf_runtime import assign_variables, make_session_config

REFERENCES = {FFM: score_ffm, DeepFM: score_deepfm}
SIZES, ROW_COUNT = (2, 3, 2, 4, 3), 256
ONE_FIELD_PER_COLUMN, SHARED_FIELDS = np.repeat([2, 0, 4, 1, 3], SIZES), np.arange(14) % 3


@pytest.fixture
def session():
    with tf.Graph().as_default(), tf.Session(config=make_session_config()) as session:
        yield session


def make_rows(name, rng):
    x = np.hstack([np.eye(size)[rng.integers(size, size=ROW_COUNT)] for size in SIZES])
    values = rng.normal(size=x.shape)
    is_entry = rng.random(x.shape) < (0.8 if name == "dense" else rng.random((len(x), 1)) ** 3)
    return np.float32({"one_hot": x, "real": x * values}.get(name, values * is_entry))


def make_batches(x, y, settings, fields):
    data = Dataset([SparseBatch.from_matrix(x, y)])
    layout = add_field_columns(choose_layout(data, settings, ROW_COUNT), data, fields)
    return build_batches(data, layout, seed=None)[0]


def compute_log_loss(scores, y):
    scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
    return -log_softmax(scores, axis=1)[np.arange(len(y)), y].mean()


@pytest.mark.parametrize(
    ("architecture", "rows", "fields", "is_row_wise", "class_count"),
    [
        (FFM, "one_hot", ONE_FIELD_PER_COLUMN, False, 2),
        (FFM, "real", ONE_FIELD_PER_COLUMN, True, 3),
        (FFM, "ragged", SHARED_FIELDS, True, 2),
        (FFM, "dense", SHARED_FIELDS, False, 3),
        (DeepFM, "one_hot", SHARED_FIELDS, False, 2),
        (DeepFM, "real", ONE_FIELD_PER_COLUMN, True, 2),
        (DeepFM, "ragged", SHARED_FIELDS, False, 3),
    ],
)
def test_scores_and_gradients_match_numpy(
    session, monkeypatch, architecture, rows, fields, is_row_wise, class_count
):
    monkeypatch.setattr("fm_graph.WIDE_FEATURE_COUNT", 0 if is_row_wise else 1000)
    monkeypatch.setattr("fmchurn.training.compiled_batch.UPDATE_BLOCK_ROWS", 8)
    monkeypatch.setattr(DeepFM, "dropout_rate", 0.0)
    rng = np.random.default_rng(0)
    x, y = make_rows(rows, rng), rng.integers(class_count, size=ROW_COUNT)
    settings = Settings(14, 3, "Cross_entropy", "gd", 1.0, num_classes=class_count)
    batches = make_batches(x, y, settings, fields)
    assert (batches.layout.field_columns is not None) == (fields is ONE_FIELD_PER_COLUMN)
    fm = architecture(**asdict(settings) | {"sparse": rows == "ragged"}, feature_fields=fields)
    build_equation(fm)
    variables = {variable.op.name: variable for variable in (*fm.weights, *fm.added_variables)}
    arrays = {name: rng.normal(0, 0.3, variable.shape) for name, variable in variables.items()}

    def compute_loss(changes):
        return compute_log_loss(REFERENCES[architecture](x, fields, arrays | changes), y)

    for steps in CompiledSteps(fm), FedSteps(fm, train.run_article_loop):
        trainer = Trainer(steps, session)
        assign_variables(session, variables.values(), arrays.values())
        scorer = GraphScorer(session, INPUT_NAMES[:2] + OUTPUT_NAMES, fm.weights.v.shape.as_list())
        scores = scorer.compute_raw_scores(x).reshape(ROW_COUNT, -1)
        np.testing.assert_allclose(scores, REFERENCES[architecture](x, fields, arrays), atol=2e-5)
        list(trainer.run(batches, 1))
        assert trainer.loss == pytest.approx(compute_loss({}), rel=1e-5)
        for name, updated in session.run(variables).items():  # the update is minus the gradient
            direction = rng.normal(size=updated.shape)
            low, high = (compute_loss({name: arrays[name] + h * direction}) for h in (-1e-7, 1e-7))
            derivative = ((arrays[name] - updated) * direction).sum()
            assert derivative == pytest.approx((high - low) / 2e-7, abs=1e-5), name


@pytest.mark.parametrize("optimizer", CHOICES["train_optimizer"])
@pytest.mark.parametrize("architecture", REFERENCES)
def test_optimizer_moves_every_variable_and_lowers_loss(session, architecture, optimizer):
    x = make_rows("one_hot", np.random.default_rng(0))
    settings = Settings(14, train_optimizer=optimizer, learning_rate=0.01, sparse=True)
    batches = make_batches(x, x[:, 0], settings, ONE_FIELD_PER_COLUMN)
    fm = architecture(**asdict(settings), feature_fields=ONE_FIELD_PER_COLUMN)
    trainer = Trainer(FedSteps(fm, train.run_article_loop), session)
    variables, feed = tf.trainable_variables(), {fm.input_y: x[:, :1]}
    feed[fm.input_x] = tf.SparseTensorValue(np.argwhere(x), x[x != 0], x.shape)
    before, initial_loss = session.run([variables, fm.loss], feed)
    list(trainer.run(batches, 10))
    after, loss = session.run([variables, fm.loss], feed)
    assert loss < initial_loss and not any(map(np.array_equal, before, after, strict=True))


def write_synthetic_files(compute_logits, field_count, size):
    """Write libffm rows of uniform fields, and return the test rows as a matrix."""
    rng, starts = np.random.default_rng(0), size * np.arange(field_count)
    for name, row_count in ("train", 20_000), ("test", 2000):
        ids = rng.integers(size, size=(row_count, field_count)) + starts
        labels = rng.random(row_count) < sigmoid(compute_logits(ids))
        lines = (" ".join(f"{10 * f}:{i}:1" for f, i in enumerate(row)) for row in ids)
        text = "".join(f"{int(y)} {line}\n" for y, line in zip(labels, lines, strict=True))
        Path(f"churn_{name}.svm").write_text(text)
    return np.eye(field_count * size)[ids].sum(axis=1)


def compute_field_specific_logits(ids):
    factors = np.random.default_rng(1).normal(0, 0.8, (ids.max() + 1, ids.shape[1]))[ids]
    return np.triu(factors * factors.mT, 1).sum(axis=(1, 2))


def compute_third_order_logits(ids):
    return 3 * (-1) ** ids[:, :3].sum(axis=1)


@pytest.mark.parametrize(
    ("architecture", "compute_logits", "optimizer", "reference"),
    [
        ("ffm", compute_field_specific_logits, "LazyAdam", score_ffm),
        ("deepfm", compute_third_order_logits, "Adam", score_deepfm),
    ],
)
def test_architecture_beats_fm_with_replicas_and_resumes(
    architecture, compute_logits, optimizer, reference
):
    x = write_synthetic_files(compute_logits, field_count=8, size=6)
    flags = ["--feature_size=48", "--fm_v_size=2", "--batch_size=500", "--epoches=12"]
    flags += [f"--train_optimizer={optimizer}", "--learning_rate=0.04", "--replicas=2"]
    fm_output = run_command("train", *flags, "--nocompile", "--export_dir=fm").out
    flags += [f"--architecture={architecture}", "--checkpoint_every=200"]
    output = run_command("train", *flags).out
    fm_auc, auc = (parse_logged_metrics(out, "[evaluation]")[-1, 1] for out in (fm_output, output))
    assert auc > fm_auc + 0.05

    model = fmchurn.load("FM_churn.pb")
    names = "fm_layers/fm_bias", "fm_beta1", "fm_beta2"
    arrays = dict(zip(names, model.weights, strict=True)) | model.added_variables
    expected = sigmoid(reference(x, np.arange(48) // 6, arrays)[:, 0])
    for scores in predict_scores("churn_test.svm"), *score_exported_graphs("FM_churn.pb/1", x):
        np.testing.assert_allclose(scores, expected, atol=1e-5)

    assert "after step 200" in run_command("train", *flags, "--resume").out
    resumed = fmchurn.load("FM_churn.pb/2")
    assert are_weights_equal(resumed.weights, model.weights)
    assert are_weights_equal(resumed.added_variables.values(), model.added_variables.values())
    error = get_command_error("train", *flags, "--architecture=fm", "--resume")
    assert f"architecture {architecture}, not fm" in error


def test_ffm_without_fields_is_rejected_with_hint():
    error = get_command_error("train", *QUICK_TRAIN_FLAGS, "--architecture=ffm")
    assert re.search("FFM needs .* --featindex, or .* libffm", error)


def test_deepfm_without_fields_pools_embeddings(session):
    DeepFM(14, 3)
    assert tf.trainable_variables("deep/kernel_0")[0].shape == [3, 64]


def test_ffm_rejects_warm_start_from_fm(quick_run):
    error = get_command_error("train", "--architecture=ffm", f"--warm_start={quick_run}")
    assert "(186, 8), expected (186, 288)" in error and "same --architecture" in error


def test_ffm_rejects_batches_beyond_memory():
    row = " ".join(f"{i}:{i}:1" for i in range(2000))
    Path("churn_train.svm").write_text(f"0 {row}\n1 {row}\n" * 512)
    error = get_command_error("train", "--architecture=ffm", "--feature_size=0")
    assert "2,000 fields" in error and "--batch_size" in error
