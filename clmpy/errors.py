"""The errors and warnings that clmpy raises."""

import inspect
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral


class ClmError(ValueError):
    """Input that clmpy cannot use. The message names the cause and the next step."""


class UndefinedAttributeError(ClmError, AttributeError):
    """A property that this fit lacks. `hasattr` and `inspect.getmembers` pass over it."""


class NotInMemoryError(ClmError):
    """Something asked for the rows of a Dask frame. The message names what the user called."""

    @classmethod
    def for_caller(cls) -> "NotInMemoryError":
        """Name the outermost function of this package that is running."""
        frame, name = inspect.currentframe(), ""
        while frame:
            if frame.f_globals.get("__name__", "").startswith("clmpy."):
                name = frame.f_code.co_name
            frame = frame.f_back
        return cls(
            f"{name}() needs the rows in memory to do this, and they are in a Dask frame. Fit the "
            "model to frame.compute(), or to a sample such as frame.sample(frac=0.01).compute()."
        )


class ClmWarning(UserWarning):
    """A problem with a fit or its data. The summary repeats it."""


class ConvergenceWarning(ClmWarning):
    """The estimates are not a finite, unique maximum of the likelihood."""


def warn(warning: str | ClmWarning) -> None:
    """Issue a warning, attributed to the first caller outside clmpy."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("clmpy."):
        frame, level = frame.f_back, level + 1
    warnings.warn(ClmWarning(warning) if isinstance(warning, str) else warning, stacklevel=level)


def quote(values: Iterable[object], most: int = 8) -> str:
    """Format values for a message, truncated after `most`."""
    shown = [repr(value) for value in values]
    return ", ".join(shown[:most]) + (f", ... ({len(shown)} in all)" if len(shown) > most else "")


def suggest(name: object, valid: Iterable[object]) -> str:
    """Return a sentence with the valid name nearest to `name`, or with all the valid ones."""
    choices = list(valid)
    folded = {str(choice).casefold(): choice for choice in choices}
    nearest = get_close_matches(str(name).casefold(), folded, n=1)
    return f"Did you mean {folded[nearest[0]]!r}?" if nearest else f"Choose from {quote(choices)}."


def check_choice(argument: str, value: object, valid: Iterable[object]) -> None:
    """Refuse a value that is not one of an argument's choices."""
    choices = list(valid)
    if not isinstance(value, str | int | None) or value not in choices:
        raise ClmError(f"{argument}={value!r} is not known. {suggest(value, choices)}")


def check_count(argument: str, value: object, least: int) -> None:
    """Refuse a value that is not a whole number, or is too small."""
    if not (isinstance(value, Integral) and int(value) >= least):
        raise ClmError(f"{argument}= must be a whole number, {least} or more, not {value!r}.")
