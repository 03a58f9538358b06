"""Robust line fitting and significance testing. NaN marks a missing value."""

from typing import NamedTuple

import numpy as np

from ...utils.arrays import Array, FloatArray

REWEIGHTING_ITERATIONS = 3
MAX_ERROR = 1e6
# In standard errors. Many hypotheses are tested, so the conventional 2 would be reached by chance.
MIN_Z_SCORE = 3.5


class Line(NamedTuple):
    """The parameters of `y = slope * x + intercept`."""

    slope: FloatArray
    intercept: FloatArray


def fit_line(
    x: FloatArray,
    y: FloatArray,
    slope: FloatArray | float | None = None,
    intercept: FloatArray | float | None = None,
) -> Line:
    """Fit a batch of lines by iteratively reweighted least squares, starting from medians.

    Args:
        x: (..., N) independent values. The initial slope compares point i with point i + N // 2,
            so those two should be far apart.
        y: (..., N) dependent values, of which many may be outliers.
        slope: A fixed slope that broadcasts to (..., 1), or None to fit it.
        intercept: A fixed intercept that broadcasts to (..., 1), or None to fit it.

    Returns:
        The parameters, each of shape (..., 1). A fitted one is NaN for a line without points.

    Example:
        >>> x = np.arange(8.0)
        >>> [round(value.item(), 6) for value in fit_line(x, np.where(x == 5, 99, 2 * x + 1))]
        [2.0, 1.0]
    """
    fit_slope, fit_intercept = slope is None, intercept is None
    if slope is None:
        slope = _estimate_initial_slope(x, y, intercept)
    if intercept is None:
        intercept = compute_finite_median(y - slope * x)

    if fit_slope or fit_intercept:
        is_valid = np.isfinite(x) & np.isfinite(y)
        valid_x, valid_y = np.where(is_valid, x, 0), np.where(is_valid, y, 0)
        for _ in range(REWEIGHTING_ITERATIONS):
            errors = np.abs(y - slope * x - intercept)
            error_scale = 3 * compute_finite_median(errors) + 1e-9
            # The weight function of the Geman-McClure loss.
            weights = np.where(is_valid, 1 / (1 + (errors / error_scale) ** 2) ** 2, 0)
            weights /= weights.sum(axis=-1, keepdims=True)
            x_mean, y_mean = _sum_products(weights, valid_x), _sum_products(weights, valid_y)
            if fit_slope:
                # The line passes through the centroid, or through its fixed intercept.
                delta_x = valid_x - x_mean if fit_intercept else valid_x
                delta_y = valid_y - (y_mean if fit_intercept else intercept)
                weighted_x = weights * delta_x
                slope = _sum_products(weighted_x, delta_y) / _sum_products(weighted_x, delta_x)
            if fit_intercept:
                intercept = y_mean - slope * x_mean

    zeros = np.zeros((*x.shape[:-1], 1))
    return Line(slope + zeros, intercept + zeros)


def compute_finite_median(values: FloatArray) -> FloatArray:
    """Compute the median of the finite values along the last axis.

    Args:
        values: (..., N) array with N > 0.

    Returns:
        (..., 1) medians, with NaN where no value is finite.
    """
    is_finite = np.isfinite(values)
    rows = np.sort(np.where(is_finite, values, np.nan)).reshape(-1, values.shape[-1])
    counts, row_indices = is_finite.sum(axis=-1).ravel(), np.arange(len(rows))
    medians = (rows[row_indices, (counts - 1) // 2] + rows[row_indices, counts // 2]) / 2
    return medians.reshape(*values.shape[:-1], 1)


def compute_fit_loss(errors: FloatArray, noise: float) -> float:
    """Compute the mean log error, which discounts outliers and rewards exact fits.

    Args:
        errors: (N,) absolute errors. NaN counts as `MAX_ERROR`.
        noise: The error level below which a fit no longer improves.

    Returns:
        The loss. Halving all errors reduces it by up to 0.7.
    """
    return float(np.log(np.fmin(errors, MAX_ERROR) + noise).mean())


def is_significant(gains: Array) -> bool:
    """Test whether the sum of the (N,) per-detection `gains` is significantly above zero."""
    return bool(gains.sum() > MIN_Z_SCORE * np.sqrt(np.square(gains).sum()))


def _estimate_initial_slope(
    x: FloatArray, y: FloatArray, intercept: FloatArray | float | None
) -> FloatArray:
    if intercept is not None:
        return compute_finite_median((y - intercept) / x)
    half_count = x.shape[-1] // 2
    first, second = slice(half_count), slice(half_count, 2 * half_count)
    delta_x, delta_y = x[..., second] - x[..., first], y[..., second] - y[..., first]
    return compute_finite_median(delta_y / delta_x)


def _sum_products(first: FloatArray, second: FloatArray) -> FloatArray:
    return (first * second).sum(axis=-1, keepdims=True)
