"""The demo: train and test a small YOLOX on synthetic images of shapes."""

import io
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ..engine.publisher import HISTORY_FILE
from ..formats.dataset_layout import EVALUATIONS_DIRECTORY, TEST_RUN_DIRECTORY
from ..formats.ownership import InputFiles, OutputDirectory, check_target, write_files
from ..formats.signatures import RECORD_FILES, is_demo_file
from ..reports.writer import COMMON_FILES, HTML_REPORT_FILE, METRICS_FILE
from .launch import run_mmdet_script

CONFIG_FILE = 'demo_yolox_shapes.py'
CLASS_NAMES = ('disc', 'square', 'triangle')
IMAGE_SIZE = 128
TRAIN_IMAGE_COUNT, VAL_IMAGE_COUNT = 320, 100
_EPOCH_PATTERN = 'epoch_[1-6]'
_MMDET_OUTPUT_PATTERNS = (
    CONFIG_FILE,
    f'{_EPOCH_PATTERN}.pth',
    f'best_detcurves_mAP_{_EPOCH_PATTERN}.pth',
    'last_checkpoint',
)


class DemoOutput(NamedTuple):
    """The metrics of the demo's test run, and the paths to show to the user."""

    metrics: dict[str, float]
    ann_file: Path
    test_directory: Path
    history_plot: Path


def get_config_directory() -> Path:
    """Return configs/, which is in an installed package or in the root of a checkout."""
    package_directory = Path(__file__).parents[1]
    if (package_directory / 'configs').is_dir():
        return package_directory / 'configs'
    return package_directory.parent / 'configs'


def run_demo(config: Path, work_dir: Path) -> DemoOutput:
    """Generate the dataset, train the model and test its last checkpoint.

    Args:
        config: The path of `CONFIG_FILE`.
        work_dir: The output directory.

    Returns:
        The test metrics and the output paths.

    Raises:
        InputError: An output file would replace an input or a user's file.
    """
    data_root, inputs = work_dir / 'data', InputFiles(paths=[config])
    _check_work_dir(work_dir, inputs)
    files = chain(
        _generate_split('train', TRAIN_IMAGE_COUNT, seed=0),
        _generate_split('val', VAL_IMAGE_COUNT, seed=1),
    )
    write_files(data_root, files, inputs)
    flags = ['--work-dir', str(work_dir), '--cfg-options']
    for stage in 'train', 'val', 'test':
        flags.append(f'{stage}_dataloader.dataset.data_root={data_root}')
    run_mmdet_script('train', [str(config), *flags])
    checkpoint = Path((work_dir / 'last_checkpoint').read_text().strip())
    run_mmdet_script('test', [str(config), str(checkpoint), *flags])

    test_directory = work_dir / EVALUATIONS_DIRECTORY / TEST_RUN_DIRECTORY
    return DemoOutput(
        metrics=json.loads((test_directory / METRICS_FILE).read_text())['metrics'],
        ann_file=data_root / 'val.json',
        test_directory=test_directory,
        history_plot=work_dir / EVALUATIONS_DIRECTORY / checkpoint.stem / 'history.png',
    )


def _check_work_dir(work_dir: Path, inputs: InputFiles) -> None:
    """Raise `InputError` if mmdet or the metric would write to a user's file in `work_dir`."""
    for pattern in _MMDET_OUTPUT_PATTERNS:
        for path in sorted(work_dir.glob(pattern)):
            check_target(path, inputs, is_demo_file)
    root = work_dir / EVALUATIONS_DIRECTORY
    OutputDirectory(root).check_names([HISTORY_FILE])
    test_file_names = [*COMMON_FILES, HTML_REPORT_FILE, *RECORD_FILES]
    OutputDirectory(root / TEST_RUN_DIRECTORY).check_names(test_file_names)
    for directory in sorted(root.glob(_EPOCH_PATTERN)):
        OutputDirectory(directory).check_names([*COMMON_FILES, 'history.png'])


def _generate_split(split: str, image_count: int, seed: int) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each `<split>/*.png`, and of the COCO file `<split>.json`."""
    rng = np.random.default_rng(seed)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, image_count + 1):
        image = Image.fromarray(rng.integers(0, 70, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8))
        for _ in range(rng.integers(1, 4)):
            annotation = _draw_random_shape(ImageDraw.Draw(image), rng)
            annotations.append({'id': len(annotations) + 1, 'image_id': image_id, **annotation})
        file_name = f'{image_id:04}.png'
        image.save(buffer := io.BytesIO(), 'png', compress_level=1)
        yield f'{split}/{file_name}', buffer.getvalue()
        images.append(dict(id=image_id, file_name=file_name, width=IMAGE_SIZE, height=IMAGE_SIZE))
    categories = [{'id': class_id, 'name': name} for class_id, name in enumerate(CLASS_NAMES, 1)]
    content = {'images': images, 'annotations': annotations, 'categories': categories}
    yield f'{split}.json', json.dumps(content).encode()


def _draw_random_shape(canvas: ImageDraw.ImageDraw, rng: np.random.Generator) -> dict[str, Any]:
    """Draw one shape, and return its COCO annotation without `id` and `image_id`."""
    label, size = int(rng.integers(len(CLASS_NAMES))), int(rng.integers(18, 48))
    left, top = rng.integers(0, IMAGE_SIZE - size, 2).tolist()
    right, bottom = left + size - 1, top + size - 1
    color = tuple(rng.integers(110, 256, 3).tolist())
    if CLASS_NAMES[label] == 'disc':
        canvas.ellipse((left, top, right, bottom), color)
    elif CLASS_NAMES[label] == 'square':
        canvas.rectangle((left, top, right, bottom), color)
    else:
        canvas.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], color)
    box_xywh = [left, top, size, size]
    return {'category_id': label + 1, 'bbox': box_xywh, 'area': size * size, 'iscrowd': 0}
