"""Thurstonian models from counts, against published figures and brute force."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import ndtr, xlogy

from clmpy import ClmError, datasets
from clmpy.sensory import a_not_a, degree_of_difference, two_ac

ROOT_2, Z = np.sqrt(2), stats.norm.isf(0.025)
SOUP = [132, 161, 65, 41, 121, 219], [96, 99, 50, 57, 156, 650]


def numbers(result, row, *columns):
    return result.table.loc[row, list(columns)].to_numpy(dtype=float)


def loglik(counts, cumulative):
    cells = np.diff(cumulative, prepend=0, append=1)
    return xlogy(counts, np.maximum(cells, 1e-300)).sum()


def saturated(*rows):
    return sum(xlogy(row, np.divide(row, sum(row))).sum() for row in rows)


def best(function, start):
    options = {"xatol": 1e-8, "fatol": 1e-11, "maxiter": 5000}
    return -optimize.minimize(
        lambda x: -function(x), start, method="Nelder-Mead", options=options
    ).fun


def two_ac_loglik(counts, d, tau):
    return loglik(counts, ndtr((np.array([-tau, tau]) - d) / ROOT_2))


def two_ac_root(counts, d):
    top = best(lambda x: two_ac_loglik(counts, d, abs(x[0])), [abs(d) + 0.5])
    return np.sqrt(max(2 * (saturated(counts) - top), 0))


def folded_profile(same, different, d):
    def value(x):
        tau = np.abs(x).cumsum()
        return sum(
            loglik(row, ndtr((tau - mean) / ROOT_2) - ndtr((-tau - mean) / ROOT_2))
            for row, mean in [(same, 0), (different, d)]
        )

    return best(value, np.full(len(same) - 1, 0.7))


def shifted_profile(reference, test, d, sigma=1):
    def value(x):
        cuts = x[0] + np.r_[0, np.abs(x[1:]).cumsum()]
        return loglik(reference, ndtr(cuts)) + loglik(test, ndtr((cuts - d) / sigma))

    return best(value, np.full(len(test) - 1, 0.4))


@pytest.mark.parametrize(
    ("counts", "tau", "d_prime"),
    [
        ((260, 37, 119), (0.174160, 0.027364), (-0.624784, 0.086103)),
        ((217, 38, 161), (0.164643, 0.025560), (-0.241373, 0.083772)),
        ((2, 2, 6), (0.4159726, 0.2674311), (0.7742595, 0.5416737)),
    ],
)
def test_two_ac_published_estimates(counts, tau, d_prime):
    result = two_ac(counts)
    assert_allclose(numbers(result, "tau", "estimate", "std_error"), tau, atol=1e-6)
    assert_allclose(numbers(result, "d_prime", "estimate", "std_error"), d_prime, atol=1e-6)


def test_two_ac_published_profile():
    found = numbers(two_ac([2, 2, 6]), "d_prime", "lower", "upper", "statistic")
    assert_allclose(found, [-0.270983, 1.859251, 1.446718], atol=5e-5)


def test_two_ac_published_zero_counts():
    forced = two_ac([5, 0, 15]).table
    assert forced.loc["tau", "estimate"] == 0
    assert forced.loc["d_prime", "estimate"] == pytest.approx(0.9539, abs=5e-5)
    # This is the binomial root. sensR quotes 2.287737, which is right to three decimals.
    binomial = np.sqrt(2 * (5 * np.log(0.5) + 15 * np.log(1.5)))
    assert forced.loc["d_prime", "statistic"] == pytest.approx(binomial, abs=1e-7)
    found = numbers(two_ac([0, 5, 15]), "d_prime", "estimate", "upper", "statistic")
    assert_allclose(found, [np.inf, np.inf, 4.560089], atol=1e-6)


@pytest.mark.parametrize(
    "counts", [(2, 2, 6), (5, 0, 15), (0, 5, 15), (7, 1, 0), (0, 0, 9), (4, 0, 0), (1, 0, 1)]
)
def test_two_ac_limits_and_tests_match_brute_force(counts):
    result = two_ac(counts)
    estimate, *limits = numbers(result, "d_prime", "estimate", "lower", "upper")
    for limit in limits:
        assert limit == estimate or two_ac_root(counts, limit) == pytest.approx(Z, abs=1e-4)
    for null in (-0.7, 0.3):
        root = np.sign(estimate - null) * two_ac_root(counts, null)
        test = result.difference_test(null, "greater").iloc[0]
        assert_allclose([test["statistic"], test["p_value"]], [root, ndtr(-root)], atol=1e-5)


@pytest.mark.parametrize(
    ("counts", "end"), [((5, 0, 15), "upper"), ((0, 5, 15), "lower"), ((0, 9, 0), "lower")]
)
def test_tau_has_a_limit_with_zero_counts(counts, end):
    tau = two_ac(counts).table.loc["tau", end]
    top = best(lambda x: two_ac_loglik(counts, x[0], tau), [0.5])
    assert 2 * (saturated(counts) - top) == pytest.approx(Z**2, abs=1e-3)


def test_no_preference_at_all_says_nothing_of_d_prime():
    result = two_ac([0, 9, 0])
    assert_allclose(numbers(result, "d_prime", "estimate", "upper", "p_value"), [np.nan, np.inf, 1])
    assert result.table.loc["d_prime", "note"] == "undetermined"
    assert result.similarity_test(1)["p_value"].item() == 1


@pytest.mark.parametrize("counts", [(40, 20, 50), (50, 20, 40), (60, 5, 10)])
def test_similarity_takes_the_nearer_bound(counts):
    result = two_ac(counts)
    estimate = result.table.loc["d_prime", "estimate"]
    root = np.sign(abs(estimate) - 0.6) * two_ac_root(counts, np.sign(estimate) * 0.6)
    assert result.similarity_test(0.6)["p_value"].item() == pytest.approx(ndtr(root), abs=1e-6)


def test_wald_limits_and_other_levels():
    estimate, error, *rest = numbers(
        two_ac([2, 2, 6], alpha=0.2, method="wald"),
        *("d_prime", "estimate", "std_error", "lower", "upper", "statistic"),
    )
    assert_allclose(rest, [*stats.norm.interval(0.8, estimate, error), estimate / error])


def test_a_not_a_published_figures():
    binary = numbers(
        a_not_a([10, 10], [3, 17]), "d_prime", "estimate", "std_error", "lower", "upper"
    )
    assert_allclose(binary[:2], [1.0364334, 0.4425006], atol=1e-6)
    assert_allclose(binary[2:], [0.190018, 1.933133], atol=5e-5)
    equal = a_not_a(*SOUP)
    assert_allclose(
        numbers(equal, "d_prime", "estimate", "std_error"), [0.668547, 0.053084], atol=1e-6
    )
    assert equal.table.loc["auc", "estimate"] == pytest.approx(0.681799, abs=1e-6)
    unequal = a_not_a(*SOUP, unequal_variance=True)
    assert_allclose(
        numbers(unequal, "d_prime", "estimate", "std_error"), [0.826558, 0.076564], atol=1e-6
    )
    sigma, error, root = numbers(unequal, "sigma", "estimate", "std_error", "statistic")
    assert_allclose([np.log(sigma), error / sigma], [0.216704, 0.061362], atol=1e-6)
    assert root**2 == pytest.approx(12.498, abs=5e-4)
    assert unequal.table.loc["auc", "estimate"] == pytest.approx(0.697901, abs=1e-6)


def test_auc_limits_let_sigma_move():
    counts = [20, 12, 5], [9, 6, 25]  # three levels saturate the model
    for auc in numbers(a_not_a(*counts, unequal_variance=True), "auc", "lower", "upper"):

        def value(x, z=stats.norm.ppf(auc)):  # noqa: B008
            d, cuts = z * np.hypot(1, x[2]), np.sort(x[:2])
            return loglik(counts[0], ndtr(cuts)) + loglik(counts[1], ndtr((cuts - d) / x[2]))

        assert 2 * (saturated(*counts) - best(value, [0, 1, 1.5])) == pytest.approx(Z**2, abs=1e-3)


def test_the_roc_curve_encloses_the_auc():
    result = a_not_a(*SOUP, unequal_variance=True)
    _, x, y = result.roc().to_numpy().T
    assert (np.diff(x) * (y[1:] + y[:-1]) / 2).sum() == pytest.approx(0.697901, abs=1e-4)


@pytest.mark.parametrize(
    ("reference", "test", "sign"),
    [([10, 10], [0, 17], 1), ([8, 0], [0, 8], 1), ([0, 3, 6], [5, 2, 0], -1)],
)
def test_a_not_a_with_an_infinite_d_prime(reference, test, sign):
    result = a_not_a(reference, test)
    estimate, *limits, root = numbers(result, "d_prime", "estimate", "lower", "upper", "statistic")
    assert estimate == limits[sign > 0] == sign * np.inf
    assert result.table.loc["auc", "estimate"] == (sign > 0)
    for d, expected in [(limits[sign < 0], Z), (0, root)]:
        drop = saturated(reference, test) - shifted_profile(reference, test, d)
        assert 2 * drop == pytest.approx(expected**2, abs=1e-3)


def test_degree_of_difference_published_figures():
    result = degree_of_difference([25, 22, 33, 20], [18, 22, 30, 30])
    assert_allclose(result.table["estimate"], [0.951548, 0.429493, 0.905080, 1.805556], atol=2e-6)
    assert result.llf == pytest.approx(-273.418937, abs=1e-6)
    found = numbers(result, "d_prime", "std_error", "statistic", "lower", "upper", "p_value")
    assert_allclose(found, [0.308806, 1.667303, 0, 1.473864, ndtr(-1.667303)], atol=1e-5)


@pytest.mark.parametrize(
    ("same", "different", "estimate"),
    [
        ([45, 40, 15], [36, 34, 30], None),
        ([30, 8], [12, 25], None),
        ([9, 0, 4, 0], [3, 0, 6, 5], None),
        ([5, 5, 5], [5, 5, 5], 0),
        ([2, 5, 9], [9, 5, 2], 0),
        ([5, 5, 0], [0, 5, 5], np.inf),
        ([6, 0], [0, 6], np.inf),
    ],
)
def test_degree_of_difference_matches_brute_force(same, different, estimate):
    result = degree_of_difference(same, different)
    found, *limits = numbers(result, "d_prime", "estimate", "lower", "upper")
    assert estimate in (None, found)

    def root(d):
        return np.sqrt(max(2 * (result.llf - folded_profile(same, different, d)), 0))

    if found < np.inf:
        assert folded_profile(same, different, found) == pytest.approx(result.llf, abs=1e-6)
    else:
        assert result.llf == pytest.approx(saturated(same, different), abs=1e-8)
    for limit in limits:
        if limit < np.inf:
            assert root(limit) == pytest.approx(Z, abs=1e-4) if limit else root(0) < Z
    expected = ndtr(np.sign(found - 1.5) * root(1.5))
    assert result.similarity_test(1.5)["p_value"].item() == pytest.approx(expected, abs=1e-6)


def test_counts_come_in_many_forms():
    soup, expected = datasets.load_soup(), a_not_a(*SOUP).table["estimate"]
    table = pd.crosstab(soup["PROD"], soup["SURENESS"])
    ratings = [soup.loc[soup["PROD"] == product, "SURENESS"] for product in ("Ref", "Test")]
    for arguments in [
        [table],
        [table.iloc[:, ::-1]],
        [np.array(SOUP)],
        [row.value_counts() for row in ratings],  # these come sorted by frequency
        [row.astype(int).value_counts().to_dict() for row in ratings],
        [pd.Series(SOUP[0]), pd.Series(SOUP[1], range(6, 12))],  # cut from one long frame
    ]:
        assert_allclose(a_not_a(*arguments).table["estimate"], expected)
    assert a_not_a(table, baseline="Test").table["estimate"].iloc[0] == pytest.approx(-0.668547)


def test_an_absent_label_counts_as_zero():
    found = degree_of_difference({1: 9, 2: 4}, {3: 5, 1: 3, 2: 6})
    assert found.llf == degree_of_difference([9, 4, 0], [3, 6, 5]).llf


def test_a_table_of_two_ac_counts_gives_rows_for_each_condition():
    table = datasets.load_two_ac().pivot(index="reference", columns="preference", values="count")
    found = two_ac(table).table.loc[["d_prime[A]", "d_prime[B]", "tau[B]"], "estimate"]
    assert_allclose(found, [-0.624784, -0.241373, 0.164643], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: two_ac([1, 2]), "three levels"),
        (lambda: two_ac([1, -2, 3]), "whole numbers"),
        (lambda: two_ac([0.2, 0.3, 0.5]), "whole numbers"),
        (lambda: two_ac([1, None, 3]), "whole numbers"),
        (lambda: two_ac([1, [2], 3]), "whole numbers"),
        (lambda: two_ac([0, 0, 0]), "all zero"),
        (lambda: two_ac("2 2 6"), "must be a list"),
        (lambda: two_ac(None), "must be a list"),
        (lambda: two_ac([]), "two or more"),
        (lambda: two_ac({"A": 3, "B": 4, "None": 1}), "in the middle"),
        (lambda: two_ac(datasets.load_two_ac()), "crosstab"),
        (lambda: two_ac([1, 2, 3], respondent="id"), "needs a clmm"),
        (lambda: two_ac([1, 2, 3], alpha=95), "alpha"),
        (lambda: two_ac([1, 2, 3], method="exact"), "method"),
        (lambda: two_ac([1, 2, 3]).similarity_test(0), "above zero"),
        (lambda: two_ac([1, 2, 3]).difference_test(np.nan), "finite"),
        (lambda: two_ac([1, 2, 3]).difference_test(0, "bigger"), "alternative"),
        (lambda: two_ac([1, 2, 3]).respondents(), "clmm"),
        (lambda: a_not_a([1, 2, 3]), "both reference and test"),
        (lambda: a_not_a([1, 2, 3], [1, 2]), "different lengths"),
        (lambda: a_not_a([5, 0], [7, 0]), "Every response is the same"),
        (lambda: a_not_a([5, 3], [2, 7], unequal_variance=True), "one point"),
        (lambda: a_not_a([35, 16, 9], [0, 37, 23], unequal_variance=True), "no finite sigma"),
        (lambda: a_not_a({"yes": 5, "no": 3}, {"no": 7, "yes": 2}), "same order"),
        (lambda: a_not_a(pd.crosstab([0, 0, 1], [0, 1, 1], margins=True)), "margins"),
        (lambda: a_not_a([10, 10], [0, 17]).roc(), "infinite"),
        (lambda: degree_of_difference(np.ones((3, 2))), "3 rows"),
        (lambda: degree_of_difference([3, 2], [1, 4]).difference_test(-1), "zero or more"),
        (lambda: degree_of_difference([3, 2], [1, 4]).difference_test(0, "less"), "similarity"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ClmError, match=message):
        call()


def test_text_labels_that_pandas_has_sorted_are_refused():
    words = ["sure A", "maybe A", "maybe not", "sure not"]
    counts = [[9, 7, 3, 1], [2, 4, 6, 8]]
    answer = pd.Series(np.repeat(words * 2, np.ravel(counts)), name="answer")
    product = np.repeat(["reference", "test"], 20)
    with pytest.raises(ClmError, match="alphabetically"):
        a_not_a(pd.crosstab(product, answer))
    with pytest.raises(ClmError, match="by frequency"):
        degree_of_difference(answer[:20].value_counts(), answer[:20].value_counts() + 1)
    with pytest.raises(ClmError, match="alphabetically"):
        two_ac(
            pd.Series(["new", "old", "undecided"] * 2 + ["old"]).to_frame("a").groupby("a").size()
        )
    expected = a_not_a(*counts).table["estimate"].tolist()
    ordered = answer.astype(pd.CategoricalDtype(words, ordered=True))
    for table in (pd.crosstab(product, ordered), pd.crosstab(product, answer)[words]):
        assert a_not_a(table).table["estimate"].tolist() == pytest.approx(expected)
