"""Generated FDDB and WIDER FACE datasets, and naive reference implementations of their metrics.

A dataset is a dict from image name to `FddbImage` or `WiderImage`.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.io import savemat
from scipy.optimize import linear_sum_assignment

IMAGE_SIZE = (120, 90)  # width, height


class FddbImage(NamedTuple):
    ellipses: np.ndarray  # (G, 5) major radius, minor radius, angle, center x, center y
    detections: np.ndarray  # (D, 5) xywh and score, or (D, 6) ellipse and score


class WiderImage(NamedTuple):
    gt_boxes: np.ndarray  # (G, 4) xywh
    levels: np.ndarray  # (G,) easiest subset of the face: 0 none, 1 hard, 2 medium, 3 easy
    detections: np.ndarray  # (D, 5) xywh and score


def make_random_fddb(seed, image_count=6, ellipse_detections=False, max_faces=5):
    """Generate a dataset with overlapping faces, shapes outside the image, and tied scores."""
    rng = np.random.default_rng(seed)
    dataset = {}
    for index in range(image_count):
        min_count = 1 if index == 0 else 0
        face_count = rng.integers(min_count, max_faces + 1)
        ellipses = rng.uniform([8, 6, -3, 0, 0], [30, 22, 3, *IMAGE_SIZE], (face_count, 5)).round(3)
        sources = np.vstack([ellipses, [[15, 15, 0, 60, 45]]])
        shapes = sources[rng.integers(len(sources), size=rng.integers(min_count, 3 * max_faces))]
        shapes = (shapes + rng.normal(0, [3, 3, 0.3, 4, 4], shapes.shape)).round(1)
        if not ellipse_detections:
            signs = rng.choice([1, 1, 1, -1], (len(shapes), 2))
            half_sizes = shapes[:, :2].mean(axis=1, keepdims=True) * signs
            shapes = np.hstack([shapes[:, 3:] - half_sizes, 2 * half_sizes]).round(1)
        scores = rng.integers(1, 20, (len(shapes), 1)) / 32
        name = f'2002/0{1 + index % 2}/big/img_{index // 2}'
        dataset[name] = FddbImage(ellipses, np.hstack([shapes, scores]))
    return dataset


def format_blocks(rows_by_image):
    """Format a name line, a count line and the rows of every image, as in FDDB's text files."""
    return ''.join(
        f'{name}\n{len(rows)}\n' + ''.join(' '.join(map(repr, row)) + '\n' for row in rows.tolist())
        for name, rows in rows_by_image.items()
    )


def write_fddb(dataset, root, with_images=True):
    """Write two folds, originalPics/, sizes.txt and results.txt under `root`.

    Returns:
        The paths of the fold directory and of the detections file.
    """
    fold_directory, detections_path = root / 'FDDB-folds', root / 'results.txt'
    fold_directory.mkdir(parents=True)
    images = {name: FddbImage(*image) for name, image in dataset.items()}
    for fold in 1, 2:
        names = list(images)[fold - 1 :: 2]
        gt_rows = {
            name: np.pad(images[name].ellipses, [(0, 0), (0, 1)], constant_values=1)
            for name in names
        }
        (fold_directory / f'FDDB-fold-0{fold}-ellipseList.txt').write_text(format_blocks(gt_rows))
        (fold_directory / f'FDDB-fold-0{fold}.txt').write_text('\n'.join(names))
    if with_images:
        for name in images:
            write_image(root / f'originalPics/{name}.jpg')
    width, height = IMAGE_SIZE
    (root / 'sizes.txt').write_text(''.join(f'{name} {width} {height}\n' for name in images))
    detection_rows = {name: image.detections for name, image in images.items()}
    detections_path.write_text(format_blocks(detection_rows))
    return fold_directory, detections_path


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.full((*IMAGE_SIZE[::-1], 3), 60, np.uint8))


def rasterize_shape(shape, image_size=IMAGE_SIZE):
    """Rasterize an xywh box or an ellipse with the OpenCV calls of the official FDDB program.

    Returns:
        A (height, width) boolean mask.
    """
    mask = np.zeros(image_size[::-1], np.uint8)

    def round_point(x, y):
        return round(float(np.float32(x))), round(float(np.float32(y)))

    if len(shape) == 4:
        x, y, width, height = shape
        return cv2.rectangle(mask, round_point(x, y), round_point(x + width, y + height), 1, -1) > 0
    center, radii = round_point(*shape[3:]), (abs(int(shape[0])), abs(int(shape[1])))
    return cv2.ellipse(mask, center, radii, np.degrees(shape[2]), 0, 360, 1, -1) > 0


def compute_reference_fddb_curve(dataset, iou_threshold=0.5):
    """Compute FDDB's curve from dense masks, with a new optimal assignment at every score.

    Returns:
        (T, 4) score threshold, true positives, false positives and summed IoU of the assignment.
    """
    images = []
    for gt_shapes, detections in dataset.values():
        gt_masks = [rasterize_shape(shape) for shape in gt_shapes]
        detection_masks = [rasterize_shape(row[:-1]) for row in detections]
        ious = [
            (mask & gt_mask).sum() / max((mask | gt_mask).sum(), 1)
            for mask in detection_masks
            for gt_mask in gt_masks
        ]
        images.append((np.reshape(ious, (len(detections), len(gt_shapes))), detections[:, -1]))
    points = []
    for threshold in sorted({score for _, scores in images for score in scores}, reverse=True):
        iou_matrices = [ious[scores >= threshold] for ious, scores in images]
        assigned_ious = np.concatenate(
            [ious[linear_sum_assignment(ious, maximize=True)] for ious in iou_matrices]
        )
        tp_count = (assigned_ious > iou_threshold).sum()
        fp_count = sum(map(len, iou_matrices)) - tp_count
        points.append((threshold, tp_count, fp_count, assigned_ious.sum()))
    return np.array(points)


def make_random_wider(seed):
    """Generate eight images in two events, with unsorted scores. The first image has no faces."""
    rng = np.random.default_rng(seed)
    score_divisor = 64 if seed % 2 else 2048
    dataset = {}
    for index in range(8):
        face_count = 0 if index == 0 else rng.integers(1, 9)
        gt_boxes = rng.integers([0, 0, 1, 1], [8, 6, 4, 4], (face_count, 4)) * 10
        sources = np.vstack([gt_boxes, [[0, 0, 30, 30]]])
        boxes = sources[rng.integers(len(sources), size=rng.integers(1, 20))]
        scores = rng.integers(2, 2000, (len(boxes), 1)) / score_divisor
        detections = np.hstack([boxes + rng.integers(-3, 4, boxes.shape), scores])
        name = f'{index // 4}--Event/{index // 4}_Event_{index}'
        dataset[name] = WiderImage(gt_boxes, rng.integers(0, 4, face_count), detections)
    return dataset


def write_wider(dataset, root):
    """Write the official .mat ground truth and one detections file per image under `root`.

    Returns:
        The paths of the ground truth directory and of the detections directory.
    """
    images = {name: WiderImage(*image) for name, image in dataset.items()}
    events = list(dict.fromkeys(name.split('/')[0] for name in images))

    def make_cell_array(values):
        return np.fromiter(values, object, len(values))[:, None]

    def group_by_event(values_by_image):
        groups = [
            [value for name, value in values_by_image.items() if name.startswith(event)]
            for event in events
        ]
        return make_cell_array([make_cell_array(group) for group in groups])

    gt_directory, detections_directory = root / 'ground_truth', root / 'results'
    gt_directory.mkdir(parents=True)
    variables = dict(
        event_list=make_cell_array(events),
        file_list=group_by_event({name: name.split('/')[1] for name in images}),
        face_bbx_list=group_by_event({name: image.gt_boxes for name, image in images.items()}),
    )
    savemat(gt_directory / 'wider_face_val.mat', variables)
    for level, subset in enumerate(('hard', 'medium', 'easy'), 1):
        indices = {name: 1 + np.argwhere(image.levels >= level) for name, image in images.items()}
        savemat(gt_directory / f'wider_{subset}_val.mat', {'gt_list': group_by_event(indices)})
    for name, image in images.items():
        path = detections_directory / f'{name}.txt'
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(format_blocks({path.stem: image.detections}))
    return gt_directory, detections_directory


def compute_iou(box1, box2, size_offset):
    """Compute the IoU of two xywh boxes, with `size_offset` added to every width and height."""
    top_left = np.maximum(box1[:2], box2[:2])
    bottom_right = np.minimum(box1[:2] + box1[2:4], box2[:2] + box2[2:4])
    intersection = (bottom_right - top_left + size_offset).clip(0).prod()
    if intersection == 0:
        return 0
    area1, area2 = (box1[2:4] + size_offset).prod(), (box2[2:4] + size_offset).prod()
    return intersection / (area1 + area2 - intersection)


def compute_interpolated_ap(points):
    """Integrate the precision envelope of (recall, precision) points in ascending recall."""
    average_precision, previous_recall = 0, 0
    for index, (recall, _) in enumerate(points):
        max_precision = max(precision for _, precision in points[index:])
        average_precision += (recall - previous_recall) * max_precision
        previous_recall = recall
    return average_precision


def compute_reference_wider_ap(dataset, level):
    """Compute the official WIDER FACE AP of the faces whose level is at least `level`."""
    all_scores = np.concatenate([image.detections[:, 4] for image in dataset.values()])
    min_score, max_score = min(1, all_scores.min()), max(0, all_scores.max())
    outcomes, gt_count = [], 0
    for gt_boxes, levels, detections in dataset.values():
        if len(gt_boxes) == 0:
            continue
        gt_count += (levels >= level).sum()
        matched_gt = set()
        for detection in sorted(detections, key=lambda row: -row[4]):
            ious = [compute_iou(detection, gt_box, size_offset=1) for gt_box in gt_boxes]
            gt_index, has_match = np.argmax(ious), max(ious) >= 0.5
            if has_match and levels[gt_index] < level:
                continue
            normalized_score = (detection[4] - min_score) / (max_score - min_score)
            outcomes.append((normalized_score, has_match and gt_index not in matched_gt))
            if has_match:
                matched_gt.add(gt_index)
    points = []
    for step in range(1, 1001):
        tp_flags = [is_tp for score, is_tp in outcomes if score >= 1 - step / 1000]
        if tp_flags:
            points.append((sum(tp_flags) / gt_count, sum(tp_flags) / len(tp_flags)))
    return compute_interpolated_ap(list(dict.fromkeys(points)))


def make_pred_instances(detections):
    """Convert (D, 5) rows of xywh and score to mmdet's `pred_instances`, with xyxy boxes."""
    boxes_xyxy = np.hstack([detections[:, :2], detections[:, :2] + detections[:, 2:4]])
    return {
        'bboxes': torch.tensor(boxes_xyxy),
        'scores': torch.tensor(detections[:, 4]),
        'labels': torch.zeros(len(detections), dtype=torch.int64),
    }
