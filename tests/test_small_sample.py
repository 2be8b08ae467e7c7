"""The allowances for few clusters and few groups, against clubSandwich, algebra and theory."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.special import expit

from clmpy import ConvergenceWarning, clm, clmm, datasets
from clmpy.mixed.working import WorkingModel
from tests import references

ADJUSTMENT = ["den_df", "inflation"]
ONE_TREATED = "1 treated of 15"


def ratings(groups, size, seed=0, sd=1.0):
    """Four levels. `t` and `f` vary between the groups `g`, in which `h` is nested."""
    rng = np.random.default_rng(seed)
    g, place = np.divmod(np.arange(groups * size), size)
    h, item, x = 3 * g + place % 3, place % 5, rng.normal(size=g.size)
    effects = rng.normal(0, sd, (groups, 2))[g]
    latent = 0.5 * (g % 2) + 0.6 * x + effects[:, 0] + rng.logistic(size=g.size)
    extra = effects[:, 1] * x + rng.normal(size=3 * groups)[h] + rng.normal(size=5)[item]
    y, rich = (np.digitize(values, [-1.2, 0.2, 1.5]) for values in (latent, latent + extra))
    f = np.array(list("abc"))[g % 3]
    return pd.DataFrame(
        {"y": y, "rich": rich, "x": x, "t": g % 2, "f": f, "g": g, "h": h, "item": item}
    )


def mixed(terms, data, **options):
    return clmm(f"y ~ {terms} + (1 | g)", data, **options)


def clustered(terms, data, **options):
    return clm(f"y ~ {terms}", data, cluster="g", **options)


both = pytest.mark.parametrize("fit_to", [mixed, clustered])


# Few clusters


def with_cr2(case):
    table = clustered("t + x", pd.DataFrame(case["data"])).tidy()
    assert_allclose(table["estimate"] * [-1, 1, 1], case["estimate"], atol=1e-7)
    return table.assign(cr2=table["std_error"] * table["inflation"])


@references.cases("clusters", where=lambda case: case["id"] != ONE_TREATED)
def test_cr2_is_that_of_clubsandwich_on_pearson_residuals(case):
    table, expected = with_cr2(case), case["pearson"]
    # Only the 200 clusters of most leverage count one by one in the df.
    exact = len(set(case["data"]["g"])) <= 200
    assert_allclose(table["cr2"], expected["std_error"], rtol=1e-5)
    assert_allclose(table["den_df"], expected["df"], rtol=1e-4 if exact else 0.08)
    assert_allclose(table["p_value"], expected["p_value"], atol=1e-5 if exact else 1e-3)


@references.cases("clusters", where=lambda case: case["id"] != ONE_TREATED)
def test_cr2_is_close_to_that_of_clubsandwich_on_raw_residuals(case):
    """It takes another square root of each cluster's covariance; see clusters.R."""
    assert_allclose(with_cr2(case)["cr2"], case["glm"]["std_error"], rtol=0.02)


@references.cases("clusters", where=lambda case: case["id"] == "10 clusters")
def test_a_joint_test_is_close_to_that_of_clubsandwich_where_clusters_are_alike(case):
    row = clustered("t + x", pd.DataFrame(case["data"])).wald_test(["t", "x"]).iloc[-1]
    assert_allclose(row["den_df"], case["glm"]["joint_df"], rtol=0.01)
    assert_allclose(row["p_value"], case["glm"]["joint_p_value"], atol=1e-4)


@references.cases("clusters", where=lambda case: case["id"] == ONE_TREATED)
def test_a_contrast_that_rests_on_one_cluster_has_no_test(case):
    """clubSandwich gives one, which leaves out the variance of that cluster."""
    table, expected = with_cr2(case), case["pearson"]
    assert table.loc["t", ["p_value", "lower", "upper"]].isna().all()
    assert "single cluster" in table.loc["t", "note"]
    assert_allclose(table["cr2"].iloc[::2], expected["std_error"][::2], rtol=1e-5)
    assert_allclose(table["den_df"].iloc[::2], expected["df"][::2], rtol=1e-4)


# Few groups


def dense_information(fit, cov_factor):
    """J of a logit fit: the Schur complement of the random effects in the joint information."""
    model, rows, x = fit.model, fit.scaled_rows, fit.x
    n, cuts = len(rows), model.thresholds.size
    blocks, roots, modes = [], [], []
    for groups, own, effects in zip(rows.groups, model.effects_of, fit.group_effects, strict=True):
        indicators = np.eye(groups.max() + 1)[groups]
        blocks.append((indicators[:, :, None] * rows.effects[own].T[:, None]).reshape(n, -1))
        roots.append(np.kron(np.eye(groups.max() + 1), cov_factor[np.ix_(own, own)]))
        modes.append(effects.modes.ravel())
    Z, X = np.hstack(blocks), rows.location.T
    eta = X @ x[model.layout.location] + Z @ np.concatenate(modes)
    ends = np.concatenate([[-np.inf], x[:cuts], [np.inf]])
    (lower, d_lower), (upper, d_upper) = (
        (expit(ends[k] - eta), np.hstack([np.eye(cuts + 2)[k, 1:-1], -X, -Z @ block_diag(*roots)]))
        for k in (rows.level, rows.level + 1)
    )
    p, f_lower, f_upper = upper - lower, lower * (1 - lower), upper * (1 - upper)
    score = (f_upper[:, None] * d_upper - f_lower[:, None] * d_lower) / p[:, None]
    joint = (
        score.T * rows.weights @ score
        - d_upper.T * (rows.weights * f_upper * (1 - 2 * upper) / p) @ d_upper
        + d_lower.T * (rows.weights * f_lower * (1 - 2 * lower) / p) @ d_lower
    )
    fixed, random = slice(model.n_linear), slice(model.n_linear, None)
    H = joint[random, random] + np.eye(Z.shape[1])
    return joint[fixed, fixed] - joint[fixed, random] @ np.linalg.solve(H, joint[random, fixed])


@pytest.mark.parametrize(
    "random", ["(1 | g/h)", "(1 | g) + (1 | item)", "(x | g)", "(x || g) + (1 | h) + (t | item)"]
)
def test_the_working_information_and_its_derivatives(random):
    data = ratings(8, 30).assign(w=np.arange(240) % 2 + 1)
    fit = clmm(f"rich ~ t + x + {random}", data, weights="w", nAGQ=1)._analysis.fit
    model = fit.model
    steps = np.eye(fit.x.size)[model.layout.random]
    x = fit.x + 0.2 * steps.sum(axis=0)  # the weights stay those of the fit
    found = WorkingModel(model, fit.grouping, fit.x, fit.scaled_rows).information(
        model.cov_factor(x)
    )

    def expected(at):
        return dense_information(fit, model.cov_factor(at))

    slopes = [(expected(x + 1e-5 * step) - expected(x - 1e-5 * step)) / 2e-5 for step in steps]
    assert_allclose(found, [expected(x), *slopes], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("groups", [6, 10, 20])
def test_large_balanced_groups_give_the_t_test_of_their_means(groups):
    data = ratings(groups, 1500)
    row = mixed("t", data).tidy().loc["t"]
    assert_allclose(row["den_df"], groups - 2, rtol=0.02)
    assert_allclose(row["inflation"] ** 2, groups / (groups - 2), rtol=0.01)


def test_an_effect_within_groups_is_all_but_untouched():
    row = mixed("t + x", ratings(6, 100)).tidy().loc["x"]
    assert row["den_df"] > 1000
    assert_allclose(row["inflation"], 1, atol=0.005)


# Both


@both
def test_a_joint_test_does_not_depend_on_its_basis(fit_to):
    data, columns = ratings(9, 20), ["statistic", *ADJUSTMENT, "p_value"]
    fit = fit_to("f + x", data)
    matrix = np.eye(6)[3:]
    other = np.random.default_rng(1).normal(size=(3, 3)) @ matrix
    first, second = (fit.wald_test(m)[columns].iloc[-1] for m in (matrix, other))
    assert first.notna().all()
    assert_allclose(first, second, rtol=1e-6)
    recoded = fit_to("C(f, Helmert) + I(3 * x + 10)", data)
    assert_allclose(recoded.anova()[columns], fit.anova()[columns], rtol=1e-3)


@both
def test_weights_equal_repeated_rows(fit_to):
    data = ratings(8, 15).assign(w=np.arange(120) % 4)
    repeated = data.loc[data.index.repeat(data["w"])]
    # An unused difference in a column keeps the repeats from being merged into weights again.
    repeated = repeated.assign(x=repeated["x"] + 1e-10 * np.arange(len(repeated)))
    weighted, plain = fit_to("t + x", data, weights="w").tidy(), fit_to("t + x", repeated).tidy()
    columns = [*ADJUSTMENT, "lower", "upper"]
    assert weighted.loc["t", "den_df"] < 8
    assert_allclose(weighted[columns], plain[columns], rtol=1e-3)


@both
def test_the_correction_fades_with_many_groups(fit_to):
    excess = []
    for groups in (10, 100, 1000):
        data = ratings(groups, 10)
        ours, plain = (fit_to("t + x", data, small_sample=s) for s in (True, False))
        assert_allclose([ours.params, ours.bse], [plain.params, plain.bse], rtol=1e-12)
        widths = [np.ptp(fit.conf_int().loc["t"]) for fit in (ours, plain)]
        excess.append(widths[0] / widths[1] - 1)
    assert excess[0] > 0.2
    assert 0 < excess[2] < excess[1] / 5 < excess[0] / 25
    assert excess[2] < 0.003


@both
def test_a_pickle_keeps_the_correction_before_and_after_its_first_use(fit_to):
    fit = fit_to("t + x", ratings(6, 20))
    before, table = pickle.dumps(fit), fit.tidy()
    for stored in (before, pickle.dumps(fit)):
        pd.testing.assert_frame_equal(pickle.loads(stored).tidy(), table)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | g)"])
def test_complete_separation_leaves_a_clustered_fit_nothing_to_correct(formula):
    data = ratings(8, 10)
    data["y"] = (data["x"] > 0).astype(int)
    with pytest.warns(ConvergenceWarning, match="Separation by 'x'"):
        fit = (clmm if "|" in formula else clm)(formula, data, cluster="g")
    assert fit.tidy()[["p_value", "lower", "upper"]].isna().all(axis=None)
    assert "allow" not in str(fit.summary())


def test_an_estimated_link_shape_leaves_a_clustered_fit_its_tests():
    wine = datasets.load_wine()
    fit = clm("rating ~ temp + contact", wine, link="aranda-ordaz", cluster="judge")
    assert fit.tidy()["den_df"].between(7, 8).all()  # nine judges, in a balanced design
