"""Tests of `Evaluator`, which takes batches of tensors, arrays or lists."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import torch

import detcurves_mm as dc
from detcurves_mm.evaluation import streaming
from detcurves_mm.utils import arrays
from tests.support.cases import (
    assert_same_result,
    get_finding_kinds,
    make_random_case,
    run_evaluator,
)

BOX = [10.0, 10, 60, 60]


def evaluate_single_image(boxes, scores, gt_boxes, labels=None, **options):
    evaluator = dc.Evaluator(**options)
    evaluator.update(
        [{'boxes': boxes, 'scores': scores, 'labels': labels or [0] * len(scores)}],
        [{'boxes': gt_boxes, 'labels': [0] * len(gt_boxes)}],
    )
    return evaluator.compute()


@pytest.mark.parametrize('convert', [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize('batch_size', [1, 7, 300])
def test_evaluator_equals_file_evaluation(batch_size, convert, tmp_path):
    image_count = streaming.IMAGES_PER_CHUNK + 14  # Spans two chunks.
    case = make_random_case(0, image_count=image_count, max_detections=4, max_gt_boxes=3)
    result = run_evaluator(case, batch_size, convert=convert)
    assert result.to_dict() == case.evaluate(tmp_path).to_dict()


@pytest.mark.parametrize('protocol', ['coco', 'voc12'])
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_half_precision_areas_do_not_overflow(dtype, protocol):
    gt_boxes = torch.tensor([[0, 0, 304, 304], [512, 512, 1536, 1536]], dtype=dtype)
    boxes = torch.tensor([[0, 0, 304, 288], [512, 512, 1536, 1504]], dtype=dtype)
    scores = torch.tensor([0.5, 0.75], dtype=dtype)
    result = evaluate_single_image(boxes, scores, gt_boxes, protocol=protocol)
    float32_result = evaluate_single_image(
        boxes.float(), scores.float(), gt_boxes.float(), protocol=protocol
    )
    assert result.metrics == float32_result.metrics
    assert result.counts['tp'] == 2


@pytest.mark.parametrize('protocol', ['coco', 'voc12'])
@pytest.mark.parametrize('non_finite_value', [np.nan, np.inf, -np.inf])
def test_non_finite_detections_are_false_positives(non_finite_value, protocol):
    boxes, scores = [[10, 10, non_finite_value, 60], BOX, BOX], [0.9, non_finite_value, 0.5]
    result = evaluate_single_image(boxes, scores, [BOX], protocol=protocol)
    assert (result.counts['tp'], result.counts['fp'], result.metrics['mAP']) == (1, 2, 0.5)
    assert get_finding_kinds(result) == ['non_finite']
    assert 'NaN,' not in result.to_json()


def test_update_copies_and_detaches_tensors():
    boxes = torch.tensor([BOX], requires_grad=True)
    evaluator = dc.Evaluator()
    evaluator.update([dict(boxes=boxes, scores=[1], labels=[7])], [dict(boxes=[BOX], labels=[7])])
    boxes.data.zero_()
    assert evaluator.compute().per_class['7']['mAP'] == 1
    evaluator.reset()
    assert evaluator.compute().counts['images'] == 0


@pytest.mark.parametrize('protocol', ['coco', 'voc07', 'fddb', 'max_iou', 'darknet', 'yolov5'])
def test_result_is_independent_of_batching_and_intermediate_computes(protocol, monkeypatch):
    case, rng = make_random_case(5, image_count=40), np.random.default_rng(5)
    expected = run_evaluator(case, 40, protocol)
    monkeypatch.setattr(streaming, 'IMAGES_PER_CHUNK', 3)
    monkeypatch.setattr(arrays, 'ROWS_PER_CHUNK', 50)
    predictions, targets = zip(*map(case.make_tensors, case.sorted_image_ids), strict=True)
    evaluator, snapshots = dc.Evaluator(protocol, case.class_names), []
    for start, end in pairwise([0, *sorted(rng.integers(41, size=12)), 40]):
        evaluator.update(predictions[start:end], targets[start:end])
        result = evaluator.compute()
        snapshots.append((result, result.detections.boxes.copy()))
    assert_same_result(result, expected)
    for earlier_result, original_boxes in snapshots:
        assert np.array_equal(earlier_result.detections.boxes, original_boxes)


def test_mixed_dtypes_keep_full_precision():
    def make_image(dtype, box, label):
        labels = torch.tensor([label])
        return dict(boxes=torch.tensor([box], dtype=dtype), scores=[0.5], labels=labels)

    images = [
        make_image(torch.float16, BOX, -3),
        make_image(torch.int64, [1, 1, 4099, 4099], 2**40),
    ]
    evaluator = dc.Evaluator()
    for batch in images[:1], images:
        evaluator.update(batch, batch)
        result = evaluator.compute()
    assert result.detections.boxes[2].tolist() == [1, 1, 4098, 4098]
    assert list(result.per_class) == ['-3', str(2**40)]


def test_memory_usage_is_bounded_per_detection():
    rng, image_count, detections_per_image = np.random.default_rng(0), 1000, 500
    prediction = dict(
        boxes=rng.random((detections_per_image, 4)),
        scores=rng.random(detections_per_image),
        labels=[0] * detections_per_image,
    )
    evaluate_single_image([BOX], [1], [BOX])  # Compile the kernels before tracing allocations.
    tracemalloc.start()
    evaluator = dc.Evaluator()
    evaluator.update([prediction] * image_count, [dict(boxes=[BOX], labels=[0])] * image_count)
    tracemalloc.reset_peak()
    buffered_bytes, _ = tracemalloc.get_traced_memory()
    evaluator.compute()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    detection_count = image_count * detections_per_image
    # Up to a third of the buffer is unused capacity.
    assert buffered_bytes < 1.5 * 45 * detection_count
    # `compute` allocates less than one more copy of the records.
    assert peak_bytes - buffered_bytes < 48 * detection_count


def test_unknown_labels_are_dropped_with_finding():
    result = evaluate_single_image([BOX, BOX], [0.5, 0.9], [BOX], labels=[0, 5], class_names=['a'])
    assert (result.metrics['mAP'], get_finding_kinds(result)) == (1, ['unknown_classes'])


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (([[1, 2, 3, 4, 5]], [1], [BOX]), r'boxes must have the shape .*, got \(1, 5\)'),
        (([BOX], [1, 1], [BOX], [0]), r'scores must have the shape .*, got \(2,\)'),
        (([BOX], [1], [BOX], [0.5]), 'must be integers'),
        (([BOX], [1], [[0, 0, np.nan, 1]]), 'ground truth of image 0 contains NaN'),
    ],
)
def test_evaluator_rejects_invalid_columns(arguments, message):
    with pytest.raises(dc.InputError, match=message):
        evaluate_single_image(*arguments)
