"""The CPU back end: Numba kernels and pyFFTW plans.

Kernels see every array as a volume (signals are 1 x 1 x N, images 1 x H x W), take flat buffers
and check no bounds. Each module pairs its kernels with the Python that sizes their buffers.
"""
