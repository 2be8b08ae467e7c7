"""Fits to Dask frames equal those in memory."""

import inspect
import tracemalloc
import warnings

import dask
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import clmpy
from clmpy import ClmError, clm, clmm
from clmpy.partitioned import data as partitioned_data
from clmpy.partitioned import partitions

# Dask's own clean-up is not under test.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def make_data(n=900):
    rng = np.random.default_rng(0)
    room = rng.integers(60, size=n)
    data = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "year": rng.integers(2000, 2020, n),
            "f": rng.choice(["b", "a", "c"], n),
            "w": rng.integers(0, 3, n),
            "room": np.char.add("r", room.astype(str)),
            "school": room // 5,
            "item": rng.integers(8, size=n),
        }
    )
    shift = rng.normal(size=60)[room] + rng.normal(size=12)[room // 5]
    data["y"] = np.digitize(data["x"] + shift + rng.logistic(size=n), [-2, 0, 1, 3])
    data.loc[::50, "x"] = np.nan
    return data.sort_values(["f", "y"], ignore_index=True)  # so that partitions lack levels


DATA = make_data()


def partitioned(data=DATA):
    pieces = [data[:200], data[:0], data[200:210], data[210:600], data[600:]]
    return dd.from_delayed([*map(dask.delayed, pieces)], meta=data[:0])


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as running:
        yield running


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        yield connected


@pytest.fixture(autouse=True)
def _in_this_process_unless_a_client_is_asked_for(request):
    with dask.config.set({} if "client" in request.fixturenames else {"scheduler": "sync"}):
        yield


def both(formula, **options):
    function = clmm if "|" in formula else clm
    return function(formula, partitioned(), **options), function(formula, DATA, **options)


def assert_same_fit(fit, expected):
    assert fit.converged
    assert (fit.nobs, fit.levels) == (expected.nobs, expected.levels)
    assert fit.llf == pytest.approx(expected.llf, abs=1e-8)
    ours, theirs = fit.tidy(), expected.tidy()
    assert ours.index.equals(theirs.index)
    assert_allclose(ours["estimate"], theirs["estimate"], rtol=1e-8, atol=1e-8)
    assert_allclose(ours["std_error"], theirs["std_error"], rtol=1e-4)
    assert_allclose(ours[["lower", "upper"]], theirs[["lower", "upper"]], atol=1e-3)


@pytest.mark.parametrize("formula", ["y ~ x + f", "y ~ x + f + (1 | room)"])
def test_on_a_cluster(client, formula):
    fit, expected = both(formula)
    assert_same_fit(fit, expected)
    assert fit.summary().as_text() == expected.summary().as_text()


def test_what_follows_a_fit_runs_on_a_cluster(client):
    fit, expected = both("y ~ x + f", cluster="room")
    assert fit.summary().as_text() == expected.summary().as_text()
    assert_same_table(fit.anova(3), expected.anova(3))
    assert_same_table(fit.marginal_means("f").table, expected.marginal_means("f").table)
    assert_allclose(fit.predict().compute().sort_index(), expected.predict(), atol=1e-8)


def test_a_worker_lost_midway(client, monkeypatch):
    gather, calls = partitioned_data._Likelihood._map, []

    def losing_a_worker(self, *request):
        calls.append(request)
        if len(calls) == 7:  # after the shuffle, and well into the search
            client.restart_workers(
                [max(client.has_what(), key=lambda w: len(client.has_what()[w]))]
            )
        return gather(self, *request)

    monkeypatch.setattr(partitioned_data._Likelihood, "_map", losing_a_worker)
    assert_same_fit(*both("y ~ x + (1 | room)"))
    assert len(calls) > 7


def test_bootstraps_run_on_the_cluster(client):
    fit = clm("y ~ x + f", DATA)
    with joblib.parallel_config(backend="dask"):
        remote = fit.bootstrap(30, seed=1, n_jobs=-1)
    assert_allclose(remote.draws, fit.bootstrap(30, seed=1).draws, rtol=1e-10)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * f + year + I(year^2) + I(2 * x)", {"weights": "w"}),
        ("y ~ log(year) + offset(x / 2)", {"scale": "f", "threshold": "symmetric"}),
        ("y ~ C(school)", {"nominal": "x", "link": "probit", "levels": range(-1, 6)}),
        ("y ~ x", {"nominal": "f", "link": "cauchit"}),
        ("y ~ x + (1 | school/room)", {"weights": "w"}),
        ("y ~ x + (1 | school)", {"nAGQ": 5}),
    ],
)
def test_options(formula, options, monkeypatch):
    monkeypatch.setattr(partitions, "BATCH_ROWS", 70)  # so that batches lack levels too
    assert_same_fit(*both(formula, **options))


@pytest.mark.parametrize(
    "rows", [DATA, DATA.sample(frac=1, random_state=0)], ids=["sorted", "mixed"]
)
def test_a_start_from_the_first_partition_changes_nothing(rows, monkeypatch):
    for module in ("partitioned.data", "fitting.search"):
        monkeypatch.setattr(f"clmpy.{module}._SUBSAMPLE_ROWS", 100)
    monkeypatch.setattr("clmpy.fitting.search._ROWS_PER_PARAMETER", 5)
    assert_same_fit(clm("y ~ x + f", partitioned(rows)), clm("y ~ x + f", rows))


def test_averaged_items_are_rounded_as_in_memory():
    thirds = DATA["y"] / 3
    data = DATA.assign(y=thirds.where(DATA.index % 2 == 0, thirds + 7 - 7))
    assert data["y"].nunique() > 5
    assert_same_fit(clm("y ~ x", partitioned(data)), clm("y ~ x", data))


def test_a_frame_that_changes_between_passes_is_refused():
    passes = iter(range(1000))
    frame = dd.from_pandas(DATA, npartitions=1).map_partitions(
        lambda part: part.assign(y=part["y"] + 10 * next(passes)), meta=DATA[:0]
    )
    with pytest.raises(ClmError, match="not there when the frame was first read"):
        clm("y ~ x", frame)


def test_likelihood_ratio_tests():
    (large, large_here), (small, small_here) = both("y ~ x + f + (1 | room)"), both("y ~ x + f")
    columns = ["df", "statistic", "p_value"]
    assert_allclose(
        clmpy.anova(large, small)[columns], clmpy.anova(large_here, small_here)[columns], 1e-6
    )
    for method in ("anova", "drop1", "nominal_test"):
        assert_allclose(
            getattr(small, method)()[columns], getattr(small_here, method)()[columns], 1e-6
        )
    with pytest.raises(ClmError, match="different rows"):
        clmpy.anova(small, clm("y ~ f", partitioned()))


def assert_same_table(ours, theirs, rtol=1e-6):
    pd.testing.assert_frame_equal(ours, theirs, rtol=rtol, atol=1e-8)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + f + year", {"cov_type": "robust", "weights": "w", "scale": "f"}),
        ("y ~ x + f + I(2 * x)", {"cluster": "room", "weights": "w"}),
        ("y ~ x + (1 | school/room)", {"cov_type": "robust"}),
        ("y ~ x + (1 | room)", {"cluster": "school", "weights": "w"}),
        ("y ~ x + (1 | school)", {"cluster": "school", "nAGQ": 3}),
    ],
)
def test_robust_covariances(formula, options, monkeypatch):
    monkeypatch.setattr(partitions, "BATCH_ROWS", 70)
    fit, expected = both(formula, **options)
    assert_same_fit(fit, expected)
    # A mixed fit's Hessian is differenced, so its errors agree to 1e-4, and their squares to 2e-4.
    assert_same_table(fit.cov_params(), expected.cov_params(), 2e-4 if "|" in formula else 1e-6)
    assert fit._analysis.fit.n_clusters == expected._analysis.fit.n_clusters


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "w", "scale": "f * x"},
        {"threshold": "symmetric2"},
        {"nominal": "I(item > 3)", "cluster": "room"},
    ],
)
def test_wald_and_type_3_tests(options):
    fit, expected = both("y ~ x * f + year", **options)
    calls = [("anova", kind, "Wald") for kind in (1, 2, 3)]
    calls += [("anova", 3), ("drop1", "Wald"), ("scale_test", "Wald"), ("nominal_test", "Wald")]
    for method, *arguments in calls:
        assert_same_table(*(getattr(f, method)(*arguments) for f in (fit, expected)), 1e-5)


def test_updates_keep_the_rows_and_may_use_any_column():
    fit, expected = both("y ~ x + f", weights="w", levels=range(6))
    for formula, changes in [
        (". ~ . - x", {}),
        (". ~ . + log(year) + (1 | school)", {"link": "probit"}),
        (None, {"weights": None, "cluster": "room", "scale": "f"}),
        ("I(y > 1) ~ .", {}),
    ]:
        ours, theirs = fit.update(formula, **changes), expected.update(formula, DATA, **changes)
        assert_same_fit(ours, theirs)
        assert (ours.formula, ours.notes) == (theirs.formula, theirs.notes)
    assert clmpy.anova(fit, fit.update(". ~ . - x"))["df"][1] == 1


def test_adding_and_choosing_terms():
    fit, expected = both("y ~ x + f")
    scope = "x * f + C(school) + year"
    assert_same_table(fit.add1(scope), expected.add1(scope, DATA))
    chosen = fit.step(scope)
    assert_same_fit(chosen, expected.step(scope, DATA))
    assert chosen.formula != fit.formula and type(chosen) is type(fit)


def test_variance_shares_and_deviance():
    fit, expected = both("y ~ x + (0 + x | room) + (1 | school)", weights="w", scale="f")
    assert_same_table(fit.icc(), expected.icc(), 1e-4)
    fit, expected = both("y ~ x + (1 | room)")
    assert_same_table(fit.anode(), expected.anode())


def test_means_and_anchors():
    data = DATA.assign(
        w=DATA["w"] * (DATA["item"] != 5), big=DATA["room"].str.len() - 2, g=DATA["room"].str[-1]
    )
    formula = "y ~ x * f + log(year) + big + item + C(school) + I(g == '3')"
    fit, expected = (clm(formula, d, weights="w") for d in (partitioned(data), data))
    for call in [
        lambda f: f.marginal_means("f").table,
        lambda f: f.marginal_means("item", "big", which="prob").table,
        lambda f: f.marginal_means("school", at={"x": [0, 1]}, which="mean").contrasts(),
        lambda f: f.marginal_means("f", weights="proportional", at={"big": [0, 1]}).table,
        lambda f: f.anchored(),
        lambda f: f.anchored(by="f", versus=3),
    ]:
        assert_same_table(call(fit), call(expected))


def test_each_method_agrees_or_is_refused():
    """So that no new method computes from the examples unnoticed."""
    elsewhere = {"add1", "marginal_means", "predict", "predict_ci", "step", "update", "wald_test"}
    fit, expected = both("y ~ x")
    shown = {"profile": lambda curves: curves.table, "slice": lambda curves: curves.table}
    for name, _ in inspect.getmembers(type(expected), inspect.isfunction):
        if name.startswith("_") or name in {*elsewhere, "convergence", "summary"}:
            continue
        try:
            ours = getattr(fit, name)()
        except ClmError as error:
            assert str(error).startswith(f"{name}() needs the rows in memory")
            continue
        table = shown.get(name, lambda result: result)
        assert_same_table(table(ours), table(getattr(expected, name)()), 1e-5)


def test_lazy_intervals_are_labelled_by_their_rows():
    data = DATA.set_axis(pd.Index(DATA.index * 2.5, name="time"))
    frame, expected = dd.from_pandas(data, npartitions=3), clm("y ~ x", data)
    fit = clm("y ~ x", frame)
    for lazy, table in [
        (fit.predict_ci(), expected.predict_ci()),
        (expected.predict_ci(frame), expected.predict_ci(data)),
    ]:
        dd.assert_eq(lazy, table.set_axis(pd.Index(table["row"], name="time")), rtol=1e-6)
        assert lazy.loc[2000.0].compute()["row"].tolist() == [2000] * 5


def test_prediction():
    fit, expected = both("y ~ x + f + (1 | room)")
    new = DATA.iloc[[700, 3, 0, 400]].assign(room=["r1", "r7", "r2", "new"])
    assert_allclose(
        fit.predict(new, unseen="marginal"), expected.predict(new, unseen="marginal"), 1e-6
    )
    ours, theirs = (f.predict_ci(new, "mean", unseen="marginal") for f in (fit, expected))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-4)
    assert_allclose(
        fit.predict(which="mean").compute().sort_index(), expected.predict(which="mean"), 1e-6
    )
    assert_allclose(fit.fittedvalues.compute().sort_index(), expected.fittedvalues, 1e-6)
    for model in (fit, expected):
        lazy = model.predict(partitioned(), random="marginal")
        assert_allclose(lazy.compute(), expected.predict(DATA, random="marginal"), 1e-6)
    modes = fit.ranef().set_index("level")["estimate"].sort_index()
    assert_allclose(modes, expected.ranef().set_index("level")["estimate"].sort_index(), atol=1e-6)
    with pytest.raises(ClmError, match="has not seen"):
        fit.predict(new)


def test_the_client_holds_no_more_than_examples():
    analysis = clm("y ~ x + f", partitioned())._analysis
    assert len(analysis.design.examples.rows) < 60
    for name in ("sample", "level", "weights", "predictors", "labels", "row_of"):
        with pytest.raises(ClmError, match="needs the rows in memory"):
            getattr(analysis.design.observations, name)


def test_no_partition_is_copied_whole(monkeypatch):
    monkeypatch.setattr(partitions, "BATCH_ROWS", 5_000)
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(90_000, 20))).add_prefix("x")
    data["y"] = rng.integers(4, size=len(data))
    frame, expected = dd.from_pandas(data, npartitions=1).persist(), clm("y ~ .", data)
    tracemalloc.start()
    fit = clm("y ~ .", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same_fit(fit, expected)
    assert peak < data.memory_usage().sum() / 2


@pytest.mark.parametrize("ordered", [False, True])
def test_unknown_categories_do_not_depend_on_the_partitions(ordered):
    def categorised(part):
        return part.assign(**{c: pd.Categorical(part[c], ordered=ordered) for c in ("f", "y")})

    frame = partitioned(DATA[::-1].reset_index(drop=True)).map_partitions(categorised)
    assert_same_fit(clm("y ~ x + f", frame), clm("y ~ x + f", DATA))


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | room)", "y ~ x + (1 | school)"])
def test_a_partition_of_zero_weights_keeps_its_rows(formula):
    counts = (DATA.index >= 200) & DATA["school"].isin([1, 4, 7])
    data, function = DATA.assign(w=DATA["w"] * counts), clmm if "|" in formula else clm
    fit, expected = (function(formula, d, weights="w") for d in (partitioned(data), data))
    assert_same_fit(fit, expected)
    assert_allclose(fit.predict().compute().sort_index(), expected.predict(), atol=1e-6)
    if function is clmm:
        ours, theirs = (f.ranef().set_index("level").sort_index() for f in (fit, expected))
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-6)


def test_a_refusal_names_the_function_and_the_next_step():
    data = DATA.assign(y=DATA["y"].clip(1, 3), pair=DATA["item"] > 3)
    fit = clmm("y ~ pair + (1 | school)", partitioned(data), link="probit")
    plots, sensory = clmpy.plots, clmpy.sensory
    for function, *arguments in [
        (plots.latent,),
        (plots.residuals,),
        (plots.observed, "pair"),
        (plots.marginal_means, "pair"),
        (sensory.a_not_a,),
        (type(fit).goodness_of_fit,),
        (sensory.two_ac,),
        (sensory.panel_tests,),
        (clmpy.bootstrap_anova, fit.update(". ~ . - pair")),
    ]:
        with pytest.raises(ClmError, match=rf"^{function.__name__}\(\) needs.*frame.compute"):
            function(fit, *arguments)


def test_refusals():
    for call, message in [
        (
            lambda: clmm("y ~ (1 | room) + (1 | item)", partitioned()),
            "'room' and 'item' are crossed",
        ),
        (lambda: clm("y ~ bs(x, df=4)", partitioned()), r"bs\(x, df=4\) learns from all the rows"),
        (lambda: clm("y ~ I(x - x.mean())", partitioned()), "depends on the other rows"),
        (lambda: clm("y ~ x", partitioned(), cluster=DATA["room"]), "cluster= must name a column"),
        (lambda: clm("y ~ x", partitioned(DATA.assign(c=1)), cluster="c"), "only one cluster"),
        (lambda: clmm("y ~ (1 | school)", partitioned(), cluster="room"), "cuts through"),
        (lambda: clm("y ~ f", partitioned()).update(". ~ . + x"), "900 rows, and these 882"),
        (
            lambda: clm("y ~ f", partitioned()).add1("year", partitioned(DATA.assign(y=DATA["w"]))),
            "rows differ",
        ),
        (lambda: clm("y ~ f", partitioned()).update(data=DATA), "must be one too"),
        (lambda: clm("y ~ f", partitioned()).anchored(metric=True), r"anchored\(\) needs the rows"),
        (lambda: clm("y ~ x", partitioned(), missing="raise"), "missing in 'x'. Fill"),
        (lambda: clm("y ~ x", partitioned(), missing="skip"), "missing='skip' is not known"),
        (lambda: clm("y ~ x", partitioned(DATA.assign(w=0)), weights="w"), "weight is zero"),
        (lambda: clm("I(x > x.median()) ~ f", partitioned()), "depends on the other rows"),
        (lambda: clmm("y ~ (1 | I(x > x.mean()))", partitioned()), "depends on the other rows"),
        (lambda: clm("y ~ x", partitioned()).bootstrap(), r"bootstrap\(\) needs the rows"),
        (lambda: clm("pd.cut(x, [-2, 0, 9]) ~ f", partitioned()), "undefined or infinite in some"),
        (lambda: clm("y ~ log(item)", partitioned()), "undefined or infinite in some"),
        (lambda: clm("y ~ x", DATA).add1("f", partitioned()), "needs the rows in memory"),
        (lambda: clm("y ~ xx", partitioned()), "Did you mean 'x'"),
    ]:
        with pytest.raises(ClmError, match=message):
            call()


@pytest.mark.parametrize(
    ("column", "label", "rows", "formula", "said"),
    [
        ("f", "a*", [3], "y ~ f", "in only 1 of its rows"),
        ("f", "a*", [3, 700], "y ~ C(f, Sum)", "in only 2 of its rows"),
        ("f", "a (new)", range(1, 21), "y ~ f", None),  # too common to be a slip
        ("room", "R1", [303], "y ~ f + (1 | room)", "differ only in case"),
        ("school", "unknown", [303], "y ~ f + (1 | school)", "numbers but for 'unknown'"),
    ],
)
def test_doubtful_labels_are_judged_on_all_rows(column, label, rows, formula, said, monkeypatch):
    monkeypatch.setattr(partitions, "BATCH_ROWS", 150)
    data = DATA.astype({column: str})
    data.loc[list(rows), column] = label
    function, found = clmm if "|" in formula else clm, []
    for frame in (data, partitioned(data)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            function(formula, frame).update(". ~ . + year", frame).step(direction="forward")
        found.append([str(w.message) for w in caught if w.category is clmpy.ClmWarning])
    assert found[0] == found[1]
    assert [said in text for text in found[1]] == [True] * (3 if said else 0)


def test_a_partition_of_blank_text_counts_as_dropped():
    data = DATA.copy()
    data.loc[200:209, "f"] = " "
    assert "Rows dropped (missing): 10 " in " ".join(
        clm("y ~ f", partitioned(data)).summary().as_text().split()
    )


@pytest.mark.parametrize(
    ("small", "large", "nested"),
    [
        ("item", "C(item)", True),
        ("year + offset(item / 9)", "I(year + item) + I(year - item)", True),
        ("year", "C(item)", False),
        ("offset(item / 9)", "C(item) + offset(item / 7)", True),
        ("(1 | room)", "year + (1 | school:room)", True),
        ("(1 | room)", "year + (1 | school)", False),
    ],
)
def test_nesting_is_read_from_the_columns(small, large, nested):
    ours, theirs = map(clmpy.anova, both(f"y ~ {small}"), both(f"y ~ {large}"))
    assert_same_table(ours, theirs)
    assert np.isfinite(ours["p_value"][1]) == nested


def test_columns_that_agree_only_on_the_examples_are_not_taken_for_copies():
    data = DATA.assign(near=DATA["year"].where(~DATA.index.isin([333, 444, 555]), 1990))
    small, large = (clm(f, partitioned(data)) for f in ("y ~ year", "y ~ near + item"))
    assert np.isnan(clmpy.anova(small, large)["p_value"][1])
    fits = (clm("y ~ year + near", frame) for frame in (partitioned(data), data))
    assert_same_table(*(fit.anova(test="Wald") for fit in fits))


def test_fits_of_different_frames_are_not_compared_by_name():
    small, other = clm("y ~ year", partitioned()), partitioned(DATA.assign(year=DATA["item"]))
    with pytest.raises(ClmError, match="different columns"):
        clmpy.anova(small, clm("y ~ year + f", other))
    with pytest.raises(ClmError, match="rows differ"):
        small.add1("f", other)
    with pytest.raises(ClmError, match=r"anova\(\) needs the rows in memory"):
        clmpy.anova(clm("y ~ 1", DATA), small)


def test_no_pass_is_spent_on_what_is_known(monkeypatch):
    jobs, tasks = [], partitions.Partitions.tasks
    monkeypatch.setattr(partitions.Partitions, "tasks", lambda *a: jobs.append(a) or tasks(*a))
    steps, evaluate = [], partitioned_data._Likelihood._map
    monkeypatch.setattr(
        partitioned_data._Likelihood, "_map", lambda *a: steps.append(a) or evaluate(*a)
    )
    clm("y ~ x + f", partitioned()).summary()
    assert len(jobs) - len(steps) == 2  # the scan, and the columns' moments
    clm("y ~ x", partitioned(), nominal="f", scale="x")
    assert len(jobs) - len(steps) == 2 + 4  # also the scale's moments, and the nominal patterns


@pytest.mark.parametrize("formula", ["y ~ x + f", "y ~ x + C(f)"])
def test_a_partition_that_cannot_be_coded_is_predicted_as_nan(formula):
    data = DATA.copy()
    data.loc[200:209, ["f", "w"]] = "unknown", 0
    fit, expected = (clm(formula, d, weights="w") for d in (partitioned(data), data))
    assert expected.predict().loc[201:209].isna().all(axis=None)
    assert_allclose(fit.predict().compute(), expected.predict(), atol=1e-8)
    assert_allclose(fit.fittedvalues.compute(), expected.fittedvalues, atol=1e-8)


def test_a_group_without_weight_has_no_mode():
    data = DATA.assign(w=DATA["w"] * (DATA["school"] != 3))
    expected = clmm("y ~ x + (1 | school)", data.loc[data.index.repeat(data["w"])]).ranef()
    for frame in (data, partitioned(data)):
        assert_same_table(clmm("y ~ x + (1 | school)", frame, weights="w").ranef(), expected, 1e-4)


def test_many_unrounded_levels_may_be_listed():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=1100), "y": rng.normal(size=1100)})
    expected = clm("y ~ x", data).llf
    for frame in (data, partitioned(data)):
        assert clm("y ~ x", frame, levels=sorted(data["y"])).llf == pytest.approx(expected)


def test_the_simpler_models_of_a_search_have_the_same_likelihood():
    fits = both("y ~ x + year + item", nominal="f", scale="x")
    ours, theirs = (fit._analysis.fit.scaled.without_scale() for fit in fits)
    x = fits[1]._analysis.fit.x[: ours.model.size]
    assert_allclose(ours.likelihood()(x).value, theirs.likelihood()(x).value)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (1 | room)", {}),
        ("y ~ x", {"cluster": "school"}),
        ("y ~ x + (1 | room)", {"cluster": "school"}),
    ],
)
def test_a_summary_needs_no_cluster(cluster, formula, options):
    with Client(cluster) as client, dask.config.set(scheduler=client):
        fit, expected = both(formula, **options)
    assert fit.summary().as_text() == expected.summary().as_text()
    assert_same_table(fit.tidy(), expected.tidy())


@pytest.mark.parametrize("random", ["(1 + x | school)", "(1 | school/room)", "(1 | ranked)"])
def test_modes_come_in_the_order_of_a_fit_in_memory(random):
    data = DATA.assign(ranked=pd.Categorical(DATA["school"], range(11, -1, -1)))
    fit, expected = (clmm(f"y ~ x + {random}", d) for d in (partitioned(data), data))
    pd.testing.assert_frame_equal(fit.ranef(), expected.ranef(), atol=1e-4)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | room)"])
@pytest.mark.parametrize("labels", [[0, 1, 2, 3, 4], ["low", 1, 2, 3, "high"], list("edcba")])
def test_predictions_can_be_written_to_parquet(formula, labels, tmp_path):
    data = DATA.assign(y=pd.Categorical.from_codes(DATA["y"], labels, ordered=True))
    fit = (clmm if "|" in formula else clm)(formula, partitioned(data))
    tables = [fit.predict(), fit.predict_ci(), fit.predict_ci(which="mean")]
    tables += [fit.predict(which="class").to_frame(), fit.fittedvalues.to_frame("fitted")]
    for k, lazy in enumerate(tables):
        lazy.to_parquet(tmp_path / str(k))
        back, expected = pd.read_parquet(tmp_path / str(k)), lazy.compute()
        assert back.shape == expected.shape
        figures = expected.select_dtypes(float)
        assert_allclose(back[figures.columns], figures)
    assert list(tables[0].columns) == [str(label) for label in labels]
