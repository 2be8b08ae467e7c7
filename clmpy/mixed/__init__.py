"""The likelihood with random effects integrated out: arrays in, arrays out.

The random shift of the rows is A b, with A = ZΛ and b standard normal. A row has the weighted
log-probability ℓ, the slope g = ∂ℓ/∂shift and the curvature W = -∂²ℓ/∂shift². At the mode of b,
H = A′WA + I = LL′. A row touches Q entries of b, so A is held as (Q, n) values and columns.
"""
