"""Test runs of ported models, compared with the output of darknet and val.py."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.models import YOLOV3Head
from mmengine import ConfigDict

import detcurves_mm as dc
from detcurves_mm.models.yolo.detector import PortedYOLOHead
from detcurves_mm.models.yolo.recipes import get_recipe_test_cfg
from tests.support.conversion import (
    YOLO_FASTEST,
    compute_matched_fraction,
    get_coco_mini_arguments,
    load_expected_values,
    load_metrics,
    port_model,
    run_ported_model,
)

pytestmark = pytest.mark.usefixtures('chdir_tmp_path')

DARKNET_CASES = ['stretch', 'letterbox', 'scalexy', 'plainnms']
YOLOV5_CASES = {
    'rect_640_b1': ['--batch-size', 1],
    'square_640': ['--resize', 'letterbox'],
    'square_416': ['--resize', 'letterbox', '--size', 416],
}
VAL_PY_KEYS = {'precision': 'P', 'recall': 'R', 'mAP_50': 'mAP50', 'mAP': 'mAP50_95'}


@pytest.fixture(scope='module')
def yolo_data(reference_data):
    return reference_data / 'yolo'


def port_yolov5n(yolo_data, output_directory, *flags):
    data_flags = get_coco_mini_arguments(yolo_data)
    return port_model(output_directory, yolo_data / 'yolov5/yolov5n.pt', *data_flags, *flags)


def assert_detections_match(yolo_data, run_directory, reference):
    ground_truth = dc.read_ground_truth(yolo_data / 'coco_mini/instances.json')
    reference_path = yolo_data / reference['detections']
    assert compute_matched_fraction(ground_truth, run_directory, reference_path) >= 0.995
    assert compute_matched_fraction(ground_truth, reference_path, run_directory) >= 0.995
    coco_map = dc.evaluate(ground_truth, run_directory, 'coco').metrics['mAP']
    assert coco_map == pytest.approx(reference['pycocotools']['AP'], abs=5e-4)


def assert_matches_val_py(yolo_data, run_directory, reference):
    assert_detections_match(yolo_data, run_directory, reference)
    metrics = load_metrics(run_directory)
    for key, reference_key in VAL_PY_KEYS.items():
        assert metrics[key] == pytest.approx(reference['val'][reference_key], abs=5e-4)


@pytest.mark.parametrize('case', DARKNET_CASES)
def test_darknet_port_matches_detector_valid(yolo_data, case, tmp_path):
    reference = load_expected_values(yolo_data, f'{YOLO_FASTEST}/{case}_libjpeg')
    model_files = yolo_data / reference['cfg'], yolo_data / reference['weights']
    port_model(tmp_path, *model_files, *get_coco_mini_arguments(yolo_data))
    assert_detections_match(yolo_data, run_ported_model(tmp_path), reference['valid'])


@pytest.mark.parametrize('case', DARKNET_CASES)
def test_darknet_port_matches_detector_map(yolo_data, case, tmp_path):
    annotations = 'labels' if case in DARKNET_CASES[:2] else 'instances.json'
    reference = load_expected_values(yolo_data, f'{YOLO_FASTEST}/{case}_libjpeg')
    model_files = yolo_data / reference['cfg'], yolo_data / reference['weights']
    flags = ['--recipe', 'darknet-map', '--protocol', 'darknet']
    port_model(tmp_path, *model_files, *get_coco_mini_arguments(yolo_data, annotations), *flags)
    metrics = load_metrics(run_ported_model(tmp_path))
    assert metrics['mAP'] == pytest.approx(reference['map']['mAP50'], abs=1e-5)


@pytest.mark.parametrize('case', YOLOV5_CASES)
def test_yolov5_port_matches_val_py(yolo_data, case, tmp_path):
    port_yolov5n(yolo_data, tmp_path, *YOLOV5_CASES[case])
    run_directory = run_ported_model(tmp_path, 'test_evaluator.protocol=yolov5')
    reference = load_expected_values(yolo_data, f'yolov5/yolov5n/{case}')
    assert_matches_val_py(yolo_data, run_directory, reference)


def test_yolov5_port_matches_val_py_on_two_ranks(yolo_data, tmp_path, monkeypatch):
    """The three default rect batches are split unevenly between the ranks."""
    monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
    port_yolov5n(yolo_data, tmp_path, '--protocol', 'yolov5')
    launcher = ['-m', 'torch.distributed.run', '--nproc-per-node=2', '--master-addr=127.0.0.1']
    script = Path(__file__).parents[2] / 'tools/test.py'
    arguments = ['config.py', 'model.pth', '--work-dir', '.', '--launcher', 'pytorch']
    subprocess.run([sys.executable, *launcher, script, *arguments], check=True, timeout=900)
    reference = load_expected_values(yolo_data, 'yolov5/yolov5n/rect_640_b32')
    assert_matches_val_py(yolo_data, tmp_path / 'detcurves/test', reference)


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda:0', marks=pytest.mark.cuda)])
def test_inference_detector_matches_val_py_after_move(yolo_data, tmp_path, device):
    port_model(tmp_path / 'port', yolo_data / 'yolov5/yolov5n.pt')
    directory = (tmp_path / 'port').rename(tmp_path / 'moved')
    model = init_detector(directory / 'config.py', str(directory / 'model.pth'), device=device)
    assert model.dataset_meta['classes'][:2] == ('person', 'bicycle')
    image_path = yolo_data / 'coco_mini/images/000000000139.jpg'
    actual = inference_detector(model, str(image_path)).pred_instances
    ground_truth = dc.read_ground_truth(yolo_data / 'coco_mini/instances.json')
    reference = dc.read_detections(yolo_data / 'yolov5/val_rect_640_b1.json.gz', ground_truth)
    expected = reference.select_images([ground_truth.catalog.image_ids.index(139)])
    assert actual.labels[:50].tolist() == expected.label[:50].tolist()
    assert actual.scores.tolist() == pytest.approx(expected.score, abs=2e-5)
    assert actual.bboxes[:50, :2].cpu().numpy() == pytest.approx(expected.boxes[:50, :2], abs=0.01)


def test_ported_head_matches_mmdet_yolov3_head(yolo_data, tmp_path):
    model_files = yolo_data / f'{YOLO_FASTEST}.cfg', yolo_data / f'{YOLO_FASTEST}.weights'
    port_model(tmp_path, *model_files, '--recipe', 'mmdet')
    model = init_detector(tmp_path / 'config.py', str(tmp_path / 'model.pth'), device='cpu')
    spec, recorded_outputs = model.backbone.loaded_network.description, []
    model.backbone.register_forward_hook(lambda _, __, outputs: recorded_outputs.append(outputs))
    masks = [level.mask for level in spec.levels]
    base_sizes = [[spec.anchors[index] for index in mask] for mask in masks]
    generator = dict(type='YOLOAnchorGenerator', base_sizes=base_sizes, strides=[32, 16])
    reference_head = YOLOV3Head(80, [1, 1], [1, 1], generator, featmap_strides=[32, 16])
    ported_head = PortedYOLOHead(spec.anchors, masks, 1, 'exp')
    recipe_cfg = ConfigDict(get_recipe_test_cfg('mmdet', spec))
    strict_cfg = ConfigDict(
        recipe_cfg, nms_pre=150, min_bbox_size=20, conf_thr=0.02, max_per_img=30
    )
    strict_cfg.nms = dict(type='nms', iou_threshold=0.3, class_agnostic=True)
    for path in sorted((yolo_data / 'coco_mini/images').iterdir())[:20]:
        sample = inference_detector(model, str(path))
        logits, metas = [level.contiguous() for level in recorded_outputs.pop()], [sample.metainfo]
        [strict_instances] = ported_head.predict_by_feat(logits, metas, strict_cfg, rescale=True)
        for actual, test_cfg in (sample.pred_instances, recipe_cfg), (strict_instances, strict_cfg):
            [expected] = reference_head.predict_by_feat(logits, metas, test_cfg, rescale=True)
            assert actual.labels.tolist() == expected.labels.tolist()
            torch.testing.assert_close(actual.scores, expected.scores, atol=1e-6, rtol=0)
            torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=1e-3, rtol=0)
