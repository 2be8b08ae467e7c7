"""Data as people have them: the same fit as from a clean frame, or a message with the cause."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from clmpy import ClmError, ClmWarning, clm, clmm, datasets
from clmpy.design import observations

WORDS = ["none", "low", "mid", "high", "top"]


@pytest.fixture
def wine():
    frame, random = datasets.load_wine(), np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": frame.rating.astype(int),
            "temp": frame.temp.astype(str),
            "contact": frame.contact == "yes",
            "judge": frame.judge.astype(int),
            "x": random.normal(size=72).round(3),
            "age": random.integers(20, 60, 72),
            "n": random.integers(1, 4, 72),
        }
    )


@pytest.fixture(params=["clm", "clmm"])
def fit(request):
    if request.param == "clm":
        return clm
    return lambda formula, data, **options: clmm(formula + " + (1 | judge)", data, **options)


def assert_same(found, expected, names=True):
    assert found.llf == pytest.approx(expected.llf, abs=1e-8)
    assert found.nobs == expected.nobs
    assert_allclose(found.params, expected.params, atol=1e-5)
    assert_allclose(found.bse, expected.bse, rtol=1e-4)
    assert not names or list(found.params.index) == list(expected.params.index)


def with_cell(frame, column, value, row=3):
    changed = frame.astype({column: object})
    changed.loc[row, column] = value
    return changed


STORAGE = {
    "object": lambda frame: frame.astype(object),
    "text": lambda frame: frame.astype("string"),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda frame: frame.astype(dict.fromkeys(["y", "temp", "judge"], "category")),
    "dict": lambda frame: frame.to_dict("list"),
}


@pytest.mark.parametrize("storage", STORAGE)
def test_storage_changes_nothing(fit, wine, storage):
    gappy = wine.convert_dtypes()
    for row, column in enumerate(["y", "temp", "contact", "x", "age", "n"]):
        gappy.loc[row, column] = pd.NA
    data, formula = STORAGE[storage](gappy), "y ~ temp + contact + x + log(age)"
    found, expected = fit(formula, data, weights="n"), fit(formula, wine[6:], weights="n")
    assert_same(found, expected)
    assert_allclose(found.predict(data)[5:], expected.predict(wine[5:]), atol=1e-6)
    assert found.predict(data)[1:5].isna().all(axis=None)
    assert_same(found.update(". ~ . - x", data), expected.update(". ~ . - x"))


def test_masked_cells_are_missing(wine):
    masked = clm("y ~ x", wine, weights=np.ma.masked_equal(wine.n.to_numpy(), 1))
    assert_same(masked, clm("y ~ x", wine[wine.n > 1], weights="n"))


@pytest.mark.parametrize("dtype", [object, "category"])
def test_words_need_an_order(fit, wine, dtype):
    words = wine.assign(y=pd.Series(WORDS).take(wine.y - 1).to_numpy()).astype({"y": dtype})
    for response in ("y", "C(y)", "ordered(y)"):
        with pytest.raises(ClmError, match=r"levels=\['high', 'low'"):
            fit(f"{response} ~ temp", words)
    expected, listed = fit("y ~ temp", wine), fit("y ~ temp", words, levels=WORDS)
    assert_same(listed, expected, names=False)
    assert_same(listed.update(". ~ . + x", words), fit("y ~ temp + x", wine), names=False)
    assert_same(fit(f"C(y, levels={WORDS}) ~ temp", words), listed)


@pytest.mark.parametrize(
    ("values", "first_cuts"),
    [
        ([1.0, 2.0, 3.0, 4.0, 5.0], ["1|2", "2|3"]),
        ([0.5, 1, 1.5, 2, 2.5], ["0.5|1", "1|1.5"]),
        (["1", "2", "9", "10", "11"], ["1|2", "2|9"]),
    ],
)
def test_numbers_are_ordered_by_value(fit, wine, values, first_cuts):
    data = wine.assign(y=wine.y.map(dict(enumerate(values, 1))).mask(wine.index == 3))
    found = fit("y ~ temp", data)
    assert list(found.params.index[:2]) == first_cuts
    assert_same(found, fit("y ~ temp", wine.drop(3)), names=False)


def test_rounding_errors_make_no_levels(wine):
    noisy = wine.assign(y=(wine.y / 10 + wine.age) - wine.age)
    assert noisy.y.nunique() > 5
    for levels in (None, np.arange(1, 6) * 0.1):
        found = clm("y ~ temp", noisy, levels=levels)
        assert list(found.levels) == [0.1, 0.2, 0.3, 0.4, 0.5]
        assert_same(found, clm("y ~ temp", wine), names=False)


@pytest.mark.parametrize("how", ["listed", "ordered", "unordered", "zero weight"])
def test_an_unused_level_keeps_its_place(fit, wine, how):
    wine.loc[wine.y == 5, "y"] = 6
    data, options = wine, {"levels": range(1, 7)}
    if how == "zero weight":
        data = pd.concat([wine, wine[:1].assign(y=5)], ignore_index=True)
        options = {"weights": [1] * 72 + [0]}
    elif how != "listed":
        data, options = wine.assign(y=pd.Categorical(wine.y, range(1, 7), how == "ordered")), {}
    found = fit("y ~ temp", data, **options)
    assert found.llf == pytest.approx(fit("y ~ temp", wine).llf)
    assert "nobody used" in found.summary().as_text()
    assert found.predict().shape[1] == 6
    assert (found.predict()[5] == 0).all()
    spaced = found.update(threshold="equidistant").thresholds.estimate
    assert_allclose(np.diff(spaced), np.full(4, spaced.iloc[1] - spaced.iloc[0]))


def test_numbers_in_an_object_column_are_numeric(fit, wine):
    assert_same(fit("y ~ age", with_cell(wine, "age", None)), fit("y ~ age", wine.drop(3)))


@pytest.mark.parametrize("cell", ["1,5", "n/a", "?", "#DIV/0!", "about 30", "３６"])
@pytest.mark.parametrize("formula", ["y ~ age", "y ~ log(age)", "age ~ x", "y ~ offset(age)"])
def test_stray_text_among_numbers_is_quoted(fit, wine, cell, formula):
    with pytest.raises(ClmError) as refusal:
        fit(formula, with_cell(wine, "age", cell))
    assert repr(cell) in str(refusal.value)


def test_stray_text_is_refused_on_every_way_in(wine):
    many_kinds = wine.assign(dose=["1", "2", "n/a", "?", "-", "1"] * 12)
    with pytest.raises(ClmError, match=r"'n/a'.*C\(dose\)"):
        clm("y ~ x", wine).update(". ~ . + dose", many_kinds)
    assert clm("y ~ C(dose)", many_kinds).params.size == 4 + 4
    with pytest.raises(ClmError, match=r"'age'.*'1,5'"):
        clm("y ~ log(age)", wine).predict({"age": ["30", "1,5"]})
    with pytest.warns(ClmWarning, match=r"'judge' are numbers but for '\?'"):
        assert len(clmm("y ~ temp + (1 | judge)", with_cell(wine, "judge", "?")).ranef()) == 10


@pytest.mark.parametrize(
    "spelling", ["très chaud ", " très\xa0chaud", "tre\u0300s chaud", "\u200btrès chaud\0"]
)
def test_what_cannot_be_seen_does_not_count(fit, wine, spelling):
    wine["temp"] = wine.temp.replace("warm", "très chaud")
    untidy, expected = with_cell(wine, "temp", spelling, row=5), fit("y ~ temp", wine)
    assert_same(fit("y ~ temp", untidy), expected)
    assert_allclose(expected.predict(untidy), expected.predict())


@pytest.mark.parametrize("spelling", ["Cold", "cold.", "ｃｏｌｄ"])
def test_labels_that_look_alike_are_kept_apart_with_a_warning(fit, wine, spelling):
    wine.loc[wine.index[wine.temp == "cold"][::3], "temp"] = spelling
    with pytest.warns(ClmWarning, match=f"(?=.*'cold')(?=.*'{spelling}')"):
        found = fit("y ~ temp", wine)
    assert found.params.size == 4 + 2
    assert found.llf == pytest.approx(fit("y ~ temp", wine.astype({"temp": "category"})).llf)


@pytest.mark.filterwarnings("ignore::clmpy.ConvergenceWarning")  # one row makes a level
@pytest.mark.parametrize("term", ["temp", "C(temp, Sum)"])
@pytest.mark.parametrize(
    "cell",
    ["cold*", "cold (approx)", "cold[1]", "cold?", "cold\tmore", "**cold**", "<b>cold</b>&nbsp;"],
)
def test_a_stray_mark_on_a_label_is_named(wine, term, cell):
    with pytest.warns(ClmWarning, match="'temp' holds .* only 1 of its rows.* like 'cold'") as said:
        clm(f"y ~ {term}", with_cell(wine, "temp", cell))
    assert repr(cell) in str(said[0].message)


def test_a_stray_note_on_a_number_is_named(wine):
    marked = with_cell(wine.astype({"judge": str}), "judge", "3 (approx)")
    with pytest.warns(ClmWarning, match=r"'judge' holds '3 \(approx\)'"):
        clm("y ~ C(judge)", marked)
    with pytest.warns(ClmWarning, match=r"'judge' holds '3 \(approx\)'"):
        clmm("y ~ temp + (1 | judge)", marked)
    declared = clmm("y ~ temp + (1 | judge)", marked.astype({"judge": "category"}))
    assert not any("approx" in note for note in declared.notes)


@pytest.mark.parametrize(
    ("common", "rare", "rows"),
    [
        *[("A", "A*", 1), ("A", "A+", 1), ("C", "C#", 1), ("65", "65+", 1), ("item1", "item10", 1)],
        *[("agree", "strongly agree", 1), ("Guinea", "Guinea-Bissau", 1), ("no", "none", 1)],
        *[("other", "other (abroad)", 3), ("drug (low)", "drug (high)", 1)],
    ],
)
def test_honest_rare_levels_raise_no_alarm(wine, common, rare, rows):
    labels = np.where(wine.temp == "cold", common, "rest").astype(object)
    labels[np.flatnonzero(wine.y == 3)[:rows]] = rare
    assert clm("y ~ f", wine.assign(f=labels)).params.size == 4 + 2


def test_ids_that_floats_have_rounded_are_named(wine):
    with pytest.warns(ClmWarning, match="'judge' are numbers too long"):
        clmm("y ~ temp + (1 | judge)", wine.assign(judge=2.0**53 + wine.judge))


def test_integers_in_a_foreign_byte_order(wine):
    wine = pd.concat([wine] * 3)
    swapped = {"y": wine.y.to_numpy().astype(np.dtype(int).newbyteorder()), "x": wine.x.to_numpy()}
    assert_same(clm("y ~ x", swapped), clm("y ~ x", wine))


def test_rows_that_differ_only_in_the_first_of_many_factors_stay_apart():
    first, others = np.array([0, 1, 1]), np.array([0, 0, 1])
    assert observations.distinct_rows([first, *[others] * 40])[1].size == 3


@pytest.mark.parametrize(
    ("term", "meant"),
    [
        ("I((x > 0) + contact)", lambda d: (d.x > 0) * 1 + d.contact * 1),
        ("I(contact - (x > 0))", lambda d: d.contact * 1 - (d.x > 0) * 1),
        ("I(-contact)", lambda d: d.contact * -1),
        (
            "I((x > 0) + contact + (age > 40) >= 2)",
            lambda d: (d.x > 0) * 1 + d.contact + (d.age > 40) >= 2,
        ),
    ],
)
def test_sums_count_true_as_one(wine, term, meant):
    assert_same(clm(f"y ~ {term}", wine), clm("y ~ z", wine.assign(z=meant(wine))), names=False)


@pytest.mark.parametrize("contrast", ["[1, 2]", "[[1], [np.nan]]"])
def test_malformed_contrasts_are_refused(wine, contrast):
    with pytest.raises(ClmError, match="The contrasts of C"):
        clm(f"y ~ C(temp, {contrast})", wine)


@pytest.mark.parametrize("hypothesis", ["", "x / 0 = 1"])
def test_malformed_hypotheses_are_refused(wine, hypothesis):
    with pytest.raises(ClmError, match="hypothesis cannot be read"):
        clm("y ~ x", wine).wald_test(hypothesis)


def test_empty_text_is_missing(fit, wine):
    assert_same(fit("y ~ temp", with_cell(wine, "temp", " ")), fit("y ~ temp", wine.drop(3)))


@pytest.mark.parametrize("column", ["x", "age", "contact", "n", "judge"])
def test_one_gap_drops_one_row_everywhere(fit, wine, column):
    formula = "y ~ temp + standardize(x) + bs(x, df=3):temp"
    options = {"scale": "center(age)", "nominal": "contact", "weights": "n", "cluster": "judge"}
    wine["y"] = wine.y.clip(2, 4)
    gappy = with_cell(wine, column, np.nan)
    assert_same(fit(formula, gappy, **options), fit(formula, wine.drop(3), **options))
    with pytest.raises(ClmError, match=f"1 in '{column}'"):
        fit(formula, gappy, missing="raise", **options)


INDEXES = {
    "shuffled": pd.Index(np.random.default_rng(1).permutation(72)),
    "repeated": pd.Index(np.arange(72) % 5),
    "levels": pd.MultiIndex.from_product([list("abcdefghi"), range(8)]),
    "repeated levels": pd.MultiIndex.from_arrays([np.arange(72) % 2, np.arange(72) % 3]),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_rows_stay_aligned_under_any_index(fit, wine, kind):
    wine.loc[3, "x"] = np.nan
    data, expected = wine.set_axis(INDEXES[kind]), fit("y ~ x", wine.drop(3), weights="n")
    weights = data.n[::-1] if data.index.is_unique else data.n
    found = fit("y ~ x", data, weights=weights)
    assert_same(found, expected)
    assert found.predict().index.equals(data.index.delete(3))
    assert found.predict(data[::-1]).index.equals(data.index[::-1])
    assert_allclose(found.predict(data[::-1]), expected.predict(wine)[::-1], atol=1e-6)
    assert_same(found.update(". ~ . + temp", data), fit("y ~ x + temp", wine, weights="n"))
    for given in (weights, data.n.to_numpy(), data.n.to_numpy()[wine.x.notna()]):
        assert_same(fit("y ~ x", data).update(weights=given), expected)


def test_rows_that_cannot_be_aligned_are_refused(wine):
    levels, gappy = wine.set_axis(INDEXES["levels"]), clm("y ~ x", with_cell(wine, "x", None))
    with pytest.raises(ClmError, match="index of weights="):
        clm("y ~ x", levels, weights=wine.n)
    with pytest.raises(ClmError, match="does not hold the rows"):
        clm("y ~ x", levels).add1("temp", wine)
    for weights in (np.ones(100), 3, [[1], [1, 2]]):
        with pytest.raises(ClmError, match="one value for each"):
            gappy.update(weights=weights)


def test_a_frame_sorted_and_renumbered_never_mixes_with_the_fit(fit, wine):
    moved = wine.sort_values("x").reset_index(drop=True)
    named = fit("y ~ x", wine, weights="n")
    assert_same(named.update(". ~ . + temp", moved), fit("y ~ x + temp", wine, weights="n"))
    with pytest.raises(ClmError, match="Pass weights= again"):
        fit("y ~ x", wine, weights=wine.n.to_numpy()).update(". ~ . + temp", moved)
    with pytest.raises(ClmError, match="in data= differs"):
        named.add1("temp", moved)


def test_update_follows_a_response_that_was_reordered(wine):
    up, down = (
        wine.assign(y=pd.Categorical(wine.y, k, True)) for k in (range(1, 6), range(5, 0, -1))
    )
    assert_same(clm("y ~ temp", up).update(data=down), clm("y ~ temp", down))


PARTS = [
    ("x", "y ~ temp * NAME", {}),
    ("x", "y ~ I(NAME^2) + offset(NAME)", {}),
    ("n", "y ~ C(NAME)", {}),
    ("x", "y ~ temp", {"scale": "NAME"}),
    ("temp", "y ~ x", {"nominal": "NAME"}),
    ("judge", "y ~ temp + (1 | NAME)", {}),
    ("x", "y ~ temp + (0 + NAME | judge)", {}),
    ("y", "NAME ~ temp", {}),
]


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *((name, name) for name in ["a.b", "2nd", "class", "C", "größe"]),
        *((name, f"`{name}`") for name in ["pH value", "a:b | (c)", "1 / 0"]),
        *((name, f"Q({name!r})") for name in ["pH value", "it`s"]),
    ],
)
def test_odd_names_serve_in_every_part(wine, name, typed):
    wine["y"] = wine.y.clip(2, 4)
    for column, formula, options in PARTS:
        function, data = clmm if "|" in formula else clm, wine.rename(columns={column: name})
        expected, found = (
            function(
                formula.replace("NAME", word),
                frame,
                **{part: text.replace("NAME", word) for part, text in options.items()},
            )
            for word, frame in [(column, wine), (typed, data)]
        )
        assert_same(found, expected, names=False)
        assert name in found.summary().as_text()
        assert_allclose(found.predict(data), expected.predict(), atol=1e-8)
        assert_same(found.update(found.formula, data), found)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("I(age^2)", "square"),
        ("log(age)", "logged"),
        ("log(age, 2)", "I(logged / log(2))"),
        ("factor(n)", "label"),
        ("0 + label", "label"),
        ("label - 1", "label"),
    ],
)
def test_r_habits_mean_what_they_do_in_r(fit, wine, typed, meant):
    data = wine.assign(square=wine.age**2, logged=np.log(wine.age), label="n" + wine.n.astype(str))
    assert_same(fit(f"y ~ {typed}", data), fit(f"y ~ {meant}", data), names=False)


def test_a_dot_is_every_column_without_another_job(wine):
    found = clmm("y ~ . - age + (1 | judge)", wine, weights="n")
    assert_same(found, clmm("y ~ temp + contact + x + (1 | judge)", wine, weights="n"))


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        ("y ~ x", {"x": [np.inf] + [0.5] * 71}, {}, "'x' is infinite in 1 rows.* index 0"),
        ("y ~ log(x)", {}, {}, r"log\(x\) is undefined"),
        ("y ~ x:age", {"x": 1e200, "age": 1e200}, {}, "x:age overflows"),
        ("y ~ x", {"n": -1}, {"weights": "n"}, "'n' holds -1"),
        ("y ~ x", {"y": 2}, {}, "Every response in 'y' is 2"),
        ("y ~ x", {"x": None}, {}, "72 in 'x'"),
        ("y ~ x", {"x": pd.Timestamp("2020")}, {}, "'x' holds dates"),
        ("y ~ tmep", {}, {}, "Did you mean 'temp'"),
        ("y ~ log(aeg)", {}, {}, "Did you mean 'age'"),
        ("y ~ . - tmep", {}, {}, "Did you mean 'temp'"),
        ("y ~ age-group", {"age-group": 1}, {}, "`age-group`"),
        ("y ~ log(pH value)", {"pH value": 1}, {}, "`pH value`"),
        ("y ~ C(temp, contr.sum)", {}, {}, r"C\(x, Sum"),
        ("y ~ x > 0 & age > 30", {}, {}, "its own brackets"),
        ("y ~ C(temp, 'Sum')", {}, {}, "contrasts"),
        ("y ~ x", {}, {"link": "logti"}, "Did you mean 'logit'"),
        ("y ~ x", {}, {"levels": [1, 2, 3, 4]}, "holds 5"),
        ("y ~ x", {}, {"levels": [1, 2, 3, 4, 5, np.nan]}, "missing value"),
        ("y ~ x", {}, {"levels": [1, "1.0", 2, 3, 4, 5]}, "repeats"),
    ],
)
def test_refusals_name_the_cause(fit, wine, formula, change, options, message):
    with pytest.raises(ClmError, match=message):
        fit(formula, wine.assign(**change), **options)


def test_other_refusals(wine):
    for call, message in [
        (lambda: clm("y ~ x", wine[:0]), "no rows"),
        (lambda: clm("y ~ x + (1 | judge)", wine), "Use clmm"),
        (lambda: clmm("y ~ x", wine), "use clm"),
        (lambda: clmm("y ~ x + (1 | y)", wine), "also a predictor"),
        (lambda: clmm("y ~ (1 | judge)", with_cell(wine, "judge", np.inf)), "infinity"),
        (lambda: clmm("y ~ x + (1 | poly(x, 2))", wine), "cannot name groups"),
        (lambda: clm("y ~ temp", wine).update(". ~ . - tmep"), "Did you mean 'temp'"),
        (lambda: clm("y ~ temp", wine).update(". ~ . + log(age)"), "pass data="),
    ]:
        with pytest.raises(ClmError, match=message):
            call()


def test_predictions_are_a_row_for_each_row(fit, wine):
    found = fit("y ~ temp + log(age)", wine)
    expected = found.predict()
    for rows in (wine[7:8], wine[wine.temp == "warm"], wine.drop(columns="y"), wine[:0]):
        pd.testing.assert_frame_equal(found.predict(rows), expected.loc[rows.index])
    assert_allclose(found.predict(wine.loc[7]), expected[7:8])
    gappy = found.predict(with_cell(wine, "temp", None))
    assert gappy.loc[3].isna().all()
    assert_allclose(gappy.drop(3), expected.drop(3))
    with pytest.raises(ClmError, match=r"'wram'.*Did you mean 'warm'"):
        found.predict(with_cell(wine, "temp", "wram"))
    with pytest.raises(ClmError, match=r"'log\(age\)' is undefined"):
        found.predict(with_cell(wine, "age", -1))


def test_an_unseen_group_is_refused_by_name(wine):
    with pytest.raises(ClmError, match="'judge': 99"):
        clmm("y ~ temp + (1 | judge)", wine).predict(with_cell(wine, "judge", 99))


def test_text_stays_text_when_the_new_rows_hold_only_numbers(wine):
    data = wine.assign(dose=["1", "placebo", "other"] * 24)
    found = clm("y ~ I(dose == '1')", data)
    for dose in ("1", 1):
        assert_allclose(found.predict({"dose": dose}), found.predict()[:1])


def test_markup_in_labels_stays_text(wine):
    summary = clm("y ~ temp", wine.replace({"temp": {"warm": "z<b>&_%$"}})).summary()
    assert "z&lt;b&gt;&amp;_%$" in summary.as_html()
    assert r"\&\_\%\$" in summary.as_latex()


def test_the_result_owns_its_data_and_leaves_the_frame_alone(fit, wine):
    arrays = {name: column.to_numpy(copy=True) for name, column in wine.items()}
    weights = wine.n.to_numpy(dtype=float, copy=True)
    found = fit("y ~ x + center(age)", arrays, weights=weights)
    pd.testing.assert_frame_equal(pd.DataFrame(arrays), wine)
    for array in (*arrays.values(), weights):
        array[:] = array[0]
    expected = fit("y ~ x + center(age)", wine, weights="n")
    assert_allclose(found.predict(), expected.predict())
    assert_same(found.update(". ~ . + I(x * age)"), expected.update(". ~ . + I(x * age)"))
    assert_same(pickle.loads(pickle.dumps(found)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov_type": "robust", "weights": "n"},
        {"cluster": "judge", "scale": "contact", "link": "probit"},
        {"nominal": "contact", "threshold": "equidistant"},
    ],
)
def test_merging_repeated_rows_changes_nothing(fit, wine, monkeypatch, options):
    data = wine.sample(400, replace=True, random_state=0)
    data.iloc[5, data.columns.get_loc("temp")] = None
    formula = "y ~ temp + poly(n, 2) + offset(n / 10)"
    merged = fit(formula, data, **options)
    monkeypatch.setattr(observations, "_COLLAPSE_FROM", np.inf)
    whole = fit(formula, data, **options)
    assert len(merged._analysis.design.rows) < 72 < len(whole._analysis.design.rows)
    assert_same(merged, whole)
    assert merged.bic == pytest.approx(whole.bic)
    for outcome in (
        lambda f: f.predict(),
        lambda f: f.predict(data[:9]),
        lambda f: f.predict_ci(),
        lambda f: f.fittedvalues.to_frame(),
        lambda f: f.model_matrices()["location"],
        lambda f: f.drop1().drop(columns="note"),
    ):
        pd.testing.assert_frame_equal(outcome(merged), outcome(whole), atol=1e-5)
    monkeypatch.undo()
    assert_same(merged.update(". ~ . + x", data), fit(formula + " + x", data, **options))


@pytest.mark.parametrize(
    ("resave", "message"),
    [
        (lambda text: text.replace(",", ", "), None),
        (lambda text: text.replace("\n", ",\r\n"), None),
        (lambda text: text + ",,,,,,\n" * 3, None),
        (lambda text: text.replace(",", ";"), "sep="),
        (lambda text: "Tasting,,,,,,\n" + text, "skiprows="),
        (lambda text: "Tasting\n" + text, "skiprows="),
        (lambda text: text.upper(), "Did you mean 'TEMP'"),
    ],
)
def test_files_as_spreadsheets_save_them(fit, wine, resave, message):
    data = pd.read_csv(io.StringIO(resave(wine.to_csv(index=False, lineterminator="\n"))))
    if message:
        with pytest.raises(ClmError, match=message):
            fit("y ~ temp + contact + x", data)
    else:
        assert_same(fit("y ~ temp + contact + x", data), fit("y ~ temp + contact + x", wine))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.int8, [-128, 0, 127]),
        (np.int64, [-1, 0, 1]),
        (np.int64, [2**31 - 2, 2**31, 2**31 + 7]),
        (np.int64, [-(2**63), 0, 2**63 - 1]),
        (np.uint64, [2**64 - 9, 2**64 - 2, 2**64 - 1]),
    ],
)
def test_long_columns_of_integers_keep_their_values_and_order(dtype, values):
    fit = clm("y ~ 1", {"y": np.repeat(np.array(values[::-1], dtype), [300, 200, 100])})
    assert fit.levels == values
    assert_allclose(fit.predict().iloc[0], [1 / 6, 2 / 6, 3 / 6])
