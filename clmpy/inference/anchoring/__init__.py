"""A fit on the metric of its ratings: the outer cut-points are pinned, and sigma is free."""
