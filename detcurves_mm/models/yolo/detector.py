"""The mmdet detector of a ported darknet or YOLOv5 model, and its components."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import msgspec
import torch
from mmengine.model import BaseDataPreprocessor, BaseModel
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...utils.errors import InputError
from .graph import ModelSpec, OutputLevel
from .network import DESCRIPTION_KEY, Network, load_network
from .postprocess import Decoder, ImageGeometry, PostprocessConfig, postprocess
from .resize import YOLOV5_PAD_VALUE, ResizeGeometry

TRAINING_UNSUPPORTED_MESSAGE = (
    'a ported model supports only inference and evaluation, and cannot be trained: it has no loss '
    'function, and its batch normalization is folded into the convolutions. Train the model in its '
    'original framework, and port it again.'
)


@MODELS.register_module()
class PortedYOLOPreprocessor(BaseDataPreprocessor):
    """Batches BGR images as RGB in [0, 1], with the padding of the framework that resized them."""

    stride = 32  # `PortedYOLO` sets the network's stride when it loads a checkpoint.

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Pad and stack the images, and add the padding to the geometry of their samples.

        Args:
            data: 'inputs' has B (3, h, w) BGR images in [0, 255], and 'data_samples' their samples.
            training: Unused.

        Returns:
            The same keys, with 'inputs' as one (B, 3, H, W) tensor.
        """
        data = self.cast_data(data)
        images, samples = data['inputs'], data['data_samples']
        resizes = [get_image_geometry(sample.metainfo).resize for sample in samples]
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        if resizes[0].clip_mode == 'none':  # mmdet's Resize does not pad to the stride.
            height, width = (-(-size // self.stride) * self.stride for size in (height, width))
        batch = torch.empty(
            (len(images), 3, height, width), device=self.device, memory_format=torch.channels_last
        )
        batch.fill_(YOLOV5_PAD_VALUE if resizes[0].is_centered else 0)
        for padded, image, sample, resize in zip(batch, images, samples, resizes, strict=True):
            top = left = 0
            if resize.is_centered:
                top, left = (height - image.shape[1]) // 2, (width - image.shape[2]) // 2
            padded[:, top : top + image.shape[1], left : left + image.shape[2]] = image.flip(0)
            shifted = resize._replace(offset=(resize.offset[0] + left, resize.offset[1] + top))
            sample.set_metainfo({'placement': shifted, 'batch_input_shape': (height, width)})
        return {'inputs': batch.div_(255), 'data_samples': samples}


@MODELS.register_module()
class PortedNetwork(nn.Module):
    """A backbone that builds its layers from the checkpoint when that is loaded.

    Args:
        num_parameters: If set, a checkpoint with a different parameter count is rejected.
    """

    def __init__(self, num_parameters: int | None = None) -> None:
        super().__init__()
        self.num_parameters = num_parameters
        # A runner moves and wraps a model before loading it. This parameter tracks the device.
        self.placeholder = nn.Parameter(torch.zeros(1))
        self.network: Network | None = None

    @property
    def loaded_network(self) -> Network:
        """The network. Accessing it before a checkpoint is loaded raises `InputError`."""
        if self.network is None:
            raise InputError(
                'a ported model requires its checkpoint: the model.pth that `detcurves port` wrote'
            )
        return self.network

    def build_layers(self, state_dict: Mapping[str, Tensor], prefix: str) -> None:
        """Build the network from the keys of `state_dict` that start with `prefix`."""
        network = load_network(state_dict, prefix)
        parameter_count = sum(parameter.numel() for parameter in network.parameters())
        if self.num_parameters not in (None, parameter_count):
            raise InputError(
                f'the config sets `num_parameters` to {self.num_parameters:,}, but the checkpoint '
                f'has {parameter_count:,} parameters. Use the config.py that was written with it.'
            )
        self.network = network.to(self.placeholder)
        description = state_dict[prefix + DESCRIPTION_KEY].to(self.placeholder.device)
        self.register_buffer(DESCRIPTION_KEY, description)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the raw output of every level for (B, 3, H, W) RGB `images` in [0, 1]."""
        model, (height, width) = self.loaded_network.description, images.shape[2:]
        if (width, height) != model.size and (width % model.stride or height % model.stride):
            raise InputError(
                f'the input width and height must be multiples of the stride {model.stride}, '
                f'got {width} x {height}'
            )
        with _disable_tf32() if images.is_cuda else nullcontext():
            return self.loaded_network(images)


@MODELS.register_module()
class PortedYOLOHead(nn.Module):
    """Decodes and post-processes the raw outputs. Omitted settings are read from the checkpoint.

    Args:
        anchors: The (width, height) of every anchor, in input pixels.
        masks: The anchor indices of every level.
        scale_x_y: The scale of the center offsets: one value, or one per level.
        coding: The box encoding, 'exp', 'new_coords' or 'yolov5': one value, or one per level.
        test_cfg: The fields of `PostprocessConfig`.
    """

    def __init__(
        self,
        anchors: Sequence[Sequence[float]] | None = None,
        masks: Sequence[Sequence[int]] | None = None,
        scale_x_y: float | Sequence[float] | None = None,
        coding: str | Sequence[str] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        settings = dict(anchors=anchors, masks=masks, scale_x_y=scale_x_y, coding=coding)
        self.settings = {key: value for key, value in settings.items() if value is not None}
        self.test_cfg = test_cfg
        PostprocessConfig.from_test_cfg(test_cfg)  # rejects an invalid config before inference

    def predict_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        batch_img_metas: Sequence[dict[str, Any]],
        cfg: Mapping[str, Any] | None = None,
        rescale: bool = False,
    ) -> list[InstanceData]:
        """Convert raw outputs to detections, with the interface of mmdet's dense heads.

        Args:
            pred_maps: One (B, anchor_count * (5 + class_count), h, w) tensor per level.
            batch_img_metas: The metainfo of the B images, including 'batch_input_shape'.
            cfg: If given, it replaces `test_cfg`.
            rescale: If True, return boxes in original image pixels instead of input pixels.

        Returns:
            For each image, the (N, 4) xyxy `bboxes`, and the (N,) `scores` and `labels`.
        """
        height, width = batch_img_metas[0]['batch_input_shape']
        identity = ImageGeometry((width, height), ResizeGeometry((1.0, 1.0)))
        geometries = [get_image_geometry(meta) if rescale else identity for meta in batch_img_metas]
        config = PostprocessConfig.from_test_cfg(self.test_cfg if cfg is None else cfg)
        decoder = build_decoder(self.settings)
        return [
            InstanceData(**predictions._asdict())
            for predictions in postprocess(pred_maps, (height, width), geometries, decoder, config)
        ]


@MODELS.register_module()
class PortedYOLO(BaseModel):
    """An inference-only detector that runs the checkpoint written by `detcurves port`.

    Args:
        backbone: The config of a `PortedNetwork`.
        bbox_head: The config of a `PortedYOLOHead`.
        test_cfg: The post-processing options, which docs/porting.md lists.
        data_preprocessor: The config of a replacement for `PortedYOLOPreprocessor`.
    """

    def __init__(
        self,
        backbone: Mapping[str, Any] | None = None,
        bbox_head: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        data_preprocessor: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor or PortedYOLOPreprocessor())
        self.backbone = MODELS.build({'type': PortedNetwork, **(backbone or {})})
        self.bbox_head = MODELS.build(
            {'type': PortedYOLOHead, 'test_cfg': test_cfg, **(bbox_head or {})}
        )

    @property
    def test_cfg(self) -> Any:
        """The post-processing options of the head."""
        return self.bbox_head.test_cfg

    @test_cfg.setter
    def test_cfg(self, test_cfg: Any) -> None:
        self.bbox_head.test_cfg = test_cfg

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = 'tensor') -> Any:
        """Dispatch on `mode`, as mmdet's detectors do: 'tensor', 'predict' or 'loss'."""
        if mode == 'loss':
            self.loss()
        if mode == 'predict':
            return self.predict(inputs, data_samples)
        return self.extract_feat(inputs)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the raw output of every level for (B, 3, H, W) RGB `batch_inputs` in [0, 1]."""
        return self.backbone(batch_inputs)

    def predict(self, batch_inputs: Tensor, batch_data_samples: Any, rescale: bool = True) -> Any:
        """Detect the objects in a batch.

        Args:
            batch_inputs: (B, 3, H, W) RGB values in [0, 1].
            batch_data_samples: The B data samples.
            rescale: If True, return boxes in original image pixels instead of input pixels.

        Returns:
            `batch_data_samples`, with the detections in `pred_instances`.
        """
        shape_meta = {'batch_input_shape': tuple(batch_inputs.shape[2:])}
        metas = [{**sample.metainfo, **shape_meta} for sample in batch_data_samples]
        outputs = self.extract_feat(batch_inputs)
        predictions = self.bbox_head.predict_by_feat(outputs, metas, rescale=rescale)
        for sample, instances in zip(batch_data_samples, predictions, strict=True):
            sample.pred_instances = instances
        return batch_data_samples

    def loss(self, *_args: Any) -> NoReturn:
        """Raise `InputError`, because training is not supported."""
        raise InputError(TRAINING_UNSUPPORTED_MESSAGE)

    def train_step(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        """Raise `InputError`, because training is not supported."""
        self.loss()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.backbone.build_layers(state_dict, f'{prefix}backbone.')
        model = self.backbone.loaded_network.description
        self.bbox_head.settings = resolve_head_settings(model, self.bbox_head.settings)
        self.data_preprocessor.stride = model.stride
        super()._load_from_state_dict(state_dict, prefix, *args)


def get_image_geometry(meta: dict[str, Any]) -> ImageGeometry:
    """Read an image's original size and resize geometry from the metainfo of its data sample."""
    if 'ori_shape' not in meta or not ('placement' in meta or 'scale_factor' in meta):
        raise InputError(
            'boxes cannot be mapped back to the original image. The pipeline must resize it, and '
            "PackDetInputs' `meta_keys` must contain 'ori_shape', 'placement' and 'scale_factor'."
        )
    height, width = meta['ori_shape'][:2]
    if 'placement' in meta:
        return ImageGeometry((width, height), ResizeGeometry(*meta['placement']))
    scale_x, scale_y = map(float, meta['scale_factor'][:2])
    return ImageGeometry((width, height), ResizeGeometry((scale_x, scale_y)))


def resolve_head_settings(model: ModelSpec, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge head settings into those of a model, and check that they fit its outputs.

    Args:
        model: The model that provides the defaults.
        overrides: Any of the `anchors`, `masks`, `scale_x_y` and `coding` of `PortedYOLOHead`.

    Returns:
        All four settings, with one list item per anchor or level.
    """
    defaults = _get_head_settings(model)
    settings = _get_head_settings(build_decoder({**defaults, **overrides}))
    anchor_counts = [len(mask) for mask in settings['masks']]
    expected_counts = [len(level.mask) for level in model.levels]
    if anchor_counts != expected_counts:
        raise InputError(
            f'`masks` must select {expected_counts} anchors per level, got {anchor_counts}'
        )
    return settings


def build_decoder(settings: Mapping[str, Any]) -> Decoder:
    """Validate the `anchors`, `masks`, `scale_x_y` and `coding` in `settings` as a `Decoder`."""

    def get_level_values(key: str) -> Sequence[Any]:
        value = settings[key]
        return value if isinstance(value, list | tuple) else [value] * len(settings['masks'])

    try:
        scales, codings = get_level_values('scale_x_y'), get_level_values('coding')
        levels = [
            dict(mask=mask, scale_x_y=scale, coding=coding)
            for mask, scale, coding in zip(settings['masks'], scales, codings, strict=True)
        ]
        decoder = Decoder(
            msgspec.convert(settings['anchors'], tuple[tuple[float, float], ...]),
            msgspec.convert(levels, tuple[OutputLevel, ...]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            'the head requires `anchors` as (width, height) pairs, and `masks`, `scale_x_y` and '
            f'`coding` for every level ({error})'
        ) from None
    anchor_count = len(decoder.anchors)
    if not all(0 <= i < anchor_count for level in decoder.levels for i in level.mask):
        raise InputError(
            f'`masks` must select from the anchors 0 to {anchor_count - 1}, got {settings["masks"]}'
        )
    return decoder


def _get_head_settings(source: ModelSpec | Decoder) -> dict[str, Any]:
    return dict(
        anchors=list(source.anchors),
        masks=[level.mask for level in source.levels],
        scale_x_y=[level.scale_x_y for level in source.levels],
        coding=[level.coding for level in source.levels],
    )


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable cuDNN's TF32, whose 10-bit mantissa shifts boxes beyond the documented tolerance."""
    cudnn = torch.backends.cudnn
    value: str | bool
    if hasattr(cudnn, 'conv'):
        backend, name, value = cudnn.conv, 'fp32_precision', 'ieee'
    else:  # older torch releases
        backend, name, value = cudnn, 'allow_tf32', False
    previous_value = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, previous_value)
