"""A design and its fit together: names for the numbers, and words for what the fit found."""
