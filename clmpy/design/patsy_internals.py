"""Everything that relies on patsy's private interfaces. tests/test_patsy_internals.py pins them."""

from collections.abc import Collection, Sequence
from typing import Any

import patsy
from patsy.contrasts import code_contrast_matrix
from patsy.redundancy import pick_contrasts_for_term


class Picklable:
    """One of patsy's objects, which refuse to pickle, as its class and attributes."""

    def __init__(self, instance: Any) -> None:
        self._class, self._state = type(instance), dict(vars(instance))

    def restored(self) -> Any:
        """Return an object equal to the original."""
        instance = object.__new__(self._class)
        vars(instance).update(self._state)
        return instance


def picklable(value: Any) -> Any:
    """Wrap one of patsy's contrasts, and return anything else as it is."""
    return Picklable(value) if type(value).__module__ == "patsy.contrasts" else value


def stateful_class(function: Any) -> type | None:
    """Return the class behind a `patsy.stateful_transform`, or None for any other value."""
    return getattr(function, "__patsy_stateful_transform__", None)


def contrast_matrix(contrast: Any, levels: list[Any], full_rank: bool) -> patsy.ContrastMatrix:
    """Return a factor's contrast matrix. `None` stands for treatment contrasts."""
    if isinstance(contrast, Picklable):
        contrast = contrast.restored()
    return code_contrast_matrix(full_rank, levels, contrast, default=patsy.Treatment)


def factor_codings(
    variables: Sequence[Any], numeric: Collection[Any], spanned: set[Any]
) -> list[dict[Any, bool]]:
    """Split a term into the parts that earlier terms do not span, and add them to `spanned`.

    Each part maps its factors to whether they are coded with full rank.
    """
    return list(pick_contrasts_for_term(patsy.Term(variables), numeric, spanned))
