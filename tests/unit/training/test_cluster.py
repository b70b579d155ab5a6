"""Parsing TF_CONFIG."""

import pytest
from support.training import format_tf_config

from fmchurn.exceptions import ParameterError
from fmchurn.training.cluster import Cluster

FIRST, SECOND = ["127.0.0.1:2222"], ["127.0.0.1:2223"]


@pytest.mark.parametrize(
    ("tf_config", "message"),
    [
        (format_tf_config({"ps": FIRST, "worker": SECOND}, ("worker", 0)), "job 'ps'"),
        (format_tf_config({"worker": FIRST + SECOND}, None), "which task"),
        (format_tf_config({"worker": FIRST}, ("ps", 0)), "no task ps 0"),
        (format_tf_config({"worker": FIRST}, ("worker", 1)), "no task worker 1"),
        (format_tf_config({}, ("worker", 3)), "no task worker 3"),
        (format_tf_config({"chief": FIRST, "master": SECOND}, ("chief", 0)), "more than one chief"),
        (format_tf_config({"worker": {"0": FIRST[0]}}, ("worker", 0)), "not a list"),
        (format_tf_config({"worker": FIRST + FIRST}, ("worker", 0)), "same address"),
        (format_tf_config({"worker": ["127.0.0.1"]}, ("worker", 0)), "HOST:PORT"),
        ("{", "TF_CONFIG is not valid"),
    ],
)
def test_cluster_rejects_invalid_config(tf_config, message):
    with pytest.raises(ParameterError, match=message) as caught:
        Cluster(tf_config, 1)
    assert (caught.value.parameter, caught.value.value) == ("TF_CONFIG", tf_config)


@pytest.mark.parametrize(("job", "is_chief"), [("master", True), ("worker", False)])
def test_master_is_chief(job, is_chief):
    jobs = {"worker": FIRST, "master": SECOND, "evaluator": ["127.0.0.1:2224"]}
    cluster = Cluster(format_tf_config(jobs, (job, 0)), 1)
    assert (cluster.is_chief, cluster.size) == (is_chief, 2)


def test_evaluator_need_not_be_listed():
    assert Cluster(format_tf_config({"chief": FIRST}, ("evaluator", 0)), 1).is_evaluator
