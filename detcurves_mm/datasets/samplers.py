"""The batch sampler of YOLOv5's rectangular inference."""

from collections.abc import Iterator
from typing import Any

from mmengine.dist import get_dist_info
from mmengine.registry import DATA_SAMPLERS

from ..formats.image_index import read_image_size


@DATA_SAMPLERS.register_module()
class RectBatchSampler:
    """Batches images in order of aspect ratio (height / width), then of path.

    The images of a batch determine its input shape, which affects the detections. Complete batches
    are therefore assigned to the ranks round-robin, and no image is repeated as padding.

    Args:
        sampler: Provides the dataset. Its order and its sharding are not used.
        batch_size: The number of images per batch.
    """

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self.sampler, self.batch_size = sampler, batch_size
        dataset, (rank, world_size) = sampler.dataset, get_dist_info()
        order = sorted(range(len(dataset)), key=lambda i: _get_sort_key(dataset.get_data_info(i)))
        offsets = range(rank * batch_size, len(order), world_size * batch_size)
        self._batches = [order[offset : offset + batch_size] for offset in offsets]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def _get_sort_key(data_info: dict[str, Any]) -> tuple[float, str]:
    width, height = data_info.get('width'), data_info.get('height')
    if not (width and height):
        width, height = read_image_size(data_info['img_path'])
    return height / width, str(data_info['img_path'])
