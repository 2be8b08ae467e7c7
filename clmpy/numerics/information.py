"""Information matrices (minus the Hessian): Newton steps, and covariances by inversion."""

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from scipy.linalg import lapack

from clmpy.numerics.arrays import Floats
from clmpy.numerics.threads import even_slices, idle_blas
from clmpy.numerics.unlocked import cached_property

# On a matrix scaled to a unit diagonal, a smaller pivot or eigenvalue is rounding noise.
_NOISE = 1e-11
_CACHED_ROWS = 1_000


@dataclass(frozen=True)
class Tridiagonal:
    """A symmetric tridiagonal matrix."""

    diagonal: Floats
    beside: Floats  # the off-diagonal

    def __add__(self, other: "Tridiagonal") -> "Tridiagonal":
        return Tridiagonal(self.diagonal + other.diagonal, self.beside + other.beside)

    def in_units(self, unit: float) -> "Tridiagonal":
        """Return the information of the parameters multiplied by `unit`."""
        return replace(self, diagonal=self.diagonal / unit**2, beside=self.beside / unit**2)

    def times(self, columns: Floats) -> Floats:
        """Multiply by a matrix."""
        result = self.diagonal[:, None] * columns
        result[1:] += self.beside[:, None] * columns[:-1]
        result[:-1] += self.beside[:, None] * columns[1:]
        return result

    def form(self, columns: Floats) -> Floats:
        """Return columns′ T columns, from their differences, as a smooth column nearly cancels."""
        sums, result = self.times(np.ones((len(columns), 1))), np.zeros((columns.shape[1],) * 2)
        with idle_blas(True):  # waking its threads takes longer than so thin a product
            for part in even_slices(len(columns), _CACHED_ROWS):
                own, steps = columns[part], np.diff(columns[part.start : part.stop + 1], axis=0)
                result += own.T @ (sums[part] * own) - steps.T @ (self.beside[part, None] * steps)
        return result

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
class Deflated(Tridiagonal):
    """A definite band T that is inverted only on the T-orthogonal complement of a basis B.

    That inverse is T⁻¹ - B (B′TB)⁻¹ B′.
    """

    basis: Floats

    @cached_property
    def _smooth(self) -> "Covariance":
        """(B′TB)⁻¹."""
        return invert(self.form(self.basis))

    def solve(self, right: Floats) -> Floats:
        """See `Tridiagonal.solve`."""
        return super().solve(right) - self.basis @ self._smooth.times(self.basis.T @ right)

    def inverse_band(self) -> Tridiagonal:
        """See `Tridiagonal.inverse_band`."""
        whole, root = super().inverse_band(), self.basis @ self._smooth.root
        diagonal = whole.diagonal - np.einsum("ij,ij->i", root, root)
        return Tridiagonal(diagonal, whole.beside - np.einsum("ij,ij->i", root[1:], root[:-1]))


@dataclass(frozen=True)
class Bordered:
    """[[band, border], [border′, corner]]: the information when thresholds are many.

    With a `basis`, the thresholds are basis @ a plus a remainder that is orthogonal to it under the
    band. The band then holds for the remainder alone, and a leads the border and the corner.
    """

    band: Tridiagonal
    border: Floats
    corner: Floats
    basis: Floats | None = None  # (thresholds, m)

    def __add__(self, other: "Bordered") -> "Bordered":
        border, corner = self.border + other.border, self.corner + other.corner
        return Bordered(self.band + other.band, border, corner, self.basis)

    @property
    def n_basis(self) -> int:
        """The number of the corner's rows that belong to the thresholds."""
        return 0 if self.basis is None else self.basis.shape[1]

    def to_corner(self, gradient: Floats) -> Floats:
        """Return the derivatives in the corner's coordinates."""
        own, rest = np.split(gradient, [len(self.border)])
        return rest if self.basis is None else np.concatenate([own @ self.basis, rest])

    def joined(self, own: Floats, rest: Floats) -> Floats:
        """Return a move of the parameters, given its parts for the band and for the corner."""
        if self.basis is not None:
            own = own + self.basis @ rest[: self.n_basis]
        return np.concatenate([own, rest[self.n_basis :]])

    def along(self, directions: Floats) -> Floats:
        """Return the information in the span of some columns."""
        own, rest = np.split(directions, [len(self.border)])
        if self.basis is not None:
            pulled = self.band.times(self.basis).T
            smooth = np.linalg.solve(pulled @ self.basis, pulled @ own)
            own, rest = own - self.basis @ smooth, np.vstack([smooth, rest])
        cross = own.T @ self.border @ rest
        return self.band.form(own) + cross + cross.T + rest.T @ self.corner @ rest

    def eliminate(self, right: Floats) -> tuple[Tridiagonal, Floats]:
        """Solve with the band, its diagonal raised if need be; return the band used as well."""
        band, raise_by = self.band, 1e-8
        while not band.definite:
            floor = np.abs(self.band.diagonal) + np.abs(self.band.diagonal).mean() * raise_by
            band = Tridiagonal(floor * (1 + raise_by) + 1e-300, self.band.beside)
            raise_by *= 10
        if self.basis is not None:
            band = Deflated(band.diagonal, band.beside, self.basis)
        return band, band.solve(right)


Information: TypeAlias = Floats | Bordered


def dense(information: Information) -> Floats:
    """Write an information matrix out in full."""
    if not isinstance(information, Bordered):
        return information
    if information.basis is not None:
        return information.along(
            np.eye(len(information.basis) + len(information.corner) - information.n_basis)
        )
    band, border = information.band.dense(), information.border
    return np.block([[band, border], [border.T, information.corner]])


def restricted(information: Information, basis: Floats | None) -> Information:
    """Return the information in the span of the columns of `basis`; None is the whole space."""
    if basis is None:
        return information
    if isinstance(information, Bordered):
        return information.along(basis)
    return basis.T @ information @ basis


def trailing(information: Information, count: int) -> Floats:
    """Return the last rows and columns, which must not be those of thresholds."""
    matrix = information.corner if isinstance(information, Bordered) else information
    return matrix[-count:, -count:]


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
        if not border.any():  # there is nothing to eliminate
            rest, definite = newton_step(information.corner, information.to_corner(gradient))
            own = information.eliminate(gradient[:size])[1]
            return information.joined(own, rest), definite and information.band.definite
        _, solved = information.eliminate(np.column_stack([gradient[:size], border]))
        rest, definite = newton_step(
            information.corner - border.T @ solved[:, 1:],
            information.to_corner(gradient) - solved[:, 0] @ border,
        )
        step = information.joined(solved[:, 0] - solved[:, 1:] @ rest, rest)
        return step, definite and information.band.definite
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
        return None if rest is None else information.joined(-solved @ rest, rest)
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
        if isinstance(noise, np.ndarray):
            noise = np.pad(noise[len(solved) :], (information.n_basis, 0))
        rest = invert(information.corner - information.border.T @ solved, floor, noise)
        root, flat = (information.joined(-solved @ part, part) for part in (rest.root, rest.flat))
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
    if (
        isinstance(information, Bordered)
        and len(matrix) <= len(information.corner) - information.n_basis
    ):
        return replace(information, corner=dense(plus_trailing(information.corner, matrix)))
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
