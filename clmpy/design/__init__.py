"""From formulas and a data frame to arrays, and the same again for new rows."""
