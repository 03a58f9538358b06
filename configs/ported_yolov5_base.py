# The base of the YOLOv5 configs: the defaults of val.py on COCO val2017. See docs/model_zoo.md.
_base_ = 'ported_darknet_base.py'

model = dict(test_cfg=dict(max_candidates=30000, nms=dict(type='yolov5'), max_per_img=300))
test_dataloader = dict(batch_size=32, batch_sampler=dict(type='RectBatchSampler'))
_base_.test_dataloader.dataset.pipeline[1] = dict(type='YOLOv5Letterbox', size=640, rect_stride=32)
