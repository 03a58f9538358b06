"""The fault injector: applies the faults of real pipelines, and noise, to detections."""

from dataclasses import replace

import numpy as np

from detcurves_mm.structures.geometry import xywh_to_xyxy, xyxy_to_xywh


def inject_fault(detections, *fault_names):
    """Apply faults to a copy of `detections`.

    Args:
        detections: The run. Faults in the box coordinate frame require its image sizes.
        *fault_names: Keys of `FAULTS`, applied in order.

    Returns:
        The faulty detections.
    """
    for name in fault_names:
        detections = FAULTS[name](detections)
    return detections


def add_float_noise(detections):
    """Shuffle `detections`, and perturb boxes and scores as a change of hardware would."""
    rng = np.random.default_rng(1)
    detections = detections.select_rows(rng.permutation(len(detections)))
    return replace(
        detections,
        boxes=detections.boxes + rng.normal(0, 1e-3, detections.boxes.shape),
        score=detections.score + rng.normal(0, 1e-5, len(detections)),
    )


def round_detections(detections, box_decimals, score_decimals):
    """Round boxes and scores, as a text format does."""
    return replace(
        detections,
        boxes=detections.boxes.round(box_decimals),
        score=detections.score.round(score_decimals),
    )


def _apply_mask(detections, keep_mask):
    return detections.select_rows(np.flatnonzero(keep_mask))


def _get_image_sizes(detections):
    return np.array(detections.catalog.image_sizes, float)[detections.image]


def _get_max_length(sizes):
    return sizes.max(axis=1, keepdims=True)


def _get_min_length(sizes):
    return sizes.min(axis=1, keepdims=True)


def _compute_padding(sizes):
    return (_get_max_length(sizes) - sizes) / 2


def _make_threshold_fault(threshold):
    return lambda run: _apply_mask(run, run.score >= threshold)


def _make_quantile_fault(quantile):
    return lambda run: _apply_mask(run, run.score >= np.quantile(run.score, quantile))


def _make_limit_fault(limit, per_class=False):
    def apply_limit(run):
        groups = run.image
        if per_class:
            groups = run.image * run.catalog.class_count + run.label
        order = np.lexsort((-run.score, groups))
        ranks = np.arange(len(run)) - np.searchsorted(groups[order], groups[order])
        return run.select_rows(order[ranks < limit])

    return apply_limit


def _make_nms_fault(iou_thr, class_agnostic=False):
    def apply_nms(run):
        import torch
        from torchvision.ops import batched_nms

        labels = np.zeros_like(run.label) if class_agnostic else run.label
        columns = xywh_to_xyxy(run.boxes), run.score, labels
        order, offsets = run.group_by_image()
        kept_indices = []
        for indices in np.split(order, offsets[1:-1]):
            tensors = (torch.tensor(column[indices]) for column in columns)
            kept_indices.append(indices[batched_nms(*tensors, iou_thr).numpy()])
        return run.select_rows(np.concatenate(kept_indices))

    return apply_nms


def _keep_top_class_per_box(run):
    order = np.argsort(-run.score)
    keys = np.column_stack([run.image, run.boxes])[order]
    return run.select_rows(order[np.unique(keys, axis=0, return_index=True)[1]])


def _add_duplicates(run):
    """Add lower-scoring, shifted copies of 20% of the detections, as a looser NMS would."""
    rng = np.random.default_rng(0)
    sources = np.flatnonzero(rng.random(len(run)) < 0.2)
    extended = run.select_rows(np.append(np.arange(len(run)), sources))
    relative_offsets = rng.normal(0, 0.04, (len(sources), 4))
    extended.boxes[len(run) :] += relative_offsets * np.tile(run.boxes[sources, 2:], 2)
    min_score, factors = run.score.min(), rng.uniform(0.3, 0.9, len(sources))
    extended.score[len(run) :] = min_score + (run.score[sources] - min_score) * factors
    return extended


def _make_missing_images_fault(period):
    return lambda run: _apply_mask(run, run.image % period != 1)


def _make_label_fault(compute_mapping):
    """`compute_mapping(catalog)` returns the new label of each class, or -1 to drop the class."""

    def map_labels(run):
        labels = np.array(compute_mapping(run.catalog))[run.label]
        return replace(_apply_mask(run, labels >= 0), label=labels[labels >= 0])

    return map_labels


def _make_label_shift_fault(shift):
    return _make_label_fault(lambda catalog: np.roll(np.arange(catalog.class_count), -shift))


def _make_category_id_fault(compute_id):
    """`compute_id(category_id, class_index)` returns the written ID. Unknown IDs are dropped."""

    def compute_mapping(catalog):
        ids = catalog.class_ids
        new_ids = [compute_id(category_id, sorted(ids).index(category_id)) for category_id in ids]
        return [ids.index(new_id) if new_id in ids else -1 for new_id in new_ids]

    return _make_label_fault(compute_mapping)


def _make_replaced_id_fault(replacements):
    return _make_category_id_fault(lambda old_id, _: replacements.get(old_id, old_id))


def _make_score_fault(formula):
    return lambda run: replace(run, score=formula(run.score))


def _make_box_fault(formula, normalize=False):
    """`formula(x, y, w, h)` returns the four written values. `normalize` first divides them."""

    def map_boxes(run):
        boxes = run.boxes / np.tile(_get_image_sizes(run), 2) if normalize else run.boxes
        return replace(run, boxes=np.column_stack(formula(*boxes.T)))

    return map_boxes


def _make_frame_fault(scale=1, offset=0, clip=False):
    """`scale` and `offset` are constants, or functions of the (N, 2) image sizes."""

    def map_boxes(run):
        sizes = _get_image_sizes(run)
        scales, offsets = (
            np.tile(np.broadcast_to(value(sizes) if callable(value) else value, sizes.shape), 2)
            for value in (scale, offset)
        )
        boxes_xyxy = xywh_to_xyxy(run.boxes) * scales + offsets
        if clip:
            boxes_xyxy = boxes_xyxy.clip(0, np.tile(sizes, 2))
        return replace(run, boxes=xyxy_to_xywh(boxes_xyxy))

    return map_boxes


def _make_letterbox_fault(input_size):
    return _make_frame_fault(
        lambda sizes: input_size / _get_max_length(sizes),
        lambda sizes: _compute_padding(sizes) * input_size / _get_max_length(sizes),
    )


def _compute_rectangular_padding(sizes):
    """Compute the padding of YOLOv5's rectangular inference, in pixels of the original image."""
    scales = 640 / _get_max_length(sizes)
    return (16 + -(sizes * 640 / _get_max_length(sizes)) % 32 / 2) / scales


FAULTS = {
    # Filters.
    'score_threshold_0.02': _make_threshold_fault(0.02),
    'score_threshold_0.05': _make_threshold_fault(0.05),
    'score_threshold_0.25': _make_threshold_fault(0.25),
    'score_threshold_0.5': _make_threshold_fault(0.5),
    'score_quantile_0.1': _make_quantile_fault(0.1),
    'score_quantile_0.7': _make_quantile_fault(0.7),
    'score_quantile_0.97': _make_quantile_fault(0.97),
    **{f'limit_{limit}': _make_limit_fault(limit) for limit in (1, 3, 10, 20, 100, 200)},
    'limit_5_per_class': _make_limit_fault(5, per_class=True),
    'nms_0.55': _make_nms_fault(0.55),
    'nms_0.45': _make_nms_fault(0.45),
    'nms_0.2': _make_nms_fault(0.2),
    'nms_class_agnostic': _make_nms_fault(0.6, class_agnostic=True),
    'top_class_per_box': _keep_top_class_per_box,
    'duplicates': _add_duplicates,
    'one_image_missing': _make_missing_images_fault(10**6),
    'tenth_of_images_missing': _make_missing_images_fault(10),
    'half_of_images_missing': _make_missing_images_fault(2),
    # Labels. The numbers are COCO's category IDs and class count.
    'indices_as_ids': _make_category_id_fault(lambda _, index: index),
    'one_based_indices_as_ids': _make_category_id_fault(lambda _, index: index + 1),
    'one_based_indices_as_next_ids': _make_label_fault(
        lambda catalog: np.searchsorted(catalog.class_ids, 1 + np.arange(80))
    ),
    'category_ids_plus_1': _make_category_id_fault(lambda category_id, _: category_id + 1),
    'labels_plus_1': _make_label_shift_fault(1),
    'labels_minus_1': _make_label_shift_fault(-1),
    'labels_alphabetical': _make_label_fault(
        lambda catalog: np.argsort(np.argsort(catalog.class_names))
    ),
    'labels_shuffled': _make_label_fault(lambda _: np.random.default_rng(0).permutation(80)),
    'classes_swapped': _make_replaced_id_fault({1: 3, 3: 1}),
    'classes_merged': _make_replaced_id_fault({3: 8}),
    'class_missing': _make_replaced_id_fault({3: -1}),
    # Box offsets.
    'offset_1': _make_frame_fault(offset=1),
    'offset_16': _make_frame_fault(offset=16),
    'offset_clipped': _make_frame_fault(offset=(4, -3), clip=True),
    'offset_y_40': _make_frame_fault(offset=(0, 40)),
    'offset_large': _make_frame_fault(offset=(-40, 100)),
    'offset_relative': _make_box_fault(lambda x, y, w, h: (x + w / 10, y, w, h)),
    'size_plus_1': _make_box_fault(lambda x, y, w, h: (x, y, w + 1, h + 1)),
    # Box scales.
    'scale_0.5': _make_frame_fault(0.5),
    'scale_1.01': _make_frame_fault(1.01),
    'scale_1.1': _make_frame_fault(1.1),
    'scale_1.1_clipped': _make_frame_fault(1.1, clip=True),
    'scale_2_clipped': _make_frame_fault(2, clip=True),
    'scale_anisotropic': _make_frame_fault((0.5, 0.6)),
    'scale_and_offset': _make_frame_fault(0.6, 50),
    'stretched_416': _make_frame_fault(lambda sizes: 416 / sizes),
    'stretched_1024x512': _make_frame_fault(lambda sizes: (1024, 512) / sizes),
    'min_length_800': _make_frame_fault(lambda sizes: 800 / _get_min_length(sizes)),
    'keep_ratio_1333x800': _make_frame_fault(
        lambda sizes: np.minimum(1333 / _get_max_length(sizes), 800 / _get_min_length(sizes))
    ),
    'image_size_swapped': _make_frame_fault(lambda sizes: sizes[:, ::-1] / sizes),
    'size_times_1.2': _make_box_fault(
        lambda x, y, w, h: (x - w / 10, y - h / 10, 1.2 * w, 1.2 * h)
    ),
    # Box formats.
    'xyxy': _make_box_fault(lambda x, y, w, h: (x, y, x + w, y + h)),
    'cxcywh': _make_box_fault(lambda x, y, w, h: (x + w / 2, y + h / 2, w, h)),
    'yxhw': _make_box_fault(lambda x, y, w, h: (y, x, h, w)),
    'xywh_read_as_xyxy': _make_box_fault(lambda x, y, w, h: (x, y, w - x, h - y)),
    'cxcywh_read_as_xyxy': _make_box_fault(
        lambda x, y, w, h: (x + w / 2, y + h / 2, w / 2 - x, h / 2 - y)
    ),
    'normalized': _make_frame_fault(lambda sizes: 1 / sizes),
    'normalized_cxcywh': _make_box_fault(
        lambda x, y, w, h: (x + w / 2, y + h / 2, w, h), normalize=True
    ),
    'normalized_yxyx': _make_box_fault(lambda x, y, w, h: (y, x, y + h, x + w), normalize=True),
    # Letterboxes.
    **{f'letterbox_{size}': _make_letterbox_fault(size) for size in (320, 416, 640)},
    'padding_not_removed': _make_frame_fault(offset=_compute_padding),
    'tenth_of_padding_not_removed': _make_frame_fault(
        offset=lambda sizes: _compute_padding(sizes) / 10
    ),
    'rectangular_padding_not_removed': _make_frame_fault(offset=_compute_rectangular_padding),
    'absent_padding_removed': _make_frame_fault(
        offset=lambda sizes: -_compute_padding(sizes), clip=True
    ),
    'letterbox_inverted_as_stretch': _make_frame_fault(
        lambda sizes: sizes / _get_max_length(sizes),
        lambda sizes: _compute_padding(sizes) * sizes / _get_max_length(sizes),
    ),
    'stretch_inverted_as_letterbox': _make_frame_fault(
        lambda sizes: _get_max_length(sizes) / sizes, lambda sizes: -_compute_padding(sizes)
    ),
    'corner_padding_inverted_as_stretch': _make_frame_fault(
        lambda sizes: sizes / _get_max_length(sizes)
    ),
    # Scores.
    'score_squared': _make_score_fault(np.square),
    'score_sqrt': _make_score_fault(np.sqrt),
    'score_times_0.95': _make_score_fault(lambda scores: 0.95 * scores),
    'score_percentage': _make_score_fault(lambda scores: 100 * scores),
    'score_sigmoid_twice': _make_score_fault(lambda scores: 1 / (1 + np.exp(-scores))),
}
