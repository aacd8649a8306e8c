"""The fused ops: dispatch, fake kernels and autograd around the compiled kernels."""
