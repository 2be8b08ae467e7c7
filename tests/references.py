"""R's results, as the scripts in reference/ wrote them, and the data they were fitted to."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests import oracles

REFERENCE = Path(__file__).parent / "reference"
DATASETS = Path(__file__).parent.parent / "datasets"


@cache
def _read(name):
    return json.loads((REFERENCE / f"{name}.json").read_text(encoding="utf-8"))


def cases(name, section="cases", where=None):
    """Parametrize a test's `case` over one section of a reference file."""
    chosen = [case for case in _read(name)[section] if where is None or where(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def is_approximate(case):
    return "approximate" in case


def is_exact(case):
    return not is_approximate(case)


def numbers(values):
    """An array, with NaN where R has NA."""
    return np.array(values, dtype=float)


def _with_extra_columns(frame, dataset):
    return frame.assign(**_read("fixed")["extra_columns"].get(dataset, {}))


@cache
def plain_data(dataset):
    """A data set as its file holds it, read without clmpy. Do not change the frame."""
    folder = REFERENCE if dataset == "panels" else DATASETS
    return _with_extra_columns(pd.read_csv(folder / f"{dataset}.csv"), dataset)


def data(dataset):
    """A data set as a user would pass it."""
    from clmpy import datasets

    if dataset == "panels":
        return plain_data(dataset).copy()
    return _with_extra_columns(getattr(datasets, f"load_{dataset}")(), dataset)


def fit(case, **changes):
    """Fit a case with R's defaults."""
    import clmpy

    function = partial(clmpy.clmm, nAGQ=1) if "|" in case["formula"] else clmpy.clm
    options = {"small_sample": False, "weight_type": "frequency"} | case["kwargs"] | changes
    return function(case["formula"], data=data(case["dataset"]), **options)


def columns(frame, names):
    """Design columns, built from names such as `Intercept` and `temp[T.warm]:dose`."""
    result = np.ones((len(frame), len(names)))
    for j, name in enumerate(names):
        for part in name.split(":"):
            variable, _, level = part.removesuffix("]").partition("[T.")
            if level:
                result[:, j] *= (frame[variable].astype(str) == level).to_numpy()
            elif variable != "Intercept":
                result[:, j] *= frame[variable].to_numpy(dtype=float)
    return result


def oracle_model(case):
    """The fixed part of a case, for the likelihoods in `oracles`."""
    frame, design, kwargs = plain_data(case["dataset"]), case["design"], case["kwargs"]

    def column(name, default):
        return default if name is None else frame[name].to_numpy(dtype=float)

    return oracles.Model(
        y=[design["levels"].index(str(value)) for value in frame[design["response"]]],
        n_levels=len(design["levels"]),
        location=columns(frame, design["location"]),
        scale=columns(frame, design["scale"]),
        nominal=columns(frame, design["nominal"]),
        weights=column(kwargs.get("weights"), 1.0),
        offset=column(design.get("location_offset"), 0.0),
        scale_offset=column(design.get("scale_offset"), 0.0),
        link=kwargs.get("link", "logit"),
        threshold=kwargs.get("threshold", "flexible"),
    )


def group_labels(case, group):
    """Each row's level of a grouping factor; those of `a:b` read like `3:1`."""
    frame = plain_data(case["dataset"])
    parts = [frame[name].astype(str) for name in group.split(":")]
    return np.array([":".join(labels) for labels in zip(*parts, strict=True)])


def covariance(term):
    return np.outer(term["sd"], term["sd"]) * numbers(term["cor"])


def oracle_laplace(case, params, random):
    """`oracles.laplace` for a case. `random` is laid out like the case's own entry of that name."""
    frame = plain_data(case["dataset"])
    terms = [
        (group_labels(case, term["group"]), columns(frame, term["terms"]), covariance(term))
        for term in random
    ]
    return oracles.laplace(oracle_model(case), params, *oracles.random_design(terms))


def oracle_mixed_loglik(case, params, random):
    """A mixed case's log-likelihood under the integration rule that it asks for."""
    nodes = case["kwargs"].get("nAGQ", 1)
    if nodes == 1:
        return oracle_laplace(case, params, random).loglik
    (term,) = random
    groups = group_labels(case, term["group"])
    return oracles.gauss_hermite(oracle_model(case), params, groups, term["sd"][0], nodes)
