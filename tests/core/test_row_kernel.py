import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, links
from clmpy.likelihood.row_kernel import CROSS, FIRST, LOG_P, SECOND, THIRD, row_terms
from tests import oracles

LINKS = [
    *map(links.get, ["logit", "probit", "cloglog", "loglog", "cauchit"]),
    *map(links.ArandaOrdaz, [0, 0.3, 4]),
    *map(links.LogGamma, [-2, -0.015, 0, 0.015, 0.1, 1.5]),
    *map(links.StudentT, [0.7, 4, 300, np.inf]),
]


def exact_tails(link, t):
    """F and 1 - F in arbitrary precision."""
    mp, shape = mpmath, getattr(link, "shape", None)
    if mp.isinf(t):
        return int(t > 0), int(t < 0)
    if link.name == "logit":
        return 1 / (1 + mp.exp(-t)), 1 / (1 + mp.exp(t))
    if link.name == "probit" or (link.name, shape) in [("log-gamma", 0), ("t", np.inf)]:
        return mp.ncdf(t), mp.ncdf(-t)
    if link.name == "loglog":
        return exact_tails(links.CLogLog(), -t)[::-1]
    if link.name == "cauchit":
        return mp.atan2(1, -t) / mp.pi, mp.atan2(1, t) / mp.pi
    if link.name == "t":
        tail = mp.betainc(shape / 2, 0.5, 0, shape / (shape + t * t), regularized=True) / 2
        return (tail, 1 - tail) if t < 0 else (1 - tail, tail)
    if link.name == "log-gamma":
        a = mp.mpf(shape) ** -2
        x = a * mp.exp(shape * t)
        both = mp.gammainc(a, 0, x, regularized=True), mp.gammainc(a, x, regularized=True)
        return both if shape > 0 else both[::-1]
    hazard = mp.log1p(shape * mp.exp(t)) / shape if shape else mp.exp(t)
    return -mp.expm1(-hazard), mp.exp(-hazard)


def exact_log_p(link, upper, lower):
    (below_u, above_u), (below_l, above_l) = exact_tails(link, upper), exact_tails(link, lower)
    return mpmath.log(below_u - below_l if lower < 0 else above_l - above_u)


def terms(link, upper, lower):
    with np.errstate(all="ignore"):
        return row_terms(link, np.array([[upper], [lower]], dtype=float), None, np.ones(1))[:, 0]


@pytest.mark.parametrize("link", LINKS, ids=str)
def test_distribution_functions(link):
    t = np.array([-30, -6, -1.3, -1e-3, 0, 0.4, 2, 5.5, 25])
    with mpmath.workdps(40):
        below, above = np.array([exact_tails(link, mpmath.mpf(x)) for x in t], dtype=float).T
    assert_allclose(link.cdf(t), below, rtol=2e-9 if hasattr(link, "shape") else 1e-12, atol=1e-290)
    assert_allclose(link.sf(t), above, rtol=2e-9 if hasattr(link, "shape") else 1e-12, atol=1e-290)
    assert_allclose(link.pdf(t), oracles.gradient(link.cdf, t).diagonal(), atol=1e-8)
    p = np.array([1e-9, 0.02, 0.5, 0.9])
    assert_allclose(link.cdf(link.ppf(p)), p, rtol=1e-7)
    assert link.cdf([-np.inf, np.inf]).tolist() == [0, 1]
    assert link.ppf([0, 1]).tolist() == [-np.inf, np.inf]
    assert np.isnan([link.cdf(np.nan), link.ppf(1.5)]).all()


@pytest.mark.parametrize("lam", [1e-7, 2e-6, -2e-6, 1e-4, -1e-4, -1e-3, 0.019, -0.019])
def test_nearly_normal_quantiles_hold_in_the_tails(lam):
    link, p = links.LogGamma(lam), 2.0 ** -np.array([1, 5, 20, 50, 800])
    assert_allclose(link.cdf(link.ppf(p)), p, rtol=1e-9)
    assert_allclose(link.sf(link.ppf(1 - p[:-1])), p[:-1], rtol=1e-9)


def test_the_farthest_t_quantiles_keep_their_sign():
    assert links.StudentT(3).ppf(1e-300) < -1e99


@pytest.mark.parametrize("link", [*LINKS[5:], links.LogGamma(12), links.StudentT(0.05)], ids=str)
def test_long_arrays_get_the_same_values_from_a_table(link):
    t = np.append(np.random.default_rng(0).uniform(-12, 12, 2997), [0, np.inf, -np.inf])
    with np.errstate(all="ignore"):
        in_pieces = np.hstack([link.tails(piece, np.empty(0)) for piece in t.reshape(3, -1)])
        assert_allclose(link.tails(t, np.empty(0)), in_pieces, rtol=1e-10, atol=1e-300)


FAR = {"logit": 900, "probit": 45, "cauchit": 1e6}
BOUNDS = [
    *(
        (link, *pair)
        for link in LINKS
        for pair in [(0.7, -0.4), (-2, -np.inf), (np.inf, 3), (5, 4)]
    ),
    *((links.get(name), far + 1, far) for name, far in FAR.items()),
    *((links.get(name), -far, -np.inf) for name, far in FAR.items()),
    (links.CLogLog(), -800, -801),
    (links.CLogLog(), np.inf, 7),
    (links.LogLog(), -7, -7.001),
    (links.LogLog(), np.inf, 800),
    (links.ArandaOrdaz(0.3), 401, 400),
    (links.LogGamma(0.5), -400, -np.inf),
    (links.StudentT(4), 2e3, 1e3),
]


@pytest.mark.parametrize(("link", "upper", "lower"), BOUNDS, ids=str)
def test_derivatives_to_third_order_far_into_the_tails(link, upper, lower):
    def derivative(in_upper, in_lower, in_both):
        def log_p(u, v, shift):
            return exact_log_p(link, upper + u + shift, lower + v + shift)

        return float(mpmath.diff(log_p, (0, 0, 0), (in_upper, in_lower, in_both), h=1e-8))

    found = terms(link, upper, lower)
    with mpmath.workdps(20):
        assert_allclose(found[LOG_P], derivative(0, 0, 0), rtol=1e-9, atol=1e-15)
        size = max(np.abs(found[FIRST]).max(), 1e-6)  # higher orders cancel from its powers
        for order, line in enumerate([FIRST, SECOND, THIRD]):
            exact = [derivative(1, 0, order), derivative(0, 1, order)]
            assert_allclose(found[line], exact, rtol=1e-6, atol=1e-11 * size ** (order + 1))
        assert_allclose(found[CROSS], derivative(1, 1, 0), rtol=1e-6, atol=1e-11 * size**2)


@pytest.mark.parametrize("link", LINKS, ids=str)
def test_bounds_in_the_wrong_order_are_impossible(link):
    assert terms(link, 0.1, 0.2)[LOG_P] == terms(link, 0.3, 0.3)[LOG_P] == -np.inf


def test_a_shape_must_be_valid_and_known():
    with pytest.raises(ClmError, match="df must be above 0"):
        links.StudentT(df=0)
    with pytest.raises(ClmError, match="no lambda yet"):
        links.LogGamma().cdf(0)
    with pytest.raises(ClmError, match="Did you mean 'probit'"):
        links.get("probitt")
