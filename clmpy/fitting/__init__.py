"""Maximum likelihood: from arrays to a frozen `Fit`.

`estimation.estimate` runs the steps in order. A `problem.Problem` is scaled (`scaling`), `search`
maximizes its likelihood from `starts` under `constraints`, `separation` and `diagnosis` decide what
kind of point was reached, and `fit.Fit` holds the result. `integration` chooses a mixed fit's rule.
`sandwich`, `few_groups` and `few_clusters` supply the covariance and the reference distribution.
"""
