"""Score faults: corresponding boxes of two runs whose scores differ systematically.

The ground truth has no scores, so these hypotheses require a reference run.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...utils.arrays import FloatArray
from ..detection_matching import match_detections
from .base import Correction, Fault, RunPair
from .correspondences import TopKDetections, gather_matched, match_by_box
from .hypotheses import format_hypothesis
from .robust_fit import compute_fit_loss, fit_line

MIN_SCORE_PAIRS = 6
SCORE_NOISE = 1e-3
SATURATED_SCORE = 0.99  # Few formulas change a score above this value.
# In the unit of `compute_fit_loss`.
MIN_LOSS_REDUCTION = 0.5
PARAMETER_PENALTY = 0.2
MIN_BIASED_FRACTION = 0.8
MIN_BIASED_MEDIAN_IOU = 0.98


class ScoreSpace(NamedTuple):
    """An invertible element-wise function of scores."""

    encode: Callable[[FloatArray], FloatArray]
    decode: Callable[[FloatArray], FloatArray]


# These two avoid importing scipy.special, which would slow the start of every evaluation.
def _compute_logit(scores: FloatArray) -> FloatArray:
    probabilities = scores.clip(1e-15, 1 - 1e-15)
    return np.log(probabilities / (1 - probabilities))


def _compute_sigmoid(logits: FloatArray) -> FloatArray:
    return 1 / (1 + np.exp(-logits))


_LINEAR = ScoreSpace(np.positive, np.positive)
_LOG = ScoreSpace(lambda scores: np.log(scores.clip(1e-300)), np.exp)
_LOGIT = ScoreSpace(_compute_logit, _compute_sigmoid)


class ScoreModel(NamedTuple):
    """A formula that is a line after the scores of each run are encoded in their space.

    A `slope` or `intercept` of None is fitted.
    """

    template: str
    reference_space: ScoreSpace
    observed_space: ScoreSpace
    slope: float | None = None
    intercept: float | None = None


SCORE_MODELS = (
    ScoreModel('{slope:.3g} * s', _LINEAR, _LINEAR, intercept=0),
    ScoreModel('s ** {slope:.3g}', _LOG, _LOG, intercept=0),
    ScoreModel('sigmoid(s)', _LINEAR, _LOGIT, slope=1, intercept=0),
    ScoreModel('logit(s)', _LOGIT, _LINEAR, slope=1, intercept=0),
    ScoreModel('{slope:.3g} * s {intercept:+.3g}', _LINEAR, _LINEAR),
    ScoreModel('{factor:.3g} * s ** {slope:.3g}', _LOG, _LOG),
    ScoreModel('sigmoid({slope:.3g} * logit(s) {intercept:+.3g})', _LOGIT, _LOGIT),
)


class ScoreTransform(NamedTuple):
    """A `ScoreModel` with fitted parameters."""

    model: ScoreModel
    slope: float
    intercept: float

    @property
    def formula(self) -> str:
        return self.model.template.format(
            slope=self.slope, intercept=self.intercept, factor=np.exp(self.intercept)
        )

    def invert(self, scores: FloatArray) -> FloatArray:
        """Map (N,) observed scores to reference scores."""
        encoded = (self.model.observed_space.encode(scores) - self.intercept) / self.slope
        return self.model.reference_space.decode(encoded)


def find_score_faults_between_runs(run_pair: RunPair) -> list[Fault]:
    """Find a formula, or a consistent bias, that relates the scores of two runs.

    Args:
        run_pair: Two non-empty runs whose boxes are aligned.

    Returns:
        At most one fault. It is in the second run, unless only the first has scores outside [0, 1].
    """
    first, second = run_pair.runs
    run_index = 1
    if _is_outside_unit_range(first.score) and not _is_outside_unit_range(second.score):
        run_index = 0
    reference, observed = run_pair.runs[1 - run_index], run_pair.runs[run_index]
    names = {'run': run_pair.names[run_index], 'reference': run_pair.names[1 - run_index]}
    reference_scores, observed_scores = _match_scores(
        TopKDetections.from_detections(reference), TopKDetections.from_detections(observed)
    )
    if len(reference_scores) < MIN_SCORE_PAIRS:
        return []

    transform = _select_score_transform(reference_scores, observed_scores)
    if transform is not None:
        hypothesis = format_hypothesis('score_formula', formula=transform.formula, **names)
        scores = np.nan_to_num(transform.invert(observed.score))
        return [Fault(hypothesis, (Correction(run_index, {'score': scores}),))]

    changes = (observed_scores - reference_scores) / (np.abs(reference_scores) + SCORE_NOISE)
    if max((changes > 0.01).mean(), (changes < -0.01).mean()) < MIN_BIASED_FRACTION:
        return []
    pairs = match_detections(observed, reference)
    if len(pairs.iou) == 0 or np.median(pairs.iou) < MIN_BIASED_MEDIAN_IOU:
        return []
    hypothesis = format_hypothesis('score_bias', change=np.median(changes), **names)
    scores = observed.score.copy()
    scores[pairs.a] = reference.score[pairs.b]
    return [Fault(hypothesis, (Correction(run_index, {'score': scores}),))]


def _is_outside_unit_range(scores: FloatArray) -> bool:
    return bool(scores.min() < -0.1 or scores.max() > 1.1)


def _match_scores(
    reference: TopKDetections, observed: TopKDetections
) -> tuple[FloatArray, FloatArray]:
    """Return the (P,) reference and observed scores of equal boxes, by ascending reference."""
    matches = match_by_box(reference, observed)
    distances = np.abs(gather_matched(observed.boxes, matches) - reference.boxes).max(axis=2)
    is_selected = distances < 1.5 + 0.1 * np.abs(reference.boxes[..., 2:]).max(axis=2)
    is_unsaturated = is_selected & (reference.scores < SATURATED_SCORE)
    if np.count_nonzero(is_unsaturated) >= 2 * MIN_SCORE_PAIRS:
        is_selected = is_unsaturated
    order = np.argsort(reference.scores[is_selected])
    observed_scores = gather_matched(observed.scores, matches)
    return reference.scores[is_selected][order], observed_scores[is_selected][order]


def _select_score_transform(reference: FloatArray, observed: FloatArray) -> ScoreTransform | None:
    """Return the increasing transform with the lowest penalized loss, if it beats the identity."""
    best_transform = None
    best_cost = compute_fit_loss(np.abs(observed - reference), SCORE_NOISE) - MIN_LOSS_REDUCTION
    for model in SCORE_MODELS:
        x, y = model.reference_space.encode(reference), model.observed_space.encode(observed)
        line = fit_line(x, y, model.slope, model.intercept)
        transform = ScoreTransform(model, line.slope.item(), line.intercept.item())
        cost = compute_fit_loss(np.abs(transform.invert(observed) - reference), SCORE_NOISE)
        cost += PARAMETER_PENALTY * (model.slope, model.intercept).count(None)
        if transform.slope > 0 and cost < best_cost:
            best_transform, best_cost = transform, cost
    return best_transform
