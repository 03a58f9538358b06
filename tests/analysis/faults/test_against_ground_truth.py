"""Fault detection against the ground truth, on real detections with injected faults."""

import tarfile
from dataclasses import replace

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.analysis.faults.attribution import add_pipeline_findings, find_pipeline_faults
from detcurves_mm.evaluation.pipeline import evaluate_records
from detcurves_mm.structures.records import Catalog
from tests.support.cases import CocoCase, make_grid_case, make_random_case
from tests.support.faults import inject_fault

RUN_NAMES = ['yolov5/val_square_640', 'darknet/valid_plainnms_libjpeg']
PROTOCOLS = ['coco', 'voc07', 'voc12', 'fddb', 'max_iou', 'darknet', 'yolov5']
# For each finding kind, the faults that produce it and a substring of each message.
EXPECTED_TEXTS = {
    'box_format': {
        'xyxy': 'format x1, y1, x2, y2. With',
        'cxcywh': 'format center x, center y, w, h.',
        'xywh_read_as_xyxy': '(xywh read as xyxy)',
        'cxcywh_read_as_xyxy': '(cxcywh read as xyxy)',
        'normalized_cxcywh': 'normalized by the image size',
        'normalized_yxyx': 'y1, x1, y2, x2',
    },
    'box_scale': {
        'normalized': 'normalized by the image size',
        'scale_0.5': 'scaled by 0.',
        'scale_1.1': 'scaled by 1.',
        'stretched_416': 'stretched to about 41',
        'stretched_1024x512': 'stretched',
        'keep_ratio_1333x800': 'keep_ratio',
        'scale_and_offset': ', and shifted by +',
        'image_size_swapped': 'swapped',
    },
    'box_offset': {'offset_16': 'shifted by +1', 'offset_large': 'shifted by'},
    'letterbox': {
        'letterbox_640': 'letterbox',
        'letterbox_320': 'letterboxed input of about 3',
        'letterbox_inverted_as_stretch': 'as if it had been stretched',
        'corner_padding_inverted_as_stretch': 'padded at the bottom or right',
    },
    'class_mapping': {
        'labels_plus_1': "shifted by +1 ('bicycle' instead of 'person'",
        'labels_minus_1': 'shifted by -1',
        'one_based_indices_as_next_ids': '1-based class indices',
        'labels_alphabetical': 'alphabetical',
        'labels_shuffled': "instead of 'person'",
        'classes_swapped': "'car' instead of 'person'",
    },
    'score_floor': {'score_threshold_0.25': 'below 0.25', 'score_threshold_0.5': 'below 0.5'},
    'detection_cap': {'limit_10': 'exactly 10 ', 'limit_3': 'exactly 3 ', 'limit_1': 'exactly 1 '},
}
EXPECTED_KINDS = {fault: kind for kind, texts in EXPECTED_TEXTS.items() for fault in texts}


def find_new_findings(ground_truth, detections, protocol=None):
    result = dc.evaluate(ground_truth, detections, protocol)
    checked_result = add_pipeline_findings(result)
    assert checked_result.metrics == result.metrics
    return [finding for finding in checked_result.findings if finding not in result.findings]


def get_kinds(findings):
    return [finding.kind for finding in findings]


@pytest.fixture(scope='module')
def ground_truth(reference_data):
    return dc.read_ground_truth(reference_data / 'yolo/coco_mini/instances.json')


@pytest.fixture(scope='module', params=RUN_NAMES)
def run(request, ground_truth, reference_data):
    return dc.read_detections(reference_data / f'yolo/{request.param}.json.gz', ground_truth)


@pytest.fixture(scope='module')
def fddb_ground_truth(reference_data):
    directory = reference_data / 'faces/fddb'
    return dc.read_ground_truth(directory / 'folds', image_sizes=directory / 'image_sizes.txt')


@pytest.mark.parametrize('fault', EXPECTED_KINDS)
def test_findings_single_injected_fault(fault, ground_truth, run):
    expected_kind = EXPECTED_KINDS[fault]
    findings = find_new_findings(ground_truth, inject_fault(run, fault))
    assert get_kinds(findings) == [expected_kind], findings
    assert EXPECTED_TEXTS[expected_kind][fault] in findings[0].message


@pytest.mark.parametrize('protocol', PROTOCOLS)
def test_findings_two_faults_report_corrected_metric(protocol, ground_truth, run):
    run = inject_fault(run, 'score_threshold_0.02')
    findings = find_new_findings(ground_truth, inject_fault(run, 'xyxy', 'labels_plus_1'), protocol)
    assert get_kinds(findings) == ['box_format', 'class_mapping']
    expected_map = dc.evaluate(ground_truth, run, protocol).metrics['mAP']
    assert f'mAP is {expected_map:.4f}' in findings[0].message


def test_findings_report_primary_metric_other_than_map(ground_truth, run):
    protocol = replace(dc.evaluate(ground_truth, run).protocol, primary_metric='mAP_50')
    result = evaluate_records(ground_truth, inject_fault(run, 'xyxy'), protocol)
    [finding] = find_pipeline_faults(result)
    expected_value = evaluate_records(ground_truth, run, protocol).metrics['mAP_50']
    assert f'mAP_50 is {expected_value:.4f}' in finding.message


def test_findings_implausible_boxes_without_known_transform(ground_truth, run):
    scales = np.random.default_rng(0).uniform(2, 20, ground_truth.catalog.image_count)
    scaled_run = replace(run, boxes=run.boxes * scales[run.image, None])
    [finding] = find_new_findings(ground_truth, scaled_run)
    assert 'outside their image' in finding.message


def test_findings_normalized_boxes_without_image_sizes(ground_truth, run):
    findings = find_new_findings(
        ground_truth.replace_catalog(image_sizes=()),
        inject_fault(run, 'normalized').replace_catalog(image_sizes=()),
    )
    assert findings[0].kind == 'box_scale'


def test_pipeline_check_is_idempotent(ground_truth, run):
    result = dc.evaluate(ground_truth, inject_fault(run, 'score_threshold_0.5'))
    checked_result = add_pipeline_findings(result)
    assert len(checked_result.findings) == 1
    assert add_pipeline_findings(checked_result).findings == checked_result.findings


def test_findings_max_dets_is_not_a_score_threshold(ground_truth, run):
    findings = add_pipeline_findings(dc.evaluate(ground_truth, run, max_dets=1)).findings
    assert get_kinds(findings) == ['detection_cap']


def test_findings_empty_for_correct_yolo_runs(ground_truth, reference_data):
    paths = sorted(reference_data.glob('yolo/*/val*.json.gz'))
    assert len(paths) == 9
    for path in paths:
        run = dc.read_detections(path, ground_truth)
        run_with_mmdet_defaults = inject_fault(run, 'score_threshold_0.05', 'limit_100')
        assert find_new_findings(ground_truth, run) == []
        assert find_new_findings(ground_truth, run_with_mmdet_defaults) == []


@pytest.mark.parametrize('protocol', PROTOCOLS)
def test_findings_empty_under_every_protocol(protocol, ground_truth, run):
    assert find_new_findings(ground_truth, run, protocol) == []


def test_findings_empty_for_correct_fddb_runs(fddb_ground_truth, reference_data):
    paths = sorted(reference_data.glob('faces/fddb/detections/*.txt'))
    assert len(paths) == 5
    assert [find_new_findings(fddb_ground_truth, path) for path in paths] == [[]] * 5


def test_findings_wider_face_only_with_injected_threshold(reference_data, tmp_path):
    with tarfile.open(reference_data / 'faces/wider/retinaface_mnet.tar.gz') as archive:
        archive.extractall(tmp_path, filter='data')
    ground_truth = dc.read_ground_truth(reference_data / 'faces/wider/ground_truth')
    run = dc.read_detections(tmp_path / 'retinaface_mnet', ground_truth)
    assert find_new_findings(ground_truth, run) == []
    findings = find_new_findings(ground_truth, inject_fault(run, 'score_threshold_0.5'))
    assert get_kinds(findings) == ['score_floor']


@pytest.mark.parametrize('fault', ['xyxy', 'cxcywh', 'stretched_416', 'letterbox_320'])
def test_findings_box_fault_against_ellipses(fault, fddb_ground_truth, reference_data):
    run = dc.read_detections(reference_data / 'faces/fddb/detections/mtcnn.txt', fddb_ground_truth)
    findings = find_new_findings(fddb_ground_truth, inject_fault(run, fault))
    assert findings[0].kind == EXPECTED_KINDS[fault]


@pytest.mark.parametrize('seed', range(12))
def test_findings_empty_for_inaccurate_model(seed, ground_truth, run):
    rng = np.random.default_rng(seed)
    box_noise, label_error_rate = rng.choice([0.05, 0.2, 0.5, 2]), rng.choice([0, 0.5, 0.9, 1])
    noise = rng.normal(0, box_noise, run.boxes.shape)
    box_sizes = run.boxes[:, 2:] * np.exp(noise[:, 2:])
    image_sizes = np.array(run.catalog.image_sizes)[run.image]
    centers = (run.boxes[:, :2] + run.boxes[:, 2:] * (0.5 + noise[:, :2])).clip(0, image_sizes)
    incorrect_labels = rng.integers(80, size=len(run)) if seed % 3 else np.full(len(run), seed)
    inaccurate_run = replace(
        run,
        boxes=np.hstack([centers - box_sizes / 2, box_sizes]),
        label=np.where(rng.random(len(run)) < label_error_rate, incorrect_labels, run.label),
        score=run.score if seed % 2 else rng.random(len(run)),
    )
    images = rng.permutation(80)[: rng.choice([5, 20, 80, 80])]
    assert (
        find_new_findings(ground_truth.select_images(images), inaccurate_run.select_images(images))
        == []
    )


@pytest.mark.parametrize('seed', range(6))
def test_findings_empty_for_small_or_empty_datasets(seed, tmp_path):
    case = make_random_case(seed, image_count=3 + 8 * seed) if seed else make_grid_case(50)
    no_annotations = {**case.ground_truth, 'annotations': []}
    oversized_boxes = [{**detection, 'bbox': [0, 0, 1e8, 1e8]} for detection in case.detections]
    for variant in (
        case,
        CocoCase(case.ground_truth, []),
        CocoCase(no_annotations, case.detections),
        CocoCase(case.ground_truth, oversized_boxes),
    ):
        assert find_new_findings(*variant.write(tmp_path)) == []


@pytest.mark.parametrize('seed', range(16))
def test_findings_empty_for_random_detections_among_large_objects(seed):
    rng = np.random.default_rng(seed)
    image_count, class_count = 60, int(rng.choice([1, 2, 3]))
    box_count = image_count * int(rng.choice([3, 20]))
    catalog = Catalog(
        image_ids=tuple(range(image_count)),
        image_files=('',) * image_count,
        class_ids=tuple(range(class_count)),
        class_names=tuple('abc'[:class_count]),
        image_sizes=((500, 500),) * image_count,
    )

    def generate_columns(min_size, max_size):
        sizes = rng.uniform(min_size, max_size, (box_count, 2))
        return dict(
            catalog=catalog,
            image=rng.integers(image_count, size=box_count),
            label=rng.choice(class_count, box_count, p=rng.dirichlet(np.full(class_count, 1.5))),
            boxes=np.hstack([rng.random((box_count, 2)) * (500 - sizes), sizes]),
        )

    ground_truth = dc.GroundTruth(
        **generate_columns(150, 450), area=np.ones(box_count), is_ignored=np.zeros(box_count, bool)
    )
    run = dc.Detections(**generate_columns(50, 200), score=rng.random(box_count))
    if seed % 2 == 1:  # The boxes are correct, and only the labels are random.
        run = replace(run, image=ground_truth.image, boxes=ground_truth.boxes)
    assert find_new_findings(ground_truth, run) == []
