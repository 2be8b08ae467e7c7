"""Power and sample size, against Hmisc and simulated trials."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from clmpy import ClmError, power

CASES = json.loads((Path(__file__).parent / "reference" / "power.json").read_text())["cases"]
STREPTOMYCIN = [18, 12, 17, 5, 23, 32]


@pytest.mark.parametrize("case", CASES)
def test_power_and_size_equal_hmisc(case):
    given = {name: case[name] for name in ("probabilities", "odds_ratio", "alpha", "allocation")}
    assert power(**given, power=case["power"]) == pytest.approx(case["n_for_power"], rel=1e-9)
    assert power(**given, n=case["n"]) == pytest.approx(case["power_for_n"], rel=1e-9)


def test_simulated_trials_have_that_power():
    rng, cuts = np.random.default_rng(0), np.array([-1.5, -0.5, 0.4, 1.8])
    shifts = np.log(2) * np.array([[-0.5], [0.5]])
    shares = np.diff(special.expit(cuts - shifts), prepend=0, append=1).mean(axis=0)
    arms = np.digitize(shifts + rng.logistic(size=(4000, 2, 100)), cuts)
    rejected = stats.mannwhitneyu(arms[:, 0], arms[:, 1], axis=1).pvalue < 0.05
    assert power(shares, 2, n=200) == pytest.approx(rejected.mean(), abs=0.025)


def test_shares_may_come_in_any_form():
    shares = np.divide(STREPTOMYCIN, 107)
    forms = [STREPTOMYCIN, shares, 100 * shares, dict(enumerate(shares)), pd.DataFrame([shares])]
    assert [power(form, 0.5, power=0.9) for form in forms] == pytest.approx([275.4] * 5, abs=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n": 100}, "either n="),
        ({"power": None}, "either n="),
        ({"power": 90}, "power= must be a number above 0.05 and below 1"),
        ({"power": None, "n": -5}, "n= must"),
        ({"odds_ratio": 1}, "No sample size"),
        ({"odds_ratio": -0.7}, "odds_ratio= must"),
        ({"allocation": 2}, "allocation= must"),
        ({"alpha": 5}, "alpha must"),
        ({"probabilities": [0.2, 0.7, 1]}, "cumulative"),
        ({"probabilities": [[0.2, 0.8], [0.4, 0.6]]}, "both arms together"),
        ({"probabilities": [1, 0]}, "two must be positive"),
        ({"probabilities": [0.5, 0.5, np.nan]}, "missing"),
        ({"probabilities": "abc"}, "one list"),
    ],
)
def test_unusable_arguments_are_refused(changes, message):
    with pytest.raises(ClmError, match=message):
        power(**{"probabilities": STREPTOMYCIN, "odds_ratio": 2, "power": 0.9} | changes)
