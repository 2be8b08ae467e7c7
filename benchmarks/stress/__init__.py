"""A stress run of small, awkward problems."""
