"""Detection of pipeline faults, against the ground truth or against another run.

Both uses share the table in `hypotheses`, the model in `box_transform`, the fitter in `robust_fit`
and the search in `class_mapping`. They differ in their `correspondences`, and therefore in the
evidence that they require. `attribution` contains the entry points.
"""
