"""Chunked matching with the IoUs on the predictions' device, in `Evaluator` and in the metric."""

import logging
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import detcurves_mm as dc
from detcurves_mm.engine import metric as metric_module
from detcurves_mm.evaluation import streaming
from detcurves_mm.evaluation.pipeline import PreparedGroundTruth
from detcurves_mm.ops import torch_backend
from tests.support.cases import CocoCase, assert_same_result, make_random_case, run_evaluator
from tests.support.devices import DEVICES, enable_torch_path
from tests.support.runners import run_metric

PROTOCOLS = ['coco', 'voc07', 'max_iou', 'darknet', 'yolov5', 'fddb']
CHUNK_SIZE = 8


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(streaming, 'IMAGES_PER_CHUNK', CHUNK_SIZE)


def forbid_host_iou(monkeypatch):
    def fail(*_):
        raise AssertionError('the IoUs were computed on the host')

    monkeypatch.setattr(PreparedGroundTruth, 'match_on_host', fail)


def make_metric(case, directory, protocol='coco'):
    return dc.DetCurvesMetric(protocol, case.write(directory)[0])


class TransferCounter(TorchFunctionMode):
    """Counts the calls that copy to the host, or that wait for a value on the device."""

    SYNCHRONIZING = ('cpu', 'item', 'tolist', 'nonzero', '__bool__', '__int__', '__float__')

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        indices = args[1] if name == '__getitem__' and isinstance(args[1], tuple) else args[1:2]
        has_mask = name == '__getitem__' and any(
            getattr(index, 'dtype', None) == torch.bool for index in indices
        )
        has_unknown_size = name == 'repeat_interleave' and kwargs.get('output_size') is None
        if name in self.SYNCHRONIZING or has_mask or has_unknown_size:
            self.counts[name] += 1
        return function(*args, **kwargs)


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('protocol', PROTOCOLS)
@pytest.mark.parametrize('seed', range(3))
def test_torch_path_equals_host_path(seed, protocol, device, tmp_path, monkeypatch):
    full = make_random_case(seed, image_count=30, max_gt_boxes=20)
    for index, detection in enumerate(full.detections):  # scores of both signs, with 0 and -0
        detection['score'] = (detection['score'] - 0.5) * (-1) ** index
    cases = [CocoCase(full.ground_truth, full.detections[:count]) for count in (None, 1, 0)]
    expected_results = [case.evaluate(tmp_path, protocol=protocol, input_size=0) for case in cases]
    evaluator_results = [run_evaluator(case, protocol=protocol) for case in cases]
    enable_torch_path(monkeypatch, device)
    forbid_host_iou(monkeypatch)
    monkeypatch.setattr(torch_backend, 'PAIRS_PER_CHUNK', 100)
    for case, expected, evaluator_result in zip(
        cases, expected_results, evaluator_results, strict=True
    ):
        actual = run_evaluator(case, protocol=protocol, device=device)
        assert actual.iou_device == actual.to_dict()['iou_device'] == device
        assert_same_result(actual, evaluator_result)
        metric, samples = make_metric(case, tmp_path, protocol), case.make_samples(device=device)
        with torch.device('meta'):  # no tensor may be created on the default device
            run_metric(metric, samples, case.class_names)
        assert metric.result.iou_device == device
        assert metric.result.metrics == expected.metrics
        assert metric.result.per_class == expected.per_class


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize('protocol', PROTOCOLS)
def test_torch_path_supports_float_dtypes(protocol, dtype, device, monkeypatch):
    monkeypatch.setattr(streaming, 'IMAGES_PER_CHUNK', 32)
    case = make_random_case(0, image_count=70, max_detections=20)
    expected = run_evaluator(case, protocol=protocol, dtype=dtype)
    enable_torch_path(monkeypatch, device)
    forbid_host_iou(monkeypatch)
    actual = run_evaluator(case, protocol=protocol, dtype=dtype, device=device)
    assert_same_result(actual, expected)


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('class_names', [None, ['a', 'b']])
@pytest.mark.parametrize('label_scale', [1, -7, 2**40])
def test_torch_path_handles_non_finite_values_and_any_labels(
    label_scale, class_names, device, monkeypatch
):
    case = make_random_case(1, image_count=20)
    images = [case.make_tensors(image['id']) for image in case.ground_truth['images']]
    for index, (prediction, target) in enumerate(images):
        prediction['boxes'][index % 3 :: 5, index % 4] = [np.nan, np.inf][index % 2]
        prediction['scores'][4::7] = np.nan
        prediction['labels'] *= label_scale
        target['labels'] = target['labels'] % 2 if class_names else target['labels'] * label_scale

    def evaluate_on(target_device):
        evaluator = dc.Evaluator(class_names=class_names)
        for prediction, target in images:
            moved = {key: column.to(target_device) for key, column in prediction.items()}
            evaluator.update([moved], [target])
        return evaluator.compute()

    expected = evaluate_on('cpu')
    enable_torch_path(monkeypatch, device)
    forbid_host_iou(monkeypatch)
    assert 'non_finite' in [finding.kind for finding in expected.findings]
    assert_same_result(evaluate_on(device), expected)


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('chunk_size', [8, 64])
def test_transfers_are_constant_per_chunk(chunk_size, device, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, 'IMAGES_PER_CHUNK', chunk_size)
    enable_torch_path(monkeypatch, device)
    case = make_random_case(0, image_count=3 * chunk_size)
    metric, samples = make_metric(case, tmp_path), case.make_samples(device=device)
    run_metric(metric, samples, case.class_names)  # uploads the ground truth
    upload, uploads = torch_backend.upload, []

    def record_upload(array, target_device):
        uploads.append((array.dtype, array.ndim))
        return upload(array, target_device)

    monkeypatch.setattr(torch_backend, 'upload', record_upload)
    for index, sample in enumerate(samples, 1):
        with TransferCounter() as counter:
            metric.process(None, [sample])
        # Boxes, labels, scores, the pair count and the pairs, whose selection also synchronizes.
        assert counter.counts == ({} if index % chunk_size else {'cpu': 5, '__getitem__': 1})
    with TransferCounter() as counter:
        metric.evaluate(len(samples))
    assert not counter.counts
    # Only each detection's image and order are uploaded: no prediction, and no ground truth again.
    assert uploads == [(np.int32, 1)] * 2 * 3


@pytest.mark.cuda
def test_process_does_not_synchronize_within_chunk(tmp_path):
    case = make_random_case(0, image_count=CHUNK_SIZE - 1)
    metric, samples = make_metric(case, tmp_path), case.make_samples(device='cuda')
    metric.dataset_meta = {'classes': case.class_names}
    evaluator = dc.Evaluator()
    prediction, target = case.make_tensors(samples[0]['img_id'], device='cuda')
    torch.cuda.set_sync_debug_mode('error')
    try:
        metric.process(None, samples)
        evaluator.update([prediction] * 3, [target] * 3)
    finally:
        torch.cuda.set_sync_debug_mode('default')
    metric.evaluate(len(samples))
    assert metric.result.iou_device == evaluator.compute().iou_device == 'cuda'


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('failing_call', [1, 2, 5])
@pytest.mark.parametrize(
    ('module', 'name'),
    [(torch_backend, 'upload'), (torch_backend, 'download'), (torch, 'cat'), (torch, 'stack')],
)
def test_out_of_memory_falls_back_to_host(module, name, failing_call, device, monkeypatch, caplog):
    case = make_random_case(0, image_count=30)
    expected = run_evaluator(case)
    enable_torch_path(monkeypatch, device)
    monkeypatch.setattr(torch_backend, 'PAIRS_PER_CHUNK', 20)  # so a chunk fails halfway
    function, calls = getattr(module, name), []

    def fail_once(*arguments, **options):
        calls.append(name)
        if len(calls) == failing_call:
            raise torch.cuda.OutOfMemoryError
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, fail_once)
    with caplog.at_level(logging.WARNING, 'detcurves_mm'):
        actual = run_evaluator(case, device=device)
    assert len(calls) > failing_call
    assert_same_result(actual, expected)
    assert ['out of memory' in message for message in caplog.messages] == [True]
    if module is torch_backend:
        assert actual.iou_device == {'cpu': 'cpu', 'cuda': 'cpu+cuda'}[device]


@pytest.mark.cuda
def test_metric_logs_real_out_of_memory(tmp_path, monkeypatch):
    case, messages = make_random_case(0, image_count=30), []
    metric, samples = make_metric(case, tmp_path), case.make_samples(device='cuda')
    monkeypatch.setattr(metric_module, 'log_message', lambda text, **_: messages.append(text))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    blocks = []
    try:
        with pytest.raises(torch.cuda.OutOfMemoryError):  # fills the allocator's cached blocks
            blocks.extend(torch.empty(1, device='cuda') for _ in range(10**6))
        run_metric(metric, samples, case.class_names)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert metric.result.metrics == case.evaluate(tmp_path).metrics
    assert metric.result.iou_device == 'cpu'
    assert sum('out of memory' in message for message in messages) == 1


@pytest.mark.parametrize('device', DEVICES)
def test_results_pickle_without_device_or_base_tensor(device, tmp_path, monkeypatch):
    enable_torch_path(monkeypatch, device)
    case = make_random_case(0, image_count=1)
    metric, [sample] = make_metric(case, tmp_path), case.make_samples(device=device)
    boxes = torch.ones(10_000, 4, device=device)[:1]
    sample['pred_instances'] = dict(bboxes=boxes, labels=[0], scores=[1])
    metric.dataset_meta = {'classes': case.class_names}
    metric.process(None, [sample])
    pickled = pickle.dumps(metric.results)
    assert len(pickled) < 3000
    assert b'torch' not in pickled
    metric.compute_metrics(pickle.loads(pickled))
    assert metric.result.detections.boxes.tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize('seed', range(4))
def test_metric_is_independent_of_sample_order_across_epochs(seed, tmp_path):
    case, rng = make_random_case(seed, image_count=30), np.random.default_rng(seed)
    metric, samples = make_metric(case, tmp_path, 'yolov5'), case.make_samples()
    for size in (100, 90), (400, 400), (400, 400):  # the size changes the clipped ground truth
        order = rng.permutation(len(samples)) if seed % 2 else range(len(samples))
        epoch_samples = [{**samples[index], 'ori_shape': size} for index in order]
        run_metric(metric, epoch_samples, case.class_names)
        expected = dc.evaluate(*metric.result.inputs, 'yolov5', input_size=0)
        assert metric.result.per_class == expected.per_class


class TensorWithoutFloat64(torch.Tensor):
    """Imitates an MPS tensor: it has no float64, and only `cpu()` gives its values."""

    transfer_count = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        assert name not in ('numpy', '__array__', 'tolist', 'item', '__bool__', '__iter__')
        result = super().__torch_function__(function, types, args, kwargs)
        if name == 'cpu':
            cls.transfer_count += 1
            return result.as_subclass(torch.Tensor)
        assert not isinstance(result, cls) or result.dtype != torch.float64
        return result


def test_device_without_float64_is_read_once_per_chunk(monkeypatch):
    monkeypatch.setattr(streaming, 'IMAGES_PER_CHUNK', 256)
    case = make_random_case(0, image_count=300, max_detections=4, max_gt_boxes=3)
    actual = run_evaluator(case, 1, convert=lambda column: column.as_subclass(TensorWithoutFloat64))
    assert_same_result(actual, run_evaluator(case))
    assert 0 < TensorWithoutFloat64.transfer_count < 30
