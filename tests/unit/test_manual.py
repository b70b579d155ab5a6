"""The manual refers only to pages, sections, flags and modules that exist."""

import re

import pytest
from support.commands import run_command
from support.paths import ROOT

from fmchurn.__main__ import COMMANDS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
THIRD_PARTY_FLAGS = {"logdir", "rm"}  # of tensorboard and docker
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_have_targets(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), f"{path}#{anchor}"


@each_page
def test_flags_are_defined(page):
    help_text = "".join(run_command(name, "--help").out for name in COMMANDS)
    defined = set(re.findall(r"--(\w+)", re.sub(r"\[no\](\w+)", r"\1 --no\1", help_text)))
    assert set(re.findall(r"--([a-z]\w+)", page.read_text("utf-8"))) <= defined | THIRD_PARTY_FLAGS


def test_architecture_guide_names_every_package():
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    packages = {path.parent.name for path in (ROOT / "fmchurn").glob("*/__init__.py")}
    assert set(re.findall(r"`(\w+)/`", text)) == packages
