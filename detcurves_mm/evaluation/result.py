"""`Result`: the metrics, counts, curves and findings of one evaluation."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..structures.records import Detections, GroundTruth, RecordPair
from ..utils.arrays import FloatArray
from ..utils.errors import Finding
from .accumulator import Accumulator
from .curves import Curve
from .match_result import MatchResult
from .protocols.base import CURVE_AP_KEY, MAIN_CURVE, Protocol

FORMAT_VERSION = 1
UNDEFINED_VALUE = -1.0  # the per-class value of a metric that needs ground truth, without any


@dataclass(frozen=True, eq=False)
class Result:
    """The result of an evaluation. The per-class curves are built on first use.

    Attributes:
        metrics: The protocol's metrics by key.
        counts: `images`, `detections`, `ground_truth`, `tp`, `fp` and `over_cap`.
        findings: Notes about the input or the metrics.
        iou_device: The device type that computed the IoUs: `cpu`, `cuda` or `cpu+cuda`.
        inputs: The records before the protocol's preprocessing.
    """

    metrics: dict[str, float]
    counts: dict[str, int]
    findings: tuple[Finding, ...]
    iou_device: str
    inputs: RecordPair = field(repr=False)
    _accumulator: Accumulator = field(repr=False)
    _class_means: dict[str, FloatArray] = field(repr=False)  # (classes,) values behind each mean

    @property
    def match_result(self) -> MatchResult:
        return self._accumulator.match_result

    @property
    def protocol(self) -> Protocol:
        return self.match_result.protocol

    @property
    def ground_truth(self) -> GroundTruth:
        """The preprocessed ground truth, whose rows `match_result` indexes."""
        return self.match_result.ground_truth

    @property
    def detections(self) -> Detections:
        """The preprocessed detections, whose rows `match_result` indexes."""
        return self.match_result.detections

    @property
    def class_names(self) -> tuple[str, ...]:
        """The unique names that are the keys of the per-class values."""
        return self.ground_truth.catalog.unique_class_names

    @property
    def primary_value(self) -> float:
        """The value of the protocol's primary metric."""
        return self.metrics[self.protocol.primary_metric]

    @property
    def curve(self) -> Curve:
        """The main curve, with all classes pooled."""
        return self._accumulator.get_pooled_curves(MAIN_CURVE)[0]

    @property
    def other_curves(self) -> dict[str, Curve]:
        """The protocol's other pooled curves, such as FDDB's `continuous`."""
        names = [spec.name for spec in self.protocol.other_curves]
        return {name: self._accumulator.get_pooled_curves(name)[0] for name in names}

    @cached_property
    def class_curves(self) -> dict[str, Curve]:
        """The main curve of each class."""
        curves = [curve for [curve] in self._accumulator.iterate_class_curves(MAIN_CURVE)]
        return dict(zip(self.class_names, curves, strict=True))

    @cached_property
    def per_class(self) -> dict[str, dict[str, float]]:
        """For each class: its metrics, `curve_ap`, `ground_truth`, `tp` and `fp`."""
        keys = [*self.metrics, CURVE_AP_KEY]
        columns = {key: values for key in keys if (values := self.get_class_values(key))}
        return {
            name: {
                **{key: values[name] for key, values in columns.items()},
                **count_outcomes(curve),
            }
            for name, curve in self.class_curves.items()
        }

    @property
    def mean_curve_ap(self) -> float:
        """The mean over classes of the AP at the curves' IoU threshold; 0 without ground truth."""
        values = [ap for ap in self.get_class_values(CURVE_AP_KEY).values() if ap >= 0]
        return sum(values) / max(len(values), 1)

    def get_class_values(self, key: str) -> dict[str, float]:
        """Get one metric for each class, without computing the other metrics.

        Args:
            key: A key of `metrics`, or `curve_ap`.

        Returns:
            The value, or -1 if it is undefined, by class name. Empty if there is only a total.
        """
        values = self._class_means.get(key)
        if values is None:
            spec = {spec.key: spec for spec in self.protocol.metrics}[key]
            values = spec.reducer.compute_per_class(spec, self._accumulator)
        if values is None:
            return {}
        values = np.where(np.isnan(values), UNDEFINED_VALUE, values)
        return dict(zip(self.class_names, values.ravel().tolist(), strict=True))

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints and `metrics.json` contains."""
        return {
            'format_version': FORMAT_VERSION,
            'protocol': self.protocol.name,
            'iou_thr': self.protocol.curve_iou,
            'max_fppi': self.protocol.max_fppi,
            'iou_device': self.iou_device,
            'metrics': self.metrics,
            'counts': self.counts,
            'per_class': self.per_class,
            'findings': [asdict(finding) for finding in self.findings],
        }

    def to_json(self) -> str:
        """Return `to_dict` as JSON text."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + '\n'


def count_outcomes(curve: Curve) -> dict[str, int]:
    """Return `ground_truth`, `tp` and `fp` at the lowest threshold of `curve`."""
    return {'ground_truth': curve.gt_count, **curve.totals._asdict()}
