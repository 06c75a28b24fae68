"""enable(): ATen's products on our kernels."""
