"""Validation recipes: the resize and post-processing settings of darknet, YOLOv5 and mmdet."""

from dataclasses import dataclass
from typing import Any

from ...utils.errors import InputError
from .graph import ModelSpec

RECIPES = ('darknet', 'darknet-map', 'yolov5', 'mmdet')
_DEFAULT_BATCH_SIZE = 8
_RECT_BATCH_SIZE = 32  # the default of YOLOv5's val.py


@dataclass(frozen=True)
class ResizeConfig:
    """The data loader settings that determine the network's input.

    Attributes:
        transform: The config of the resize transform.
        batch_size: The number of images per batch.
        is_rect: If True, batch the images by aspect ratio, with `RectBatchSampler`.
    """

    transform: dict[str, Any]
    batch_size: int
    is_rect: bool = False


def get_recipe_test_cfg(recipe: str, model: ModelSpec) -> dict[str, Any]:
    """Return the `test_cfg` with which `recipe`, one of `RECIPES`, validates `model`."""
    if recipe == 'darknet':
        return dict(score_floor=0.001, nms=dict(model.nms, iou_threshold=0.6))
    if recipe == 'darknet-map':
        nms = dict(model.nms, iou_threshold=0.45)
        if nms['type'] != 'iou':
            nms['relative'] = True
        return dict(score_floor=0.005, nms=nms, clip=False)
    if recipe == 'yolov5':
        nms = dict(type='yolov5', iou_threshold=0.6)
        return dict(score_floor=0.001, max_candidates=30000, nms=nms, max_per_img=300)
    nms = dict(type='nms', iou_threshold=0.45)
    return dict(
        conf_thr=0.005, score_thr=0.05, nms_pre=1000, min_bbox_size=0, nms=nms, max_per_img=100
    )


def get_recipe_resize(
    recipe: str,
    model: ModelSpec,
    size: tuple[int, int],
    resize_mode: str | None = None,
    batch_size: int | None = None,
) -> ResizeConfig:
    """Return the resize settings with which `recipe` validates `model`.

    Args:
        recipe: One of `RECIPES`.
        model: The ported model.
        size: The input (width, height).
        resize_mode: 'stretch', 'letterbox', 'rect' or 'keep_ratio', or None for the recipe's
            default. The letterbox is that of the recipe's framework, or for 'mmdet' the model's.
        batch_size: The number of images per batch, or None for the default of the resize mode.

    Returns:
        The transform and the batching.
    """
    darknet_mode = 'letterbox' if model.letterbox else 'stretch'
    mode = resize_mode or {'yolov5': 'rect', 'mmdet': 'keep_ratio'}.get(recipe, darknet_mode)
    framework = model.family if recipe == 'mmdet' else recipe
    if mode == 'keep_ratio':  # Batch padding affects the boxes, and mmdet tests with batch size 1.
        return ResizeConfig(dict(type='Resize', scale=size, keep_ratio=True), batch_size or 1)
    if mode == 'stretch' or (mode == 'letterbox' and framework != 'yolov5'):
        transform = dict(type='DarknetResize', size=size, letterbox=mode == 'letterbox')
        return ResizeConfig(transform, batch_size or _DEFAULT_BATCH_SIZE)
    if size[0] != size[1]:
        raise InputError(f"YOLOv5's letterbox requires a square `size`, got {size[0]} x {size[1]}")
    transform = dict(type='YOLOv5Letterbox', size=size[0])
    if mode == 'rect':
        transform['rect_stride'] = model.stride
        return ResizeConfig(transform, batch_size or _RECT_BATCH_SIZE, is_rect=True)
    return ResizeConfig(transform, batch_size or _DEFAULT_BATCH_SIZE)
