"""The speed of ported models: commands, test runs, and post-processing against mmdet's head."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine import Config, ConfigDict
from mmengine.runner import Runner

import detcurves_mm as dc
from detcurves_mm.models.yolo.detector import PortedYOLOHead
from detcurves_mm.models.yolo.recipes import get_recipe_test_cfg

from .commands import DETCURVES, measure_command
from .timing import measure_median_seconds

MODEL_FILES = {
    'Yolo-Fastest, 320': ['darknet/yolo-fastest-1.1.cfg', 'darknet/yolo-fastest-1.1.weights'],
    'YOLOv5n, 640': ['yolov5/yolov5n.pt'],
}
HEAD_IMAGE_COUNT = 32


class _HeadInput(NamedTuple):
    logits: list[torch.Tensor]  # (batch, channels, height, width) per output level
    image_metas: list[dict[str, Any]]


def benchmark_ports(data_directory: Path) -> None:
    """Measure the models in `data_directory`, the yolo/ directory of the reference data."""
    dc.register()
    coco_mini = data_directory / 'coco_mini'
    dataset_flags = '--annotations', coco_mini / 'instances.json', '--images', coco_mini / 'images'
    for label, file_names in MODEL_FILES.items():
        print(f'  {label}, on 80 images:')
        source_paths = [data_directory / name for name in file_names]
        with tempfile.TemporaryDirectory() as directory:
            config_path, checkpoint_path = f'{directory}/config.py', f'{directory}/model.pth'
            for command, *arguments in (
                ('port', *source_paths, *dataset_flags, '--out', directory),
                ('test', config_path, checkpoint_path, '--work-dir', directory),
                ('explain', config_path, checkpoint_path, '--against', 'mmdet', '--out', directory),
            ):
                measure_command(f'detcurves {command}', *DETCURVES, command, *arguments, repeats=1)
            config = Config.fromfile(config_path)
            config.update(load_from=checkpoint_path, work_dir=directory, log_level='ERROR')
            runner = Runner.from_cfg(config)
            _measure_test_run(runner)
            for batch_size in 1, 8:
                _compare_heads(runner, batch_size)


def _measure_test_run(runner: Any) -> None:
    """Print the throughput of `runner.test`, and the time per image of its two model stages."""
    stage_seconds = {'network': 0.0, 'post-processing': 0.0}

    def add_timer(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run_with_timer(*args: Any, **kwargs: Any) -> Any:
            start = _read_synchronized_clock()
            output = function(*args, **kwargs)
            stage_seconds[stage] += _read_synchronized_clock() - start
            return output

        return run_with_timer

    runner.test()  # Warm-up run.
    model = runner.model
    model.extract_feat = add_timer('network', model.extract_feat)
    model.bbox_head.predict_by_feat = add_timer('post-processing', model.bbox_head.predict_by_feat)
    start = _read_synchronized_clock()
    runner.test()
    total_seconds = _read_synchronized_clock() - start
    image_count = len(runner.test_dataloader.dataset)
    breakdown = ', '.join(
        f'{stage} {1000 * seconds / image_count:.2f} ms' for stage, seconds in stage_seconds.items()
    )
    print(f'    test run: {image_count / total_seconds:.1f} images/s; per image: {breakdown}')


def _compare_heads(runner: Any, batch_size: int) -> None:
    """Measure both heads on the model's logits, with YOLOv3 decoding and the `mmdet` recipe."""
    from mmdet.models import YOLOV3Head

    model_spec = runner.model.backbone.loaded_network.description
    batches = list(_iterate_head_inputs(runner, batch_size))
    test_cfg = ConfigDict(get_recipe_test_cfg('mmdet', model_spec))
    masks = [level.mask for level in model_spec.levels]
    _, input_width = batches[0].image_metas[0]['batch_input_shape']
    strides = [input_width // level_logits.shape[3] for level_logits in batches[0].logits]
    base_sizes = [[model_spec.anchors[index] for index in mask] for mask in masks]
    mmdet_head = YOLOV3Head(
        model_spec.classes,
        in_channels=[1] * len(masks),
        out_channels=[1] * len(masks),
        anchor_generator=dict(type='YOLOAnchorGenerator', base_sizes=base_sizes, strides=strides),
        featmap_strides=strides,
        test_cfg=test_cfg,
    )
    ported_head = PortedYOLOHead(model_spec.anchors, masks, 1.0, 'exp', test_cfg)

    def measure_ms_per_image(head: Any) -> float:
        def predict_batches() -> None:
            for batch in batches:
                head.predict_by_feat(batch.logits, batch.image_metas, rescale=True)
            _read_synchronized_clock()

        return 1000 * measure_median_seconds(predict_batches) / HEAD_IMAGE_COUNT

    mmdet_ms, ported_ms = measure_ms_per_image(mmdet_head), measure_ms_per_image(ported_head)
    print(
        f'    decoding and NMS in batches of {batch_size}: {ported_ms:.2f} ms per image; '
        f"mmdet's head {mmdet_ms:.2f} ms ({mmdet_ms / ported_ms:.1f}x)"
    )


def _iterate_head_inputs(runner: Any, batch_size: int) -> Iterator[_HeadInput]:
    """Run the network on the first `HEAD_IMAGE_COUNT` test images."""
    dataset, model = runner.test_dataloader.dataset, runner.model
    for start in range(0, HEAD_IMAGE_COUNT, batch_size):
        items = [dataset[index] for index in range(start, start + batch_size)]
        batch = model.data_preprocessor({key: [item[key] for item in items] for key in items[0]})
        # mmdet's head modifies channels-last logits in place, but copies contiguous ones.
        logits = [level_logits.contiguous() for level_logits in model.extract_feat(batch['inputs'])]
        image_metas = [sample.metainfo for sample in batch['data_samples']]
        for image_meta in image_metas:  # mmdet's head supports a scale, but no padding offset.
            image_meta['scale_factor'] = image_meta.pop('placement').scale
        yield _HeadInput(logits, image_metas)


def _read_synchronized_clock() -> float:
    """Wait for pending CUDA kernels, and return the performance counter in seconds."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
