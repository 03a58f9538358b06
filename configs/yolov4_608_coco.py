# darknet's YOLOv4 at 608 pixels, the input size in yolov4.cfg.
_base_ = 'yolov4_416_coco.py'

_base_.test_dataloader.dataset.pipeline[1].size = 608
