"""Fault detection against another run, on real detections with injected faults."""

from functools import cache

import pytest

import detcurves_mm as dc
from detcurves_mm.analysis.faults.attribution import find_difference_causes
from tests.support.faults import add_float_noise, inject_fault, round_detections

RUN_PATHS = {
    'darknet': 'yolo/darknet/valid_stretch_libjpeg.json.gz',
    'darknet_other_decoder': 'yolo/darknet/valid_stretch.json.gz',
    'darknet_plain_nms': 'yolo/darknet/valid_plainnms_libjpeg.json.gz',
    'yolov5': 'yolo/yolov5/val_rect_640_b32.json.gz',
    'yolov5_other_padding': 'yolo/yolov5/val_rect_640_b1.json.gz',
    's3fd': 'faces/fddb/detections/s3fd.txt',
    'retinaface': 'faces/fddb/detections/retinaface.txt',
    'mtcnn': 'faces/fddb/detections/mtcnn.txt',
}
IMAGE_COUNTS = {'darknet': 16, 'yolov5': 30, 's3fd': 60}
# The second fault of each kind is also injected into the other models' runs.
FAULTS_BY_KIND = {
    'score_floor': ['score_quantile_0.1', 'score_quantile_0.7', 'score_quantile_0.97'],
    'detection_cap': ['limit_200', 'limit_20', 'limit_1', 'limit_5_per_class'],
    'nms': [
        'nms_0.55',
        'nms_0.45',
        'nms_0.2',
        'nms_class_agnostic',
        'top_class_per_box',
        'duplicates',
    ],
    'class_mapping': [
        'indices_as_ids',
        'one_based_indices_as_ids',
        'category_ids_plus_1',
        'classes_swapped',
        'classes_merged',
        'class_missing',
    ],
    'box_offset': ['offset_1', 'offset_clipped', 'offset_y_40', 'size_plus_1', 'offset_relative'],
    'box_scale': [
        'scale_1.01',
        'scale_1.1_clipped',
        'scale_anisotropic',
        'scale_2_clipped',
        'stretched_416',
        'min_length_800',
        'size_times_1.2',
    ],
    'box_format': ['xyxy', 'cxcywh', 'yxhw', 'xywh_read_as_xyxy', 'normalized'],
    'letterbox': [
        'padding_not_removed',
        'tenth_of_padding_not_removed',
        'absent_padding_removed',
        'letterbox_416',
        'letterbox_inverted_as_stretch',
        'stretch_inverted_as_letterbox',
        'corner_padding_inverted_as_stretch',
        'rectangular_padding_not_removed',
    ],
    'score_scale': [
        'score_squared',
        'score_sqrt',
        'score_times_0.95',
        'score_percentage',
        'score_sigmoid_twice',
    ],
    'missing_images': ['one_image_missing', 'tenth_of_images_missing', 'half_of_images_missing'],
}
EXPECTED_KINDS = {name: kind for kind, names in FAULTS_BY_KIND.items() for name in names}
TYPICAL_FAULTS = {kind: names[1] for kind, names in FAULTS_BY_KIND.items()}


@pytest.fixture(scope='module')
def load_run(reference_data):
    """Return a function that loads the ground truth and a run, on their first images."""

    @cache
    def read_files(name):
        if RUN_PATHS[name].startswith('yolo'):
            ground_truth = dc.read_ground_truth(reference_data / 'yolo/coco_mini/instances.json')
        else:
            directory = reference_data / 'faces/fddb'
            ground_truth = dc.read_ground_truth(
                directory / 'ellipseList.txt', image_sizes=directory / 'image_sizes.txt'
            )
        return ground_truth, dc.read_detections(reference_data / RUN_PATHS[name], ground_truth)

    def load_images(name, image_count=80):
        return [records.select_images(range(image_count)) for records in read_files(name)]

    return load_images


def find_causes(ground_truth, first, second):
    return find_difference_causes(
        dc.evaluate(ground_truth, first), dc.evaluate(ground_truth, second)
    )


def find_kinds(ground_truth, first, second):
    return [cause.kind for cause in find_causes(ground_truth, first, second)]


@pytest.mark.parametrize(
    ('model', 'fault'),
    [
        *(('yolov5', fault) for fault in EXPECTED_KINDS),
        *(('darknet', fault) for fault in TYPICAL_FAULTS.values()),
        *(
            ('s3fd', fault)
            for kind, fault in TYPICAL_FAULTS.items()
            if kind not in ('class_mapping', 'nms')
        ),
        ('s3fd', 'nms_0.2'),  # S3FD already applies NMS at an IoU of 0.3.
    ],
)
def test_causes_single_injected_fault(load_run, model, fault):
    ground_truth, run = load_run(model, IMAGE_COUNTS[model])
    runs = [run, add_float_noise(inject_fault(run, fault))]
    if list(EXPECTED_KINDS).index(fault) % 2 == 1:  # Either run can be the faulty one.
        runs.reverse()
    assert find_kinds(ground_truth, *runs) == [EXPECTED_KINDS[fault]]


@pytest.mark.parametrize(
    'faults',
    [
        ('score_quantile_0.7', 'offset_clipped'),
        ('nms_0.45', 'limit_20'),
        ('limit_200', 'nms_0.2'),
        ('limit_20', 'indices_as_ids'),
        ('category_ids_plus_1', 'score_percentage'),
        ('indices_as_ids', 'xyxy'),
        ('score_sqrt', 'letterbox_416'),
        ('score_quantile_0.7', 'tenth_of_images_missing'),
        ('scale_anisotropic', 'offset_y_40'),
        ('padding_not_removed', 'cxcywh'),
    ],
    ids='+'.join,
)
def test_causes_two_faults_with_rounding(load_run, faults):
    ground_truth, run = load_run('yolov5', 30)
    faulty_run = round_detections(inject_fault(run, *faults), box_decimals=2, score_decimals=4)
    expected_kinds = sorted(EXPECTED_KINDS[fault] for fault in faults)
    assert sorted(find_kinds(ground_truth, run, faulty_run)) == expected_kinds


def test_causes_sorted_by_effect_with_shares_summing_to_one(load_run):
    ground_truth, run = load_run('yolov5', 30)
    faulty_run = inject_fault(run, 'half_of_images_missing', 'offset_1')
    first, second = find_causes(ground_truth, run, faulty_run)
    assert (first.kind, second.kind) == ('missing_images', 'box_offset')
    assert first.share + second.share == pytest.approx(1, abs=0.01)


def test_cause_message_contains_evidence_share_and_remedy(load_run):
    ground_truth, run = load_run('yolov5', 30)
    [cause] = find_causes(ground_truth, run, inject_fault(run, 'score_threshold_0.05'))
    assert 'B has no score below 0.05' in cause.message
    assert 'Applying that threshold to A removes 100% of the mAP difference' in cause.message
    assert 'score_thr' in cause.message


@pytest.mark.parametrize(
    ('fault', 'expected_text'),
    [
        ('xyxy', 'in the format x1, y1, x2, y2.'),
        ('cxcywh_read_as_xyxy', '(cxcywh read as xyxy)'),
        ('stretched_416', 'stretched to about 416 by 416 px'),
        ('keep_ratio_1333x800', 'keep_ratio to a short side of about 800 px'),
        ('letterbox_416', 'letterboxed input of about 416 by 416 px'),
        ('letterbox_inverted_as_stretch', 'as if it had been stretched'),
        ('tenth_of_padding_not_removed', 'along the short side of each image'),
        ('labels_plus_1', "shifted by +1 ('bicycle' instead of 'person'"),
        ('labels_alphabetical', 'alphabetical order'),
        ('indices_as_ids', '0-based class indices instead of category IDs'),
        ('score_sqrt', 's ** 0.5'),
    ],
)
def test_cause_message_identifies_hypothesis(load_run, fault, expected_text):
    ground_truth, run = load_run('yolov5', 30)
    [cause] = find_causes(ground_truth, run, inject_fault(run, fault))
    assert expected_text in cause.message


@pytest.mark.parametrize(
    'fault', ['normalized', 'padding_not_removed', 'absent_padding_removed', 'letterbox_416']
)
def test_causes_images_of_equal_size(load_run, fault):
    ground_truth, run = load_run('yolov5')
    sizes = ground_truth.catalog.image_sizes
    images = [index for index, size in enumerate(sizes) if size == (640, 480)]
    ground_truth, run = ground_truth.select_images(images), run.select_images(images)
    assert find_kinds(ground_truth, run, inject_fault(run, fault)) == [EXPECTED_KINDS[fault]]


def test_causes_score_threshold_with_different_padding(load_run):
    (ground_truth, first), (_, second) = load_run('yolov5'), load_run('yolov5_other_padding')
    second = inject_fault(second, 'score_threshold_0.05')
    assert find_kinds(ground_truth, first, second) == ['score_floor']


def test_causes_darknet_nms_variants(load_run):
    (ground_truth, first), (_, second) = load_run('darknet'), load_run('darknet_plain_nms')
    assert find_kinds(ground_truth, first, second) == ['nms']


@pytest.mark.parametrize(
    'names',
    [
        ('darknet', 'darknet_other_decoder'),
        ('yolov5', 'yolov5_other_padding'),
        ('darknet', 'yolov5'),
        ('s3fd', 'retinaface'),
        ('mtcnn', 'retinaface'),
    ],
    ids='+'.join,
)
def test_causes_empty_for_real_noise_or_unrelated_models(load_run, names):
    (ground_truth, first), (_, second) = map(load_run, names)
    assert find_kinds(ground_truth, first, second) == []


@pytest.mark.parametrize('model', IMAGE_COUNTS)
@pytest.mark.parametrize(
    'add_noise',
    [add_float_noise, lambda run: round_detections(run, box_decimals=0, score_decimals=2)],
    ids=['float', 'rounding'],
)
def test_causes_empty_for_synthetic_noise(load_run, model, add_noise):
    ground_truth, run = load_run(model, IMAGE_COUNTS[model])
    assert find_kinds(ground_truth, run, add_noise(run)) == []
