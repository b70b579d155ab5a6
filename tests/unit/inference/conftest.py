"""Untrained models and synthetic input for the scoring commands."""

from pathlib import Path

import pytest
from support.scoring_models import make_subscribers, write_models


@pytest.fixture(scope="session")
def models(build_once):
    """The directory of the models `churn`, `region`, `iso` and `european`."""
    return build_once("scoring_models", lambda: write_models(Path()))


@pytest.fixture(scope="session")
def last_month():
    return make_subscribers(150)[-1].drop(columns="churn")


@pytest.fixture
def subscribers(last_month):
    """150 unlabeled rows for `churn` and `region`, which are also in subscribers.csv."""
    last_month.to_csv("subscribers.csv", index=False)
    return last_month.copy()
