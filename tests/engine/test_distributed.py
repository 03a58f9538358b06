"""Evaluation on real gloo ranks, each in its own working directory."""

import os
import pickle
from pathlib import Path

import pytest
import torch
from mmengine.dist import get_dist_info

import detcurves_mm as dc
from detcurves_mm.evaluation import streaming
from detcurves_mm.evaluation.pipeline import PreparedGroundTruth
from tests.support.cases import assert_same_result, make_random_case
from tests.support.devices import DEVICES
from tests.support.runners import (
    collate_samples,
    concatenate_datasets,
    make_coco_dataset,
    make_predictions,
    make_runner,
)

OUTPUT_FILES = (
    *('metrics.json', 'curves.json'),
    *('detections.txt', 'ground_truth.txt', 'detections.json'),
)
PROTOCOLS = ['coco', 'voc07', 'fddb', 'max_iou', 'darknet', 'yolov5']
IMAGE_COUNT = 11


def evaluate_with_runners(directory, **settings):
    """Cover a padded sampler with repeated IDs, and uneven batches with reordered classes."""
    first_case, second_case = make_random_case(0), make_random_case(0, max_detections=12)
    concatenated = concatenate_datasets(
        make_coco_dataset(first_case, directory / 'a'),
        make_coco_dataset(second_case, directory / 'b', indices=4),
    )
    dataset, _ = make_coco_dataset(first_case, directory / 'a', first_case.class_names[::-1])
    rank, world_size = get_dist_info()
    batches = [[8, 1, 2, 6], [4, 5, 3, 7], [0]][rank::world_size]
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, collate_fn=collate_samples)
    uneven = (dataset, make_predictions(first_case, directory / 'a'))
    runners = {
        'concatenated': make_runner(directory / 'concatenated', concatenated, **settings),
        'uneven': make_runner(directory / 'uneven', uneven, test_dataloader=loader, **settings),
    }
    return {
        name: (runner.test(), runner.test_evaluator.metrics[0].result)
        for name, runner in runners.items()
    }


def evaluate_with_metric(directory, device):
    """Cover each protocol, with a NaN score, an unknown label, and fewer images than ranks."""
    (rank, world_size), outcomes = get_dist_info(), {}
    for seed, protocol in enumerate(PROTOCOLS):
        case = make_random_case(seed, image_count=IMAGE_COUNT)
        samples = [{**item, 'ori_shape': (150, 200)} for item in case.make_samples(device=device)]
        samples[0]['pred_instances']['scores'][0] = torch.nan
        samples[1]['pred_instances']['labels'][:1] = 9
        for size in IMAGE_COUNT, 1:
            metric = dc.DetCurvesMetric(protocol, case.write(directory)[0])
            metric.dataset_meta = {'classes': case.class_names}
            metric.process(None, samples[:size][rank::world_size])
            outcomes[protocol, size] = (metric.evaluate(size), metric.result)
    return outcomes


def evaluate_with_unequal_files(directory):
    """Cover an annotation file that only rank 0 has, and one that is outdated on other ranks."""
    (rank, world_size), outcomes = get_dist_info(), {}
    for problem in 'missing', 'outdated':
        case = make_random_case(0, image_count=IMAGE_COUNT)
        if rank and problem == 'outdated':
            del case.ground_truth['annotations'][::2]
        ann_file = 'absent.json' if rank and problem == 'missing' else case.write(directory)[0]
        metric = dc.DetCurvesMetric(ann_file=ann_file)
        metric.dataset_meta = {'classes': case.class_names}
        metric.process(None, case.make_samples()[rank::world_size])
        outcomes[problem, IMAGE_COUNT] = (metric.evaluate(IMAGE_COUNT), metric.result)
    return outcomes


def run_rank(rank, root, device):
    """Run in a group of four ranks, and then in one of two."""
    dc.register()
    streaming.IOU_DEVICE_TYPES = (device,)
    match_on_device, matched_image_counts = PreparedGroundTruth.match_on_device, []

    def record_match(ground_truth, *arguments):
        matched_image_counts.append(ground_truth.records.catalog.image_count)
        return match_on_device(ground_truth, *arguments)

    PreparedGroundTruth.match_on_device = record_match
    for world_size in (4, 2) if rank < 2 else (4,):
        os.environ['LOCAL_RANK'] = '0'
        store = f'file://{root}/store{world_size}'
        torch.distributed.init_process_group('gloo', store, rank=rank, world_size=world_size)
        (directory := Path(root, f'{rank}of{world_size}')).mkdir()
        os.chdir(directory)
        # The error of rank 0 reaches all ranks, and they stay synchronized.
        with pytest.raises(dc.InputError, match=r'absent\.json'):
            dc.DetCurvesMetric(ann_file='absent.json').evaluate(0)
        matched_image_counts.clear()
        outcomes = evaluate_with_metric(directory, device)
        rank_image_count = len(range(rank, IMAGE_COUNT, world_size))
        expected_counts = [rank_image_count] if rank else [rank_image_count, 1]
        assert matched_image_counts == expected_counts * len(PROTOCOLS)
        assert rank or {result.iou_device for _, result in outcomes.values()} == {device}
        outcomes.update(evaluate_with_unequal_files(directory))
        if device == 'cpu':
            config = dict(model_wrapper_cfg=dict(device_ids=None))
            outcomes.update(evaluate_with_runners(directory, launcher='pytorch', cfg=config))
        (directory / 'outcomes.pickle').write_bytes(pickle.dumps(outcomes))
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize('device', DEVICES)
def test_two_and_four_ranks_equal_one_rank(device, tmp_path, monkeypatch):
    expected = evaluate_with_metric(tmp_path, 'cpu')  # runs first, to fill the kernel cache
    expected.update(evaluate_with_unequal_files(tmp_path))
    if device == 'cpu':
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')
        expected.update(evaluate_with_runners(tmp_path))
    torch.multiprocessing.spawn(run_rank, (str(tmp_path), device), nprocs=4)
    directories = list(tmp_path.glob('?of?'))
    assert len(directories) == 6
    for directory in directories:
        outcomes = pickle.loads((directory / 'outcomes.pickle').read_bytes())
        for name, (expected_metrics, expected_result) in expected.items():
            metrics, result = outcomes[name]
            assert metrics == expected_metrics
            if not directory.name.startswith('0'):
                assert (result, list(directory.glob('*/detcurves'))) == (None, [])
                continue
            assert_same_result(result, expected_result)
            if isinstance(name, str):
                assert_same_output(directory, result, tmp_path, expected_result, name)


def assert_same_output(directory, result, expected_directory, expected_result, name):
    for file_name in OUTPUT_FILES:
        path = Path(name, 'detcurves/test', file_name)
        assert (directory / path).read_bytes() == (expected_directory / path).read_bytes()
    # The overlays read the images from these paths.
    paths = [Path(path).relative_to(directory) for path in result.ground_truth.catalog.image_paths]
    expected_paths = expected_result.ground_truth.catalog.image_paths
    assert tuple(str(expected_directory / path) for path in paths) == expected_paths
