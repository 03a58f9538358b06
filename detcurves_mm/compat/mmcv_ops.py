"""A torchvision-based fallback for `mmcv._ext`, which mmdet imports and mmcv-lite does not ship.

The operators have the signatures of mmcv's compiled ones, which write to an output tensor. They
import torchvision when called: the import takes a second, and the metric does not need it.
"""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

_EXTENSION_NAME = 'mmcv._ext'
_AVERAGE_POOL_MODE = 1


def install_fallback_ops() -> None:
    """Register the fallback module as `mmcv._ext` if mmcv is installed without that extension."""
    if find_spec('mmcv') is None or find_spec(_EXTENSION_NAME) is not None:
        return
    module = _OpsFallbackModule(_EXTENSION_NAME)
    # Without a loader, `mmcv_full_available` still returns False.
    module.__spec__ = ModuleSpec(_EXTENSION_NAME, loader=None)
    sys.modules[_EXTENSION_NAME] = module


class _OpsFallbackModule(ModuleType):
    """Provides NMS, RoIAlign and the focal loss. Any other operator raises when it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__'):
            raise AttributeError(name)
        return partial(_raise_unsupported, name)

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        """Return the indices of the (N, 4) xyxy `boxes` that NMS keeps, by descending score."""
        from torchvision.ops import nms

        boxes = boxes.float() if boxes.element_size() < 4 else boxes
        if offset:
            boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
        return nms(boxes, scores.to(boxes.dtype), iou_threshold)

    @staticmethod
    def roi_align_forward(
        features: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, **options: Any
    ) -> None:
        output.copy_(_compute_roi_align(features, rois, **options))

    @staticmethod
    def roi_align_backward(
        grad_output: Tensor,
        rois: Tensor,
        _argmax_y: Tensor,
        _argmax_x: Tensor,
        grad_input: Tensor,
        **options: Any,
    ) -> None:
        # The operator is linear in the features, so its gradient can be computed at zero.
        with torch.enable_grad():
            features = torch.zeros_like(grad_input, requires_grad=True)
            pooled = _compute_roi_align(features, rois.detach(), **options)
        grad_input.copy_(torch.autograd.grad(pooled, features, grad_output.to(pooled.dtype))[0])

    @staticmethod
    def sigmoid_focal_loss_forward(
        logits: Tensor, target: Tensor, weight: Tensor, output: Tensor, **options: float
    ) -> None:
        output.copy_(_compute_focal_loss(logits, target, weight, **options))

    @staticmethod
    def sigmoid_focal_loss_backward(
        logits: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, **options: float
    ) -> None:
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            total_loss = _compute_focal_loss(logits, target, weight, **options).sum()
        grad_input.copy_(torch.autograd.grad(total_loss, logits)[0])


def _compute_roi_align(
    features: Tensor,
    rois: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    """Pool (B, C, H, W) `features` over (R, 5) `rois`, which are an image index and an xyxy box."""
    from torchvision.ops import roi_align

    if pool_mode != _AVERAGE_POOL_MODE:
        _raise_unsupported("roi_align with pool_mode='max'")
    size = aligned_height, aligned_width
    return roi_align(
        features, rois.to(features.dtype), size, spatial_scale, sampling_ratio, aligned
    )


def _compute_focal_loss(
    logits: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    """Compute the (N, C) losses of (N, C) `logits`. In the (N,) `target`, C is the background."""
    from torchvision.ops import sigmoid_focal_loss

    is_target = target[:, None] == torch.arange(logits.shape[1], device=logits.device)
    loss = sigmoid_focal_loss(logits, is_target.to(logits.dtype), alpha, gamma)
    return loss * weight[target, None] if weight.numel() else loss


def _raise_unsupported(operator_name: str, /, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f'the mmcv operator {operator_name} is not in mmcv-lite and has no torchvision equivalent. '
        'To use this model, install compiled mmcv instead of mmcv-lite.'
    )
