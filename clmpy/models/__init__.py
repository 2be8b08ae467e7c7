"""The public functions and results: short methods that delegate."""
