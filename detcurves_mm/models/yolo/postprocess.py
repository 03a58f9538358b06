"""Decoding and configurable post-processing of YOLO outputs.

Boxes are stored as (4, N) tensors until the final step, because torch is slow on short rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.errors import InputError, format_values
from .graph import OutputLevel
from .nms import compute_nms_keep_mask
from .resize import ResizeGeometry, Size

_NMS_TYPES = ('nms', 'iou', 'greedynms', 'diounms', 'yolov5')
_YOLOV5_CLASS_OFFSET = 7680  # `max_wh` in YOLOv5's NMS


@dataclass(frozen=True)
class NMSConfig:
    """The settings of `test_cfg.nms`.

    Attributes:
        type: 'iou' is standard NMS. 'nms' adds mmcv's float32 rounding, and 'yolov5' adds YOLOv5's.
            darknet's 'greedynms' and 'diounms' subtract a center distance penalty from the IoU.
        iou_threshold: A box is suppressed if its IoU with a kept box exceeds this value.
        beta: The exponent of the penalty. Only 'diounms' can override it.
        relative: If True, normalize the boxes by the image size, which changes the penalty.
        class_agnostic: If True, boxes of different classes suppress each other.
    """

    type: str = 'nms'
    iou_threshold: float = 0.5
    beta: float = 0.6
    relative: bool = False
    class_agnostic: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> 'NMSConfig':
        """Parse and validate `test_cfg.nms`, in which `iou_thr` is an alias of `iou_threshold`."""
        # If both keys are present, the later one is the override of a base config.
        options = {'iou_threshold' if key == 'iou_thr' else key: config[key] for key in config}
        options.pop('split_thr', None)  # only limits mmcv's memory use
        nms_type = options.get('type', 'nms')
        if nms_type not in _NMS_TYPES:
            raise InputError(
                f'test_cfg.nms.type must be one of {", ".join(_NMS_TYPES)}, got {nms_type!r}'
            )
        if 'iou_threshold' not in options:
            raise InputError('test_cfg.nms.iou_threshold is required')
        if nms_type != 'diounms':
            options.pop('beta', None)
        _check_options(cls, options, 'test_cfg.nms')
        if not 0 <= (threshold := options['iou_threshold']) <= 1:
            raise InputError(f'test_cfg.nms.iou_threshold must be in [0, 1], got {threshold}')
        return cls(**options)


@dataclass(frozen=True)
class PostprocessConfig:
    """The settings of `test_cfg`, in order of application.

    Every default except that of `clip` disables its step.

    Attributes:
        conf_thr: The minimum objectness, inclusive (mmdet).
        score_thr: The minimum class probability, exclusive (mmdet).
        score_floor: The minimum score, exclusive (darknet and YOLOv5). The score is the objectness
            times the class probability.
        nms_pre: The maximum number of candidates per image, by class probability (mmdet).
        max_candidates: The maximum number of candidates per image, by score (YOLOv5).
        min_bbox_size: The minimum width and height in original image pixels, exclusive (mmdet).
        nms: The NMS settings.
        max_per_img: The maximum number of detections per image, by score.
        clip: If True, clip the boxes according to `ResizeGeometry.clip_mode`.
    """

    conf_thr: float = 0.0
    score_thr: float = 0.0
    score_floor: float = 0.0
    nms_pre: int = -1
    max_candidates: int = -1
    min_bbox_size: float = -1
    nms: NMSConfig | None = None
    max_per_img: int = -1
    clip: bool = True

    @classmethod
    def from_test_cfg(cls, test_cfg: Mapping[str, Any] | None) -> 'PostprocessConfig':
        """Parse and validate `test_cfg`. None or a negative value selects the field's default."""
        options = {key: value for key, value in (test_cfg or {}).items() if value is not None}
        nms = options.pop('nms', None)
        if not isinstance(nms, Mapping | None):
            raise InputError(f'test_cfg.nms must be a dict, got {nms!r}')
        _check_options(cls, options, 'test_cfg')
        # Configs that disable a step with different negative values must compare equal.
        options = {key: value for key, value in options.items() if value >= 0}
        return cls(nms=None if nms is None else NMSConfig.from_config(nms), **options)


class ImageGeometry(NamedTuple):
    """The (width, height) of an original image, and its mapping from the network input."""

    size: Size
    resize: ResizeGeometry


class DecodedBoxes(NamedTuple):
    """The decoded boxes of a batch, before they are expanded by class."""

    image_indices: Tensor  # (N,) indices into the batch
    boxes_xyxy: Tensor  # (4, N) in input pixels
    objectness: Tensor  # (N,)
    class_probabilities: Tensor  # (N, class_count)


class ImagePredictions(NamedTuple):
    """The detections of one image by descending score, with the field names of mmdet."""

    bboxes: Tensor  # (N, 4) xyxy in original image pixels
    scores: Tensor  # (N,)
    labels: Tensor  # (N,)


class _Candidates(NamedTuple):
    """One row per box and class, sorted by image and then by descending score."""

    image_indices: Tensor  # (N,)
    labels: Tensor  # (N,)
    scores: Tensor  # (N,)
    boxes_xyxy: Tensor  # (4, N) in input pixels
    class_count: int


class _LevelPredictions(NamedTuple):
    """The predictions of one level that pass the objectness threshold."""

    indices: Tensor  # (N, 4) image, row, column and anchor
    prior_indices: Tensor  # (N,) anchor indices, numbered across all levels
    size_ratios: Tensor  # (N, 2) box size / anchor size
    activations: Tensor  # (N, 5 + class_count) values after the sigmoid


@dataclass(frozen=True)
class Decoder:
    """Decodes raw network outputs, given the (width, height) `anchors` and the output `levels`."""

    anchors: tuple[tuple[float, float], ...]
    levels: tuple[OutputLevel, ...]

    def __call__(
        self, outputs: Sequence[Tensor], input_shape: Sequence[int], min_objectness: float
    ) -> DecodedBoxes:
        """Decode the boxes whose objectness is at least `min_objectness`.

        Args:
            outputs: One (B, anchor_count * (5 + class_count), h, w) tensor per level.
            input_shape: The (height, width) of the network input.
            min_objectness: The threshold. It is applied first, because few boxes reach it.

        Returns:
            The boxes, sorted by level, image, row, column and anchor.
        """
        level_predictions = []
        priors: list[tuple[float, ...]] = []  # one row per level and anchor
        for output, level in zip(outputs, self.levels, strict=True):
            level_predictions.append(
                _filter_by_objectness(output, level, min_objectness, prior_offset=len(priors))
            )
            stride = input_shape[1] / output.shape[3], input_shape[0] / output.shape[2]
            xy_transform = level.scale_x_y, (level.scale_x_y - 1) / 2
            priors += [(*stride, *self.anchors[i], *xy_transform) for i in level.mask]
        predictions = _LevelPredictions(*map(torch.cat, zip(*level_predictions, strict=True)))
        indices, activations = predictions.indices, predictions.activations
        box_priors = activations.new_tensor(priors).index_select(0, predictions.prior_indices)
        cell_xy = indices[:, 2:3], indices[:, 1:2]
        # One transposition makes all operands contiguous rows.
        table = torch.cat([activations[:, :2], predictions.size_ratios, box_priors, *cell_xy], 1)
        operands = table.T.contiguous().split([2, 2, 2, 2, 1, 1, 2])
        xy, size_ratios, strides, anchors, xy_scales, xy_shifts, cells = operands
        centers = (xy * xy_scales - xy_shifts + cells) * strides
        half_sizes = size_ratios * anchors / 2
        boxes_xyxy = torch.cat([centers - half_sizes, centers + half_sizes])
        return DecodedBoxes(indices[:, 0], boxes_xyxy, activations[:, 4], activations[:, 5:])


def postprocess(
    outputs: Sequence[Tensor],
    input_shape: Sequence[int],
    geometries: Sequence[ImageGeometry],
    decoder: Decoder,
    config: PostprocessConfig,
) -> list[ImagePredictions]:
    """Convert the raw outputs of a batch to detections.

    Args:
        outputs: One (B, anchor_count * (5 + class_count), h, w) tensor per level.
        input_shape: The (height, width) of the network input.
        geometries: The geometry of each of the B images.
        decoder: The anchors and box encodings.
        config: The thresholds, limits and NMS settings.

    Returns:
        The detections of each image, with xyxy boxes in original image pixels.
    """
    with torch.inference_mode():  # reduces the overhead of the many small ops
        # A class probability is at most 1, so `score_floor` also bounds the objectness.
        decoded = decoder(outputs, input_shape, max(config.conf_thr, config.score_floor))
        candidates = _select_candidates(decoded, config)
        rows, boxes_xyxy = _rescale_and_suppress(candidates, geometries, config)
    # Callers can modify these tensors in place, because they are created outside inference mode.
    image_indices, *columns = _select_rows(
        rows, candidates.image_indices, boxes_xyxy.T, candidates.scores, candidates.labels
    )
    counts = torch.bincount(image_indices, minlength=len(geometries)).tolist()
    max_count = config.max_per_img if config.max_per_img >= 0 else None
    return [
        ImagePredictions(*(column[:max_count] for column in image_columns))
        for image_columns in zip(*(column.split(counts) for column in columns), strict=True)
    ]


def _check_options(config_class: Any, options: Mapping[str, Any], config_key: str) -> None:
    """Raise `InputError` unless `options` match the field names and types of `config_class`."""
    types: dict[str, Any] = {field.name: field.type for field in fields(config_class)}
    if unknown_keys := [key for key in options if key not in types]:
        raise InputError(
            f'{config_key} has no option {format_values(unknown_keys)}; '
            f'the options are {", ".join(types)}'
        )
    for key, value in options.items():
        expected_type: Any = {int: Integral, float: Real}.get(types[key], types[key])
        if not isinstance(value, expected_type) or (expected_type is Real and math.isnan(value)):
            raise InputError(
                f'{config_key}.{key} must be of type {types[key].__name__}, got {value!r}'
            )


def _filter_by_objectness(
    output: Tensor, level: OutputLevel, min_objectness: float, prior_offset: int
) -> _LevelPredictions:
    """Select the predictions in one level's `output` that reach `min_objectness`."""
    activate = (lambda x: x) if level.coding == 'new_coords' else torch.sigmoid
    batch_size, _, height, width = output.shape
    grid = output.permute(0, 2, 3, 1).view(batch_size, height, width, len(level.mask), -1)
    indices = torch.nonzero(activate(grid[..., 4].float().contiguous()) >= min_objectness)
    logits = grid[indices.unbind(1)].float()
    activations = activate(logits)
    size_ratios = logits[:, 2:4].exp() if level.coding == 'exp' else (2 * activations[:, 2:4]) ** 2
    return _LevelPredictions(indices, indices[:, 3] + prior_offset, size_ratios, activations)


def _select_candidates(decoded: DecodedBoxes, config: PostprocessConfig) -> _Candidates:
    """Expand the boxes by class, and apply the score thresholds and the candidate limits."""
    # A conservative prefilter avoids computing the score of every box and class.
    thresholds = (0.999 * config.score_floor / decoded.objectness).clamp_(min=config.score_thr)
    box_indices, labels = torch.nonzero(decoded.class_probabilities > thresholds[:, None]).unbind(1)
    image_indices, objectness = _select_rows(box_indices, decoded.image_indices, decoded.objectness)
    probabilities = decoded.class_probabilities[box_indices, labels]
    scores = probabilities * objectness
    rows = torch.nonzero(scores > config.score_floor)[:, 0]
    if 0 <= config.nms_pre < len(rows):
        rows = _select_top_k(rows, image_indices, probabilities, config.nms_pre)
    rows = _select_top_k(rows, image_indices, scores, config.max_candidates)
    image_indices, labels, scores = _select_rows(rows, image_indices, labels, scores)
    boxes_xyxy = _select_columns(decoded.boxes_xyxy, box_indices.index_select(0, rows))
    class_count = decoded.class_probabilities.shape[1]
    return _Candidates(image_indices, labels, scores, boxes_xyxy, class_count)


def _rescale_and_suppress(
    candidates: _Candidates, geometries: Sequence[ImageGeometry], config: PostprocessConfig
) -> tuple[Tensor, Tensor]:
    """Map the candidates to their original images, and apply `min_bbox_size`, `nms` and `clip`.

    Returns:
        rows: (K,) indices of the kept candidates.
        boxes_xyxy: (4, N) boxes of all candidates, in original image pixels.
    """
    table = candidates.scores.new_tensor([_flatten_geometry(item) for item in geometries]).T
    if len(geometries) > 1:  # a single column is broadcast
        table = _select_columns(table, candidates.image_indices)
    offsets, scales, image_sizes, lower_bounds, upper_bounds = table.chunk(5)
    boxes_xyxy = (candidates.boxes_xyxy - offsets) / scales
    if config.min_bbox_size >= 0:
        min_dimensions = torch.minimum(*boxes_xyxy[2:] - boxes_xyxy[:2])
        rows = torch.nonzero(min_dimensions > config.min_bbox_size)[:, 0]
    else:
        rows = torch.arange(len(candidates.scores), device=boxes_xyxy.device)
    if (nms := config.nms) and len(rows):
        if nms.type == 'yolov5':
            nms_boxes = candidates.boxes_xyxy
        else:
            nms_boxes = boxes_xyxy / image_sizes if nms.relative else boxes_xyxy
        nms_boxes = _select_columns(nms_boxes, rows)
        image_indices, labels = _select_rows(rows, candidates.image_indices, candidates.labels)
        group_ids = image_indices
        if not nms.class_agnostic:
            group_ids = image_indices * candidates.class_count + labels
            nms_boxes = _round_boxes(nms_boxes, image_indices, labels, nms.type, len(geometries))
        beta = nms.beta if nms.type in ('greedynms', 'diounms') else None
        keep_mask = compute_nms_keep_mask(nms_boxes, group_ids, nms.iou_threshold, beta)
        rows = rows.masked_select(keep_mask)
    return rows, boxes_xyxy.clamp(lower_bounds, upper_bounds) if config.clip else boxes_xyxy


def _round_boxes(
    boxes_xyxy: Tensor, image_indices: Tensor, labels: Tensor, nms_type: str, image_count: int
) -> Tensor:
    """Reproduce the rounding of mmcv and YOLOv5, which offset (4, N) boxes to separate classes."""
    if nms_type == 'yolov5':
        offsets = labels * _YOLOV5_CLASS_OFFSET
    elif nms_type == 'nms':
        max_coordinates = boxes_xyxy.new_full((image_count,), -math.inf)
        max_coordinates.scatter_reduce_(0, image_indices, boxes_xyxy.amax(0), 'amax')
        offsets = labels * (max_coordinates.index_select(0, image_indices) + 1)
    else:
        return boxes_xyxy
    return boxes_xyxy + offsets - offsets


def _select_top_k(rows: Tensor, image_indices: Tensor, values: Tensor, k: int) -> Tensor:
    """Sort `rows` by image and descending value, and keep `k` per image, or all if `k` is -1."""
    # Positive float32 values have the same order as their bit patterns.
    sort_keys = (image_indices << 32) - values.view(torch.int32)
    rows = rows.index_select(0, torch.argsort(sort_keys.index_select(0, rows), stable=True))
    if not 0 <= k < len(rows):
        return rows
    row_images = image_indices.index_select(0, rows)
    is_top_k = row_images[k:] != row_images[: len(rows) - k]
    return torch.cat([rows[:k], rows[k:].masked_select(is_top_k)])


def _flatten_geometry(geometry: ImageGeometry) -> list[float]:
    """Return the offset, scale, image size, lower and upper bound, each as four xyxy values."""
    size, resize, inf = geometry.size, geometry.resize, math.inf
    bounds = {
        'none': (-inf, -inf, -inf, -inf, inf, inf, inf, inf),
        'one_sided': (0, 0, -inf, -inf, inf, inf, *size),
        'two_sided': (0, 0, 0, 0, *size, *size),
    }[resize.clip_mode]
    return [*resize.offset * 2, *resize.scale * 2, *size * 2, *bounds]


def _select_rows(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.index_select(0, rows) for tensor in tensors]


def _select_columns(table: Tensor, columns: Tensor) -> Tensor:
    return table.gather(1, columns.expand(len(table), -1))
