"""Simulated answers, and the bootstraps that refit them."""
