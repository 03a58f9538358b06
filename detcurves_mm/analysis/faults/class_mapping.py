"""Label faults: corresponding boxes whose classes differ systematically."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...structures.records import Catalog, Detections, GroundTruth
from ...utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ..detection_matching import DetectionMatches, match_detections
from .base import Correction, Fault, RunPair
from .correspondences import GroundTruthSample
from .hypotheses import Hypothesis, format_hypothesis
from .robust_fit import is_significant

MIN_RELABELED_PAIRS = 5
MAX_EXAMPLES = 3
# A renumbering is preferred if it explains this fraction of what the majority vote explains.
MIN_RENUMBERING_AGREEMENT = 0.98
MIN_GT_VOTE_FRACTION = 0.75
MIN_RUN_VOTE_FRACTION = 0.6
MIN_RUN_CLASS_COVERAGE = 0.4
SAME_BOX_IOU_THRS = (0.97, 0.8)
# Score differences between runs, relative to the higher score.
SAME_CLASS_SCORE_TOLERANCE = 0.02
ANY_CLASS_SCORE_TOLERANCE = 0.2


class LabelVotes(NamedTuple):
    """A sparse confusion matrix of P box pairs, with M non-empty cells.

    Attributes:
        reference_labels: (M,) label in the ground truth or in the reference run.
        observed_labels: (M,) label in the run under test.
        counts: (M,) number of pairs.
        weights: (M,) total weight of the pairs.
        pair_cells: (P,) cell index of each pair.
    """

    reference_labels: Array
    observed_labels: Array
    counts: Array
    weights: Array
    pair_cells: Array

    @classmethod
    def from_pairs(
        cls, reference_labels: Array, observed_labels: Array, weights: FloatArray, class_count: int
    ) -> 'LabelVotes':
        """Accumulate the (P,) labels and `weights` of the box pairs."""
        keys = reference_labels.astype(np.int64) * class_count + observed_labels
        cell_keys, pair_cells, counts = np.unique(keys, return_inverse=True, return_counts=True)
        rows, columns = np.divmod(cell_keys, class_count)
        return cls(rows, columns, counts, np.bincount(pair_cells, weights), pair_cells)

    @property
    def is_relabeled(self) -> BoolArray:
        """(M,) True for the off-diagonal cells."""
        return self.reference_labels != self.observed_labels

    def sum_weights_by(self, labels: Array) -> Array:
        """Return the (M,) row or column total of each cell, given its row or column `labels`."""
        return np.bincount(labels, self.weights)[labels]

    def mask_explained_cells(self, mapping: 'LabelMapping') -> BoolArray:
        """Return an (M,) mask of the cells whose observed label `mapping` corrects or preserves."""
        return mapping.labels[self.observed_labels] == self.reference_labels


class LabelMapping(NamedTuple):
    """A candidate correction of labels.

    Attributes:
        name: A key of `HYPOTHESES`.
        labels: (C,) corrected label for each observed label.
        shift: The constant that the fault adds to each label, index or category ID.
    """

    name: str
    labels: Array
    shift: int = 0


def search_label_mapping(
    catalog: Catalog, votes: LabelVotes, is_dominant: BoolArray, allow_renumbering: bool = True
) -> LabelMapping:
    """Find the mapping from observed to reference labels that best explains `votes`.

    Args:
        catalog: The classes.
        votes: The labels of corresponding boxes. At least one pair must have different labels.
        is_dominant: (M,) True for the cells with enough support to map their class individually.
        allow_renumbering: If False, return the majority vote even if a renumbering fits.

    Returns:
        A known renumbering if it fits about as well as the majority vote, otherwise that vote.
    """
    # If several classes were merged into one, the class with the highest weight is assigned last.
    cells = np.flatnonzero(is_dominant)[np.argsort(votes.weights[is_dominant])]
    majority = LabelMapping('label_permutation', np.arange(catalog.class_count))
    majority.labels[votes.observed_labels[cells]] = votes.reference_labels[cells]
    if not allow_renumbering:
        return majority

    renumbering = max(
        _generate_renumberings(catalog, votes),
        key=lambda mapping: votes.weights[votes.mask_explained_cells(mapping)].sum(),
    )
    renumbering_mask = votes.mask_explained_cells(renumbering)
    majority_mask = is_dominant | votes.mask_explained_cells(majority)
    for weights in (votes.weights, np.where(votes.is_relabeled, votes.weights, 0)):
        min_weight = MIN_RENUMBERING_AGREEMENT * weights[majority_mask].sum()
        if weights[renumbering_mask].sum() < min_weight:
            return majority
    return renumbering


def _generate_renumberings(catalog: Catalog, votes: LabelVotes) -> Iterator[LabelMapping]:
    """Yield the known numbering errors, simplest first."""
    class_count = catalog.class_count
    labels = np.arange(class_count)
    shifts = (votes.observed_labels - votes.reference_labels) % class_count
    shift = int(np.bincount(shifts[votes.is_relabeled], votes.weights[votes.is_relabeled]).argmax())
    if 2 * shift > class_count:
        shift -= class_count
    yield LabelMapping('label_shift', (labels - shift) % class_count, shift)
    yield LabelMapping('alphabetical_labels', np.argsort(catalog.class_names, kind='stable'))

    # Category IDs can be non-contiguous, as in COCO, so the remaining errors are not label shifts.
    category_ids = np.array(catalog.class_ids)
    if category_ids.dtype.kind != 'i':
        return
    id_ranks = np.argsort(np.argsort(category_ids))
    for class_indices in (labels, id_ranks):
        for shift in (0, 1):
            mapping = _look_up_labels(category_ids - shift, class_indices)
            yield LabelMapping('indices_as_ids', mapping, shift)
    for shift in (1, -1):
        mapping = _look_up_labels(category_ids - shift, category_ids)
        yield LabelMapping('category_id_shift', mapping, shift)
    for first_index in (0, 1):
        yield LabelMapping('ids_as_indices', _look_up_labels(id_ranks + first_index, category_ids))


def _look_up_labels(queries: Array, keys: Array) -> Array:
    """Return the index in (C,) `keys` of each of (C,) `queries`, or its own index if absent."""
    order = np.argsort(keys)
    indices = order[np.searchsorted(keys, queries, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[indices] == queries, indices, np.arange(len(keys)))


def _describe_mapping(
    catalog: Catalog, mapping: LabelMapping, votes: LabelVotes, example_mask: BoolArray
) -> Hypothesis:
    """Describe `mapping`, with the highest-weight cells in the (M,) `example_mask` as examples."""
    class_names = catalog.unique_class_names
    cells = np.flatnonzero(example_mask)[np.argsort(-votes.weights[example_mask], kind='stable')]
    examples = [
        f'{class_names[votes.observed_labels[cell]]!r} instead of '
        f'{class_names[votes.reference_labels[cell]]!r}'
        for cell in cells[:MAX_EXAMPLES]
    ]
    if len(cells) > MAX_EXAMPLES:
        examples.append(f'and {len(cells) - MAX_EXAMPLES:,} more')
    return format_hypothesis(mapping.name, shift=mapping.shift, examples=', '.join(examples))


def find_label_fault_against_ground_truth(sample: GroundTruthSample) -> Fault | None:
    """Find a label mapping that significantly improves the agreement with the ground truth.

    Args:
        sample: The detections on which mappings are evaluated. Their boxes must be correct.

    Returns:
        The fault, or None.
    """
    gt_indices = sample.match_boxes(sample.boxes).gt_indices
    is_matched = gt_indices >= 0
    observed = sample.detections.label[sample.detection_indices[is_matched]]
    reference = sample.ground_truth.label[gt_indices[is_matched]]
    if np.count_nonzero(observed != reference) < MIN_RELABELED_PAIRS:
        return None
    if np.ptp(observed) == 0 and np.ptp(reference) > 0:
        return None  # A model that predicts a single class is inaccurate, not misnumbered.

    catalog = sample.ground_truth.catalog
    class_count = catalog.class_count
    votes = LabelVotes.from_pairs(reference, observed, np.ones(len(observed)), class_count)
    class_totals = np.maximum(
        votes.sum_weights_by(votes.reference_labels), votes.sum_weights_by(votes.observed_labels)
    )
    is_dominant = votes.counts >= np.maximum(
        MIN_RELABELED_PAIRS, MIN_GT_VOTE_FRACTION * class_totals
    )
    mapping = search_label_mapping(catalog, votes, is_dominant)
    if not _is_significant_relabeling(reference, observed, mapping.labels[observed], class_count):
        return None
    example_mask = votes.is_relabeled & votes.mask_explained_cells(mapping)
    hypothesis = _describe_mapping(catalog, mapping, votes, example_mask)
    correction = Correction(0, {'label': mapping.labels[sample.detections.label]})
    return Fault(hypothesis.prefix_evidence('The labels appear to be'), (correction,))


def _is_significant_relabeling(
    reference: Array, observed: Array, corrected: Array, class_count: int
) -> bool:
    """Test whether the (P,) `corrected` labels outperform both `observed` and random guessing."""
    old_accuracy = (observed == reference).astype(np.float64)
    new_accuracy = (corrected == reference).astype(np.float64)
    gains, is_changed = new_accuracy - old_accuracy, corrected != observed
    if not is_significant(gains) or gains.sum() < is_changed.sum() / 2:
        return False
    # Random labels also gain from a mapping to a frequent class, but only by its frequency.
    chance_accuracy = np.bincount(reference, minlength=class_count)[corrected] / len(reference)
    return chance_accuracy.min() == 1 or is_significant(
        (new_accuracy - chance_accuracy)[is_changed]
    )


def find_label_faults_between_runs(run_pair: RunPair) -> list[Fault]:
    """Find a label mapping between two runs.

    Args:
        run_pair: Two non-empty runs whose boxes and scores are aligned.

    Returns:
        At most one fault, in the run whose labels agree less with the ground truth.
    """
    first, second = run_pair.runs
    catalog = first.catalog
    if catalog.class_count < 2:
        return []
    # The smaller run selects, because surplus detections would take the matches of others.
    if len(first) < len(second):
        pairs = _match_same_boxes(first, second)
    else:
        pairs = _match_same_boxes(second, first).swapped
    first_support = _sum_plausible_scores(run_pair.ground_truth, first, pairs.a)
    second_support = _sum_plausible_scores(run_pair.ground_truth, second, pairs.b)
    run_index = 1
    if first_support < second_support:
        run_index, pairs = 0, pairs.swapped
    reference, observed = run_pair.runs[1 - run_index], run_pair.runs[run_index]

    votes, is_dominant = _count_run_votes(reference, observed, pairs)
    is_remapped = is_dominant & votes.is_relabeled
    class_count, pair_count = int(is_remapped.sum()), int(votes.counts[is_remapped].sum())
    if pair_count < max(MIN_RELABELED_PAIRS, 2 * class_count):
        return []
    # One or two remapped classes are too little evidence for a renumbering of all classes.
    mapping = search_label_mapping(catalog, votes, is_dominant, allow_renumbering=class_count > 2)
    labels = mapping.labels[observed.label]
    if mapping.name == 'label_permutation':
        # A per-class mapping cannot separate merged classes, so copy the labels of the matches.
        is_copied = is_dominant[votes.pair_cells]
        labels[pairs.b[is_copied]] = reference.label[pairs.a[is_copied]]

    run_name, reference_name = run_pair.names[run_index], run_pair.names[1 - run_index]
    hypothesis = _describe_mapping(catalog, mapping, votes, is_remapped).prefix_evidence(
        f"{pair_count:,} of {reference_name}'s boxes have a different class in {run_name}, whose "
        'labels are'
    )
    return [Fault(hypothesis, (Correction(run_index, {'label': labels}),))]


def _match_same_boxes(first: Detections, second: Detections) -> DetectionMatches:
    """Match detections with nearly equal boxes and scores, regardless of their class."""

    def match(
        first: Detections, second: Detections, any_class: bool, tolerance: float
    ) -> DetectionMatches:
        pairs = match_detections(first, second, SAME_BOX_IOU_THRS, any_class)
        first_scores, second_scores = first.score[pairs.a], second.score[pairs.b]
        max_differences = tolerance * np.maximum(np.abs(first_scores), np.abs(second_scores))
        return pairs.select(np.abs(first_scores - second_scores) <= max_differences)

    # Matching within classes first leaves few detections for the slower class-agnostic pass.
    same_class = match(first, second, False, SAME_CLASS_SCORE_TOLERANCE)
    first_indices = np.delete(np.arange(len(first)), same_class.a)
    second_indices = np.delete(np.arange(len(second)), same_class.b)
    unmatched_runs = first.select_rows(first_indices), second.select_rows(second_indices)
    any_class = match(*unmatched_runs, True, ANY_CLASS_SCORE_TOLERANCE)
    return DetectionMatches(
        np.append(same_class.a, first_indices[any_class.a]),
        np.append(same_class.b, second_indices[any_class.b]),
        np.append(same_class.iou, any_class.iou),
    )


def _sum_plausible_scores(ground_truth: GroundTruth, run: Detections, indices: IndexArray) -> float:
    """Sum the scores at `indices` whose image contains ground truth of the predicted class."""
    class_count = run.catalog.class_count
    keys = run.image[indices].astype(np.int64) * class_count + run.label[indices]
    gt_keys = ground_truth.image.astype(np.int64) * class_count + ground_truth.label
    return float(run.score[indices][np.isin(keys, gt_keys)].sum())


def _count_run_votes(
    reference: Detections, observed: Detections, pairs: DetectionMatches
) -> tuple[LabelVotes, BoolArray]:
    """Return the votes of `pairs`, and the (M,) mask of the dominant cells."""
    # Votes are weighted by score, because low-scoring boxes appear under many classes.
    reference_weights, observed_weights = (
        np.abs(run.score) + 1e-9 for run in (reference, observed)
    )
    votes = LabelVotes.from_pairs(
        reference.label[pairs.a],
        observed.label[pairs.b],
        reference_weights[pairs.a],
        reference.catalog.class_count,
    )
    # Another fault can remove much of a class from either run, so use the smaller total.
    class_totals = np.minimum(
        np.bincount(reference.label, reference_weights)[votes.reference_labels],
        np.bincount(observed.label, observed_weights)[votes.observed_labels],
    )
    min_weights = np.maximum(
        MIN_RUN_VOTE_FRACTION * votes.sum_weights_by(votes.reference_labels),
        MIN_RUN_CLASS_COVERAGE * class_totals,
    )
    return votes, votes.weights > min_weights
