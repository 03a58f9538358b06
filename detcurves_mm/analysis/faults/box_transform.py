"""The model of box faults, and its fit to pairs of corresponding boxes.

An observed box is a reference box that is mapped into a coordinate frame, then scaled and offset,
then written in a box format.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ...structures.geometry import Ellipses
from ...structures.records import Detections
from ...utils.arrays import Array, FloatArray
from .base import Correction, get_image_sizes
from .robust_fit import compute_finite_median, fit_line

Scope = Literal['none', 'global', 'per_image']
MMDET_MAX_ASPECT_RATIO = 1333 / 800  # The default `scale` of mmdet's `Resize`.


class BoxFormat(NamedTuple):
    """An interpretation of the four values of a box that was read as `xywh`."""

    description: str
    to_xywh: Callable[[FloatArray, FloatArray, FloatArray, FloatArray], tuple[FloatArray, ...]]


BOX_FORMATS = {
    'xywh': BoxFormat('x, y, w, h', lambda x, y, w, h: (x, y, w, h)),
    'xyxy': BoxFormat('x1, y1, x2, y2', lambda x1, y1, x2, y2: (x1, y1, x2 - x1, y2 - y1)),
    'cxcywh': BoxFormat(
        'center x, center y, w, h', lambda cx, cy, w, h: (cx - w / 2, cy - h / 2, w, h)
    ),
    'yxhw': BoxFormat('y, x, h, w', lambda y, x, h, w: (x, y, w, h)),
    'yxyx': BoxFormat('y1, x1, y2, x2', lambda y1, x1, y2, x2: (x1, y1, x2 - x1, y2 - y1)),
    'xyhw': BoxFormat('x, y, h, w', lambda x, y, h, w: (x, y, w, h)),
    'yxwh': BoxFormat('y, x, w, h', lambda y, x, w, h: (x, y, w, h)),
    'xywh_read_as_xyxy': BoxFormat(
        'x, y, w - x, h - y (xywh read as xyxy)', lambda x, y, dx, dy: (x, y, dx + x, dy + y)
    ),
    'xywh_read_as_cxcywh': BoxFormat(
        'x - w/2, y - h/2, w, h (xywh read as cxcywh)',
        lambda x, y, w, h: (x + w / 2, y + h / 2, w, h),
    ),
    'cxcywh_read_as_xyxy': BoxFormat(
        'center x, center y, w - center x, h - center y (cxcywh read as xyxy)',
        lambda cx, cy, dx, dy: ((cx - dx) / 2, (cy - dy) / 2, dx + cx, dy + cy),
    ),
}


class ScaleOffset(NamedTuple):
    """The map `point * scale + offset`. The last axis of both fields is x, y."""

    scale: FloatArray
    offset: FloatArray

    def apply(self, boxes: FloatArray) -> FloatArray:
        """Map (..., 4) `xywh` boxes. Both fields must broadcast to (..., 2)."""
        positions = boxes[..., :2] * self.scale + self.offset
        return np.concatenate([positions, boxes[..., 2:] * self.scale], axis=-1)

    def invert(self, boxes: FloatArray) -> FloatArray:
        """Map (..., 4) `xywh` boxes with the inverse of `apply`."""
        positions = (boxes[..., :2] - self.offset) / self.scale
        return np.concatenate([positions, boxes[..., 2:] / self.scale], axis=-1)

    def select_rows(self, indices: Array) -> 'ScaleOffset':
        """Index the first axis of both fields."""
        return ScaleOffset(self.scale.take(indices, axis=0), self.offset.take(indices, axis=0))


class Frame(NamedTuple):
    """A coordinate frame whose relation to the image depends only on the image size.

    Attributes:
        compute_scale: Maps (I, 2) image sizes to scales that broadcast to (I, 2).
        compute_offset: Maps (I, 2) image sizes to offsets that broadcast to (I, 2).
        is_normalized: If True, the unit is the size of the network input, so a scale that is
            fitted in this frame is that size in pixels.
    """

    compute_scale: Callable[[FloatArray], FloatArray | float] = lambda _: 1.0
    compute_offset: Callable[[FloatArray], FloatArray | float] = lambda _: 0.0
    is_normalized: bool = False

    def compute_map(self, image_sizes: FloatArray) -> ScaleOffset:
        """Return the (I, 2) map from image pixels into the frame, given (I, 2) image sizes."""
        zeros = np.zeros(image_sizes.shape)
        return ScaleOffset(
            zeros + self.compute_scale(image_sizes), zeros + self.compute_offset(image_sizes)
        )


def _get_max_length(sizes: FloatArray) -> FloatArray:
    return np.maximum(sizes[:, :1], sizes[:, 1:])


def _compute_padding(sizes: FloatArray) -> FloatArray:
    return (_get_max_length(sizes) - sizes) / 2


def _compute_keep_ratio_scale(sizes: FloatArray) -> FloatArray:
    min_length = np.minimum(sizes[:, :1], sizes[:, 1:])
    return np.minimum(1 / min_length, MMDET_MAX_ASPECT_RATIO / _get_max_length(sizes))


# In descending order of prevalence. Each key except 'image' is also a key of `HYPOTHESES`.
FRAMES = {
    'image': Frame(),
    'stretched_input': Frame(lambda sizes: 1 / sizes, is_normalized=True),
    'letterboxed_input': Frame(
        lambda sizes: 1 / _get_max_length(sizes),
        lambda sizes: _compute_padding(sizes) / _get_max_length(sizes),
        is_normalized=True,
    ),
    'long_side_input': Frame(lambda sizes: 1 / _get_max_length(sizes), is_normalized=True),
    'keep_ratio_input': Frame(_compute_keep_ratio_scale, is_normalized=True),
    'swapped_image_size': Frame(lambda sizes: sizes[:, ::-1] / sizes),
    'padding_not_removed': Frame(compute_offset=_compute_padding),
    'absent_padding_removed': Frame(compute_offset=lambda sizes: -_compute_padding(sizes)),
    'letterbox_inverted_as_stretch': Frame(
        lambda sizes: sizes / _get_max_length(sizes),
        lambda sizes: _compute_padding(sizes) * sizes / _get_max_length(sizes),
    ),
    'stretch_inverted_as_letterbox': Frame(
        lambda sizes: _get_max_length(sizes) / sizes, lambda sizes: -_compute_padding(sizes)
    ),
    'corner_padding_inverted_as_stretch': Frame(lambda sizes: sizes / _get_max_length(sizes)),
}


class BoxModel(NamedTuple):
    """The structure of a box transform. The defaults are the identity.

    Attributes:
        box_format: A key of `BOX_FORMATS`.
        frame: A key of `FRAMES`.
        scale_scope: Whether the scale is 1, shared by all images, or fitted per image.
        offset_scope: Whether the offset is 0, shared by all images, or fitted per image.
        is_box_relative: If True, each box is resized about its center and shifted in proportion
            to its size, with global parameters. The frame and the scopes keep their defaults.
    """

    box_format: str = 'xywh'
    frame: str = 'image'
    scale_scope: Scope = 'none'
    offset_scope: Scope = 'none'
    is_box_relative: bool = False

    @property
    def is_per_image(self) -> bool:
        return 'per_image' in (self.scale_scope, self.offset_scope)


IDENTITY_MODEL = BoxModel()


class BoxPairs(NamedTuple):
    """Corresponding boxes, K in each of I images. A pair that contains NaN is absent.

    Attributes:
        reference: (I, K, 4) `xywh` boxes of the ground truth or of the reference run.
        observed: (I, K, 4) boxes of the run under test, as they were read.
        image_sizes: (I, 2) widths and heights, with NaN where unknown.
    """

    reference: FloatArray
    observed: FloatArray
    image_sizes: FloatArray

    def select_images(self, indices: Array) -> 'BoxPairs':
        """Index the first axis of all fields."""
        return BoxPairs._make(column[indices] for column in self)


@dataclass(frozen=True, eq=False)
class BoxTransform:
    """A `BoxModel` with fitted parameters. The last axis of each parameter is x, y.

    A box-relative model maps a size to `scale * size + size_offset`, and a center to
    `center + relative_offset * size + offset`. Other models use only `scale` and `offset`.

    Attributes:
        scale: (2,), or (I, 2) for a per-image model, with NaN for an image without pairs.
        offset: The same shape as `scale`.
    """

    model: BoxModel = IDENTITY_MODEL
    scale: FloatArray = field(default_factory=lambda: np.ones(2))
    offset: FloatArray = field(default_factory=lambda: np.zeros(2))
    size_offset: FloatArray = field(default_factory=lambda: np.zeros(2))
    relative_offset: FloatArray = field(default_factory=lambda: np.zeros(2))

    def compute_image_maps(self, image_sizes: FloatArray) -> ScaleOffset:
        """Compose the frame and the parameters into an (I, 2) map, given (I, 2) image sizes."""
        frame_map = FRAMES[self.model.frame].compute_map(image_sizes)
        return ScaleOffset(
            frame_map.scale * self.scale, frame_map.offset * self.scale + self.offset
        )

    def invert(
        self, boxes: FloatArray, image_indices: Array, image_sizes: FloatArray
    ) -> FloatArray:
        """Map observed boxes to reference coordinates.

        Args:
            boxes: (..., 4) boxes in `model.box_format`.
            image_indices: Indices into `image_sizes` that broadcast to `boxes.shape[:-1]`.
            image_sizes: (I, 2) widths and heights. A per-image transform requires the images
                that it was fitted on.

        Returns:
            (..., 4) `xywh` boxes, with NaN where a parameter or a required size is unknown.
        """
        boxes = convert_to_xywh(boxes, self.model.box_format)
        if self.model.is_box_relative:
            sizes = (boxes[..., 2:] - self.size_offset) / self.scale
            centers = boxes[..., :2] + boxes[..., 2:] / 2 - self.offset
            centers -= self.relative_offset * sizes
            return np.concatenate([centers - sizes / 2, sizes], axis=-1)
        return self.compute_image_maps(image_sizes).select_rows(image_indices).invert(boxes)


def convert_to_xywh(boxes: FloatArray, box_format: str) -> FloatArray:
    """Convert (..., 4) boxes from `box_format` to `xywh`. The result may alias `boxes`."""
    if box_format == 'xywh':
        return boxes
    return np.stack(BOX_FORMATS[box_format].to_xywh(*np.moveaxis(boxes, -1, 0)), axis=-1)


def convert_to_xyxy(boxes: FloatArray) -> FloatArray:
    """Convert (..., 4) `xywh` boxes with any leading shape to `xyxy`."""
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def fit_box_transform(model: BoxModel, pairs: BoxPairs) -> BoxTransform:
    """Fit the free parameters of `model`, with one robust line per axis.

    Args:
        model: The structure of the transform.
        pairs: Corresponding boxes, of which many may be incorrect.

    Returns:
        The transform from `pairs.reference` to `pairs.observed`.
    """
    observed = convert_to_xywh(pairs.observed, model.box_format)
    if model.is_box_relative:
        return _fit_box_relative_transform(model, pairs.reference, observed)

    reference = pairs.reference
    if model.frame != 'image':
        frame_map = FRAMES[model.frame].compute_map(pairs.image_sizes)
        reference = frame_map.select_rows(np.arange(len(reference))[:, None]).apply(reference)
    x, y = (_arrange_edges(boxes, model.is_per_image) for boxes in (reference, observed))
    line = fit_line(
        x,
        y,
        slope=1.0 if model.scale_scope == 'none' else None,
        intercept=0.0 if model.offset_scope == 'none' else None,
    )
    if not model.is_per_image:
        return BoxTransform(model, line.slope.ravel(), line.intercept.ravel())

    # A global parameter is the median of its per-image estimates. The other one is then refitted.
    if model.scale_scope == 'global':
        line = fit_line(x, y, slope=compute_finite_median(line.slope[..., 0])[..., None])
    elif model.offset_scope == 'global':
        line = fit_line(x, y, intercept=compute_finite_median(line.intercept[..., 0])[..., None])
    is_known = np.isfinite(line.slope + line.intercept)
    scale, offset = (np.where(is_known, parameter, np.nan)[..., 0].T for parameter in line)
    return BoxTransform(model, scale, offset)


def make_box_correction(
    transform: BoxTransform, detections: Detections, run_index: int = 0
) -> Correction:
    """Build the correction that inverts `transform` for all `detections`.

    A box for which the inverse is unknown is unchanged. An ellipse keeps its aspect ratio and
    angle, and follows the center and the area of its bounding box.
    """
    image_sizes = get_image_sizes(detections.catalog)
    boxes = transform.invert(detections.boxes, detections.image, image_sizes)
    boxes = np.where(np.isfinite(boxes), boxes, detections.boxes)
    if detections.ellipses is None:
        return Correction(run_index, {'boxes': boxes})
    area_ratios = np.abs(boxes[:, 2:].prod(axis=1) / detections.boxes[:, 2:].prod(axis=1))
    factors = np.where(np.isfinite(area_ratios), np.sqrt(area_ratios), 1)
    semi_axes, angles = detections.ellipses[:, :2] * factors[:, None], detections.ellipses[:, 2:3]
    ellipses = np.hstack([semi_axes, angles, boxes[:, :2] + boxes[:, 2:] / 2])
    return Correction(run_index, {'boxes': boxes, 'geometry': Ellipses(ellipses)})


def _arrange_edges(boxes: FloatArray, is_per_image: bool) -> FloatArray:
    """Arrange the edges of (I, K, 4) `xywh` boxes as the points of one line per row.

    Returns:
        (2, I, 2 * K) if `is_per_image`, else (2, 1, 2 * I * K). The first axis is x, y. Each row
        contains the minimum edges followed by the maximum edges, as `fit_line` expects.
    """
    columns = boxes.transpose(2, 0, 1).reshape(4, len(boxes) if is_per_image else 1, -1)
    return np.ascontiguousarray(np.concatenate([columns[:2], columns[:2] + columns[2:]], axis=-1))


def _fit_box_relative_transform(
    model: BoxModel, reference: FloatArray, observed: FloatArray
) -> BoxTransform:
    is_present = ~np.isnan(reference[..., 0] + observed[..., 0])
    reference, observed = reference[is_present].T, observed[is_present].T
    center_offsets = observed[:2] - reference[:2] + (observed[2:] - reference[2:]) / 2
    # Sorting by size separates the two halves that `fit_line` compares.
    order = np.argsort(reference[2:])
    reference_sizes, observed_sizes, center_offsets = (
        np.take_along_axis(values, order, axis=1)
        for values in (reference[2:], observed[2:], center_offsets)
    )
    size_line = fit_line(reference_sizes, observed_sizes)
    center_line = fit_line(reference_sizes, center_offsets)
    return BoxTransform(
        model,
        scale=size_line.slope.ravel(),
        offset=center_line.intercept.ravel(),
        size_offset=size_line.intercept.ravel(),
        relative_offset=center_line.slope.ravel(),
    )
