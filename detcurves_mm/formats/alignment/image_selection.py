"""Resolution of image names, and selection of the images to evaluate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from ...structures.records import Catalog, Detections, GroundTruth, Id, RecordPair
from ...utils.errors import Finding, InputError, format_values
from ..image_index import AMBIGUOUS, ImageNameIndex, normalize_image_name
from ..text_table import Block, truncate_repr


def get_unique_image_names(blocks: Sequence[Block]) -> tuple[str, ...]:
    """Return the normalized image names of `blocks`, or raise InputError for a duplicate."""
    names = tuple(normalize_image_name(block.image_name) for block in blocks)
    _check_unique_images(blocks, names)
    return names


def find_block_images(blocks: Sequence[Block], catalog: Catalog) -> list[int]:
    """Return the index in `catalog` of each block's image, or raise InputError for a duplicate."""
    name_index = ImageNameIndex.from_catalog(catalog)
    images = [find_image(name_index, block.image_name, block.raise_error) for block in blocks]
    _check_unique_images(blocks, images)
    return images


def find_image(
    name_index: ImageNameIndex, name: str, raise_error: Callable[[str], NoReturn]
) -> int:
    """Return the index of the image `name`, or call `raise_error` if it is unknown or ambiguous."""
    image = name_index.find_index(name)
    if image == AMBIGUOUS:
        raise_error(f'{truncate_repr(name)} matches several images; prefix it with its directory')
    if image < 0:
        raise_error(f'the image {truncate_repr(name)} is not in the ground truth')
    return image


def align_records(
    ground_truth: GroundTruth, detections: Detections, listed_only: bool
) -> RecordPair:
    """Give ground truth and detections the same images and classes.

    Args:
        ground_truth: The ground truth that `detections` were read against.
        detections: May list only some images, and may have additional classes.
        listed_only: If True, keep only the images that `detections` list. Complete FDDB folds are
            selected in either case.

    Returns:
        The aligned records. Incompatible records are returned unchanged, for the evaluation to
        reject.
    """
    gt_catalog, catalog = ground_truth.catalog, detections.catalog
    image_ids, listed_ids = gt_catalog.image_ids, detections.listed_image_ids
    if image_ids != catalog.image_ids:
        return RecordPair(ground_truth, detections)
    if catalog.class_ids[: gt_catalog.class_count] == gt_catalog.class_ids:
        ground_truth = ground_truth.replace_catalog(
            class_ids=catalog.class_ids, class_names=catalog.class_names
        )
    if listed_ids is not None:
        indices = [index for index, image_id in enumerate(image_ids) if image_id in listed_ids]
    elif listed_only:
        indices = np.unique(detections.image).tolist()
    else:
        return RecordPair(ground_truth, detections)
    if len(indices) == len(image_ids):
        return RecordPair(ground_truth, detections)
    image_folds = gt_catalog.image_attributes.get('fold', ())
    folds = dict.fromkeys(image_folds[index] for index in indices) if image_folds else {}
    if folds and len(indices) == sum(fold in folds for fold in image_folds):
        finding = Finding(
            'folds',
            f'The detections cover {len(folds)} of the {len(set(image_folds))} folds, and '
            f'only those were evaluated: {format_values(folds, 10)}.',
        )
    elif listed_only:
        finding = Finding(
            'listed_only',
            f'Only the listed images were evaluated: {len(indices):,} of {len(image_ids):,}.',
        )
    else:
        missing_ids = [image_id for image_id in image_ids if image_id not in (listed_ids or ())]
        message = (
            f'{len(missing_ids):,} of the {len(image_ids):,} images are not in the detections '
            f'({format_values(missing_ids, 3)}), and count as having none. Use `listed_only` to '
            'evaluate only the listed images.'
        )
        return RecordPair(ground_truth, detections.add_findings(Finding('missing_images', message)))
    detections = replace(detections.select_images(indices), listed_image_ids=None)
    return RecordPair(ground_truth.select_images(indices), detections.add_findings(finding))


def align_runs(
    ground_truth: GroundTruth, runs: Sequence[Detections], listed_only: bool
) -> list[RecordPair]:
    """Give several runs the same images and classes.

    Args:
        ground_truth: The ground truth that `runs` were read against.
        runs: The detections of each run.
        listed_only: If True, an image counts as listed if all runs list it; else if any run does.

    Returns:
        The result of `align_records` for each run.
    """
    id_sets = [_get_listed_ids(run, listed_only) for run in runs]
    selected_ids = frozenset.intersection(*id_sets) if listed_only else frozenset.union(*id_sets)
    if listed_only and not selected_ids:
        raise InputError('no image is listed by all the runs, so there is nothing to compare')
    pairs = []
    for run, listed_ids in zip(_unify_classes(ground_truth, runs), id_sets, strict=True):
        unlisted_ids = selected_ids - listed_ids
        if missing_ids := list(filter(unlisted_ids.__contains__, ground_truth.catalog.image_ids)):
            message = (
                f'{len(missing_ids):,} images that another run lists are not in this run '
                f'({format_values(missing_ids, 3)}), and count as having no detections. Use '
                '`listed_only` to compare only the images that all runs list.'
            )
            run = run.add_findings(Finding('missing_images', message))
        run = replace(run, listed_image_ids=selected_ids)
        pairs.append(align_records(ground_truth, run, listed_only))
    return pairs


def _check_unique_images(blocks: Sequence[Block], keys: Sequence[object]) -> None:
    first_blocks: dict[object, Block] = {}
    for block, key in zip(blocks, keys, strict=True):
        if (first := first_blocks.setdefault(key, block)) is not block:
            block.raise_error(
                f'the image {truncate_repr(block.image_name)} is listed twice; the first entry is '
                f'at {first.file.get_location(first.line_index)}'
            )


def _get_listed_ids(run: Detections, listed_only: bool) -> frozenset[Id]:
    """Return `run.listed_image_ids`, else all IDs, or with `listed_only` those with detections."""
    if run.listed_image_ids is not None:
        return run.listed_image_ids
    ids = run.catalog.image_ids
    return frozenset([ids[index] for index in np.unique(run.image)] if listed_only else ids)


def _unify_classes(ground_truth: GroundTruth, runs: Sequence[Detections]) -> list[Detections]:
    """Relabel `runs` with the union of their classes, if all extend the ground-truth classes."""
    gt_class_ids = ground_truth.catalog.class_ids
    if any(run.catalog.class_ids[: len(gt_class_ids)] != gt_class_ids for run in runs):
        return list(runs)
    names: dict[Id, str] = {}
    for run in runs:
        names |= zip(run.catalog.class_ids, run.catalog.class_names, strict=True)
    labels = {class_id: label for label, class_id in enumerate(names)}
    return [
        replace(
            run,
            catalog=replace(run.catalog, class_ids=tuple(names), class_names=tuple(names.values())),
            label=np.array([labels[i] for i in run.catalog.class_ids], np.int32)[run.label],
        )
        for run in runs
    ]
