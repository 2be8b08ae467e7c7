"""Small published data sets, with the right types and level orders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

__all__ = [
    "load_degree_of_difference",
    "load_housing",
    "load_income",
    "load_soup",
    "load_two_ac",
    "load_wine",
]

_PACKAGE = Path(__file__).parent
_GRADES = ["Low", "Medium", "High"]


def load_wine() -> pd.DataFrame:
    """Load the bitterness of white wine: 9 judges × 8 bottles (Randall 1989).

    Returns
    -------
    DataFrame
        72 rows: the score `response` (0 to 100), its ordered `rating` (1 to 5), the `temp` and
        skin `contact` at crushing, `bottle` and `judge`.
    """
    return _load(
        "wine", "rating", **dict.fromkeys(["rating", "temp", "contact", "bottle", "judge"])
    )


def load_soup() -> pd.DataFrame:
    """Load an A-not-A test of packet soups (Christensen, Cleaver and Brockhoff 2011).

    Returns
    -------
    DataFrame
        1,847 rows from 185 respondents `RESP`. `SURENESS` runs from 1 (sure that it is the
        reference) to 6 (sure that it is not); `PROD` is Ref or Test.
    """
    sorted_factors = ["RESP", "PROD", "PRODID", "SURENESS", "DAY", "COLD", "EASY"]
    return _load(
        "soup",
        "SURENESS",
        **dict.fromkeys([*sorted_factors, "AGEGROUP", "LOCATION"]),
        SOUPTYPE=["Self-made", "Canned", "Dry-mix"],
        SOUPFREQ=[">1/week", "1-4/month", "<1/month"],
        GENDER=["Male", "Female"],
    )


def load_income() -> pd.DataFrame:
    """Load the distribution of family income in 1960 and 1970 (McCullagh 1980).

    Returns
    -------
    DataFrame
        14 rows: `year`, the ordered class `income` in thousands of dollars, and the percentage
        `pct`. With weight_type="frequency" they give valid estimates, but no valid errors.
    """
    classes = ["0-3", "3-5", "5-7", "7-10", "10-12", "12-15", "15+"]
    return _load("income", "income", year=None, income=classes)


def load_housing() -> pd.DataFrame:
    """Load satisfaction with housing in Copenhagen (Madsen 1976).

    Returns
    -------
    DataFrame
        72 rows: ordered satisfaction `Sat`, influence on management `Infl`, `Type` of housing,
        contact with other residents `Cont`, and the count `Freq`.
    """
    kinds = ["Tower", "Apartment", "Atrium", "Terrace"]
    return _load("housing", "Sat", Sat=_GRADES, Infl=_GRADES, Type=kinds, Cont=["Low", "High"])


def load_two_ac() -> pd.DataFrame:
    """Load a paired preference test with a "no preference" option (Brockhoff 2015).

    Returns
    -------
    DataFrame
        6 rows: the `reference` product, the ordered `preference` (A, N for none, B) and `count`.
    """
    return _load("two_ac", "preference", reference=None, preference=["A", "N", "B"])


def load_degree_of_difference() -> pd.DataFrame:
    """Load a paired degree-of-difference test (Brockhoff 2015).

    Returns
    -------
    DataFrame
        6 rows: the `pair` (identical or different), the ordered `rating` and `count`.
    """
    return _load("degree_of_difference", "rating", pair=["identical", "different"], rating=None)


def _load(name: str, response: str, **factors: Sequence[Any] | None) -> pd.DataFrame:
    """Read a file; a factor without listed levels has them sorted."""
    installed = _PACKAGE / "data"
    frame = pd.read_csv(
        (installed if installed.is_dir() else _PACKAGE.parent / "datasets") / f"{name}.csv"
    )
    for column, levels in factors.items():
        frame[column] = pd.Categorical(frame[column], levels, ordered=column == response)
    return frame
