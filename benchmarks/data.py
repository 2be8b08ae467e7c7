"""The benchmark data: seeded simulations and real data sets.

Column `y` holds the ordered response; grouping columns and `f*` columns hold text.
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


def unequal_spread(rng: Generator, n: int) -> pd.DataFrame:
    frame, eta = covariates(rng, n, 6)
    eta += add_factor(rng, frame, "f0", 3, 0.5)
    return rate(rng, frame, eta, spread=np.exp(0.3 * frame["x0"].to_numpy()))


def grouped(rng: Generator, n: int, groups: int, slope: bool = False) -> pd.DataFrame:
    frame, eta = covariates(rng, n, 5)
    codes = rng.integers(groups, size=n)
    eta += add_factor(rng, frame, "g", groups, 1.0, codes)
    if slope:
        eta += rng.normal(0, 0.5, groups)[codes] * frame["x0"].to_numpy()
    return rate(rng, frame, eta)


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


def real(file: str, response: str, text: Sequence[str] = ()) -> pd.DataFrame:
    """Read a real data set, turning the numeric codes in the `text` columns into text."""
    frame = pd.read_csv(DATASETS / file).rename(columns={response: "y"})
    return frame.assign(**{name: name + frame[name].astype(str) for name in text})
