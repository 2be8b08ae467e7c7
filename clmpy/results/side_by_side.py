"""What maketables and statsmodels read to set several fits side by side. Neither is imported."""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clmpy.analysis import Analysis
from clmpy.inference.estimates import Columns, Ratio
from clmpy.report.document import Document
from clmpy.report.tables import numbers

# The facts of a summary that go below the coefficients, under maketables' own key if it has one.
_FACTS = {
    "Link": "Link",
    "Observations": "N",
    "Log-likelihood": "ll",
    "AIC": "aic",
    "BIC": "bic",
    "Design df": "Design df",
    "Imputations": "Imputations",
    "Groups": "Groups",
}


class ModelNames(NamedTuple):
    """The names that statsmodels reads from a result's `model`."""

    endog_names: str
    exog_names: list[str]

    @classmethod
    def of(cls, analysis: Analysis) -> "ModelNames":
        """Name the response and `params`."""
        parameters = analysis.parameters
        return cls(analysis.design.observations.response.name, parameters.names[parameters.fixed])


@dataclass(frozen=True, repr=False)
class FitColumn:
    """A summary as one column of a table of fits.

    maketables' hooks are here and not on a result, because it takes anything with `params`, `bse`
    and `pvalues` for a statsmodels result before it looks for them.
    """

    content: Document
    _response: str
    _names: list[str]
    _columns: Columns
    _shown: list[int]  # the parameters of the summary's first table
    _ratio: Ratio | None
    _labelled: bool
    _alpha: float
    _digits: int

    def as_statsmodels(self) -> Any:
        """Return this summary in the form that statsmodels' `summary_col` takes."""
        table, statistics = self._coefficients(), self._statistics()
        return SimpleNamespace(
            params=table["estimate"],
            bse=table["std_error"],
            tvalues=table["statistic"],
            pvalues=table["p_value"],
            conf_int=lambda alpha: table[["lower", "upper"]],  # summary_col reads but omits them
            model=ModelNames(self._response, list(table.index)),
            default_model_infos={name: lambda _, v=v: v for name, v in statistics.items()},
        )

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        level = f"ci{100 * (1 - self._alpha):g}"
        tokens = {"estimate": "b", "std_error": "se", "statistic": "t", "p_value": "p"}
        tokens |= {"lower": f"{level}l", "upper": f"{level}u"}
        return self._coefficients()[[*tokens]].rename(index=self._key, columns=tokens)

    @property
    def __maketables_var_labels__(self) -> dict[str, str]:
        return {
            key: name for name in self._coefficients().index if (key := self._key(name)) != name
        }

    @property
    def __maketables_depvar__(self) -> str:
        return self._response

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return [_FACTS.get(name, name) for name in self._statistics()]

    def __maketables_stat__(self, key: str) -> str | None:
        found = {_FACTS.get(name, name): value for name, value in self._statistics().items()}
        return (found | {"se_type": dict(self.content.facts)["Covariance"]}).get(key)

    def _key(self, name: str) -> str:
        """Keep maketables from reading a label's colons and brackets as formula syntax."""
        return re.sub(r"[][:]|(?<=C)\(", " ", name) if self._labelled else name

    def _coefficients(self) -> pd.DataFrame:
        """Tabulate the thresholds first, so that the terms that other fits add follow the rest."""
        roles, signs = self._columns["role"], self._ratio.signs() if self._ratio else {}
        shown = sorted(self._shown, key=lambda j: roles[j] != "threshold")
        marks = [" (not exponentiated)" * bool(signs and roles[j] not in signs) for j in shown]
        names = [self._names[j] + mark for j, mark in zip(shown, marks, strict=True)]
        return pd.DataFrame({name: values[shown] for name, values in self._columns.items()}, names)

    def _statistics(self) -> dict[str, str]:
        """Return the rows below the coefficients: the fit's facts, and its variance components."""
        facts, found, roles = dict(self.content.facts), {}, self._columns["role"]
        if ratio := self._ratio:
            found["Effects"] = ratio.qualifier + ratio.name() + ratio.unusual_event
            if turned := [r for r, sign in ratio.signs().items() if sign < 0 and r in roles]:
                found["Sign reversed"] = f"{turned[0]} effects"
        found |= {name: facts[name] for name in _FACTS if name in facts}
        if facts.get("Converged") == "NO":
            found["Converged"] = "NO"
        random = np.flatnonzero(np.isin(roles, ["sd", "cor"]))
        cells = numbers(self._columns["estimate"][random].tolist(), digits=min(self._digits, 3))
        return found | {self._names[j]: cell for j, cell in zip(random, cells, strict=True)}
