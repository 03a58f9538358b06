"""Classification of a fitted box transform into rows of the hypothesis table."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...utils.arrays import BoolArray, FloatArray
from .box_transform import BOX_FORMATS, FRAMES, BoxModel, BoxTransform, ScaleOffset
from .hypotheses import HYPOTHESES, Hypothesis, format_hypothesis
from .robust_fit import compute_finite_median


class Tolerance(NamedTuple):
    """The largest relative scale error, and offset in pixels, that is attributed to noise."""

    scale: float
    offset: float


ZERO_TOLERANCE = Tolerance(scale=0.0, offset=0.0)
RUN_TOLERANCE = Tolerance(scale=0.004, offset=0.3)
FRAME_TOLERANCE = Tolerance(scale=0.01, offset=1.5)  # A resize rounds its size and its padding.
GROUND_TRUTH_TOLERANCE = Tolerance(scale=0.03, offset=2.0)
MAX_NORMALIZED_SIZE = 2


def describe_ground_truth_transform(transform: BoxTransform) -> Hypothesis:
    """Describe a transform that was fitted against the ground truth.

    Args:
        transform: A transform with global parameters, other than the identity.

    Returns:
        One hypothesis that lists all components. Its kind is that of the first component.
    """
    components = [
        *_describe_format(transform.model),
        *_describe_global_transform(transform, GROUND_TRUTH_TOLERANCE),
    ]
    if not components:  # For small objects, even an error within the tolerance matters.
        components = list(_describe_global_transform(transform, ZERO_TOLERANCE))
    return Hypothesis(
        kind=components[0].ground_truth_kind or components[0].kind,
        evidence=', and '.join(component.evidence for component in components),
        remedy=' '.join(dict.fromkeys(component.remedy for component in components)),
    ).prefix_evidence('The boxes appear to be')


def describe_run_transform(
    transform: BoxTransform, image_sizes: FloatArray
) -> Iterator[Hypothesis]:
    """Describe a transform that was fitted against another run.

    Args:
        transform: A transform in the image frame, with global or per-image parameters.
        image_sizes: (I, 2) widths and heights of all images, with NaN where unknown.

    Yields:
        One hypothesis per component. Its evidence has no subject.
    """
    model = transform.model
    yield from _describe_format(model)
    if model.is_box_relative:
        yield from _describe_box_relative_transform(transform)
        return

    maps = transform.compute_image_maps(image_sizes)
    fitted_images = np.flatnonzero(np.isfinite(maps.scale + maps.offset).all(axis=1))
    maps, image_sizes = maps.select_rows(fitted_images), image_sizes[fitted_images]
    common_offset = _estimate_common_offset(maps.offset, image_sizes)
    padding_maps = ScaleOffset(maps.scale, maps.offset - common_offset)
    if _is_letterbox(model, padding_maps, image_sizes):
        named_frame = _identify_frame(padding_maps, image_sizes, 'letterbox')
        yield from named_frame or _describe_padding(padding_maps, image_sizes)
        if common_offset.any():
            yield _describe_offset(common_offset)
        return

    if model.scale_scope != 'none':
        yield from _describe_image_scales(model, maps.scale, image_sizes)
    if model.offset_scope == 'global':
        yield _describe_offset(maps.offset[0])
    elif model.offset_scope == 'per_image' and model.scale_scope == 'none':
        offset_range = _format_range(np.abs(maps.offset).max(axis=1))
        yield format_hypothesis('per_image_offset', offset=offset_range)


def _describe_format(model: BoxModel) -> Iterator[Hypothesis]:
    if model.box_format != 'xywh':
        yield format_hypothesis('box_format', box_format=BOX_FORMATS[model.box_format].description)


def _describe_global_transform(
    transform: BoxTransform, tolerance: Tolerance
) -> Iterator[Hypothesis]:
    """Describe the frame, and the global scale and offset where they exceed `tolerance`."""
    frame_name = transform.model.frame
    width, height = transform.scale
    if not FRAMES[frame_name].is_normalized:
        if frame_name != 'image':
            yield format_hypothesis(frame_name)
        if np.abs(transform.scale - 1).max() > tolerance.scale:
            yield format_hypothesis('global_scale', scale=_format_scale(transform.scale))
    elif max(width, height) >= MAX_NORMALIZED_SIZE:
        yield format_hypothesis(frame_name, width=width, height=height)
    else:
        if HYPOTHESES[frame_name].kind == 'letterbox':
            yield format_hypothesis('padding_not_removed')
        yield format_hypothesis('normalized')
    if np.abs(transform.offset).max() > tolerance.offset:
        yield _describe_offset(transform.offset)


def _identify_frame(maps: ScaleOffset, image_sizes: FloatArray, kind: str) -> list[Hypothesis]:
    """Describe (I, 2) per-image `maps` as a known frame of `kind` with a global scale.

    Returns:
        The simplest description, or an empty list if no frame fits. Several frames can fit if
        all images have one size.
    """
    descriptions = []
    for name, frame in FRAMES.items():
        if name == 'image' or HYPOTHESES[name].kind != kind:
            continue
        frame_map = frame.compute_map(image_sizes)
        scale = compute_finite_median((maps.scale / frame_map.scale).T).ravel()
        transform = BoxTransform(BoxModel(frame=name, scale_scope='global'), scale)
        expected = transform.compute_image_maps(image_sizes)
        is_close = np.abs(maps.scale / expected.scale - 1) < FRAME_TOLERANCE.scale
        offset_errors = np.abs((maps.offset - expected.offset) / maps.scale)
        is_close &= offset_errors < FRAME_TOLERANCE.offset
        if not _is_mostly_true(is_close.all(axis=1), 0.9):
            continue
        description = list(_describe_global_transform(transform, RUN_TOLERANCE))
        if not frame.is_normalized and _is_unit_scale(scale).all():
            return description  # It fits without a free parameter.
        descriptions.append(description)
    return min(descriptions, key=len, default=[])


def _describe_image_scales(
    model: BoxModel, scales: FloatArray, image_sizes: FloatArray
) -> list[Hypothesis]:
    if _is_mostly_true(scales * image_sizes < MAX_NORMALIZED_SIZE):
        return [format_hypothesis('normalized')]
    if _is_mostly_true(scales > image_sizes / 2):
        return [format_hypothesis('denormalized_twice')]
    if model.scale_scope == 'global':
        return [format_hypothesis('global_scale', scale=_format_scale(scales[0]))]
    maps = ScaleOffset(scales, np.zeros_like(scales))
    named_frame = _identify_frame(maps, image_sizes, 'box_scale')
    return named_frame or [format_hypothesis('per_image_scale', scale=_format_range(scales))]


def _is_letterbox(model: BoxModel, maps: ScaleOffset, image_sizes: FloatArray) -> bool:
    """Test whether the (I, 2) `maps` act on the short axis, which is the one a letterbox pads."""
    if np.isnan(image_sizes).all():
        return model.offset_scope == 'per_image'
    is_non_square = np.abs(np.log(image_sizes[:, 0] / image_sizes[:, 1])) > 0.05
    long_scales, short_scales = _order_long_axis_first(maps.scale, image_sizes)[is_non_square].T
    offsets = np.abs(_order_long_axis_first(maps.offset, image_sizes))
    long_offsets, short_offsets = offsets[is_non_square].T
    if model.offset_scope == 'per_image':
        is_anisotropic = np.abs(short_offsets - long_offsets) > RUN_TOLERANCE.offset
        return _is_mostly_true((short_offsets > long_offsets)[is_anisotropic], 0.85)
    if model.scale_scope == 'per_image':  # Bottom or right padding that is inverted as a stretch.
        return _is_mostly_true(_is_unit_scale(long_scales) & ~_is_unit_scale(short_scales))
    if model.offset_scope == 'none':
        return False
    # If all images have one size, the padding is a global offset.
    padding = np.ptp(image_sizes[is_non_square], axis=1) / 2
    errors = np.abs(short_offsets - [padding, padding * short_scales]).min(axis=0)
    return _is_mostly_true((errors < 1) & (long_offsets < 1), 0.95)


def _describe_padding(maps: ScaleOffset, image_sizes: FloatArray) -> Iterator[Hypothesis]:
    """Describe (I, 2) letterbox `maps` that match no known frame."""
    operations = []
    offsets = np.abs(maps.offset).max(axis=1)
    if offsets.max() > RUN_TOLERANCE.offset:
        operations.append(f'shifted by {_format_range(offsets)} px')
    if _is_mostly_true(~_is_unit_scale(maps.scale[:, 0] / maps.scale[:, 1]), 0.3):
        operations.append('stretched')
    yield format_hypothesis('short_axis_padding', operations=' and '.join(operations) or 'shifted')

    long_scales = _order_long_axis_first(maps.scale, image_sizes)[:, 0]
    input_sizes = long_scales * image_sizes.max(axis=1)
    input_size = compute_finite_median(input_sizes).item()
    if _is_mostly_true(np.abs(input_sizes / input_size - 1) < FRAME_TOLERANCE.scale, 0.9):
        # The scale belongs to the letterbox resize, so it is not a separate fault.
        if input_size < MAX_NORMALIZED_SIZE:
            yield format_hypothesis('normalized')
    elif not _is_mostly_true(_is_unit_scale(long_scales)):
        scale = compute_finite_median(long_scales)
        if _is_mostly_true(_is_unit_scale(long_scales / scale), 0.95):
            yield format_hypothesis('global_scale', scale=_format_scale(scale.repeat(2)))


def _estimate_common_offset(offsets: FloatArray, image_sizes: FloatArray) -> FloatArray:
    """Estimate the (2,) offset that all images share on their long axis, which is not padded."""
    common_offset = np.zeros(2)
    for axis in (0, 1):
        axis_offsets = offsets[image_sizes[:, axis] >= image_sizes[:, 1 - axis], axis]
        if len(axis_offsets) < 3:
            continue
        median = compute_finite_median(axis_offsets).item()
        is_close = np.abs(axis_offsets - median) < RUN_TOLERANCE.offset + abs(median) / 20
        if abs(median) > RUN_TOLERANCE.offset and _is_mostly_true(is_close, 0.9):
            common_offset[axis] = median
    return common_offset


def _describe_box_relative_transform(transform: BoxTransform) -> Iterator[Hypothesis]:
    is_resized = not _is_unit_scale(transform.scale).all()
    if is_resized:
        yield format_hypothesis('size_scale', scale=_format_scale(transform.scale))
    elif np.abs(transform.relative_offset).max() > RUN_TOLERANCE.scale:
        x, y = transform.relative_offset
        yield format_hypothesis('relative_offset', x=x, y=y)
        return
    if np.abs(transform.size_offset).max() > RUN_TOLERANCE.offset:
        x, y = _round_values(transform.offset - transform.size_offset / 2, 1)
        width, height = _round_values(transform.size_offset, 1)
        yield format_hypothesis('size_offset', x=x, y=y, width=width, height=height)
    elif not is_resized or np.abs(transform.offset).max() > RUN_TOLERANCE.offset:
        yield _describe_offset(transform.offset)


def _describe_offset(offset: FloatArray) -> Hypothesis:
    x, y = _round_values(offset, 2)
    return format_hypothesis('global_offset', x=x, y=y)


def _order_long_axis_first(values: FloatArray, image_sizes: FloatArray) -> FloatArray:
    """Reorder (I, 2) `values` from x, y to the long axis, short axis of each image."""
    return np.where(image_sizes[:, :1] < image_sizes[:, 1:], values[:, ::-1], values)


def _is_unit_scale(scales: FloatArray) -> BoolArray:
    return np.abs(scales - 1) < RUN_TOLERANCE.scale


def _is_mostly_true(mask: BoolArray, min_fraction: float = 0.8) -> bool:
    return bool(mask.size > 0 and mask.mean() >= min_fraction)


def _round_values(values: FloatArray, decimals: int) -> FloatArray:
    return values.round(decimals) + 0.0  # The addition converts -0.0 to 0.0.


def _format_scale(scale: FloatArray) -> str:
    x, y = scale
    return f'{x:.4g}' if _is_unit_scale(x / y) else f'{x:.4g} in x and {y:.4g} in y'


def _format_range(values: FloatArray) -> str:
    low, high = (f'{quantile:.3g}' for quantile in np.quantile(values, [0.05, 0.95]))
    return low if low == high else f'{low} to {high}'
