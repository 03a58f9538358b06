"""Compares the fallback operators with the compiled ones. Collected only with compiled mmcv."""

import pytest
import torch
from mmcv import ops

from tests.compat.test_mmcv_ops import use_fallback_ops


def make_random_boxes(count):
    top_left = torch.rand(count, 2) * 60 - 5
    return torch.cat([top_left, top_left + torch.rand(count, 2) * 30], dim=1)


def assert_fallback_matches_compiled(compute_outputs, monkeypatch, **tolerances):
    expected = compute_outputs()
    use_fallback_ops(monkeypatch)
    torch.testing.assert_close(compute_outputs(), expected, **tolerances)


@pytest.mark.parametrize('offset', [0, 1])
@pytest.mark.parametrize('seed', range(4))
def test_nms_matches_compiled(seed, offset, monkeypatch):
    torch.manual_seed(seed)
    boxes, scores = make_random_boxes(500), torch.rand(500)
    assert_fallback_matches_compiled(
        lambda: ops.nms(boxes, scores, 0.4, offset, 0.1, 200), monkeypatch, atol=0, rtol=0
    )


@pytest.mark.parametrize('aligned', [True, False])
@pytest.mark.parametrize('sampling_ratio', [0, 2])
def test_roi_align_output_and_gradient_match_compiled(sampling_ratio, aligned, monkeypatch):
    torch.manual_seed(0)
    features = torch.randn(2, 3, 32, 32, requires_grad=True)
    rois = torch.cat([torch.randint(2, (20, 1)), make_random_boxes(20)], dim=1)

    def compute_outputs():
        pooled = ops.roi_align(features, rois, (5, 7), 0.5, sampling_ratio, 'avg', aligned)
        return pooled, torch.autograd.grad(pooled.square().sum(), features)

    assert_fallback_matches_compiled(compute_outputs, monkeypatch)


@pytest.mark.cuda
def test_focal_loss_output_and_gradient_match_compiled(monkeypatch):
    torch.manual_seed(0)
    logits = torch.randn(30, 4, device='cuda', requires_grad=True)
    target = torch.randint(5, (30,), device='cuda')

    def compute_outputs():
        loss = ops.sigmoid_focal_loss(logits, target, 2.0, 0.25, None, 'mean')
        return loss, torch.autograd.grad(loss, logits)

    assert_fallback_matches_compiled(compute_outputs, monkeypatch)
