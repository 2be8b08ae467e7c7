"""Intervals and tests, as functions of a frozen fit. They return data, and never print."""
