"""Survey designs and sampling weights, against R's survey and against their definitions."""

import inspect
import json
import pickle
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from clmpy import ClmError, ClmWarning, Survey, clm, clmm, datasets, pool

HERE = Path(__file__).parent / "reference"
R = json.loads((HERE / "survey.json").read_text())
DATA = pd.read_csv(HERE / "survey_data.csv")
DATA["one"] = 1
BOTH = {"cluster": "psu", "strata": "stratum"}
DESIGNS = {
    "weights": {},
    "strata": {"strata": "stratum"},
    "strata_fpc": {"strata": "stratum", "fpc": "people"},
    "clusters": {"cluster": "id"},
    "both": BOTH,
    "both_fpc": BOTH | {"fpc": "units"},
    "both_share": BOTH | {"fpc": "share"},
    "lonely": {"cluster": "psu", "strata": "lone", "lonely": "center"},
}
for name, own in R["replicates"].items():
    factors = np.array(own["factors"])[pd.factorize(DATA["id"])[0]]
    DESIGNS[name] = {"replicates": factors * DATA[["w"]].to_numpy(), "scale": own["scale"]}
SURVEY = Survey("w", **BOTH, fpc="units")


def assert_same_fit(fit, expected, rtol=1e-6):
    assert_allclose(fit.params, expected.params, rtol=rtol, atol=rtol)
    assert_allclose(fit.bse, expected.bse, rtol=rtol)
    assert_allclose(fit.tidy()["den_df"], expected.tidy()["den_df"])
    assert fit.nobs == expected.nobs


def label(case):
    return "-".join(str(case[key]) for key in ("design", "formula", "domain", "method"))


@pytest.mark.parametrize("case", R["fits"], ids=label)
def test_fits_and_term_tests_match_r(case):
    survey = Survey("w", **DESIGNS[case["design"]], domain="inside" if case["domain"] else None)
    # svyolr's "cloglog" is the Gumbel distribution of maxima.
    link = {"logistic": "logit", "probit": "probit", "cloglog": "loglog"}[case["method"]]
    fit = clm(case["formula"], DATA, survey=survey, link=link)
    assert_allclose(np.roll(fit.params, -3), case["estimates"], atol=1e-5)
    assert_allclose(np.roll(fit.bse, -3), case["errors"], rtol=1e-3)
    test = fit.anova().loc["arm"]
    assert test["den_df"] == case["den_df"]
    assert_allclose([test["statistic"] / 2, test["p_value"]], [case["F"], case["p"]], rtol=5e-3)


@pytest.mark.parametrize(
    ("function", "formula", "options"),
    [
        (clm, "y ~ x", {"scale": "arm", "link": "cauchit"}),
        (clm, "y ~ x", {"nominal": "arm", "threshold": "equidistant", "link": "cloglog"}),
        (clm, "y ~ x + arm", {"link": "log-gamma"}),
        (clmm, "y ~ x + (1 | id)", {"nAGQ": 7}),
        (clmm, "y ~ arm + (1 | id)", {"nAGQ": 1}),
    ],
)
def test_the_covariance_is_that_of_the_units_influence(function, formula, options):
    """A unit's influence is the derivative of the estimates in a multiplier of its weights."""
    data = DATA[DATA["stratum"] <= 4].assign(w=lambda d: d["w"] if function is clm else d["units"])
    data = pd.concat([data] * 2)  # so that rows are merged

    def fit_with(multiplier):
        return function(
            formula, data, survey=Survey(data["w"] * multiplier, **BOTH, fpc="units"), **options
        )

    fit, expected = fit_with(1), 0
    for _, stratum in data.groupby("stratum"):
        ids = stratum["id"].unique()
        moves = [fit_with(1 + 1e-3 * (data["id"] == own)).params - fit.params for own in ids]
        factor = (1 - ids.size / stratum["units"].iloc[0]) * ids.size
        expected += factor * np.var(np.array(moves) / 1e-3, axis=0, ddof=1)
    assert_allclose(fit.bse, np.sqrt(expected), rtol=5e-3)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(-30, 30), st.integers(0, 99), st.sampled_from(["weights", "both_fpc"]))
def test_the_scale_of_the_weights_and_the_order_of_the_rows_change_nothing(power, seed, name):
    other = DATA.assign(w=DATA["w"] * 10**power).sample(frac=1, random_state=seed)
    fits = [
        clm("y ~ bs(gappy, df=4)", d, survey=Survey("w", **DESIGNS[name])) for d in (DATA, other)
    ]
    assert_same_fit(*fits)
    assert fits[0].nobs == DATA["gappy"].count()


@pytest.mark.parametrize("name", ["strata", "both_fpc"])
@pytest.mark.parametrize("formula", ["y ~ x + arm", "y ~ arm"])
def test_rows_of_zero_weight_stay_in_the_design_as_those_outside_a_domain_do(name, formula):
    fit = clm(formula, DATA, survey=Survey(DATA["w"] * DATA["inside"], **DESIGNS[name]))
    assert_same_fit(fit, clm(formula, DATA, survey=Survey("w", **DESIGNS[name], domain="inside")))


def test_data_as_people_have_them_give_the_same_fit():
    expected = clm("y ~ gappy", DATA, survey=SURVEY)
    text = DATA.assign(
        psu=DATA["id"], stratum=DATA["stratum"].map("s{}".format), w=DATA["w"].astype(str)
    )
    unused = DATA.assign(stratum=pd.Categorical(DATA["stratum"], range(9)))
    unweighted = pd.concat(
        [DATA, DATA[:9].assign(w=np.nan, psu=np.nan), DATA[:9].assign(w=np.nan, psu=99)]
    )
    for data in (text, unused, unweighted, pl.DataFrame(DATA.to_dict("list"))):
        assert_same_fit(clm("y ~ gappy", data, survey=SURVEY), expected)
    assert_same_fit(pickle.loads(pickle.dumps(expected)), expected)
    assert_same_fit(
        clm("y ~ .", DATA[["y", "gappy", "w", "units", *BOTH.values()]], survey=SURVEY), expected
    )


REPLICATES = DESIGNS["JK1"]["replicates"]


def test_replicates_may_be_names_or_a_frame_in_any_order():
    frame = pd.DataFrame(REPLICATES).add_prefix("r")
    expected, *others = (
        clm("y ~ x", DATA.join(frame), survey=Survey("w", replicates=given, scale=32 / 33))
        for given in (REPLICATES, frame[::-1], frame.columns, list(frame))
    )
    for fit in others:
        assert_same_fit(fit, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": -DATA["w"]}, "not negative, but 'weights'"),
        ({"weights": "arm"}, "'arm' must be numeric"),
        ({"strata": "gappy"}, "'gappy' is missing in 52 rows"),
        ({"strata": "stratum", "fpc": "w"}, "'w' varies within stratum 1"),
        ({"strata": "stratum", "fpc": "units"}, "'units' is less than the number of units"),
        ({"fpc": "one"}, "every first-stage unit was sampled"),
        ({"cluster": "psu", "strata": "lone"}, "only one first-stage unit in stratum 7 of 'lone'"),
        ({"cluster": "one", "lonely": "center"}, "only one first-stage unit"),
        ({"cluster": "id", "domain": DATA["id"] == "3-1"}, "lie in only one first-stage unit"),
        ({"group_weights": {"id": "units"}}, "no random term"),
        ({"domain": "arm"}, "'arm' must be True or False"),
        ({"domain": DATA["w"] < 0}, "False in every row"),
        ({"lonely": "adjust"}, "center"),
        ({"scale": 1}, "is for replicates"),
        ({"replicates": REPLICATES}, "need scale="),
        ({"replicates": "w", "scale": 1}, "two or more"),
        ({"replicates": REPLICATES, "scale": 1, "strata": "stratum"}, "replace cluster="),
        ({"replicates": ["one", "one"], "scale": 1}, "multipliers"),
        (
            {
                "weights": DATA["w"] / DATA["w"].mean(),
                "replicates": REPLICATES / DATA[["w"]].to_numpy(),
                "scale": 1,
            },
            "multipliers",
        ),
        ({"replicates": ["w", DATA["w"] * (DATA["arm"] != "b")], "scale": 1}, "replicate 2"),
        ({"replicates": ["w", DATA["w"] * (DATA["y"] != 4)], "scale": 1}, "replicate 2"),
    ],
)
def test_a_faulty_design_is_refused_with_its_cause(options, message):
    with pytest.raises(ClmError, match=message):
        clm("y ~ x + arm", DATA, survey=Survey(**{"weights": "w"} | options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "w"}, "weight_type='sampling'.*weight_type='frequency'"),
        ({"weights": "w", "cov_type": "robust"}, "not whole numbers"),
        ({"weights": "w", "weight_type": "probability"}, "sampling"),
        ({"weight_type": "sampling"}, "needs weights="),
        ({"survey": SURVEY, "cluster": "id"}, "replaces"),
        ({"survey": SURVEY, "cov_type": "nonrobust"}, "design's covariance"),
        ({"cov_type": "survey"}, "needs survey="),
        ({"survey": "w"}, "clmpy.Survey"),
        ({"weights": SURVEY}, "clmpy.Survey"),
    ],
)
def test_unclear_arguments_are_refused(options, message):
    with pytest.raises(ClmError, match=message):
        clm("y ~ x", DATA, **options)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ arm"])
def test_large_whole_weights_get_a_warning_unless_they_are_a_table(formula):
    data = DATA.assign(w=DATA["w"].round())
    with pytest.warns(ClmWarning, match="no table of counts"):
        fit = clm(formula, data, weights="w")
    assert "no table of counts" in str(fit.summary())
    assert "no table of counts" not in str(fit.update(weight_type="frequency").summary())
    assert_same_fit(fit.update(weight_type="sampling"), clm(formula, data, survey=Survey("w")))
    table = data.groupby(["y", "arm", "id"], as_index=False)["w"].sum()
    assert clm("y ~ arm + id", table, weights="w").nobs == data["w"].sum()
    housing = pd.concat([datasets.load_housing()] * 2)
    assert clm("Sat ~ Infl", housing, weights="Freq").nobs == 2 * 1681


def test_update_keeps_or_changes_the_design():
    survey = Survey("w", **BOTH, domain="inside")
    fit = clm("y ~ gappy + arm", DATA, survey=survey)
    assert_same_fit(fit.update(link="probit").update(link="logit"), fit)
    larger = clm("y ~ gappy + arm + x", DATA, survey=survey)
    assert_allclose(fit.update(". ~ . + x", DATA).bse, larger.bse)
    assert_allclose(fit.update(". ~ . + x", DATA[["x"]]).bse, larger.bse)
    other = DATA.assign(inside=DATA["x"] > -1)
    assert_same_fit(fit.update(data=other), clm("y ~ gappy + arm", other, survey=survey))
    assert_same_fit(
        fit.update(data=DATA, survey=SURVEY), clm("y ~ gappy + arm", DATA, survey=SURVEY)
    )
    assert fit.update(survey=None).aic > 0
    with pytest.raises(ClmError, match="whole frame as data="):
        fit.update(survey=SURVEY)
    with pytest.raises(ClmError, match="replaces weights="):
        fit.update(weights="one")
    with pytest.raises(ClmError, match="came as arrays"):
        clm("y ~ x", DATA, survey=Survey(DATA["w"].to_numpy())).update(
            data=DATA[::-1].reset_index()
        )


def test_update_changes_sampling_weights_and_their_type():
    fit = clm("y ~ x", DATA, weights="w", weight_type="sampling", cluster="id")
    assert_same_fit(fit, clm("y ~ x", DATA, survey=Survey("w", cluster="id")))
    assert_same_fit(fit.update(cluster=None), clm("y ~ x", DATA, survey=Survey("w")))
    counted = clm("y ~ x", DATA, weights="w", weight_type="frequency", cluster="id")
    assert_same_fit(fit.update(weight_type="frequency"), counted)
    assert_same_fit(counted.update(weight_type="sampling"), fit)
    assert_same_fit(fit.update(weights=None), clm("y ~ x", DATA, cluster="id"))
    with pytest.raises(ClmError, match="not whole numbers"):
        clm("y ~ x", DATA).update(weights=DATA["w"])


def test_the_summary_describes_the_design_and_its_df_reach_what_follows():
    fit = clm("y ~ gappy + arm", DATA, survey=Survey("w", **BOTH, domain="inside"))
    text = " ".join(str(fit.summary()).split())
    outside, dropped = (~DATA["inside"]).sum(), DATA["gappy"][DATA["inside"]].isna().sum()
    for fact in ("Strata: 6", "units: 33 (psu)", f"domain: {outside}", f"(missing): {dropped}"):
        assert fact in text
    assert "AIC" not in text
    for table in (fit.tidy(), fit.marginal_effects("gappy"), fit.marginal_means("arm").contrasts()):
        assert (table["den_df"] == 17).all()


def test_whole_group_weights_equal_repeated_groups():
    data = DATA.assign(times=1 + DATA["psu"] % 3)
    fit = clmm(
        "y ~ x + (1 | id)", data, survey=Survey("one", group_weights={"id": "times"}), nAGQ=7
    )
    copies = pd.concat(data[data["times"] > k].assign(id=data["id"] + f"/{k}") for k in range(3))
    assert_allclose(fit.params, clmm("y ~ x + (1 | id)", copies, nAGQ=7).params, atol=1e-5)
    # Weights that are constant within the groups are the groups' own.
    assert_same_fit(clmm("y ~ x + (1 | id)", data, survey=Survey("times"), nAGQ=7), fit)


def test_row_weights_are_scaled_to_the_size_of_their_group():
    formula, scaled = (
        "y ~ arm + (1 | stratum/psu)",
        DATA["w"] / DATA.groupby("id")["w"].transform("mean"),
    )
    survey = Survey("w", group_weights={"stratum": "one", "psu": "one"})
    expected = clmm(formula, DATA, weights=scaled, weight_type="frequency", nAGQ=1)
    assert_allclose(clmm(formula, DATA, survey=survey, nAGQ=1).params, expected.params, atol=1e-5)


def test_inner_groups_are_scaled_to_their_number_in_the_outer_group():
    data = DATA.assign(inner=1 + DATA["psu"] % 3)
    survey = Survey("w", group_weights={"stratum": "units", "psu": "inner"})
    fits = [
        clmm("y ~ x + (1 | stratum/psu)", d, survey=survey, nAGQ=1).tidy()["estimate"]
        for d in (data, data.assign(inner=data["inner"] * 5 * data["stratum"]))
    ]
    assert_allclose(*fits, atol=1e-5)
    # Weights of 0 and 2 on half of the groups each leave those of weight 2, counted once.
    data = DATA.assign(inner=2 * (DATA["psu"] % 2))
    fit = clmm(
        "y ~ x + (1 | stratum/psu)",
        data,
        survey=Survey("one", group_weights={"psu": "inner"}),
        nAGQ="ep",
    )
    expected = clmm("y ~ x + (1 | stratum/psu)", data[data["inner"] > 0], nAGQ="ep")
    assert_allclose(fit.tidy()["estimate"], expected.tidy()["estimate"], atol=1e-4)


def test_replicates_are_overall_weights_beside_group_weights():
    data = DATA.assign(outer=(1 + DATA["psu"] % 3) / 2)
    options = {"group_weights": {"id": "outer"}, "scale": 32 / 33}
    overall = REPLICATES * data[["outer"]].to_numpy()
    fit = clm("y ~ x", data, survey=Survey("w", replicates=overall, **options))
    product = Survey(data["w"] * data["outer"], replicates=overall, scale=32 / 33)
    assert_same_fit(fit, clm("y ~ x", data, survey=product))
    with pytest.raises(ClmError, match="by any group weights"):
        clm("y ~ x", data, survey=Survey("w", replicates=REPLICATES, **options))


def maximum(weights, cdf):
    """Fit y ~ x with a general optimiser."""

    def loss(p):
        cuts, eta = np.r_[-np.inf, p[:3], np.inf], p[3] * DATA["x"].to_numpy()
        chances = cdf(cuts[DATA["y"]] - eta) - cdf(cuts[DATA["y"] - 1] - eta)
        return -np.average(np.log(chances.clip(1e-300)), weights=weights)

    return optimize.minimize(loss, [-1, 0, 1, 0], jac="3-point", tol=1e-9).x


def test_a_cauchit_fit_is_the_maximum():
    fit = clm("y ~ x", DATA, survey=SURVEY, link="cauchit")
    assert_allclose(fit.params, maximum(DATA["w"], stats.cauchy.cdf), atol=1e-5)


def test_some_replicate_weights_may_be_negative():
    factors = np.random.default_rng(0).choice([-0.3, 0.3, 1.2, 1.8], (len(DATA), 4))
    replicates = (factors + 0.25) * DATA[["w"]].to_numpy()
    assert (replicates < 0).any()
    fit = clm("y ~ x", DATA, survey=Survey("w", replicates=replicates, scale=1 / 4))
    each = [maximum(weights, special.expit) for weights in replicates.T]
    assert_allclose(fit.bse, np.std(each, axis=0), rtol=1e-4)


@pytest.mark.parametrize(("function", "random"), [(clm, ""), (clmm, " + (1 | id)")])
@pytest.mark.parametrize("rare", ["a", "z"])
def test_a_contrast_that_rests_on_one_unit_has_no_test(function, random, rare):
    data = DATA.assign(kind=DATA["arm"].replace("a", "b").mask(DATA["id"] == "3-1", rare))
    fit = function("y ~ x + kind" + random, data, survey=Survey("people", **BOTH))
    table = fit.marginal_means("kind").contrasts()
    assert table["p_value"].isna().tolist() == [rare == "a", True, rare == "z"]
    assert table["note"].str.contains("too few first-stage units").sum() == 2
    assert fit.anova()["p_value"].isna().tolist() == [False, True]


@pytest.mark.parametrize("options", [{"survey": SURVEY}, {"cluster": "id"}])
def test_separation_advises_no_likelihood_ratio_under_a_sandwich(options):
    data = DATA.assign(top=(DATA["y"] == 4) & (DATA.index % 5 == 0))
    with pytest.warns(ClmWarning, match="The other estimates still hold"):
        fit = clm("y ~ x + top", data, **options)
    assert fit.anova().loc["top", "note"] == "It has no standard error."


def test_a_survey_fit_can_be_inspected():
    members = dict(inspect.getmembers(clm("y ~ x", DATA, survey=SURVEY)))
    assert "params" in members
    assert "aic" not in members


def test_fits_under_different_designs_are_not_pooled():
    with pytest.raises(ClmError, match=r"their design: fits\[1\] lacks 'cluster'"):
        pool([clm("y ~ x", DATA, survey=survey) for survey in (SURVEY, Survey("w"))])


def test_groups_outside_the_domain_stay_units():
    options = {"strata": "stratum", "domain": "inside", "group_weights": {"id": "units"}}
    fits = [
        clmm("y ~ gappy + (1 | id)", DATA, survey=Survey("w", cluster=c, **options))
        for c in (None, "psu")
    ]
    assert_same_fit(*fits)


def test_a_mixed_jackknife_deletes_groups():
    data = DATA[DATA["stratum"] >= 5]
    ids = data["id"].unique()
    survey = Survey("one", replicates=[1.0 * (data["id"] != own) for own in ids], scale=14 / 15)
    fit = clmm("y ~ x + (1 | id)", data, survey=survey, nAGQ=1)
    others = [clmm("y ~ x + (1 | id)", data[data["id"] != own], nAGQ=1).params for own in ids]
    assert_allclose(fit.bse, np.sqrt(14 * np.var(others, axis=0)), rtol=1e-3)


@pytest.mark.parametrize(
    ("random", "survey", "message"),
    [
        ("(1 | id)", Survey("w"), "between and within.*group_weights"),
        ("(1 | id) + (1 | arm)", Survey("one"), "crossed"),
        ("(1 | psu)", Survey("one", strata="stratum"), r"write \(1 \| stratum:psu\)"),
        ("(1 | id)", Survey("one", cluster="arm"), "several first-stage units"),
        ("(1 | id)", Survey("one", group_weights={"id": "w"}), "'w' varies within groups of 'id'"),
        ("(1 | id)", Survey("one", group_weights={"ids": "one"}), "no grouping factor"),
        ("(1 | id)", Survey("one", replicates=["one", "inside"], scale=1), "whole groups"),
        ("(1 | id/one)", Survey("one", group_weights={"id": "units", "one": "psu"}), "is alone"),
        ("(1 | row)", Survey("w"), "single observation"),
    ],
)
def test_a_design_that_does_not_suit_the_groups_is_refused(random, survey, message):
    with pytest.raises(ClmError, match=message):
        clmm(f"y ~ x + {random}", DATA.assign(row=DATA.index), survey=survey)


def partitioned(data):
    pieces = [data[:20], data[:0], data[20:150], data[150:]]
    return dd.from_delayed([*map(dask.delayed, pieces)], meta=data[:0])


@pytest.mark.parametrize("name", ["weights", "strata_fpc", "clusters", "both_fpc", "lonely"])
@pytest.mark.parametrize("domain", [None, "inside"])
def test_a_dask_frame_gives_the_fit_in_memory(name, domain):
    survey = Survey("w", **DESIGNS[name], domain=domain)
    data = DATA.assign(w=DATA["w"].mask(DATA.index % 17 == 0, 0).mask(DATA.index % 31 == 0))
    with dask.config.set(scheduler="sync"):
        fit, expected = (
            clm("y ~ gappy + arm", d, survey=survey) for d in (partitioned(data), data)
        )
        assert_same_fit(fit, expected)
        assert str(fit.summary()) == str(expected.summary())


def test_what_follows_a_dask_fit_keeps_the_design():
    with dask.config.set(scheduler="sync"):
        frame = partitioned(DATA)
        fit, expected = (clm("y ~ gappy + arm", d, survey=SURVEY) for d in (frame, DATA))
        assert_same_fit(fit.update(". ~ . - arm"), expected.update(". ~ . - arm"))
        assert_allclose(fit.predict().compute().sort_index(), expected.predict(), atol=1e-6)
        for method in (
            lambda f: f.anova()["p_value"],
            lambda f: f.marginal_means("arm").contrasts()["lower"],
        ):
            assert_allclose(method(fit), method(expected), rtol=1e-4)
        for options in ({"survey": SURVEY}, {"weights": "psu"}):
            added = [
                clm("y ~ arm", d, **options).add1("z", d.assign(z=d["x"])) for d in (frame, DATA)
            ]
            assert_allclose(*(table["statistic"] for table in added), rtol=1e-5)
        with pytest.raises(ClmError, match="not whole numbers"):
            clm("y ~ x", frame, weights="w")
        with pytest.warns(ClmWarning, match="no table of counts"):
            clm("y ~ x", dd.from_pandas(DATA, npartitions=2), weights="people")
        with pytest.raises(ClmError, match="neither random terms"):
            clmm("y ~ x + (1 | id)", frame, survey=SURVEY)
        with pytest.raises(ClmError, match="only one first-stage unit in stratum '7'"):
            clm("y ~ x", frame, survey=Survey("w", cluster="psu", strata="lone"))
