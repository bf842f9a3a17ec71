"""Threads, atomics, aligned buffers and explicit SIMD vectors."""
