"""`port`: conversion of a darknet or YOLOv5 model into an mmdet config and checkpoint."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from pathlib import Path

from ..converters.config_writer import DataConfig, render_config
from ..converters.darknet import read_darknet
from ..converters.yolov5 import read_yolov5
from ..datasets.annotated_images import check_images_exist, load_ground_truth_or_images
from ..datasets.transforms import parse_size
from ..evaluation.pipeline import check_ground_truth
from ..evaluation.protocols.registry import build_protocol
from ..formats.alignment.class_mapping import resolve_model_classes
from ..formats.ownership import InputFiles, check_target, write_file
from ..formats.signatures import is_port_file
from ..formats.text_table import TextFile
from ..models.yolo.detector import resolve_head_settings
from ..models.yolo.graph import ModelSpec, PortedModel
from ..models.yolo.network import encode_checkpoint
from ..models.yolo.recipes import RECIPES, get_recipe_resize, get_recipe_test_cfg
from ..utils.errors import InputError
from ..utils.fileio import PathLike

RESIZE_MODES = ('stretch', 'letterbox', 'rect', 'keep_ratio')
MAX_BATCH_SIZE = 999_999_999
# The COCO paths of mmdet's stock configs.
_DEFAULT_ANNOTATIONS = 'data/coco/annotations/instances_val2017.json'
_DEFAULT_IMAGES = 'data/coco/val2017'
_YOLOV3_TINY_ANCHORS = ((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))
_YOLOV3_TINY_NOTE = (
    'The published yolov3-tiny.weights are reported to require the last mask 1,2,3, but this cfg '
    'specifies 0,1,2. Like darknet, the port follows the cfg. For the alternative, pass '
    '`masks` 3,4,5 1,2,3 or edit config.py; `detcurves explain` measures the effect.'
)


@dataclass(frozen=True)
class PortResult:
    """The files that `port` wrote, and a summary of the model.

    Attributes:
        config_path: The mmdet config, config.py.
        checkpoint_path: The checkpoint, model.pth.
        class_count: The number of classes.
        input_size: The input (width, height) in pixels.
        recipe: The recipe that the config follows.
        notes: Messages about applied defaults, renamed classes and backup files.
    """

    config_path: Path
    checkpoint_path: Path
    class_count: int
    input_size: tuple[int, int]
    recipe: str
    notes: tuple[str, ...]


def port(
    model: PathLike,
    weights: PathLike | None = None,
    *,
    out: PathLike,
    annotations: PathLike | None = None,
    images: PathLike | None = None,
    names: PathLike | None = None,
    size: int | tuple[int, int] | None = None,
    resize: str | None = None,
    batch_size: int | None = None,
    recipe: str | None = None,
    protocol: str | None = None,
    masks: Sequence[Sequence[int]] | None = None,
) -> PortResult:
    """Convert a darknet or YOLOv5 model into an mmdet config and checkpoint.

    Args:
        model: A darknet .cfg file or a YOLOv5 .pt file.
        weights: The darknet .weights file.
        out: The output directory. An earlier port's file is renamed if its content differs.
        annotations: The test ground truth, in any supported format. Without `annotations` and
            `images`, the config uses COCO in data/coco/.
        images: The directory of the test images.
        names: A text file with the model's class names, one per line.
        size: The input size, as one integer or (width, height). The default is the cfg's, or 640.
        resize: 'stretch', 'letterbox', 'rect' or 'keep_ratio'. The default is the recipe's.
        batch_size: The test batch size. The default depends on `resize`.
        recipe: The resize and post-processing settings to use: 'darknet', 'darknet-map', 'yolov5'
            or 'mmdet'. The default is the model's original framework.
        protocol: The evaluation protocol. The default follows from the annotation format.
        masks: The anchor indices of each output level. The default is the model's.

    Returns:
        The paths of the written files, and a summary of the model.

    Raises:
        InputError: If an argument or file is invalid, or if an output file would replace an input
            or a user's file. No file is written in that case.
    """
    _check_options(resize, batch_size, recipe)
    input_size = None if size is None else parse_size(size)
    config_path, checkpoint_path = Path(out, 'config.py'), Path(out, 'model.pth')
    inputs = InputFiles(paths=[model, weights, names, annotations])
    for path in checkpoint_path, config_path:
        check_target(path, inputs, is_port_file)

    ported_model = _read_model(Path(model), weights, input_size)
    spec = ported_model.description
    recipe = recipe or spec.family
    resize_config = get_recipe_resize(
        recipe, spec, spec.size, resize, int(batch_size) if batch_size else None
    )
    head = resolve_head_settings(spec, {} if masks is None else {'masks': masks})
    del head['coding']  # fixed by the network, so the config does not expose it
    class_names = tuple(TextFile(Path(names)).lines) if names else ported_model.class_names
    if (names or class_names) and len(class_names) != spec.classes:
        raise InputError(
            f'the model has {spec.classes} classes, but {names or model} lists '
            f'{len(class_names)} class names'
        )
    data, notes = _build_data_config(annotations, images, class_names, spec.classes, protocol)
    if input_size and input_size != spec.size:
        notes.append(f'The size was rounded up to {spec.size[0]}, a multiple of the stride.')
    if masks is None and _is_stock_yolov3_tiny(spec):
        notes.append(_YOLOV3_TINY_NOTE)

    test_cfg = get_recipe_test_cfg(recipe, spec)
    config = render_config(Path(model).name, recipe, head, test_cfg, resize_config, data).encode()
    class_names = tuple(data.class_names or map(str, range(spec.classes)))
    checkpoint = encode_checkpoint(ported_model, class_names)
    for path, content in (checkpoint_path, checkpoint), (config_path, config):
        if path.is_file() and path.read_bytes() != content:  # an edited config, or another model
            notes.append(f'The previous {path.name} was renamed to {_rename_to_backup(path)}.')
        write_file(path, [content], inputs)
    return PortResult(config_path, checkpoint_path, spec.classes, spec.size, recipe, tuple(notes))


def _check_options(resize: str | None, batch_size: int | None, recipe: str | None) -> None:
    for name, value, choices in ('resize', resize, RESIZE_MODES), ('recipe', recipe, RECIPES):
        if value is not None and value not in choices:
            raise InputError(f'`{name}` must be one of {", ".join(choices)}, got {value!r}')
    if batch_size is not None and not (
        isinstance(batch_size, Integral) and 1 <= batch_size <= MAX_BATCH_SIZE
    ):
        raise InputError(
            f'`batch_size` must be an integer in [1, {MAX_BATCH_SIZE:,}], got {batch_size!r}'
        )


def _read_model(path: Path, weights: PathLike | None, size: tuple[int, int] | None) -> PortedModel:
    if weights:
        return read_darknet(path, Path(weights), size)
    if path.suffix.lower() in ('.cfg', '.weights'):
        raise InputError(f'{path}: a darknet model requires two files: its .cfg and its .weights')
    return read_yolov5(path, size)


def _build_data_config(
    annotations: PathLike | None,
    images: PathLike | None,
    class_names: tuple[str, ...],
    class_count: int,
    protocol_name: str | None,
) -> tuple[DataConfig, list[str]]:
    """Validate the test data against the model, and return its config and any notes."""
    if not (annotations or images):
        name = build_protocol(protocol_name or 'coco').name
        data = DataConfig(
            _DEFAULT_ANNOTATIONS,
            _DEFAULT_IMAGES,
            class_names,
            class_count,
            name,
            is_read_by_metric=True,
        )
        return data, [f'Without `annotations`, the config tests on {_DEFAULT_ANNOTATIONS}.']
    ground_truth = load_ground_truth_or_images(annotations, images)
    protocol = build_protocol(protocol_name or ground_truth.protocol)
    if ground_truth.is_annotated:
        check_ground_truth(ground_truth, protocol)
    class_names, renames = resolve_model_classes(
        class_names, class_count, ground_truth, annotations
    )
    check_images_exist(ground_truth, annotations)
    notes = []
    if renames:
        pairs = ', '.join(f'{old!r} is {new!r}' for old, new in renames[:10])
        notes.append(
            f'{len(renames)} classes have different names in the annotations, and were matched by '
            f'index: {pairs}.'
        )
    data = DataConfig(
        # Absolute paths keep the config valid when the output directory is moved.
        str(Path(annotations).absolute()) if annotations else None,
        str(Path(images).absolute()) if images else None,
        class_names,
        class_count,
        protocol.name,
        # Dataset samples omit COCO's areas and IDs, and WIDER FACE's subsets.
        is_read_by_metric=ground_truth.format == 'coco' or bool(ground_truth.attributes),
    )
    return data, notes


def _is_stock_yolov3_tiny(spec: ModelSpec) -> bool:
    masks = [level.mask for level in spec.levels]
    return (spec.anchors, masks, spec.classes) == (_YOLOV3_TINY_ANCHORS, [(3, 4, 5), (0, 1, 2)], 80)


def _rename_to_backup(path: Path) -> Path:
    """Rename `path` to the first unused `<stem>_earlier_<number>`, and return the new path."""
    candidates = (path.with_stem(f'{path.stem}_earlier_{number}') for number in count(1))
    return path.rename(next(backup for backup in candidates if not os.path.lexists(backup)))
