"""`DetCurvesMetric`: the entry point for mmengine's validation and test loops."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_world_size, is_main_process
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from ..analysis.diagnosis import DEFAULT_TARGET_PRECISION, validate_target_precision
from ..analysis.diagnosis import diagnose as compute_diagnosis
from ..analysis.faults.attribution import add_pipeline_findings
from ..evaluation.pipeline import check_ground_truth
from ..evaluation.protocols.registry import rebuild_protocol
from ..evaluation.result import Result
from ..formats import coco
from ..formats.ownership import InputFiles, write_file
from ..reports.diagnosis import format_diagnosis
from ..reports.tables import format_summary
from ..reports.writer import read_published_curves
from ..structures.records import Detections, GroundTruth
from ..utils.arrays import Array
from ..utils.errors import InputError
from .config import resolve_protocol
from .distributed import evaluate_on_all_ranks
from .epoch import Epoch, EpochCollector, EpochSetup, EpochShard
from .ground_truth import load_annotations
from .leaf_datasets import LeafDataset, get_class_names, get_leaf_datasets
from .publisher import Publisher, log_and_suppress_errors, log_findings, log_message
from .runner_context import DEFAULT_PREFIX, RunnerContext


@dataclass(slots=True)
class SampleReference:
    """An entry of `DetCurvesMetric.results`, which mmengine expects to have one for each sample."""

    source: EpochCollector | EpochShard  # pickling turns the first into the second
    index: int


@METRICS.register_module()
class DetCurvesMetric(BaseMetric):
    """Computes ROC and PR curves, AUC and mAP for boxes.

    Args:
        protocol: The protocol's name. The default is `coco`, or that of an inherited `eval_mode`.
        ann_file: The ground truth. The default is the dataset's annotations.
        iou_thr: The IoU threshold of the curves and the counts.
        classwise: Whether to log and return the primary metric of each class.
        max_fppi: The AUC covers 0 to this many false positives per image.
        max_dets: The limit on detections per image and class, or pycocotools' `maxDets` list.
        iou_thrs: The IoU thresholds that AP averages over.
        save_records: Whether to write the detections after each validation too.
        published: FDDB ROC files to plot for comparison.
        format_only: Whether to write the detections without computing metrics.
        outfile_prefix: If given, COCO results are also written to `<outfile_prefix>.bbox.json`.
        backend_args: The storage backend of `ann_file` and the images.
        prefix: The prefix of the returned keys.
        diagnose: Whether to log, store and return the diagnosis.
        wanted_precision: The target precision for which the diagnosis finds score thresholds.
        inherited: The options that a config inherits from CocoMetric or VOCMetric.

    Attributes:
        result: The `Result` of the latest evaluation, on rank 0.
    """

    default_prefix = DEFAULT_PREFIX
    results: list[SampleReference]

    def __init__(
        self,
        protocol: str | None = None,
        ann_file: str | os.PathLike[str] | None = None,
        iou_thr: float = 0.5,
        classwise: bool = False,
        max_fppi: float = 1.0,
        max_dets: int | Sequence[int] | None = None,
        iou_thrs: float | Sequence[float] | None = None,
        save_records: bool = False,
        published: Sequence[str] = (),
        format_only: bool = False,
        outfile_prefix: str | None = None,
        backend_args: dict[str, Any] | None = None,
        prefix: str | None = None,
        diagnose: bool = False,
        wanted_precision: float = DEFAULT_TARGET_PRECISION,
        **inherited: Any,
    ) -> None:
        super().__init__(prefix=prefix)
        options = dict(iou_thr=iou_thr, iou_thrs=iou_thrs, max_dets=max_dets, max_fppi=max_fppi)
        self.protocol = resolve_protocol(protocol, options, inherited)
        self.ann_file = os.fspath(ann_file) if ann_file else None
        self.backend_args, self.classwise = backend_args, classwise
        self.format_only, self.outfile_prefix = format_only, outfile_prefix
        self.diagnose, self.wanted_precision = diagnose, validate_target_precision(wanted_precision)
        self.result: Result | None = None
        self._published_curves = read_published_curves(self.protocol, published)
        self._publisher = Publisher(save_records, self._published_curves)
        self._context: RunnerContext | None = None
        self._dataset: Any = None
        self._leaf_datasets: list[LeafDataset] = []
        self._setup: EpochSetup | None = None

    @property
    def dataset_meta(self) -> Any:
        return self._dataset_meta

    @dataset_meta.setter
    def dataset_meta(self, dataset_meta: Any) -> None:
        # A loop sets this when it is built, so a wrong file or class fails before any training.
        self._dataset_meta = dataset_meta
        self._update_context()
        if self._context and is_main_process():
            annotations = self._get_setup().annotations
            needs_metrics = not (self.format_only or self._context.is_testing)
            if needs_metrics and annotations and annotations.ground_truth.is_annotated:
                check_ground_truth(annotations.ground_truth, self.protocol)

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        """Add a batch. The IoUs are computed on the predictions' device, one chunk at a time."""
        collector = self.results[-1].source if self.results else self._start_epoch()
        assert isinstance(collector, EpochCollector)
        for sample in data_samples:
            collector.add_sample(sample)
            self.results.append(SampleReference(collector, len(self.results)))

    def evaluate(self, size: int) -> dict[str, float]:
        """Compute the metrics. Ranks exchange data through the process group, not a directory.

        Args:
            size: The number of samples without the sampler's padding.

        Returns:
            The metrics by prefixed key, on every rank.
        """
        source = self.results[-1].source if self.results else self._start_epoch()
        assert isinstance(source, EpochCollector)
        sample_count, self.results = len(self.results), []
        if get_world_size() > 1:
            keys = [key for dataset in self._leaf_datasets for key in dataset.image_keys]
            metrics = evaluate_on_all_ranks(source.get_shard, keys, size, self._evaluate_shards)
        else:
            metrics = self._evaluate_shards(
                [source.get_shard()], np.arange(min(size, sample_count))
            )
        return {f'{self.prefix}/{key}': value for key, value in metrics.items()}

    def compute_metrics(self, results: list[SampleReference]) -> dict[str, float]:
        """Return the unprefixed metrics for a selection of the `results` of any ranks."""
        shards: list[EpochShard] = []
        offsets: dict[int, int] = {}
        for source in {id(reference.source): reference.source for reference in results}.values():
            offsets[id(source)] = sum(len(shard.keys) for shard in shards)
            shards.append(source.get_shard() if isinstance(source, EpochCollector) else source)
        indices = [offsets[id(reference.source)] + reference.index for reference in results]
        return self._evaluate_shards(shards, np.array(indices, np.int64))

    def _update_context(self) -> None:
        """Find the calling loop and its dataset. This is done once per epoch."""
        self._context = RunnerContext.find_from_stack(self)
        dataset = self._context.dataset if self._context else None
        if dataset is not self._dataset:
            self._dataset, self._leaf_datasets = dataset, get_leaf_datasets(dataset)
            self._setup = None

    def _get_setup(self) -> EpochSetup:
        """Return the setup, which is loaded once for each dataset and list of classes."""
        class_names = get_class_names(getattr(self._dataset, 'metainfo', None) or self.dataset_meta)
        if self._setup is None or self._setup.class_names != class_names:
            datasets, annotations = self._leaf_datasets, None
            input_size = max((dataset.yolov5_input_size for dataset in datasets), default=0)
            protocol = rebuild_protocol(self.protocol, input_size=input_size)
            if self.ann_file or datasets:
                annotations = load_annotations(
                    self.ann_file, self.backend_args, datasets, class_names, protocol
                )
            self._setup = EpochSetup(protocol, class_names, annotations)
        return self._setup

    def _start_epoch(self) -> EpochCollector:
        self._update_context()
        setup = None
        if not self.format_only:
            # If only rank 0 can read the annotations, it does the matching. If it cannot read them
            # either, `evaluate` raises the error on all ranks.
            with suppress(InputError, OSError):
                setup = self._get_setup()
        keeps_ground_truth = not (self.ann_file or self._leaf_datasets)
        return EpochCollector(
            setup, keeps_ground_truth, partial(log_message, level=logging.WARNING)
        )

    def _evaluate_shards(self, shards: Sequence[EpochShard], indices: Array) -> dict[str, float]:
        self.result = None
        epoch = Epoch(self._get_setup(), shards, indices)
        is_annotated = epoch.ground_truth.is_annotated
        # A test set is often saved with an empty list of annotations.
        if self._context and self._context.is_testing and not len(epoch.annotations.ground_truth):
            is_annotated = False
        if self.format_only or not is_annotated:
            ground_truth = replace(epoch.ground_truth, is_annotated=is_annotated)
            self._publish_detections(ground_truth, epoch.resolve_label_order(is_annotated))
            return {}
        self.result = add_pipeline_findings(epoch.evaluate())
        return self._publish_result(self.result)

    def _publish_result(self, result: Result) -> dict[str, float]:
        scalars = {**result.metrics, **(_get_class_scalars(result) if self.classwise else {})}
        summary = format_summary(result, self.classwise)
        log_message(f'{self.prefix} (iou_device: {result.iou_device}):\n{summary}\n')
        diagnosis = compute_diagnosis(result, self.wanted_precision) if self.diagnose else None
        if diagnosis:
            scalars.update(diagnosis.metrics)
            log_message(f'{self.prefix}:\n{format_diagnosis(diagnosis, self.classwise)}\n')
        log_findings(self.prefix, result.findings)
        inputs = self._collect_inputs()
        with log_and_suppress_errors(f'{self.outfile_prefix}.bbox.json'):
            self._write_outfile(result.inputs.detections, inputs)
        if self._context:
            self._publisher.publish(self._context, result, scalars, diagnosis, inputs)
        return scalars

    def _publish_detections(self, ground_truth: GroundTruth, detections: Detections) -> None:
        context, inputs = self._context, self._collect_inputs()
        log_findings(self.prefix, detections.findings)
        is_validation = context is not None and not context.is_testing
        outfile = f'{self.outfile_prefix}.bbox.json'
        with log_and_suppress_errors(outfile) if is_validation else nullcontext():
            self._write_outfile(detections, inputs)
        reason = 'format_only is set' if self.format_only else 'the data has no annotations'
        if context:
            self._publisher.publish_records(context, ground_truth, detections, inputs)
            reason += f'. The detections are in {context.output_directory}'
        log_message(f'{self.prefix}: no metrics, because {reason}')

    def _collect_inputs(self) -> InputFiles:
        """Return the annotation files and published curves, which no output may replace."""
        paths = [self.ann_file, *(dataset.ann_file for dataset in self._leaf_datasets)]
        return InputFiles(paths=[*paths, *(curve.path for curve in self._published_curves)])

    def _write_outfile(self, detections: Detections, inputs: InputFiles) -> None:
        if self.outfile_prefix:
            path = Path(f'{self.outfile_prefix}.bbox.json')
            write_file(path, coco.encode_detections(detections), inputs)


def _get_class_scalars(result: Result) -> dict[str, float]:
    """Return each class's primary metric, under the key `<metric>/<class>`."""
    metric, scalars = result.protocol.primary_metric, {}
    for name, value in result.get_class_values(metric).items():
        # mmengine logs a running mean for any key that contains these words, as in 'glossy ibis'.
        escaped_name = re.sub('loss|time|grad_norm', lambda word: word[0].capitalize(), name)
        scalars[f'{metric}/{escaped_name}'] = value
    return scalars
