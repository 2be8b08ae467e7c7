"""Refusing a design that is too large, before it is allocated."""

from clmpy.errors import ClmError

MAX_COLUMNS, MAX_BYTES = 3_000, 16e9


def memory(size: float) -> str:
    """Format a number of bytes."""
    size, unit = (size / 1e9, "GB") if size >= 1e9 else (size / 1e6, "MB")
    return f"{size:,.0f} {unit}" if size >= 10 else f"{size:.2g} {unit}"


def check_width(subject: str, columns: int, n: int, advice: str) -> None:
    """Refuse a matrix of n rows that exceeds either limit."""
    if columns > MAX_COLUMNS or 8 * n * columns > MAX_BYTES:
        columns = min(columns, 10**18)
        raise ClmError(
            f"{subject} would have {columns:,} columns and need "
            f"{memory(8 * columns * (n + 3 * columns))}; the limits are {MAX_COLUMNS:,} columns "
            f"and {memory(MAX_BYTES)}. {advice}"
        )
