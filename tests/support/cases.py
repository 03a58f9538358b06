"""Generated COCO test cases, their pycocotools reference metrics, and shared assertions."""

import contextlib
import copy
import io
import json
from dataclasses import dataclass

import numpy as np
import torch

import detcurves_mm as dc

COCO_KEYS = (
    *('mAP', 'mAP_50', 'mAP_75', 'mAP_s', 'mAP_m', 'mAP_l'),
    *('AR@1', 'AR@10', 'AR@100', 'AR_s@100', 'AR_m@100', 'AR_l@100'),
)
IMAGE_SIZE = 400


@dataclass
class CocoCase:
    """The parsed contents of a COCO annotation file and of a COCO results file."""

    ground_truth: dict
    detections: list

    @property
    def class_names(self):
        return [category['name'] for category in self.ground_truth['categories']]

    @property
    def sorted_image_ids(self):
        return sorted(image['id'] for image in self.ground_truth['images'])

    def write(self, directory):
        """Write the annotation file and the results file, and return their paths."""
        directory.mkdir(parents=True, exist_ok=True)
        gt_path, detections_path = directory / 'truth.json', directory / 'results.json'
        gt_path.write_text(json.dumps(self.ground_truth))
        detections_path.write_text(json.dumps(self.detections))
        return gt_path, detections_path

    def evaluate(self, directory, **options):
        """Write both files into `directory` and evaluate them with `dc.evaluate`."""
        return dc.evaluate(*self.write(directory), **options)

    def run_pycocotools(self, **parameters):
        """Return a summarized `COCOeval` whose `params` were updated with `parameters`."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        with contextlib.redirect_stdout(io.StringIO()):
            coco_gt = COCO()
            coco_gt.dataset = copy.deepcopy(self.ground_truth)
            coco_gt.createIndex()
            evaluation = COCOeval(coco_gt, coco_gt.loadRes(copy.deepcopy(self.detections)), 'bbox')
            vars(evaluation.params).update(parameters)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return evaluation

    def compute_reference_metrics(self, **parameters):
        """Return the 12 summary metrics of pycocotools, keyed by `COCO_KEYS`."""
        return dict(zip(COCO_KEYS, self.run_pycocotools(**parameters).stats.tolist(), strict=True))

    def make_tensors(self, image_id, names=None, dtype=torch.float32, device='cpu'):
        """Convert one image to the input format of `Evaluator.update`.

        Args:
            image_id: COCO ID of the image.
            names: Class names in label order. Instances of other classes are dropped.
            dtype: Data type of the boxes.
            device: Device of all tensors.

        Returns:
            The prediction dict and the target dict. Their `boxes` are (N, 4) xyxy.
        """
        class_names = list(names or self.class_names)
        label_by_id = {
            category['id']: class_names.index(category['name'])
            for category in self.ground_truth['categories']
            if category['name'] in class_names
        }

        def make_columns(all_rows, **json_keys):
            rows = [
                row
                for row in all_rows
                if row['image_id'] == image_id and row['category_id'] in label_by_id
            ]
            boxes_xyxy = [(x, y, x + w, y + h) for x, y, w, h in (row['bbox'] for row in rows)]
            labels = [label_by_id[row['category_id']] for row in rows]
            return {
                'boxes': torch.tensor(boxes_xyxy, dtype=dtype, device=device).reshape(-1, 4),
                'labels': torch.tensor(labels, dtype=torch.int64, device=device),
                **{
                    column_name: torch.tensor([row[json_key] for row in rows], device=device)
                    for column_name, json_key in json_keys.items()
                },
            }

        return (
            make_columns(self.detections, scores='score'),
            make_columns(self.ground_truth['annotations'], area='area', iscrowd='iscrowd'),
        )

    def make_samples(self, **options):
        """Return the data samples that mmengine passes to a metric, one per image."""
        samples = []
        for image in self.ground_truth['images']:
            prediction, _ = self.make_tensors(image['id'], **options)
            prediction['bboxes'] = prediction.pop('boxes')
            samples.append({'img_id': image['id'], 'pred_instances': prediction})
        return samples


def make_random_case(
    seed, image_count=9, class_count=4, ties=True, max_detections=30, max_gt_boxes=8
):
    """Generate a case with tied IoUs, and values exactly on IoU thresholds and area limits.

    Scores are tied too, unless `ties` is False. All values are exact in float32. The last class
    has no ground truth, and the image and category IDs are unsorted.
    """
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation(50 + image_count)[:image_count].tolist()
    class_ids = rng.permutation(20 + class_count)[:class_count].tolist()
    unique_scores = iter(((1 + rng.permutation(image_count * max_detections + 1)) / 2**20).tolist())

    def sample_box():
        top_left = rng.integers(0, 12, 2) * 8
        return [*top_left.tolist(), *rng.choice([8, 20, 32, 40, 96, 120], 2).tolist()]

    annotations, detections = [], []
    for image_index, image_id in enumerate(image_ids):
        min_count = 1 if image_index == 0 else 0
        image_annotations = []
        for _ in range(rng.integers(min_count, max_gt_boxes + 1)):
            is_duplicate = bool(image_annotations) and rng.random() >= 0.7
            bbox = image_annotations[-1]['bbox'] if is_duplicate else sample_box()
            image_annotations.append(
                {
                    'id': len(annotations) + len(image_annotations) + 1,
                    'image_id': image_id,
                    'category_id': class_ids[rng.integers(max(class_count - 1, 1))],
                    'bbox': bbox,
                    'area': bbox[2] * bbox[3] * float(rng.choice([1, 1, 0.5])),
                    'iscrowd': int(rng.random() < 0.15),
                }
            )
        annotations += image_annotations
        for _ in range(rng.integers(min_count, max_detections + 1)):
            bbox, class_id = sample_box(), class_ids[rng.integers(class_count)]
            if image_annotations and rng.random() < 0.7:
                annotation = image_annotations[rng.integers(len(image_annotations))]
                offsets = rng.choice([0, 0, 0, 0.5, -2, 2, 4, -4, 8], 4)
                bbox, class_id = (annotation['bbox'] + offsets).tolist(), annotation['category_id']
            score = int(rng.integers(1, 17)) / 16 if ties else next(unique_scores)
            detections.append(dict(image_id=image_id, category_id=class_id, bbox=bbox, score=score))
    ground_truth = {
        'info': {},
        'images': [_make_image_entry(image_id) for image_id in image_ids],
        'categories': [dict(id=class_id, name=f'kind {class_id}') for class_id in class_ids],
        'annotations': annotations,
    }
    return CocoCase(ground_truth, [detections[index] for index in rng.permutation(len(detections))])


def make_grid_case(box_count):
    """Generate one image with a grid of disjoint boxes and one exact detection per box."""
    boxes = [[20 * (index % 16), 20 * (index // 16), 16, 16] for index in range(box_count)]
    ids = dict(image_id=1, category_id=1)
    ground_truth = {
        'images': [_make_image_entry(1)],
        'categories': [dict(id=1, name='face')],
        'annotations': [
            dict(id=annotation_id, bbox=box, area=256, iscrowd=0, **ids)
            for annotation_id, box in enumerate(boxes, 1)
        ],
    }
    detections = [dict(bbox=box, score=1 - index / 1024, **ids) for index, box in enumerate(boxes)]
    return CocoCase(ground_truth, detections)


def run_evaluator(case, batch_size=4, protocol='coco', convert=lambda column: column, **options):
    """Evaluate `case` with `dc.Evaluator`, in batches ordered by image ID.

    `convert` is applied to every tensor, and `options` are passed to `CocoCase.make_tensors`.
    """
    predictions, targets = [], []
    for image_id in case.sorted_image_ids:
        prediction, target = case.make_tensors(image_id, **options)
        predictions.append({key: convert(column) for key, column in prediction.items()})
        targets.append({key: convert(column) for key, column in target.items()})
    evaluator = dc.Evaluator(protocol, case.class_names)
    for start in range(0, len(predictions), batch_size):
        batch = slice(start, start + batch_size)
        evaluator.update(predictions[batch], targets[batch])
    return evaluator.compute()


def assert_metrics_close(metrics, expected, tolerance=1e-12, prefix=''):
    """Assert that `metrics[prefix + key]` is within `tolerance` of every `expected[key]`."""
    differences = {key: abs(metrics[prefix + key] - value) for key, value in expected.items()}
    assert differences
    assert all(difference <= tolerance for difference in differences.values()), differences


def assert_same_result(result, expected):
    """Assert exact equality of all values and arrays that reports and analyses read."""
    assert {**result.to_dict(), 'iou_device': None} == {**expected.to_dict(), 'iou_device': None}
    assert _collect_arrays(result) == _collect_arrays(expected)


def get_finding_kinds(result):
    return [finding.kind for finding in result.findings]


def get_all_area_evaluations(evaluation):
    """Return the per-image and per-class matches of a `COCOeval` for the area range `all`."""
    return [image for image in evaluation.evalImgs if image and image['aRng'] == [0, 1e10]]


def _make_image_entry(image_id):
    return dict(id=image_id, file_name=f'{image_id}.jpg', width=IMAGE_SIZE, height=IMAGE_SIZE)


def _collect_arrays(result):
    """Return the array fields of a result's records, matches and curve as lists, by name."""
    match_result = result.match_result
    components = (
        *(result.ground_truth, result.detections, result.curve),
        *(match_result, match_result.matches),
    )
    array_fields = {
        f'{type(component).__name__}.{name}': value.tolist()
        for component in components
        if component is not None
        for name, value in vars(component).items()
        if isinstance(value, np.ndarray) and name in component.__dataclass_fields__
    }
    return array_fields | {
        name: getattr(match_result, name).tolist()
        for name in ('status', 'tp_increments', 'gt_matched')
    }
