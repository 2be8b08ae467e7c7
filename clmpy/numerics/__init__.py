"""Numerical building blocks that know nothing of ordinal models."""
