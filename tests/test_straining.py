"""Models that strain: each ends in a right answer or a plain explanation."""

import re
import tracemalloc
import warnings
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from clmpy import ClmError, ClmWarning, Control, ConvergenceWarning, clm, clmm, datasets, links
from clmpy.fitting import control
from clmpy.results.notes import notes_of, warnings_of
from tests import oracles

PLAIN_LINKS = ["logit", "probit", "cloglog", "loglog", "cauchit"]
WINE = "rating ~ temp + contact"
both_kinds = pytest.mark.parametrize("random", ["", " + (1 | g)"], ids=["clm", "clmm"])


def fit(formula, data, **options):
    return (clmm if "|" in formula else clm)(formula, data, **options)


def warned(message, formula, data, category=ConvergenceWarning, **options):
    with pytest.warns(category, match=re.escape(message)):
        return fit(formula, data, **options)


def noted(result, text):
    return any(text in note for note in result.notes)


def panel(seed=0, n=240, groups=12, sd=1.0):
    """Four levels from a logit model in x and a random intercept for g; z and arm do nothing."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n)})
    data["g"], data["arm"] = np.arange(n) % groups, rng.choice(["a", "b"], n)
    latent = data["x"] + rng.normal(0, sd, groups)[data["g"]] + rng.logistic(size=n)
    return data.assign(y=1 + np.digitize(latent, [-1.2, 0, 1.2]))


def table_loglik(counts):
    counts = np.asarray(counts, dtype=float)
    return special.xlogy(counts, counts / counts.sum()).sum()


@pytest.fixture(scope="module")
def wine():
    return datasets.load_wine()


class TestSeparation:
    @pytest.mark.parametrize("link", PLAIN_LINKS)
    def test_an_arm_wholly_in_the_top_level(self, link):
        counts = [3, 4, 3]
        data = {"arm": ["a"] * 10 + ["b"] * 10, "y": [*np.repeat([1, 2, 3], counts), *[3] * 10]}
        result = warned("Separation by 'arm'", "y ~ arm", data, link=link)
        alone = clm("y ~ 1", pd.DataFrame(data)[:10], link=link)
        assert not result.converged
        assert result.llf == pytest.approx(table_loglik(counts), abs=1e-4)
        assert np.isnan(result.bse["arm[T.b]"])
        assert_allclose(result.bse[:2], alone.bse, rtol=1e-3)

    @both_kinds
    @pytest.mark.parametrize("link", ["logit", "cloglog", "cauchit"])
    def test_the_rest_equals_the_fit_without_the_separated_rows(self, random, link):
        data = panel()
        data.loc[data["arm"] == "b", "y"] = 1
        result = warned("Separation by 'arm':", "y ~ x + arm" + random, data, link=link)
        rest = fit("y ~ x" + random, data[data["arm"] == "a"], link=link)
        assert result.llf == pytest.approx(rest.llf, abs=1e-3)
        assert_allclose(result.params.drop("arm[T.b]"), rest.params, atol=2e-3)
        assert_allclose(result.bse.drop("arm[T.b]"), rest.bse, rtol=5e-3)

    @both_kinds
    def test_by_a_combination_of_columns(self, random):
        data = panel()
        apart = np.random.default_rng(1).choice([-1, 0, 0, 1], len(data))
        data["u"] = data["z"] + apart  # neither u nor z separates alone; their difference does
        data["y"] = np.select([apart > 0, apart < 0], [4, 1], data["y"])
        result = warned("Separation by 'z', 'u':", "y ~ x + z + u" + random, data)
        rest = fit("y ~ x + z" + random, data[apart == 0])
        assert result.llf == pytest.approx(rest.llf, abs=1e-6)
        assert result.bse["x"] == pytest.approx(rest.bse["x"], rel=1e-3)
        assert result.bse[["z", "u"]].isna().all()

    @both_kinds
    def test_by_a_nominal_term(self, random):
        data = panel()
        data.loc[(data["arm"] == "b") & (data["y"] == 4), "y"] = 3
        result = warned("Separation by 'arm (nominal)':", "y ~ x" + random, data, nominal="arm")
        assert list(result.bse.index[result.bse.isna()]) == ["3|4.arm[T.b]"]
        assert result.predict(data[data["arm"] == "b"]).iloc[:, -1].max() < 1e-8

    @both_kinds
    @pytest.mark.parametrize("answers", [[2], [1, 1, 4]], ids=["all alike", "only extremes"])
    def test_by_a_scale_term(self, random, answers):
        data = panel(n=72, groups=4)
        other = data["arm"] == "b"
        data.loc[other, "y"] = np.resize(answers, other.sum())
        result = warned("'arm (scale)'", "y ~ arm" + random, data, scale="arm")
        assert np.isnan(result.bse["scale.arm[T.b]"])
        # In the limit, arm b is fitted perfectly, and says nothing about arm a.
        rest = fit("y ~ 1" + random, data[~other])
        supremum = rest.llf + table_loglik(data.loc[other, "y"].value_counts())
        if random and answers == [2]:  # that takes groups that all lie within level 2
            assert clm("y ~ 1", data[~other]).llf - 1e-6 < result.llf < supremum
        elif random:  # the search stops on its way to the scale's bound, and claims no supremum
            assert noted(result, "none of its numbers can be trusted")
            assert clm("y ~ arm", data).llf < result.llf < supremum
        else:
            assert result.llf == pytest.approx(supremum, abs=5e-3)
        if not random:
            assert_allclose(result.bse[:3], rest.bse, rtol=1e-2)

    @both_kinds
    def test_complete(self, random):
        data = panel()
        data["y"] = 1 + np.digitize(data["x"], [-1, 0, 1])
        result = warned("Separation by 'x'", "y ~ x" + random, data)
        assert result.llf == pytest.approx(0, abs=1e-6)

    def test_a_large_but_finite_effect_is_not_separation(self):
        data = {"arm": list("aabb"), "y": [1, 2, 1, 2], "n": [1e6, 1, 1, 1e6]}
        result = clm("y ~ arm", data, weights="n")
        assert result.params["arm[T.b]"] == pytest.approx(2 * np.log(1e6))
        assert result.bse["arm[T.b]"] == pytest.approx(2**0.5, rel=1e-4)

    @both_kinds
    @pytest.mark.parametrize("link", ["aranda-ordaz", "log-gamma"])
    def test_a_shape_that_runs_off(self, random, link):
        data = panel(n=60, groups=4)
        latent = data["x"] + np.random.default_rng(0).exponential(size=60) ** 2
        data["y"] = np.digitize(latent, [0, 1, 2])
        result = warned("no finite value of 'link.lambda'", "y ~ x" + random, data, link=link)
        assert result.llf > clm("y ~ x", data, link="loglog").llf


class TestFlatDirections:
    @both_kinds
    def test_an_empty_cell_is_aliased(self, random):
        data = panel().assign(side=lambda d: np.where(d["z"] > 0, "r", "l"))
        data = data[(data["arm"] == "a") | (data["side"] == "l")]
        result = fit("y ~ arm * side" + random, data)
        additive = fit("y ~ arm + side" + random, data)
        assert result.converged and noted(result, "Not estimable")
        assert np.isnan(result.params["arm[T.b]:side[T.r]"])
        assert_allclose(result.conf_int().dropna(), additive.conf_int(), atol=1e-4)

    @both_kinds
    def test_a_factor_in_both_location_and_nominal(self, random):
        result = fit("y ~ x + arm" + random, panel(), nominal="arm")
        plain = fit("y ~ x" + random, panel(), nominal="arm")
        assert result.converged and np.isnan(result.params["arm[T.b]"])
        assert (result.llf, result.n_params) == (pytest.approx(plain.llf), plain.n_params)

    @pytest.mark.parametrize("options", [{"link": "log-gamma"}, {"link": "t"}, {"guessing": True}])
    def test_a_shape_that_flexible_thresholds_absorb(self, wine, options):
        result = warned("do not determine", "rating ~ 1", wine, **options)
        assert not result.converged and np.isnan(result.bse.iloc[-1])
        assert result.llf == pytest.approx(table_loglik(wine["rating"].value_counts()))

    @pytest.mark.parametrize("seed", range(6))
    def test_a_random_slope_that_never_varies_within_a_group(self, seed):
        data = panel(seed, n=400, groups=40)
        data["arm"] = data["g"] % 2
        result = warned("do not determine", "y ~ x + arm + (arm | g)", data)
        apart = clmm("y ~ x + arm + (0 + arm | g) + (0 + I(1 - arm) | g)", data)
        assert result.llf == pytest.approx(apart.llf)

    def test_a_curved_ridge_is_not_separation(self):
        data = {"y": [1, 2, 1, 2, 2, 1, 2], "x": [0, 0, 0, 1, 1, 1, 1]}
        warned("do not determine", "y ~ x", data, scale="x")

    def test_location_and_scale_from_two_levels(self):
        data = panel().assign(y=lambda d: (d["y"] > 1) * 1)
        result = warned("do not determine 'arm[T.b]', 'scale.arm", "y ~ arm", data, scale="arm")
        plain = clm("y ~ arm", data)
        assert result.llf == pytest.approx(plain.llf)
        assert result.bse.iloc[0] == pytest.approx(plain.bse.iloc[0], rel=1e-4)


class TestBoundaries:
    @pytest.mark.parametrize("nodes", [1, 7])
    def test_no_group_effect(self, nodes):
        data = {"y": [1, 2, 3] * 8, "g": np.repeat(range(8), 3), "x": np.cos(np.arange(24))}
        result, plain = clmm("y ~ x + (1 | g)", data, nAGQ=nodes), clm("y ~ x", data)
        assert result.converged and noted(result, "Boundary fit: sd(Intercept|g) is 0")
        assert result.varcorr()["sd"].iloc[0] == 0
        assert_allclose(result.params, plain.params, atol=1e-6)
        assert_allclose(result.bse, plain.bse, rtol=1e-4)

    def test_perfect_correlation(self):
        rng, data = np.random.default_rng(0), panel()
        shift = rng.normal(size=12)[data["g"]] * (1 + data["x"])
        data["y"] = np.digitize(shift + rng.logistic(size=len(data)), [-1, 0, 1])
        result = clmm("y ~ x + (1 + x | g)", data)
        assert result.converged and noted(result, "cor(Intercept,x|g) is 1")
        assert result.bse.notna().all()

    def test_infinite_degrees_of_freedom(self, wine):
        result, probit = clm(WINE, wine, link="t"), clm(WINE, wine, link="probit")
        assert result.converged and noted(result, "link.df is inf")
        assert_allclose(result.bse.drop("link.df"), probit.bse, rtol=1e-5)

    def test_no_guessing(self, wine):
        result = clm(WINE, wine, guessing=True)
        assert result.converged and noted(result, "guessing is 0")
        assert_allclose(result.bse.drop("guessing"), clm(WINE, wine).bse, rtol=1e-5)

    def test_a_spacing_around_unused_levels(self):
        data = panel().assign(y=lambda d: d["y"].replace(3, 5).replace(4, 5).replace(2, 4))
        result = clm("y ~ x", data, levels=range(1, 6), threshold="symmetric2")
        assert result.converged and noted(result, "spacing.1 is 0")
        assert np.isnan(result.bse["spacing.1"]) and result.bse["spacing.2"] > 0


class TestCrossingThresholds:
    @staticmethod
    def data():
        data = panel(n=120)
        return data.assign(y=np.where((data["y"] == 2) & (data["z"] > -0.3), 1, data["y"]))

    @both_kinds
    def test_they_are_held_together(self, random):
        result = warned("thresholds cross", "y ~ x" + random, self.data(), ClmWarning, nominal="z")
        assert result.converged
        assert 0 <= result.predict().min().min() < 1e-7
        assert result.llf > fit("y ~ x + z" + random, self.data()).llf

    def test_the_fit_is_the_constrained_maximum(self):
        data = self.data()
        result = warned("thresholds cross", "y ~ x", data, ClmWarning, nominal="z")
        model = oracles.Model(data["y"] - 1, 4, location=data[["x"]], nominal=data[["z"]])
        ends = np.array([[data["z"].min()], [data["z"].max()]])
        ordered = {"type": "ineq", "fun": lambda p: np.diff(p[:3] + ends * p[3:6]).ravel()}
        with np.errstate(invalid="ignore"):
            best = optimize.minimize(
                lambda p: -np.nan_to_num(oracles.loglik(model, p), nan=-1e6, neginf=-1e6),
                [-1, 0, 1, 0, 0, 0, 0],
                method="SLSQP",
                constraints=ordered,
                tol=1e-12,
            )
        assert result.llf == pytest.approx(-best.fun, abs=1e-6)
        assert_allclose(result.params, best.x, atol=1e-4)


class TestSizes:
    def test_large_groups_under_quadrature(self):
        data = panel(n=15_000, groups=5)
        laplace, quadrature = (clmm("y ~ x + (1 | g)", data, nAGQ=k) for k in (1, 7))
        assert quadrature.llf == pytest.approx(laplace.llf, abs=2e-3)
        assert_allclose(quadrature.bse, laplace.bse, rtol=1e-2)

    def test_no_predictors(self, wine):
        null = clm("rating ~ 1", wine)
        assert null.llf == pytest.approx(table_loglik(wine["rating"].value_counts()))
        mixed = clmm("rating ~ (1 | judge)", wine)
        dropped = clmm("rating ~ temp + (1 | judge)", wine).update(". ~ . - temp")
        assert null.llf < mixed.llf == pytest.approx(dropped.llf)

    def test_two_levels_are_binary_regression(self):
        data = {"arm": list("aabb"), "y": [0, 1, 0, 1], "n": np.array([12, 5, 7, 16])}
        result = clm("y ~ arm", data, weights="n")
        assert_allclose(result.params, np.log([12 / 5, 12 * 16 / (5 * 7)]))
        assert result.bse.iloc[1] == pytest.approx((1 / data["n"]).sum() ** 0.5)

    @pytest.mark.parametrize(
        ("formula", "options"),
        [
            ("y ~ (1 | a) + (1 | b)", {"control": Control(solver="exact")}),
            ("y ~ (1 + x | g)", {"nAGQ": 5000}),
        ],
        ids=["crossed block", "nodes"],
    )
    def test_too_large_is_refused_before_allocating(self, formula, options):
        row = np.arange(40_000)
        data = panel(n=row.size).assign(a=row // 2, b=np.roll(row // 2, 1))
        clmm("y ~ (1 | g)", data[:100])  # compiling allocates too
        tracemalloc.start()
        try:
            with pytest.raises(ClmError, match=r"[MG]B"):
                clmm(formula, data, **options)
            assert tracemalloc.get_traced_memory()[1] < 100e6
        finally:
            tracemalloc.stop()


class TestInvariance:
    @both_kinds
    @pytest.mark.parametrize("scale", [None, "z"])
    @pytest.mark.parametrize(("unit", "origin"), [(10, 2020), (3e4, 1e6), (1, 5e4), (1e-9, 0)])
    def test_units_and_origin(self, random, scale, unit, origin):
        data, formula = panel(), "y ~ x + z" + random.replace("1", "1 + x")
        standard = fit(formula, data, scale=scale)
        moved = data.assign(x=data["x"] * unit + origin, z=data["z"] * unit)
        result = fit(formula, moved, scale=scale)
        assert result.llf == pytest.approx(standard.llf, abs=1e-6)
        assert_allclose(result.tvalues[3:], standard.tvalues[3:], atol=1e-3)
        assert_allclose(result.predict(), standard.predict(), atol=1e-5)

    @both_kinds
    def test_a_scale_column_too_far_from_zero_for_floating_point(self, random):
        data, formula = panel(), "y ~ x" + random
        far = data.assign(z=data["z"] + 1e6)
        with pytest.raises(ClmError, match="zero on 'z'"):
            fit(formula + " + offset(0)", far, scale="z")
        centred = fit(formula, far, scale="z")
        assert centred.llf == pytest.approx(fit(formula, data, scale="z").llf, abs=1e-6)

    @both_kinds
    def test_row_and_term_order(self, random):
        data = panel()
        first = fit("y ~ x + z + arm" + random, data, link="cauchit")
        second = fit(
            "y ~ arm + z + x" + random, data.sample(frac=1, random_state=0), link="cauchit"
        )
        assert_allclose(second.params[first.params.index], first.params, atol=1e-5)
        assert_allclose(second.bse[first.params.index], first.bse, rtol=1e-4)

    def test_crossed_factors_of_equal_size_keep_their_labels(self):
        rng = np.random.default_rng(0)
        data = pd.DataFrame(np.indices((6, 6, 6)).reshape(3, -1).T, columns=list("abc"))
        effects = (
            sd * np.linspace(-1.5, 1.5, 6)[data[g]]
            for g, sd in zip("abc", [2, 1, 0.5], strict=True)
        )
        data["y"] = np.digitize(sum(effects) + rng.logistic(size=216), [-1, 1])
        found = []
        for order in permutations("abc"):
            result = clmm("y ~ " + " + ".join(f"(1 | {g})" for g in order), data)
            found.append(result.varcorr()["sd"].sort_index().to_numpy())
        assert found[0][0] > found[0][1] > found[0][2] > 0
        assert_allclose(found, [found[0]] * 6, rtol=1e-5)

    @both_kinds
    def test_thread_count_changes_no_bit(self, random):
        data = panel(n=40_000, groups=400)
        one, three = (fit("y ~ x" + random, data, control=Control(threads=k)) for k in (1, 3))
        assert one.llf == three.llf and one.params.equals(three.params)


class TestRecovery:
    @staticmethod
    def simulated(noise, rng):
        x = rng.choice(np.linspace(-3, 3, 13), noise.size)
        return pd.DataFrame({"x": x, "y": np.digitize(1.5 * x + noise, [-2, -0.5, 0.5, 2])})

    @pytest.mark.parametrize("df", [2, 6])
    def test_degrees_of_freedom(self, df):
        rng = np.random.default_rng(df)
        result = clm("y ~ x", self.simulated(rng.standard_t(df, 50_000), rng), link="t")
        assert abs(result.params["link.df"] - df) < 3 * result.bse["link.df"] < 0.25 * df

    @pytest.mark.parametrize("rate", [0.05, 0.4])
    def test_guessing_rate(self, rate):
        rng = np.random.default_rng(0)
        data = self.simulated(rng.normal(size=50_000), rng)
        data["y"] = data["y"].where(rng.random(len(data)) > rate, rng.integers(5, size=len(data)))
        result = clm("y ~ x", data, link="probit", guessing=True)
        assert abs(result.params["guessing"] - rate) < 3 * result.bse["guessing"] < 0.02

    def test_auto_adds_nodes_until_the_integral_is_right(self):
        data = panel(n=180, groups=60, sd=3)
        assert "Laplace is inaccurate here" in str(clmm("y ~ x + (1 | g)", data).summary())
        result = clmm("y ~ x + (1 | g)", data, nAGQ="auto")
        model = oracles.Model(data["y"] - 1, 4, location=data[["x"]])
        exact = oracles.integrate_scalar(
            model, result.params, data["g"], result.varcorr()["sd"].iloc[0]
        )
        assert result.nAGQ > 5 and result.llf == pytest.approx(exact, abs=2e-3)


class TestAdvice:
    """Whether a search stalls depends on rounding, so `stalled` sets that verdict."""

    @staticmethod
    def stalled(analysis):
        diagnosis = replace(analysis.fit.diagnosis, status="stalled", at_supremum=False)
        return replace(analysis, fit=replace(analysis.fit, diagnosis=diagnosis))

    @pytest.mark.parametrize(("crossed", "possible"), [("", True), (" + (1 | h)", False)])
    def test_plain_quadrature_is_suggested_only_where_it_is_possible(self, crossed, possible):
        data = panel().assign(h=np.random.default_rng(1).integers(5, size=240))
        analysis = clmm("y ~ x + (1 | g)" + crossed, data, link="cauchit", nAGQ=1)._analysis
        kept = replace(analysis, fit=replace(analysis.fit, integral_is_accurate=False))
        for failed in (kept, self.stalled(analysis)):
            (warning,) = map(str, warnings_of(failed))
            assert ("nAGQ=-40" in warning) == possible and "lighter-tailed" in warning

    def test_too_few_iterations_are_not_blamed_on_laplace(self):
        result = warned("1 iter", "y ~ x + (1 | g)", panel(), control=Control(max_iterations=1))
        assert "Laplace is inaccurate" not in str(result.summary())

    def test_a_failed_fit_is_not_called_an_ordinary_result(self):
        result = clmm("rating ~ temp + contact + (1 | bottle)", datasets.load_wine())
        assert noted(result, "This is an ordinary result")
        assert not any("ordinary" in note for note in notes_of(self.stalled(result._analysis)))


class TestSearch:
    @both_kinds
    @pytest.mark.parametrize("seed", range(3))
    def test_no_nested_model_does_better(self, random, seed):
        def llf(formula="y ~ x" + random, **options):
            with warnings.catch_warnings(action="ignore", category=ClmWarning):
                return fit(formula, panel(seed, n=48, groups=6), **options).llf

        assert llf(link="aranda-ordaz") > max(llf(), llf(link="cloglog")) - 1e-6
        assert llf(scale="arm") > llf() - 1e-6 > llf("y ~ x") - 2e-6
        assert llf(guessing=True) > llf() - 1e-6
        if not random:
            assert llf(link="aranda-ordaz", guessing=True) > llf(guessing=True) - 1e-6

    @both_kinds
    @pytest.mark.parametrize("start", [[-3, 0, 3, -2], {"x": 25}, {"1|2": -300, "3|4": 300}])
    def test_any_start_leads_to_the_same_fit(self, random, start):
        result = fit("y ~ x" + random, panel(), start=start)
        assert_allclose(result.params, fit("y ~ x" + random, panel()).params, atol=1e-5)

    def test_modes_are_found_from_deep_in_a_steep_tail(self):
        data = panel(n=24).assign(h=lambda d: d.index // 12)
        inner = clmm("y ~ (1 | g) + (1 | h)", data, link="loglog")._analysis.fit
        inner = inner.on_rows(replace(inner.rows, level=inner.rows.groups[0] % 4))
        far, led = np.array([-100.0, 0, 100, 100, 100]), inner.likelihood()
        values = [led(share * far).value for share in np.geomspace(0.01, 1, 30)]
        assert -np.inf < values[-1] == pytest.approx(inner.likelihood()(far).value)

    def test_coarse_plain_quadrature_is_noted(self):
        data = panel(n=600, groups=6, sd=2)
        assert noted(clmm("y ~ x + (1 | g)", data, nAGQ=-7), "Plain quadrature is rough")
        assert not noted(clmm("y ~ x + (1 | g)", panel(n=60), nAGQ=-60), "Plain quadrature")

    def test_a_start_on_a_boundary_is_left(self, wine):
        formula = WINE + " + (1 | judge)"
        result = clmm(formula, wine, start={"sd(Intercept|judge)": 0})
        assert result.llf == pytest.approx(clmm(formula, wine).llf)

    @pytest.mark.parametrize("start", [[3, 2, 1, 0], [1, 2], {"w": 1}])
    def test_a_bad_start_is_refused(self, start):
        with pytest.raises(ClmError, match="start="):
            clm("y ~ x", panel(), start=start)

    @both_kinds
    def test_an_unconverged_fit_looks_unconverged(self, random):
        short = Control(max_iterations=1)
        result = warned("not converge in 1 iter", "y ~ x" + random, panel(), control=short)
        assert not result.converged and not result.convergence().converged
        assert "NOT CONVERGED" in repr(result) and "did not converge" in str(result.summary())
        assert (result.tidy()["note"] == "not converged").all()

    @both_kinds
    def test_a_loose_tolerance_is_close(self, random):
        loose = fit("y ~ x" + random, panel(), control=Control(tolerance=1e-5))
        assert loose.converged
        assert loose.llf == pytest.approx(fit("y ~ x" + random, panel()).llf, abs=1e-5 * 240)

    @pytest.mark.parametrize("bad", [{"tolerance": 0}, {"max_iterations": -1}, {"threads": 0}])
    def test_control_checks_its_settings(self, bad):
        with pytest.raises(ClmError, match=next(iter(bad))):
            Control(**bad)

    def test_a_fixed_shape_is_its_named_link(self, wine):
        student = clm(WINE, wine, link=links.StudentT(df=1))
        assert_allclose(student.params, clm(WINE, wine, link="cauchit").params, atol=1e-6)

    @pytest.mark.parametrize(
        ("quiet", "wanted", "shown"), [(1e6, True, False), (0, True, True), (0, False, False)]
    )
    def test_progress_shows_only_on_long_fits(self, monkeypatch, capsys, quiet, wanted, shown):
        monkeypatch.setattr(control, "QUIET_SECONDS", quiet)
        monkeypatch.setattr(control, "is_interactive", lambda: True)
        clmm("y ~ x + (1 | g)", panel(), control=Control(progress=wanted))
        out, err = capsys.readouterr()
        assert out == "" and ("Fitting" in err if shown else err == "")
