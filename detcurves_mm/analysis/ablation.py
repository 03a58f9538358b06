"""Attribution of a metric difference between two test configs to their individual settings."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..evaluation.result import FORMAT_VERSION, Result
from .bootstrap import DEFAULT_RESAMPLE_COUNT, Interval, resample_primary_metric

ORDER_NOTE = (
    'The contributions depend on the order: each setting is changed after all preceding settings.'
)


class SettingChange(NamedTuple):
    """A setting's name and its two display values. None means that the setting is disabled."""

    rule: str
    before: Any
    after: Any


@dataclass(frozen=True)
class AblationStep:
    """The fields of a `SettingChange`, and the metric difference that the change causes."""

    rule: str
    before: Any
    after: Any
    delta: Interval


@dataclass(frozen=True)
class Explanation:
    """The contribution of each setting to the metric difference between two test configs.

    Attributes:
        metric: The key of the protocol's primary metric.
        higher_is_better: Whether an increase of that metric is an improvement.
        start_name: The display name of the start config.
        end_name: The display name of the target config or recipe.
        start: The metric under the start config.
        end: The metric under the target.
        gap: `end - start`, with its paired 95% confidence interval.
        steps: One step per setting that differs. Their deltas sum to `gap.value`.
    """

    metric: str
    higher_is_better: bool
    start_name: str
    end_name: str
    start: float
    end: float
    gap: Interval
    steps: tuple[AblationStep, ...]

    @classmethod
    def from_results(
        cls,
        changes: Sequence[SettingChange],
        results: Iterable[Result],
        start_name: str,
        end_name: str,
    ) -> 'Explanation':
        """Compute the metric difference of every change.

        Args:
            changes: The setting changes, in the order in which they were applied.
            results: The result before the first change, then the result after each change. All
                have the same images and primary metric. They are consumed one at a time.
            start_name: The display name of the start config.
            end_name: The display name of the target.

        Returns:
            The explanation, with one step per change.
        """
        values, resampled = [], []
        for result in results:
            spec = result.protocol.primary_spec
            values.append(result.primary_value)
            # A fixed seed draws the same images for every result, so the differences are paired.
            resampled.append(resample_primary_metric([result], DEFAULT_RESAMPLE_COUNT, seed=0)[0])

        def compute_delta(before: int, after: int) -> Interval:
            return Interval.from_resamples(
                values[after] - values[before], resampled[after] - resampled[before]
            )

        steps = tuple(
            AblationStep(*change, compute_delta(index, index + 1))
            for index, change in enumerate(changes)
        )
        return cls(
            spec.key,
            bool(spec.higher_is_better),
            start_name,
            end_name,
            values[0],
            values[-1],
            compute_delta(0, -1),
            steps,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the content of explanation.json."""
        return json.loads(self.to_json())

    def to_json(self) -> str:
        """Return the text of explanation.json."""
        steps = [
            {
                'rule': step.rule,
                'from': step.before,
                'to': step.after,
                'delta': step.delta.value,
                'low': step.delta.low,
                'high': step.delta.high,
            }
            for step in self.steps
        ]
        content = {
            'format_version': FORMAT_VERSION,
            'start': self.start,
            'end': self.end,
            'gap': asdict(self.gap),
            'steps': steps,
            'note': ORDER_NOTE,
        }
        return json.dumps(content, indent=2) + '\n'
