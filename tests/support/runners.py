"""mmengine Runners whose model replays fixed predictions, so the expected metrics are known."""

import json
import uuid
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.dataset import BaseDataset, ConcatDataset
from mmengine.model import BaseModel
from mmengine.runner import Runner


class ReplayData(NamedTuple):
    dataset: BaseDataset
    predictions: dict  # `pred_instances` by image path


class ReplayModel(BaseModel):
    """Returns the stored predictions of an image, or none before `empty_steps` training steps."""

    def __init__(self, predictions, empty_steps=0):
        super().__init__()
        self.predictions, self.empty_steps = predictions, empty_steps
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.register_buffer('steps', torch.tensor(0))

    def forward(self, inputs, data_samples, mode):
        if mode == 'loss':
            self.steps += 1
            return {'loss': self.weight.square().sum()}
        row_limit = 0 if self.steps < self.empty_steps else None
        samples = [
            sample if isinstance(sample, dict) else sample.to_dict() for sample in data_samples
        ]
        for sample in samples:
            columns = self.predictions[sample['img_path']]
            sample['pred_instances'] = {key: column[:row_limit] for key, column in columns.items()}
        return samples


class FakeCocoDataset(BaseDataset):
    """Provides the `CocoDataset` attributes that the metric reads, without importing mmdet."""

    def load_data_list(self):
        ground_truth = json.loads(Path(self.ann_file).read_text())
        self.cat_ids = [
            category['id']
            for category in ground_truth['categories']
            if category['name'] in self.metainfo['classes']
        ]
        image_directory = self.data_prefix['img_path']
        return [
            {'img_id': image['id'], 'img_path': f'{image_directory}/{image["file_name"]}'}
            for image in ground_truth['images']
        ]


def make_coco_dataset(case, directory, names=None, **options):
    """Write `case` into `directory`, and return its `ReplayData`. Label k is class `names[k]`."""
    gt_path, _ = case.write(directory)
    dataset = FakeCocoDataset(
        str(gt_path),
        {'classes': tuple(names or case.class_names)},
        data_prefix={'img_path': str(directory)},
        **options,
    )
    return ReplayData(dataset, make_predictions(case, directory, names))


def concatenate_datasets(*replay_data):
    """Merge several `ReplayData` into one whose dataset is a `ConcatDataset`."""
    datasets, merged_predictions = [], {}
    for dataset, predictions in replay_data:
        datasets.append(dataset)
        merged_predictions |= predictions
    return ReplayData(ConcatDataset(datasets), merged_predictions)


def make_predictions(case, image_directory, names=None):
    """Return the `pred_instances` of every image of `case`, by image path."""
    images, samples = case.ground_truth['images'], case.make_samples(names=names)
    return {
        f'{image_directory}/{image["file_name"]}': sample['pred_instances']
        for image, sample in zip(images, samples, strict=True)
    }


def collate_samples(samples):
    return {'inputs': [], 'data_samples': samples}


def make_runner(work_dir, replay_data, evaluator=None, empty_steps=0, batch_size=2, **overrides):
    """Build a Runner that trains for two epochs of two iterations.

    `overrides` replace the default keyword arguments of `Runner`.
    """
    dataset, predictions = replay_data
    evaluator = evaluator or dict(type='DetCurvesMetric')

    def make_dataloader_config(dataset, batch_size):
        return dict(
            dataset=dataset,
            batch_size=batch_size,
            sampler=dict(type='DefaultSampler', shuffle=False),
            collate_fn=collate_samples,
        )

    defaults = dict(
        experiment_name=uuid.uuid4().hex,
        train_dataloader=make_dataloader_config(torch.utils.data.Subset(dataset, [0, 0]), 1),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        val_dataloader=make_dataloader_config(dataset, batch_size),
        val_evaluator=evaluator,
        val_cfg={},
        test_dataloader=make_dataloader_config(dataset, batch_size),
        test_evaluator=evaluator,
        test_cfg={},
    )
    return Runner(ReplayModel(predictions, empty_steps), str(work_dir), **defaults | overrides)


def run_metric(metric, samples, class_names):
    """Pass `samples` to `metric` without a Runner, and return the result of `evaluate`."""
    metric.dataset_meta = {'classes': tuple(class_names)}
    for sample in samples:
        metric.process(None, [sample])
    return metric.evaluate(len(samples))


def load_metrics_json(work_dir, run_name='test'):
    return json.loads((work_dir / 'detcurves' / run_name / 'metrics.json').read_text())
