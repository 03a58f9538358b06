"""ROC and PR curves, AUC and mAP for mmdetection, equal to the official evaluators."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.ablation import Explanation as Explanation
    from .analysis.comparison import Comparison as Comparison
    from .analysis.diagnosis import Diagnosis as Diagnosis
    from .analysis.diagnosis import diagnose as diagnose
    from .apis.ablation import explain as explain
    from .apis.comparison import compare as compare
    from .apis.conversion import PortResult as PortResult
    from .apis.conversion import port as port
    from .apis.evaluation import evaluate as evaluate
    from .apis.plotting import draw_curves as draw_curves
    from .datasets.annotated_images import FDDBDataset as FDDBDataset
    from .engine.hooks import DetCurvesHook as DetCurvesHook
    from .engine.metric import DetCurvesMetric as DetCurvesMetric
    from .evaluation.evaluator import Evaluator as Evaluator
    from .evaluation.result import Result as Result
    from .formats.registry import read_detections as read_detections
    from .formats.registry import read_ground_truth as read_ground_truth
    from .formats.registry import write_detections as write_detections
    from .formats.registry import write_ground_truth as write_ground_truth
    from .reports.comparison import write_comparison as write_comparison
    from .reports.writer import write_report as write_report
    from .structures.records import Detections as Detections
    from .structures.records import GroundTruth as GroundTruth
    from .utils.errors import InputError as InputError

# Public names are imported on first access, so that importing the package does not import torch.
_PUBLIC_NAME_MODULES = {
    'Comparison': '.analysis.comparison',
    'DetCurvesHook': '.engine.hooks',
    'DetCurvesMetric': '.engine.metric',
    'Detections': '.structures.records',
    'Diagnosis': '.analysis.diagnosis',
    'Evaluator': '.evaluation.evaluator',
    'Explanation': '.analysis.ablation',
    'FDDBDataset': '.datasets.annotated_images',
    'GroundTruth': '.structures.records',
    'InputError': '.utils.errors',
    'PortResult': '.apis.conversion',
    'Result': '.evaluation.result',
    'compare': '.apis.comparison',
    'diagnose': '.analysis.diagnosis',
    'draw_curves': '.apis.plotting',
    'evaluate': '.apis.evaluation',
    'explain': '.apis.ablation',
    'port': '.apis.conversion',
    'read_detections': '.formats.registry',
    'read_ground_truth': '.formats.registry',
    'write_comparison': '.reports.comparison',
    'write_detections': '.formats.registry',
    'write_ground_truth': '.formats.registry',
    'write_report': '.reports.writer',
}
# Importing these modules adds their classes to mmengine's registries.
_REGISTRY_MODULES = (
    '.engine.hooks',
    '.engine.metric',
    '.datasets.annotated_images',
    '.datasets.samplers',
    '.datasets.transforms',
    '.models.yolo.detector',
)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_NAME_MODULES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(importlib.import_module(_PUBLIC_NAME_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_PUBLIC_NAME_MODULES])


def register() -> None:
    """Register this package's components with mmengine, and apply the compatibility patches.

    Call this before importing mmdet or loading a config. It is idempotent.
    """
    from .compat import apply_patches

    apply_patches()
    for module in _REGISTRY_MODULES:
        importlib.import_module(module, __name__)


if 'mmengine' in sys.modules:
    register()
