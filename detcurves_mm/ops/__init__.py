"""IoU operators, as compiled host kernels and as torch operations."""
