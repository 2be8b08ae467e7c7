"""The benchmark data: seeded simulations and real data sets.

Column `y` holds the ordered response; `f*` columns and most grouping columns hold text.
The recorded log-likelihoods depend on the order of the random draws, so keep it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

DATASETS = Path(__file__).resolve().parent.parent / "datasets"


def covariates(rng: Generator, n: int, p: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return normal columns `x0`, `x1`, ... and each row's effect."""
    x = rng.standard_normal((n, p))
    frame = pd.DataFrame(x, columns=[f"x{j}" for j in range(p)])
    return frame, x @ rng.uniform(-1, 1, p) / np.sqrt(p)


def add_factor(
    rng: Generator,
    frame: pd.DataFrame,
    name: str,
    levels: int,
    sd: float,
    codes: np.ndarray | None = None,
) -> np.ndarray:
    """Add a text column and return each row's effect."""
    if codes is None:
        codes = rng.integers(levels, size=len(frame))
    frame[name] = np.char.add(name, np.char.zfill(codes.astype(str), 6))
    return rng.normal(0, sd, levels)[codes]


def rate(
    rng: Generator,
    frame: pd.DataFrame,
    eta: np.ndarray,
    k: int = 5,
    spread: float | np.ndarray = 1.0,
) -> pd.DataFrame:
    """Add the response: `eta` plus logistic noise, cut into `k` equally common levels."""
    latent = eta + spread * rng.logistic(size=len(frame))
    frame["y"] = 1 + np.digitize(latent, np.quantile(latent, np.arange(1, k) / k))
    return frame


def dense(rng: Generator, n: int, p: int = 10, k: int = 5) -> pd.DataFrame:
    return rate(rng, *covariates(rng, n, p), k=k)


def survey(rng: Generator, n: int) -> pd.DataFrame:
    frame = pd.DataFrame(index=range(n))
    eta = np.zeros(n)
    for j, levels in enumerate((2, 5, 8, 12)):
        eta += add_factor(rng, frame, f"f{j}", levels, 0.4)
    return rate(rng, frame, eta, k=7)


def sampled(rng: Generator, n: int, strata: int = 100, units: int = 20) -> pd.DataFrame:
    """A stratified cluster sample, with `units` in each stratum and log-normal weights."""
    frame, eta = covariates(rng, n, 10)
    frame["stratum"], frame["unit"] = rng.integers([strata, units], size=(n, 2)).T
    frame["weight"] = rng.lognormal(6, 0.5, n)
    eta += rng.normal(0, 0.5, (strata, units))[frame["stratum"], frame["unit"]]
    return rate(rng, frame, eta)


def unequal_spread(rng: Generator, n: int) -> pd.DataFrame:
    frame, eta = covariates(rng, n, 6)
    eta += add_factor(rng, frame, "f0", 3, 0.5)
    return rate(rng, frame, eta, spread=np.exp(0.3 * frame["x0"].to_numpy()))


def grouped(
    rng: Generator, n: int, groups: int, slope: bool = False, p: int = 5, k: int = 5
) -> pd.DataFrame:
    frame, eta = covariates(rng, n, p)
    codes = rng.integers(groups, size=n)
    eta += add_factor(rng, frame, "g", groups, 1.0, codes)
    if slope:
        eta += rng.normal(0, 0.5, groups)[codes] * frame["x0"].to_numpy()
    return rate(rng, frame, eta, k=k)


def nested(rng: Generator, n: int, outer: int, inner: int) -> pd.DataFrame:
    frame, eta = covariates(rng, n, 5)
    codes = rng.integers(outer * inner, size=n)
    eta += add_factor(rng, frame, "school", outer, 0.7, codes // inner)
    eta += add_factor(rng, frame, "room", outer * inner, 0.7, codes)
    return rate(rng, frame, eta)


def subjects_by_items(rng: Generator, subjects: int, items: int) -> pd.DataFrame:
    s, i = np.divmod(np.arange(subjects * items), items)
    frame, eta = covariates(rng, len(s), 3)
    slopes = rng.normal(0, 0.5, subjects)[s] + rng.normal(0, 0.4, items)[i]
    eta += slopes * frame["x0"].to_numpy()
    eta += add_factor(rng, frame, "subject", subjects, 1.0, s)
    eta += add_factor(rng, frame, "item", items, 0.7, i)
    return rate(rng, frame, eta, k=7)


def popular(rng: Generator, levels: int, n: int, skew: float) -> np.ndarray:
    """Draw codes whose popularity is log-normal."""
    share = np.exp(skew * rng.standard_normal(levels))
    return rng.choice(levels, size=n, p=share / share.sum())


def reviews(rng: Generator, n: int, users: int, items: int, skew: float = 1.0) -> pd.DataFrame:
    """Star ratings with integer IDs. `attrs["truth"]` holds the true slopes and sds."""
    frame, eta = covariates(rng, n, 3)
    truth = dict(zip(frame, np.linalg.solve(frame[:3], eta[:3]), strict=True))
    frame["user"], frame["item"] = popular(rng, users, n, skew), popular(rng, items, n, 1.5 * skew)
    for name, levels, sd in ("user", users, 0.8), ("item", items, 1.0):
        eta += rng.normal(0, sd, levels)[frame[name]]
        truth[f"sd(Intercept|{name})"] = sd
    frame.attrs["truth"] = truth
    return rate(rng, frame, eta)


def annotations(rng: Generator, items: int, raters: int, each: int = 3) -> pd.DataFrame:
    """Many items with a large sd, each judged by a few of the raters."""
    frame, eta = covariates(rng, items * each, 2)
    chosen = np.argsort(rng.random((items, raters)), axis=1)[:, :each].ravel()
    eta += add_factor(rng, frame, "item", items, 2.0, np.arange(items).repeat(each))
    eta += add_factor(rng, frame, "rater", raters, 0.7, chosen)
    return rate(rng, frame, eta)


def factorial(rng: Generator, subjects: int, items: int) -> pd.DataFrame:
    """A 2 × 2 × 2 experiment in which all eight effects vary by subject and by item."""
    s, i = np.divmod(np.arange(subjects * items), items)
    frame = pd.DataFrame({f"x{j}": ((s + i) >> j & 1) - 0.5 for j in range(3)})
    z = np.ones((len(s), 1))
    for name in frame:
        z = np.hstack([z, z * frame[[name]].to_numpy()])
    sd = np.array([1.0, 0.6, 0.5, 0.4, 0.5, 0.3, 0.3, 0.2])
    effects = rng.normal(0, 0.4, 8) + rng.normal(0, sd, (subjects, 8))[s]
    effects += rng.normal(0, 0.6 * sd, (items, 8))[i]
    return rate(rng, frame.assign(subject=s, item=i), (z * effects).sum(axis=1), k=7)


def real(file: str, response: str, text: Sequence[str] = ()) -> pd.DataFrame:
    """Read a real data set, turning the numeric codes in the `text` columns into text."""
    frame = pd.read_csv(DATASETS / file).rename(columns={response: "y"})
    return frame.assign(**{name: name + frame[name].astype(str) for name in text})
