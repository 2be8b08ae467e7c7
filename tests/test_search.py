"""The search for the maximum, and its verdicts."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.linalg import null_space
from scipy.optimize import linprog, minimize

import clmpy
from clmpy import ClmError, Control, ConvergenceWarning, anova, clm, clmm
from clmpy.fitting import separation
from tests import oracles

pytestmark = pytest.mark.filterwarnings("ignore::clmpy.ClmWarning")


class TestVerdicts:
    def test_a_rare_inner_level_is_not_separation(self):
        rng, n = np.random.default_rng(1), 50_000
        g, x = np.arange(n) // 25, rng.normal(size=n)
        y = np.digitize(0.8 * x + rng.normal(0, 0.6, n // 25)[g] + rng.logistic(size=n), [-1, 1])
        data = pd.DataFrame({"y": y.astype(float), "x": x, "g": g})
        without = clmm("y ~ x + (1 | g)", data[1:], nAGQ=1)
        data.loc[0, "y"] = 0.5
        fit = clmm("y ~ x + (1 | g)", data, nAGQ=1)
        assert fit.converged and fit.bse.notna().all()
        assert fit.params["x"] == approx(without.params["x"], abs=1e-3)
        assert fit.bse["x"] == approx(without.bse["x"], rel=1e-3)

    def test_a_continuous_response_has_standard_errors(self):
        rng, n = np.random.default_rng(1), 750
        g, x = np.arange(n) % 50, rng.normal(size=n)
        data = pd.DataFrame({"g": g, "x": x})
        data["y"] = x + rng.normal(0, 0.5, 50)[g] + rng.logistic(size=n)
        fit = clmm("y ~ x + (1 | g)", data, nAGQ=1)
        grouped = clmm("y ~ x + (1 | g)", data.assign(y=pd.qcut(data.y, 30, labels=False)), nAGQ=1)
        assert fit.converged and fit.bse.notna().all()
        assert fit.bse["x"] == approx(grouped.bse["x"], rel=0.02)
        assert anova(clm("y ~ x", data), fit)["df"].iloc[1] == 1

    @pytest.mark.parametrize("seed", range(5))
    def test_redundant_variances_leave_the_other_standard_errors(self, seed):
        rng, n = np.random.default_rng(seed), 500
        g, h, x = np.arange(n) % 25, rng.integers(2, size=n), rng.normal(size=n)
        effects = rng.normal(size=25)[g] + rng.normal(0, 0.8, (25, 2))[g, h]
        y = np.digitize(0.7 * x + effects + rng.logistic(size=n), [-1, 0, 1.5])
        data = {"y": y, "x": x, "g": g, "h": np.array(["u", "v"])[h]}
        minimal = clmm("y ~ x + (0 + h | g)", data, nAGQ=1)
        redundant = clmm("y ~ x + (1 | g) + (1 | g:h) + (0 + h | g)", data, nAGQ=1)
        assert redundant.llf == approx(minimal.llf, abs=1e-5)
        assert redundant.bse.to_numpy() == approx(minimal.bse.to_numpy(), rel=0.02)

    def test_pairs_in_which_nobody_got_worse_have_no_maximum(self):
        pairs = [(1, 1)] * 3 + [(1, 2), (2, 2), (2, 3), (2, 3)] + [(3, 3)] * 9
        data = {"y": np.ravel(pairs), "after": [0, 1] * 16, "g": np.arange(32) // 2}
        with pytest.warns(ConvergenceWarning, match="Separation within groups"):
            assert not clmm("y ~ after + (1 | g)", data, nAGQ=1).converged

    def test_one_separated_row_among_very_many(self):
        rng, n = np.random.default_rng(0), 200_000
        data = pd.DataFrame({"x": rng.normal(size=n), "alone": np.arange(n) == 0})
        data["y"] = np.digitize(data.x + rng.logistic(size=n), [-1, 0, 1])
        data.loc[0, "y"] = 3
        with pytest.warns(ConvergenceWarning, match="Separation by 'alone'"):
            fit = clm("y ~ x + alone", data)
        without = clm("y ~ x", data[1:])
        assert fit.llf == approx(without.llf, abs=1e-5)
        assert fit.bse.dropna().to_dict() == approx(without.bse.to_dict(), rel=1e-5)
        data.loc[0, "y"] = 2
        assert clm("y ~ x + alone", data).converged

    def test_a_maximum_made_by_too_few_nodes_is_not_converged(self):
        rng, g = np.random.default_rng(0), np.arange(600) % 6
        data = {"y": np.digitize(rng.normal(0, 2, 6)[g] + rng.logistic(size=600), [-1, 1]), "g": g}
        with pytest.warns(ConvergenceWarning, match="nAGQ=-7 has too few nodes"):
            assert not clmm("y ~ 1 + (1 | g)", data, nAGQ=-7).converged
        assert clmm("y ~ 1 + (1 | g)", data, nAGQ=7).converged


class TestMultiStart:
    @staticmethod
    def outliers(seed):
        """A steep slope with two outliers, which either flatten it or are left in the tails."""
        rng = np.random.default_rng(seed)
        x = rng.normal(size=30)
        y = np.digitize(4 * x + rng.logistic(size=30), [-2, 2])
        x[:2], y[:2] = [8, -8], [0, 2]
        return pd.DataFrame({"x": x, "y": y})

    def test_more_starts_find_the_highest_maximum(self):
        data = self.outliers(0)
        one, default, many = (
            clm("y ~ x", data, link="cauchit", control=Control(n_starts=n)) for n in (1, None, 20)
        )
        model = oracles.Model(data.y, 3, data[["x"]], link="cauchit")

        def loss(p):
            return -oracles.loglik(model, [p[0], p[0] + np.exp(p[1]), p[2]])

        highest = -min(minimize(loss, [-1, 1, slope]).fun for slope in (-2, 0, 2, 8))
        assert one.converged and one.llf < highest - 1
        assert [default.llf, many.llf] == approx([highest] * 2, abs=1e-6)

    def test_the_starts_do_not_depend_on_units(self):
        data = self.outliers(0)
        fits = [clm("y ~ x", data.assign(x=data.x * k), link="cauchit") for k in (1, 20)]
        assert fits[0]._analysis.fit.x == approx(fits[1]._analysis.fit.x)

    @pytest.mark.parametrize("n_starts", [0, -1, 2.5, "3"])
    def test_the_number_of_starts_is_checked(self, n_starts):
        with pytest.raises(ClmError, match="n_starts"):
            Control(n_starts=n_starts)


class TestLinearProgramme:
    @staticmethod
    def problem(seed):
        """A small fit, and the rate at which each parameter widens each finite bound."""
        rng = np.random.default_rng(seed)
        n = rng.integers(8, 25)
        data = pd.DataFrame({"x": rng.integers(-2, 3, n), "z": rng.normal(size=n).round(1)})
        data["a"] = rng.permutation(n) < 3
        latent = rng.choice([1, 3, 20]) * data.x + data.z + 2 * data.a + rng.logistic(size=n)
        data["y"] = pd.qcut(latent, rng.integers(2, 5), labels=False)
        fit = clm("y ~ x + z + a", data)._analysis.fit
        rows, cuts = fit.scaled_rows, np.eye(fit.model.thresholds.n_cuts)
        pairs = list(zip(rows.level, rows.location.T, strict=True))
        upper = [[*cuts[k], *-x] for k, x in pairs if k < len(cuts)]
        lower = [[*-cuts[k - 1], *x] for k, x in pairs if k]
        return fit, np.array(upper + lower)

    @staticmethod
    def separated_bounds(rates):
        """By brute force: one programme for each bound, to widen it while narrowing none."""
        zeros = np.zeros(len(rates))
        return np.array([linprog(-r, -rates, zeros, bounds=(-1, 1)).fun < -1e-7 for r in rates])

    @pytest.mark.parametrize("per_round", [500, 2])
    def test_against_brute_force(self, per_round, monkeypatch):
        monkeypatch.setattr(separation, "_PER_ROUND", per_round)
        kinds = set()
        for seed in range(25):
            fit, rates = self.problem(seed)
            separated, size = self.separated_bounds(rates), rates.shape[1]
            kinds.add((separated.any(), separated.all()))
            assert fit.diverged == separated.any()
            # In the whole space every bound moves, so only complete separation counts.
            start = np.random.default_rng(seed).normal(size=size)
            found = separation.find_recession(fit.scaled, start, np.eye(size))
            assert (found is not None) == separated.all()
            if separated.any():
                flat = np.eye(size) if separated.all() else null_space(rates[~separated], 1e-9)
                direction, subspace = separation.find_recession(fit.scaled, start, flat)
                assert ((rates @ direction > 1e-7) == separated).all()
                assert (rates @ direction).min() > -1e-9
                assert subspace.T @ subspace == approx(flat @ flat.T, abs=1e-9)
        assert kinds == {(False, False), (True, False), (True, True)}


def test_only_the_fitting_package_reads_the_optimizers_fields():
    root, private = Path(clmpy.__file__).parent, {"problem", "scaled", "result", "diagnosis"}
    uses = []
    for path in set(root.rglob("*.py")) - set((root / "fitting").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}  # a future's result()
        uses += [
            f"{path.name}:{node.lineno}"
            for node in nodes
            if isinstance(node, ast.Attribute) and node.attr in private and node not in called
        ]
    assert uses == []
