"""The CUDA back end. numba-cuda-mlir compiles `kernels/`; CuPy provides memory, streams and the array namespace."""
