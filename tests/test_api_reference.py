"""The API reference lists the public names, by their public import paths."""

import re
from pathlib import Path

import clmpy

EXTENSIONS = ["bayes", "plots", "sensory", "sklearn"]


def test_the_reference_lists_exactly_the_public_names():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text("utf-8")
    listed = re.findall(r"(?m)^::: clmpy\.(\S+)", page)
    assert sorted(listed) == sorted([*clmpy.__all__, *EXTENSIONS])


def test_every_public_name_resolves():
    for name in clmpy.__all__:
        assert getattr(clmpy, name).__name__.rpartition(".")[2] == name
