"""Datasets for any supported annotation format, for unannotated images, and for FDDB."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS

from ..formats.alignment.class_mapping import map_classes_to_labels, resolve_model_classes
from ..formats.image_index import IMAGE_SUFFIXES, ImageSource, normalize_image_name
from ..formats.registry import read_ground_truth
from ..structures.geometry import xywh_to_xyxy
from ..structures.records import Catalog, GroundTruth
from ..utils.errors import InputError, format_values
from ..utils.fileio import PathLike, find_files


# mmdet's registries are children of mmengine's, so registration does not import mmdet.
@DATASETS.register_module()
class AnnotatedImages(BaseDataset):
    """A dataset that reads any supported annotation format, or a directory of images.

    Args:
        ann_file: The annotation file or directory. If None, the images have no ground truth.
        data_prefix: `dict(img=...)` sets the image directory.
        num_classes: The model's class count. Unless `metainfo=dict(classes=...)` is given, the
            class names are read from the annotations.
        backend_args: Must be None, because only local files are supported.
        **kwargs: The other arguments of mmengine's `BaseDataset`.
    """

    def __init__(
        self,
        ann_file: str | None = None,
        data_prefix: dict[str, str] | None = None,
        num_classes: int | None = None,
        backend_args: None = None,
        **kwargs: Any,
    ) -> None:
        if backend_args is not None:
            raise InputError(
                f'{type(self).__name__} reads only local files, so `backend_args` must be None'
            )
        self._has_image_prefix = bool(data_prefix and 'img' in data_prefix)
        self._num_classes = num_classes
        super().__init__(ann_file or '', data_prefix=data_prefix or {}, **kwargs)

    def read_annotations(self) -> GroundTruth:
        """Read the ground truth of `ann_file`, with the paths and sizes of its images."""
        images = (self.data_prefix['img'] or '.') if self._has_image_prefix else None
        return load_ground_truth_or_images(self.ann_file, images)

    def load_data_list(self) -> list[dict[str, Any]]:
        """Return mmdet's data info for every image, with xyxy boxes clipped to the image."""
        ground_truth = self.read_annotations()
        check_images_exist(ground_truth, self.ann_file)
        catalog = ground_truth.catalog
        if 'classes' not in self._metainfo:
            class_count = self._num_classes or catalog.class_count
            self._metainfo['classes'] = resolve_model_classes(
                (), class_count, ground_truth, self.ann_file
            )[0]
        class_labels = map_classes_to_labels(ground_truth, self._metainfo['classes'], self.ann_file)
        labels = class_labels[ground_truth.label]
        image_sizes = np.array(catalog.image_sizes, np.float64).reshape(-1, 2)[ground_truth.image]
        boxes_xyxy = xywh_to_xyxy(ground_truth.boxes).clip(0, np.tile(image_sizes, 2))

        def build_instance(row: int) -> dict[str, Any]:
            instance = {
                'bbox': boxes_xyxy[row].tolist(),
                'bbox_label': int(labels[row]),
                'ignore_flag': int(ground_truth.is_ignored[row]),
            }
            if ground_truth.ellipses is not None:
                instance['ellipse'] = ground_truth.ellipses[row].tolist()
            return instance

        order, offsets = ground_truth.group_by_image()
        data_list = []
        for image_index, (start, stop) in enumerate(pairwise(offsets)):
            width, height = catalog.image_sizes[image_index] or (0, 0)
            data_info: dict[str, Any] = {
                'img_id': catalog.image_ids[image_index],
                'img_path': catalog.image_paths[image_index],
                'width': width,
                'height': height,
            }
            if ground_truth.is_annotated:
                rows = order[start:stop]
                data_info['instances'] = [build_instance(row) for row in rows if labels[row] >= 0]
            data_list.append(data_info)
        return data_list

    def filter_data(self) -> list[dict[str, Any]]:
        """Apply `min_size` and `filter_empty_gt` of `filter_cfg`, except in test mode."""
        filter_cfg = {} if self.test_mode else self.filter_cfg or {}
        return [
            data_info
            for data_info in self.data_list
            if min(data_info['width'], data_info['height']) >= filter_cfg.get('min_size', 0)
            and (data_info.get('instances') or not filter_cfg.get('filter_empty_gt'))
        ]


@DATASETS.register_module()
class FDDBDataset(AnnotatedImages):
    """The FDDB faces. A model trains on the bounding box of each ellipse, clipped to the image.

    Args:
        ann_file: The directory of folds, or one ellipse list.
        data_prefix: `dict(img=...)` sets the image directory. The default is the official layout.
        folds: The 1-based numbers of the folds to use. None selects all folds.
        **kwargs: The other arguments of `AnnotatedImages`.
    """

    METAINFO: ClassVar[dict[str, Any]] = {'classes': ('face',), 'palette': [(0, 255, 0)]}

    def __init__(
        self,
        ann_file: str = 'FDDB-folds',
        data_prefix: dict[str, str] | None = None,
        folds: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        self.folds = folds
        super().__init__(ann_file, data_prefix, **kwargs)

    def read_annotations(self) -> GroundTruth:
        """Read the ground truth of the images in `folds`."""
        ground_truth = super().read_annotations()
        if self.folds is None:
            return ground_truth
        image_folds = [
            int(''.join(filter(str.isdecimal, fold_name)) or 0)
            for fold_name in ground_truth.catalog.image_attributes.get('fold', ())
        ]
        if missing_folds := [fold for fold in self.folds if fold not in image_folds]:
            raise InputError(
                f'{self.ann_file} is not a directory that contains the `folds` {missing_folds}'
            )
        return ground_truth.select_images(
            [index for index, fold in enumerate(image_folds) if fold in self.folds]
        )


def load_ground_truth_or_images(
    annotations: PathLike | None, images: PathLike | None
) -> GroundTruth:
    """Read the ground truth, or list the images if there are no annotations.

    Args:
        annotations: The annotation file or directory, or None.
        images: The image directory. It is required if `annotations` is None.

    Returns:
        The ground truth. Without `annotations` it has no boxes, and `is_annotated` is False.
    """
    if annotations:
        return read_ground_truth(annotations, images=images)
    root = Path(images or '.')
    image_paths = find_files(root, IMAGE_SUFFIXES)
    names = tuple(normalize_image_name(path.relative_to(root).as_posix()) for path in image_paths)
    if not images or not names:
        raise InputError(f'{images}: not a directory that contains images')
    return GroundTruth(
        catalog=ImageSource(images).add_paths_and_sizes(Catalog(names, names, (), ())),
        image=np.empty(0, np.int32),
        label=np.empty(0, np.int32),
        boxes=np.empty((0, 4)),
        area=np.empty(0),
        is_ignored=np.empty(0, np.bool_),
        format='yolo',
        is_annotated=False,
    )


def check_images_exist(ground_truth: GroundTruth, annotations: PathLike | None) -> None:
    """Raise `InputError` if an image of `ground_truth`, read from `annotations`, has no file."""
    image_ids = ground_truth.catalog.image_ids
    paths = ground_truth.catalog.image_paths or (None,) * len(image_ids)
    missing_ids = [image_id for image_id, path in zip(image_ids, paths, strict=True) if not path]
    if missing_ids:
        raise InputError(
            f'{annotations}: the images {format_values(missing_ids, 3)} were not found. Set their '
            'directory with `images`, or in a config with data_prefix=dict(img=...).'
        )
