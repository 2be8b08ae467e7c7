"""Information matrices (minus the Hessian): Newton steps, and covariances by inversion."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.linalg import lapack

from clmpy.numerics.arrays import Floats

# On a matrix scaled to a unit diagonal, a smaller pivot or eigenvalue is rounding noise.
_NOISE = 1e-11


@dataclass(frozen=True)
class Tridiagonal:
    """A symmetric tridiagonal matrix."""

    diagonal: Floats
    beside: Floats  # the off-diagonal

    @property
    def definite(self) -> bool:
        """Whether the matrix is positive definite."""
        return not lapack.dpttrf(self.diagonal, self.beside)[2]

    def solve(self, right: Floats) -> Floats:
        """Solve for the columns of `right`; the matrix must be positive definite."""
        return lapack.dptsv(self.diagonal, self.beside, right)[2]

    def inverse_band(self) -> "Tridiagonal":
        """Return the three middle diagonals of the inverse, from a sweep in each direction."""
        down, multipliers, _ = lapack.dpttrf(self.diagonal, self.beside)
        up = lapack.dpttrf(self.diagonal[::-1], self.beside[::-1])[0][::-1]
        diagonal = 1 / (down + up - self.diagonal)
        return Tridiagonal(diagonal, -multipliers * diagonal[1:])

    def dense(self) -> Floats:
        """Write the matrix out."""
        return np.diag(self.diagonal) + np.diag(self.beside, 1) + np.diag(self.beside, -1)


@dataclass(frozen=True)
class Bordered:
    """[[band, border], [border′, corner]]: the information when thresholds are many."""

    band: Tridiagonal
    border: Floats
    corner: Floats

    def __add__(self, other: "Bordered") -> "Bordered":
        band = Tridiagonal(
            self.band.diagonal + other.band.diagonal, self.band.beside + other.band.beside
        )
        return Bordered(band, self.border + other.border, self.corner + other.corner)

    def eliminate(self, right: Floats) -> tuple[Tridiagonal, Floats]:
        """Solve with the band, its diagonal raised if need be; return the band used as well."""
        band, raise_by = self.band, 1e-8
        while not band.definite:
            floor = np.abs(self.band.diagonal) + np.abs(self.band.diagonal).mean() * raise_by
            band = Tridiagonal(floor * (1 + raise_by) + 1e-300, self.band.beside)
            raise_by *= 10
        return band, band.solve(right)


Information: TypeAlias = Floats | Bordered


def dense(information: Information) -> Floats:
    """Write an information matrix out in full."""
    if not isinstance(information, Bordered):
        return information
    band, border = information.band.dense(), information.border
    return np.block([[band, border], [border.T, information.corner]])


def restricted(information: Information, basis: Floats | None) -> Information:
    """Return the information in the span of the columns of `basis`; None is the whole space."""
    return information if basis is None else basis.T @ dense(information) @ basis


def newton_step(
    information: Information, gradient: Floats, basis: Floats | None = None
) -> tuple[Floats, bool]:
    """Return an ascent step in the span of `basis`, and whether the information is definite there.

    Where it is not, each negative eigenvalue counts by its size.
    """
    if basis is not None:
        step, definite = newton_step(restricted(information, basis), gradient @ basis)
        return basis @ step, definite
    if isinstance(information, Bordered):
        border, size = information.border, len(information.border)
        band, solved = information.eliminate(np.column_stack([gradient[:size], border]))
        rest, definite = newton_step(
            information.corner - border.T @ solved[:, 1:], gradient[size:] - solved[:, 0] @ border
        )
        step = np.concatenate([solved[:, 0] - solved[:, 1:] @ rest, rest])
        return step, definite and band is information.band
    if (factor := _cholesky(information)) is not None:
        return lapack.dpotrs(factor, gradient, lower=True)[0], True
    values, vectors = _spectrum(information)
    return vectors @ (gradient @ vectors / np.maximum(np.abs(values), _NOISE)), not gradient.size


def made_definite(matrix: Floats) -> Floats:
    """Replace each eigenvalue by its absolute value, and raise those that vanish."""
    if _cholesky(matrix) is not None:
        return matrix
    values, vectors = _eigen(matrix)
    return vectors * np.maximum(np.abs(values), 1e-6 * np.abs(values).max()) @ vectors.T


def negative_curvature(information: Information) -> Floats | None:
    """Return the direction of the most negative eigenvalue, if there is one."""
    if isinstance(information, Bordered):
        _, solved = information.eliminate(information.border)
        rest = negative_curvature(information.corner - information.border.T @ solved)
        return None if rest is None else np.concatenate([-solved @ rest, rest])
    values, vectors = _spectrum(information)
    return vectors[:, 0] if values.size and values[0] < -1e-6 else None


@dataclass(frozen=True)
class Covariance:
    """root root′, plus the inverse of `band` in the leading block.

    Along the columns of `flat` the likelihood does not fall, so no variance exists.
    """

    root: Floats
    flat: Floats
    band: Tridiagonal | None = None

    def variances(self) -> Floats:
        """Return the diagonal."""
        result = np.einsum("ij,ij->i", self.root, self.root)
        if self.band:
            result[: self.band.diagonal.size] += self.band.inverse_band().diagonal
        return result

    def times(self, columns: Floats) -> Floats:
        """Multiply by a matrix."""
        result = self.root @ (self.root.T @ columns)
        if self.band:
            size = self.band.diagonal.size
            result[:size] += self.band.solve(columns[:size])
        return result


def invert(information: Information, floor: float = 0.0, noise: Floats | float = 0.0) -> Covariance:
    """Invert, setting aside the flat directions.

    A unit direction v is flat if its curvature is at most `floor` + Σ noiseⱼ |Hⱼⱼ| vⱼ².
    `noise` is the relative error of the information, and may differ by parameter.
    """
    if isinstance(information, Bordered):
        band, solved = information.eliminate(information.border)
        noise = noise[len(solved) :] if isinstance(noise, np.ndarray) else noise
        rest = invert(information.corner - information.border.T @ solved, floor, noise)
        root, flat = (np.vstack([-solved @ part, part]) for part in (rest.root, rest.flat))
        return Covariance(root, flat / np.linalg.norm(flat, axis=0), band)
    least = floor + noise * np.abs(information.diagonal())
    if (factor := _cholesky(information)) is not None:
        root = lapack.dtrtri(factor, lower=True)[0].T
        if least @ np.einsum("ij,ij->i", root, root) < 1:
            return Covariance(root, root[:, :0])
    values, vectors = _eigen(information)
    curved = values > least @ vectors**2 + 1e-15 * values.max(initial=0)
    return Covariance(vectors[:, curved] / np.sqrt(values[curved]), vectors[:, ~curved])


def plus_trailing(information: Information, matrix: Floats) -> Information:
    """Add a matrix to the last rows and columns."""
    if isinstance(information, Bordered) and len(matrix) <= len(information.corner):
        corner = dense(plus_trailing(information.corner, matrix))
        return Bordered(information.band, information.border, corner)
    result, start = dense(information).copy(), -len(matrix)
    result[start:, start:] += matrix
    return result


def _cholesky(matrix: Floats) -> Floats | None:
    """Return the lower factor, or None unless the matrix is definite by more than rounding."""
    if not matrix.size:
        return None
    factor, failed = lapack.dpotrf(matrix, lower=True)
    definite = not failed and (factor.diagonal() ** 2 / matrix.diagonal()).min() > _NOISE
    return factor if definite else None


def _eigen(matrix: Floats) -> tuple[Floats, Floats]:
    """Return eigenvalues and vectors. What overflowed is diverging, and so counts as flat."""
    values, vectors = np.linalg.eigh(np.where(np.isfinite(matrix), matrix, 0))
    return values, vectors


def _spectrum(matrix: Floats) -> tuple[Floats, Floats]:
    """Decompose after scaling to a unit diagonal; the vectors are in the original units."""
    sizes = np.abs(np.nan_to_num(matrix.diagonal(), posinf=0, neginf=0))
    units = 1 / np.sqrt(np.maximum(sizes, 1e-8 * sizes.max(initial=0) + 1e-300))
    values, vectors = _eigen(matrix * units * units[:, None])
    return values, vectors * units[:, None]
