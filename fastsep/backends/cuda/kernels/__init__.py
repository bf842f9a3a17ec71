"""The code that runs on the GPU.

A kernel is a function of `(constants, shared, *arguments)`. `constants` is a record that is compiled in, `shared` is
the block's shared memory, whose dtype is the working dtype, and an array argument arrives as a bare pointer.

Local arrays stay in registers only while every loop over them has a length that `constants` fixes. A Python float
or integer would widen float32 arithmetic to float64, so float constants are `float32`, which widens when needed.
Never let a negative int32 share a variable or a conditional expression with an int64: numba-cuda-mlir 0.7 then extends
it with zeros, which the simulator cannot show.
"""
