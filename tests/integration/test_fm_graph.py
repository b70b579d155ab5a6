"""The `FM` class in a plain session: its names, its formulas and the articles' two claims."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import PolynomialFeatures
from support.files import read_dense_libsvm
from support.paths import GOLDEN
from support.references import compute_gradients, score_by_pairs

from fm_graph import FM
from fmchurn.utils.tf_runtime import assign_variables, make_session_config


@pytest.fixture
def session():
    with tf.Graph().as_default(), tf.Session(config=make_session_config()) as session:
        yield session


def build_fm(session, *arguments, **keywords):
    fm = FM(*arguments, **keywords)
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    return fm


def fit_and_predict(session, x, y, test_x, **arguments):
    """Return the predictions for `test_x` after 100 full-batch steps."""
    fm = build_fm(session, x.shape[1], **arguments)
    for _ in range(100):
        session.run(fm.train_step, {fm.input_x: x, fm.input_y: y[:, None]})
    return session.run(fm.logit, {fm.input_x: test_x})


def test_graph_has_article_names(session):
    fm = FM(186)
    tensors = [fm.input_x, fm.input_y, fm.global_step, fm.output, fm.logit]
    names = ["input_x", "input_y", "global_step", "fm_layers/output", "predict/logit"]
    assert [tensor.op.name for tensor in tensors] == names
    shapes = {variable.op.name: variable.shape.as_list() for variable in tf.trainable_variables()}
    assert shapes == {"fm_beta1": [186], "fm_beta2": [186, 8], "fm_layers/fm_bias": []}
    nodes = [*fm.auc_score, fm.loss, fm.train_step, fm.summary_op]
    scopes = ["predict", "predict", "loss", "optimizer", "summaries"]
    assert [node.name.split("/")[0] for node in nodes] == scopes


@pytest.mark.parametrize("seed", range(3))
def test_step_matches_reference_scores_and_gradients(session, seed):
    rng = np.random.default_rng(seed)
    n, k = rng.integers(2, 12, 2)
    x, y = rng.normal(size=(16, n)) * (rng.random((16, n)) < 0.6), rng.integers(2, size=16)
    weights = [rng.normal(size=shape) / 3 for shape in [(), n, (n, k)]]
    fm = build_fm(session, n, k, "Cross_entropy", "gd", 1.0)
    assign_variables(session, fm.weights, weights)
    scores, _ = session.run([fm.output, fm.train_step], {fm.input_x: x, fm.input_y: y[:, None]})
    np.testing.assert_allclose(scores, score_by_pairs(x, *weights), atol=1e-5)
    gradients = compute_gradients(x, y, *weights)
    for before, after, gradient in zip(weights, session.run(fm.weights), gradients, strict=True):
        np.testing.assert_allclose(before - after, gradient, atol=1e-5)


def test_histogram_precedes_update(session):
    fm = build_fm(session, 20)
    feed = {fm.input_x: np.eye(20), fm.input_y: np.arange(20)[:, None] % 2}
    for _ in range(30):
        before = session.run(fm.weights.v)
        summary = tf.Summary.FromString(session.run([fm.summary_op, fm.train_step], feed)[0])
        assert summary.value[3].histo.max == before.max()


@pytest.mark.parametrize(
    ("name", "deviation"), [("glorot_normal", (2 / 1008) ** 0.5), ("truncated_normal", 0.3 * 0.88)]
)
def test_initializer_has_expected_deviation(session, name, deviation):
    b, _, v = session.run(build_fm(session, 1000, initializer=name).weights)
    assert b == 0
    assert v.std() == pytest.approx(deviation, rel=0.05)


def test_l1_penalty_applies_to_w_alone(session):
    fm = build_fm(session, 3, reg_type="l1_reg", reg_param_w=0.5)
    feed = {fm.input_x: np.zeros((1, 3)), fm.input_y: [[1]]}
    loss, w = session.run([fm.loss, fm.weights.w], feed)
    assert loss == pytest.approx(np.log(2) + 0.5 * np.abs(w).sum())


@pytest.mark.parametrize(("rate", "min_loss", "max_loss"), [(None, 0, 0.65), (0.1, 1, np.inf)])
def test_lazy_adam_overfits_unless_rate_is_its_default(session, rate, min_loss, max_loss):
    x, y = read_dense_libsvm(GOLDEN / "onehot_train.svm", 186)
    test_x, test_y = read_dense_libsvm(GOLDEN / "onehot_test.svm", 186)
    arguments = {"train_optimizer": "LazyAdam", "learning_rate": rate}
    loss = log_loss(test_y, fit_and_predict(session, x, y, test_x, **arguments))
    assert min_loss < loss < max_loss  # the base rate's is 0.69


def test_fm_scores_unseen_pairs_that_polynomial_regression_cannot(session):
    user, item = np.divmod(np.arange(400), 20)
    x, y = np.hstack([np.eye(20)[user], np.eye(20)[item]]), (user % 2 == item % 2).astype(int)
    is_test = np.random.default_rng(0).random(400) < 0.25
    pairs = PolynomialFeatures(interaction_only=True).fit_transform(x)
    baseline = LogisticRegression().fit(pairs[~is_test], y[~is_test])
    assert roc_auc_score(y[is_test], baseline.decision_function(pairs[is_test])) < 0.6
    predictions = fit_and_predict(session, x[~is_test], y[~is_test], x[is_test], reg_param_v=0.001)
    assert roc_auc_score(y[is_test], predictions) > 0.99


def test_fm_learns_xor_pair_that_greedy_trees_miss(session):
    x = np.random.default_rng(0).choice([-1, 1], (3000, 60))
    x[:, :2] = np.tile([[1, 1], [1, -1], [-1, 1], [-1, -1]], (750, 1))
    (x, test_x), (y, test_y) = (np.split(array, [2400]) for array in (x, x[:, 0] == x[:, 1]))
    trees = GradientBoostingClassifier(max_depth=2, n_estimators=30, random_state=0).fit(x, y)
    assert roc_auc_score(test_y, trees.decision_function(test_x)) < 0.6
    assert roc_auc_score(test_y, fit_and_predict(session, x, y, test_x, reg_param_v=0.001)) > 0.99
