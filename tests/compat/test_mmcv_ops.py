"""Tests the fallback operators through mmcv's Python wrappers."""

import importlib

import pytest
import torch
from mmcv import ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

from detcurves_mm.compat.mmcv_ops import _OpsFallbackModule


def use_fallback_ops(monkeypatch):
    for name in 'nms', 'roi_align', 'focal_loss':
        module = importlib.import_module(f'mmcv.ops.{name}')
        monkeypatch.setattr(module, 'ext_module', _OpsFallbackModule('mmcv._ext'))


@pytest.fixture(autouse=True)
def fallback_ops(monkeypatch):
    use_fallback_ops(monkeypatch)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
def test_nms_with_and_without_offset(dtype):
    boxes = torch.tensor(
        [[0, 0, 1, 1], [0, 0, 1, 3], [0, 0, 400, 400], [0, 0, 400, 390]], dtype=dtype
    )
    scores = torch.tensor([0.6, 0.7, 0.8, 0.9], dtype=dtype)
    assert ops.nms(boxes, scores, 0.4)[1].tolist() == [3, 1, 0]
    assert ops.nms(boxes, scores, 0.4, offset=1)[1].tolist() == [3, 1]


def test_roi_align_output_and_gradient():
    x_coordinates = (
        torch.arange(8.0, dtype=torch.float64).expand(1, 1, 8, 8).clone().requires_grad_()
    )
    rois = torch.tensor([[0, 1.5, 1.5, 5.5, 5.5]], dtype=torch.float64)
    assert ops.roi_align(x_coordinates, rois, (1, 2)).flatten().tolist() == [2, 4]
    assert torch.autograd.gradcheck(
        lambda features: ops.roi_align(features, rois, 2), x_coordinates
    )


def test_focal_loss_matches_mmdet_python_implementation():
    # The compiled operator has no CPU kernel, so mmdet uses `py_sigmoid_focal_loss` on a CPU.
    torch.manual_seed(0)
    logits, target = torch.randn(30, 4, requires_grad=True), torch.randint(5, (30,))
    one_hot = torch.nn.functional.one_hot(target, 5)[:, :4]
    expected = py_sigmoid_focal_loss(logits, one_hot, None, 1.5, 0.3, 'none')
    loss = ops.sigmoid_focal_loss(logits, target, 1.5, 0.3, None, 'none')
    torch.testing.assert_close(loss, expected)
    gradient = torch.autograd.grad(loss.square().sum(), logits)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.square().sum(), logits))


def test_unsupported_operator_raises_with_its_name():
    with pytest.raises(NotImplementedError, match=r'softnms .* compiled mmcv'):
        ops.soft_nms(torch.ones(1, 4), torch.ones(1))
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        ops.roi_align(torch.ones(1, 1, 4, 4), torch.ones(1, 5), 2, 1.0, 0, 'max')
