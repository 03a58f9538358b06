"""Tests post-processing and the validation of `test_cfg`."""

import math

import pytest
import torch

import detcurves_mm as dc
from detcurves_mm.models.yolo.graph import OutputLevel
from detcurves_mm.models.yolo.postprocess import (
    Decoder,
    ImageGeometry,
    PostprocessConfig,
    postprocess,
)
from detcurves_mm.models.yolo.resize import ResizeGeometry

INPUT_SHAPE = 64, 96
DECODER = Decoder(
    ((20.0, 30.0), (50.0, 40.0)), (OutputLevel((0, 1), 1.1, 'exp'), OutputLevel((1,), 2, 'yolov5'))
)
GEOMETRIES = [
    ImageGeometry((90 + index, 70), ResizeGeometry((0.9, 0.8), (index, 2), clip_mode))
    for index, clip_mode in enumerate(['none', 'one_sided', 'two_sided'])
]


def make_random_outputs(seed, device='cpu'):
    generator = torch.Generator().manual_seed(seed)
    shapes = (3, 16, 4, 6), (3, 8, 8, 12)
    return [(2 * torch.randn(shape, generator=generator) - 1).to(device) for shape in shapes]


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)])
@pytest.mark.parametrize('nms_type', ['nms', 'iou', 'greedynms', 'diounms', 'yolov5'])
def test_postprocess_is_independent_of_batch_and_device(nms_type, device):
    test_cfg = dict(score_thr=0.1, nms_pre=120, max_candidates=90, min_bbox_size=4, max_per_img=40)
    config = PostprocessConfig.from_test_cfg(
        dict(test_cfg, nms=dict(type=nms_type, iou_threshold=0.3))
    )
    outputs = make_random_outputs(1, device)
    for index, actual in enumerate(postprocess(outputs, INPUT_SHAPE, GEOMETRIES, DECODER, config)):
        image_outputs = [output[index : index + 1].cpu() for output in outputs]
        [expected] = postprocess(image_outputs, INPUT_SHAPE, [GEOMETRIES[index]], DECODER, config)
        assert 30 < len(expected.scores) <= 40
        torch.testing.assert_close(actual, expected, check_device=False, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(('logit', 'expected_count'), [(-30, 0), (math.nan, 0), (200, 5)])
def test_postprocess_handles_extreme_logits(logit, expected_count):
    outputs = [output.fill_(logit) for output in make_random_outputs(0)]
    config = PostprocessConfig.from_test_cfg(
        dict(score_floor=0.001, nms=dict(iou_threshold=0.5), max_per_img=5)
    )
    predictions = postprocess(outputs, INPUT_SHAPE, GEOMETRIES, DECODER, config)
    assert [image.bboxes.shape for image in predictions] == [(expected_count, 4)] * 3
    predictions[0].scores.zero_()  # would raise for an inference-mode tensor


@pytest.mark.parametrize(
    ('nms', 'expected'),
    [(dict(iou_threshold=0.6, iou_thr=0.4), 0.4), (dict(iou_thr=0.4, iou_threshold=0.6), 0.6)],
)
def test_config_uses_last_iou_threshold_alias(nms, expected):
    assert PostprocessConfig.from_test_cfg(dict(nms=nms)).nms.iou_threshold == expected


def test_config_uses_defaults_for_negative_and_none_values():
    test_cfg = dict(conf_thr=-1, nms_pre=-5, max_per_img=None)
    assert PostprocessConfig.from_test_cfg(test_cfg) == PostprocessConfig()


@pytest.mark.parametrize(
    ('test_cfg', 'message'),
    [
        (dict(score_threshold=0.1), "no option 'score_threshold'"),
        (dict(nms_pre=0.5), 'nms_pre must be of type int'),
        (dict(nms=dict(type='soft_nms', iou_threshold=0.5)), "must be one of .* got 'soft_nms'"),
        (dict(nms=dict(type='nms')), 'iou_threshold is required'),
        (dict(nms=dict(iou_threshold=45)), r'must be in \[0, 1\], got 45'),
    ],
)
def test_config_rejects_invalid_options(test_cfg, message):
    with pytest.raises(dc.InputError, match=message):
        PostprocessConfig.from_test_cfg(test_cfg)
