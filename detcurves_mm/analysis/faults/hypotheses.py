"""The table of fault hypotheses: the finding kind and the message templates of each one."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Hypothesis:
    """A known pipeline fault. In `HYPOTHESES`, the text fields are `str.format` templates.

    Attributes:
        kind: The `kind` of the resulting `Finding` or `Cause`.
        evidence: The observation. For boxes and labels it is a predicate, and the caller adds the
            subject with `prefix_evidence`.
        remedy: What to change in the pipeline.
        correction: The operation that removes the fault from a comparison, as a sentence subject.
        ground_truth_kind: Overrides `kind` in a check against the ground truth.
    """

    kind: str
    evidence: str
    remedy: str
    correction: str = 'Correcting this'
    ground_truth_kind: str | None = None

    def prefix_evidence(self, prefix: str) -> 'Hypothesis':
        """Return a copy whose `evidence` starts with `prefix`."""
        return replace(self, evidence=f'{prefix} {self.evidence}')


_OFFSET_REMEDY = (
    'Check for a crop or border that is not removed, 1-based pixel coordinates, or a half-cell '
    'offset in the box decoder.'
)
_SCALE_REMEDY = (
    'Rescale the boxes to pixels of the original image with the resize factors of that image (in '
    'mmdet, scale_factor and rescale=True).'
)
_LETTERBOX_REMEDY = (
    'Subtract exactly the padding that the resize added, then divide by the resize factor: the '
    'resize and its inverse must use the same padding.'
)
_CLASS_REMEDY = "Check the order of the model's class names, and its label to category ID mapping."
_THRESHOLD_REMEDY = (
    'Lower the score threshold of {run} (score_thr in mmdet, conf_thres in YOLOv5) to {target}.'
)
_LIMIT_REMEDY = 'Raise the detection limit of {run} (max_per_img in mmdet, max_det in YOLOv5).'
_SCORE_REMEDY = (
    'Check how the score is computed (objectness times class probability, exactly one sigmoid, a '
    'fraction instead of a percentage) before applying a threshold of one run to the other.'
)
_NMS_EVIDENCE = (
    '{run} lacks {count:,} detections of {reference} that have an IoU of at least {iou:.2f} with a '
    'higher-scoring detection of '
)
_NMS_REMEDY = 'Use the same NMS type and IoU threshold in both runs.'


def _make_scale_hypothesis(evidence: str) -> Hypothesis:
    return Hypothesis('box_scale', evidence, _SCALE_REMEDY)


def _make_offset_hypothesis(evidence: str) -> Hypothesis:
    return Hypothesis('box_offset', evidence, _OFFSET_REMEDY)


def _make_letterbox_hypothesis(evidence: str) -> Hypothesis:
    return Hypothesis('letterbox', evidence, _LETTERBOX_REMEDY)


def _make_label_hypothesis(evidence: str) -> Hypothesis:
    return Hypothesis('class_mapping', evidence + ' ({examples})', _CLASS_REMEDY)


HYPOTHESES = {
    # Box transforms. Each key of `box_transform.FRAMES`, except the image frame, has a row.
    'box_format': Hypothesis(
        'box_format',
        'in the format {box_format}',
        'Convert the boxes: result files contain x, y, w, h, and tensors contain x1, y1, x2, y2.',
    ),
    'normalized': Hypothesis(
        'box_format',
        'normalized by the image size',
        'Multiply the coordinates by the width and height of the image.',
        ground_truth_kind='box_scale',
    ),
    'denormalized_twice': Hypothesis(
        'box_format',
        'multiplied by the image size',
        'Remove that conversion: the coordinates were already in pixels.',
    ),
    'global_scale': _make_scale_hypothesis('scaled by {scale}'),
    'per_image_scale': _make_scale_hypothesis('scaled by a per-image factor of {scale}'),
    'stretched_input': _make_scale_hypothesis(
        'in the coordinates of an input stretched to about {width:.0f} by {height:.0f} px'
    ),
    'long_side_input': _make_scale_hypothesis(
        'in the coordinates of an input whose long side is about {width:.0f} px'
    ),
    'keep_ratio_input': _make_scale_hypothesis(
        "in the coordinates of an input resized by mmdet's keep_ratio to a short side of about "
        '{width:.0f} px'
    ),
    'swapped_image_size': _make_scale_hypothesis(
        "rescaled with the image's width and height swapped"
    ),
    'size_scale': Hypothesis(
        'box_scale',
        'resized about their centers by a factor of {scale}',
        'Check the anchors, the strides and any margin that is added to the boxes.',
    ),
    'outside_image': _make_scale_hypothesis(
        '{count:,} of {total_count:,} high-scoring boxes lie entirely outside their image'
    ),
    'global_offset': _make_offset_hypothesis('shifted by {x:+g} px in x and {y:+g} px in y'),
    'per_image_offset': _make_offset_hypothesis('shifted by a per-image offset of {offset} px'),
    'relative_offset': _make_offset_hypothesis(
        'shifted by {x:+.1%} of their width and {y:+.1%} of their height'
    ),
    'size_offset': _make_offset_hypothesis(
        'offset by {x:+g}, {y:+g}, {width:+g} and {height:+g} px in x, y, w and h'
    ),
    'letterboxed_input': _make_letterbox_hypothesis(
        'in the coordinates of a letterboxed input of about {width:.0f} by {height:.0f} px'
    ),
    'padding_not_removed': _make_letterbox_hypothesis(
        'shifted by letterbox padding that was not subtracted'
    ),
    'absent_padding_removed': _make_letterbox_hypothesis(
        'shifted by subtracting letterbox padding that the input did not have'
    ),
    'letterbox_inverted_as_stretch': _make_letterbox_hypothesis(
        'from a letterboxed input, but rescaled as if it had been stretched'
    ),
    'stretch_inverted_as_letterbox': _make_letterbox_hypothesis(
        'from a stretched input, but rescaled as if it had been letterboxed'
    ),
    'corner_padding_inverted_as_stretch': _make_letterbox_hypothesis(
        'from an input padded at the bottom or right, but rescaled as if it had been stretched'
    ),
    'short_axis_padding': _make_letterbox_hypothesis(
        '{operations} along the short side of each image, consistent with letterbox padding'
    ),
    # Label mappings.
    'label_shift': _make_label_hypothesis('shifted by {shift:+}'),
    'alphabetical_labels': _make_label_hypothesis('numbered in alphabetical order'),
    'indices_as_ids': _make_label_hypothesis('{shift}-based class indices instead of category IDs'),
    'category_id_shift': _make_label_hypothesis('category IDs that are off by {shift:+}'),
    'ids_as_indices': _make_label_hypothesis('category IDs instead of class indices'),
    'label_permutation': _make_label_hypothesis('permuted or merged'),
    # Score transforms.
    'score_formula': Hypothesis(
        'score_scale',
        'A box with score s in {reference} has a score of about {formula} in {run}',
        _SCORE_REMEDY,
        "Rescaling {run}'s scores",
    ),
    'score_bias': Hypothesis(
        'score_scale',
        "For the same boxes, {run}'s scores differ from {reference}'s by a median of "
        '{change:+.0%}, nearly all in one direction, but no known formula fits them',
        _SCORE_REMEDY,
        "Rescaling {run}'s scores",
    ),
    # Filters, observed as detections that only the reference run has.
    'missing_images': Hypothesis(
        'missing_images',
        '{run} has no detections in {group_count:,} of the {total_count:,} images ({examples}), '
        'where {reference} has {count:,}',
        'Check that {run} ran to completion on the same image list, and that no shard or rank was '
        'lost. `listed_only` compares only the images that all runs list.',
        'Removing those images from {reference}',
    ),
    'missing_classes': Hypothesis(
        'class_mapping',
        '{run} has no detections of {examples}, of which {reference} has {count:,}',
        _CLASS_REMEDY,
        'Removing those classes from {reference}',
    ),
    'score_threshold': Hypothesis(
        'score_floor',
        '{run} has no score below {threshold}, and {reference} has {count:,} detections below it',
        _THRESHOLD_REMEDY,
        'Applying that threshold to {reference}',
    ),
    'count_limit': Hypothesis(
        'detection_cap',
        '{run} has at most {limit:,} detections per {group}, and {reference} has up to {count:,}',
        _LIMIT_REMEDY,
        'Applying that limit to {reference}',
    ),
    'rank_limit': Hypothesis(
        'detection_cap',
        "{run} has only detections from {reference}'s top {limit:,} per {group}, and {reference} "
        'has up to {count:,}',
        _LIMIT_REMEDY,
        'Applying that limit to {reference}',
    ),
    'stricter_nms': Hypothesis(
        'nms',
        _NMS_EVIDENCE + 'the same class',
        "{run}'s NMS is stricter. " + _NMS_REMEDY,
        'Suppressing them in {reference}',
    ),
    'class_agnostic_nms': Hypothesis(
        'nms',
        _NMS_EVIDENCE + 'any class',
        "{run}'s NMS is class-agnostic, or keeps one class per box. " + _NMS_REMEDY,
        'Suppressing them in {reference}',
    ),
    # Filters, observed as a curve that ends while recall is still increasing.
    'curve_ends_at_threshold': Hypothesis(
        'score_floor',
        'No detection has a score below {threshold:.3g}, and recall is still increasing there: the '
        'curve ends at recall {recall:.2f} and precision {precision:.2f}, with {tp_count:,} true '
        'positives at scores up to {band_end:.3g}',
        _THRESHOLD_REMEDY,
    ),
    'curve_ends_at_limit': Hypothesis(
        'detection_cap',
        '{image_count:,} images have exactly {limit:,} detections, and none has more. The '
        'lower-scoring half of those contains {tp_count:,} true positives, and {missed_count:,} '
        'ground-truth objects in those images are unmatched',
        _LIMIT_REMEDY,
    ),
}


def format_hypothesis(name: str, **values: object) -> Hypothesis:
    """Fill in the templates of one hypothesis.

    Args:
        name: A key of `HYPOTHESES`.
        **values: The template fields. `run` names the faulty run, and `reference` the other run.

    Returns:
        The hypothesis, with final text in every field.
    """
    hypothesis = HYPOTHESES[name]
    return replace(
        hypothesis,
        evidence=hypothesis.evidence.format(**values),
        remedy=hypothesis.remedy.format(**values),
        correction=hypothesis.correction.format(**values),
    )
