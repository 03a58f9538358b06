"""Test data that the tests of several formats share."""

import detcurves_mm as dc
from tests.support.cases import CocoCase, make_random_case

# The threshold avoids round IoU values, whose match status could change with rounding errors.
VOC_OPTIONS = dict(protocol='voc12', iou_thr=0.51)


def read_case_records(case, directory):
    """Write `case` to `directory`/coco, and return its ground truth and detections."""
    gt_path, results_path = case.write(directory / 'coco')
    ground_truth = dc.read_ground_truth(gt_path)
    return ground_truth, dc.read_detections(results_path, ground_truth)


def make_indexed_case(category_ids):
    """Return a case whose class k is `category_ids[k]` in the annotations and k in the results."""
    case = make_random_case(0, image_count=40, class_count=len(category_ids) + 1, ties=False)
    categories = case.ground_truth['categories']
    indices = {category['id']: index for index, category in enumerate(categories)}
    case.ground_truth['categories'] = [dict(id=i, name=f'class {i}') for i in category_ids]
    for row in case.ground_truth['annotations']:
        row.update(category_id=category_ids[indices[row['category_id']]], iscrowd=0)
    for row in case.detections:
        # darknet and YOLOv5 write scores with six digits.
        row.update(category_id=indices[row['category_id']], score=round(row['score'], 6))
    case.detections = [row for row in case.detections if row['category_id'] < len(category_ids)]
    return case


def convert_indices_to_ids(case, category_ids):
    """Return a copy of `case` in whose results class k is `category_ids[k]`."""
    rows = [{**row, 'category_id': category_ids[row['category_id']]} for row in case.detections]
    return CocoCase(case.ground_truth, rows)
