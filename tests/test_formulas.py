"""Formulas and design matrices against patsy, and transforms that remember the fit's rows."""

import pickle
from contextlib import suppress

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from clmpy import ClmError, clm, clmm
from clmpy.design.design import make_design
from clmpy.design.formula import parse_formula, parse_side
from clmpy.design.reading import read_data

_random = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": _random.integers(1, 4, 120),
        "a": pd.Series(_random.choice(["p", "q"], 120), dtype=object),
        "b": pd.Series(_random.choice(["u", "v", "w"], 120), dtype=object),
        "g": _random.integers(0, 6, 120),
        "x": _random.normal(size=120),
        "z": _random.uniform(1, 3, 120),
    }
)
repeatable = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def sides(atoms, leaves):
    def grow(inner):
        joined = st.tuples(inner, st.sampled_from([" + ", " - ", "*", ":", "/"]), inner)
        power = st.tuples(st.permutations(atoms), st.integers(1, 3))
        return st.one_of(
            joined.map("".join),
            joined.map(lambda parts: f"({''.join(parts)})"),
            power.map(lambda drawn: f"({' + '.join(drawn[0][:3])})**{drawn[1]}"),
        )

    return st.recursive(st.sampled_from(atoms), grow, max_leaves=leaves)


def design_of(formula):
    options = {"weights": None, "cluster": None, "levels": None, "missing": "drop"}
    formulas, seen = read_data((formula, None, None), DATA, {}, **options)
    return make_design(seen, formulas)


@repeatable
@given(sides(["a", "b", "x", "z", "np.log(z)", "I(x + z)"], 8))
def test_terms_are_patsys(text):
    terms = patsy.ModelDesc.from_formula(text).rhs_termlist[1:]
    expected = [{factor.name() for factor in term.factors} for term in terms]
    side = parse_side(text)
    found = [{variable.name for variable in term.variables} for term in side.terms]
    assert sorted(map(sorted, found)) == sorted(map(sorted, expected))
    assert [len(term) for term in found] == sorted(map(len, found))
    assert parse_side(str(side)) == side


@settings(repeatable, max_examples=100)
@given(sides(["a", "b", "C(g, Sum)", "x", "center(z)", "bs(z, df=3)"], 4))
def test_columns_are_patsys(text):
    design = design_of(f"y ~ {text}")
    # patsy is given the terms in our order, which decides the coding where margins are absent.
    expected = patsy.dmatrix(str(design.formulas.location), DATA, return_type="dataframe")
    assert sorted(design.location.names) == sorted(expected.columns[1:])
    assert_allclose(design.rows.location.T, expected[design.location.names], atol=1e-12)
    as_typed = np.asarray(patsy.dmatrix(text, DATA))
    ranks = map(np.linalg.matrix_rank, (expected, as_typed, np.hstack([expected, as_typed])))
    assert len(set(ranks)) == 1


@pytest.mark.parametrize("effects", ["1", "x", "0 + x", "b", "0 + b", "0 + a:b", "a * x - 1"])
def test_random_effects_are_coded_as_patsy_codes_them(effects):
    design = design_of(f"y ~ ({effects} | g)")
    expected = patsy.dmatrix(effects, DATA, return_type="dataframe")
    names = [effect.term for effect in design.effects]
    assert sorted(names) == sorted(expected.columns)
    assert_allclose(design.rows.effects.T, expected[names])


PIECES = [*"()|+-*/:^~.01`'[, ", "||", "%in%", "a", "g", "x", "offset(", "C(", "Q(", "(1|g)"]
_part = st.one_of(sides(["a", "g", "x", "0", "1", "."], 3), st.just(""))
_random_term = st.tuples(_part, st.sampled_from(["|", "||"]), _part).map(
    lambda p: f"({''.join(p)})"
)


@settings(repeatable, max_examples=500)
@given(
    st.one_of(
        st.lists(st.sampled_from(PIECES), max_size=10).map("".join),
        st.lists(st.one_of(_random_term, _part), min_size=1, max_size=3).map(" + ".join),
        st.text(max_size=8).map("(x | g) + {}".format),
    )
)
def test_any_formula_is_read_or_refused(text):
    with suppress(ClmError):
        response, side = parse_formula(f"y ~ {text}")
        assert parse_formula(f"{response} ~ {side}") == (response, side)
        assert len(design_of(f"y ~ {text}").rows) == len(DATA)


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("(1 | a/b)", "(1 | a) + (1 | a:b)"),
        ("(x | g)", "(1 + x | g)"),
        ("(x - 1 | g)", "(0 + x | g)"),
        ("(a + b)^2", "a + b + a:b"),
        ("a + b %in% a", "a/b"),
    ],
)
def test_shorthands(short, long):
    assert parse_side(short) == parse_side(long)


@pytest.mark.parametrize(
    "term",
    [
        "bs(x, df=4)",
        "cr(x, df=3, constraints='center')",
        "te(cr(x, df=3), cr(z, df=3), constraints='center')",
        "center(x):a + standardize(np.log(z))",
        "I(center(x) ** 2)",
        "C(b, Treatment('v'))",
        "C(b, Sum(omit='u'))",
        "C(b, Helmert, levels=['w', 'u', 'v'])",
        "C(g, Poly(scores=[0, 1, 2, 4, 8, 9]))",
        "C(b, [[1], [0], [-1]])",
    ],
)
@pytest.mark.parametrize("mixed", [False, True])
def test_transforms_remember_the_fit_through_pickle_and_update(term, mixed):
    new = DATA[DATA.b == "v"][:4].assign(x=[-0.5, 0, 0.25, 1], z=2.0)
    trained = patsy.dmatrix(term, DATA, return_type="dataframe")
    columns = patsy.dmatrix(trained.design_info, new, return_type="dataframe").iloc[:, 1:]
    fit = clmm(f"y ~ {term} + (1 | g)", DATA) if mixed else clm(f"y ~ {term}", DATA)
    for copy in (fit, pickle.loads(pickle.dumps(fit)).update(". ~ .", link="probit")):
        latent = copy.predict(new, "latent", random="zero")
        assert_allclose(latent, columns @ copy.params[columns.columns], atol=1e-10)


def test_poly_is_the_orthonormal_basis_on_old_and_new_rows():
    fit = pickle.loads(pickle.dumps(clm("y ~ poly(x, 3)", DATA)))
    q, r = np.linalg.qr(np.vander(DATA.x, 4, increasing=True))
    assert_allclose(fit.model_matrices()["location"], (q * np.sign(np.diag(r)))[:, 1:], atol=1e-12)
    raw, new = clm("y ~ x + I(x^2) + I(x^3)", DATA), {"x": [-4.0, 0.1]}
    assert_allclose(fit.predict(new), raw.predict(new), atol=1e-7)


def test_the_callers_values_are_copied_into_the_fit():
    knots, contrast = [0.0], patsy.Sum(omit="u")
    fit = clm("y ~ bs(x, knots=knots) + C(b, contrast)", DATA)
    knots[0], contrast.omit = 1.0, "v"
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(DATA), fit.predict())


def test_comprehensions_keep_their_own_names():
    fit = clm("y ~ I([a * b for a, b in zip(x, z)])", DATA)
    assert fit.llf == pytest.approx(clm("y ~ x:z", DATA).llf)


@pytest.mark.parametrize(
    ("term", "message"),
    [("I(x - x.mean())", "depends on the other rows"), ("bs(x, df=4)", "outside the range")],
)
def test_what_cannot_carry_over_to_new_rows_is_refused(term, message):
    with pytest.raises(ClmError, match=message):
        clm(f"y ~ {term}", DATA).predict({"x": [0, 10]})


def test_names_and_labels_are_never_evaluated():
    calls = []
    code = "calls.append(1)"
    data = DATA[["y", "x"]].assign(**{code: DATA.a.replace("q", code)})
    for formula in ("y ~ .", f"y ~ C(`{code}`)", f"y ~ x:Q({code!r})"):
        fit = clm(formula, data)
        assert_allclose(fit.update(fit.formula, data).predict(data), fit.predict())
    assert not calls
