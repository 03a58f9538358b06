# The kind of mmdet install that people already have: compiled mmcv, on the Python it builds for.
channels:
  - conda-forge
dependencies:
  - python=3.10
  - mmcv=2.1.0=cpu*
  - mmdet=3.3.0
  - mmengine=0.10.7
  - pytorch=2.1
  - torchvision=0.16
  - numpy=1.26
  - setuptools<81
  - matplotlib-base
  - msgspec
  - numba
  - pip
  - pytest
  - tensorboard
