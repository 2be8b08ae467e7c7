"""The private interfaces of patsy that clmpy uses. A failure here means that patsy has changed."""

import pickle
import re
from pathlib import Path

import numpy as np
import patsy
import pytest
from numpy.testing import assert_array_equal

import clmpy
from clmpy.design import patsy_internals as internals


def test_factors_get_full_rank_only_where_the_margin_is_absent():
    spanned = set()
    assert internals.factor_codings([], set(), spanned) == [{}]
    assert internals.factor_codings(["a"], set(), spanned) == [{"a": False}]
    assert internals.factor_codings(["a", "b"], set(), spanned) == [{"a": True, "b": False}]
    assert internals.factor_codings(["a", "x"], {"x"}, set()) == [{"a": True}]


def test_contrasts_default_to_treatment_coding():
    reduced, full = (internals.contrast_matrix(None, ["p", "q"], rank) for rank in (False, True))
    assert (reduced.column_suffixes, full.column_suffixes) == (["[T.q]"], ["[p]", "[q]"])
    assert_array_equal(reduced.matrix, [[0], [1]])
    assert_array_equal(full.matrix, np.eye(2))


@pytest.mark.parametrize(
    "contrast",
    [
        patsy.Treatment("q"),
        patsy.Sum(omit="p"),
        patsy.Poly([0, 1, 5]),
        patsy.Helmert(),
        patsy.Diff(),
    ],
)
def test_a_contrast_is_its_class_and_attributes(contrast):
    stored = pickle.loads(pickle.dumps(internals.picklable(contrast)))
    assert isinstance(stored, internals.Picklable)
    expected = contrast.code_without_intercept(list("pqr")).matrix
    assert_array_equal(internals.contrast_matrix(stored, list("pqr"), False).matrix, expected)


def test_a_stateful_transform_exposes_its_class():
    assert internals.stateful_class(patsy.stateful_transform(dict)) is dict
    assert internals.stateful_class(np.log) is None


def test_no_other_file_reaches_into_patsy():
    private = re.compile(r"(from|import) patsy\.|__patsy|patsy\.(_|[a-z_]+\.\w)")
    files = Path(clmpy.__file__).parent.rglob("*.py")
    found = [file.name for file in files if private.search(file.read_text(encoding="utf-8"))]
    assert found == ["patsy_internals.py"]
