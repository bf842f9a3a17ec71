"""Sparse coding: the problem, its solvers and their stopping rule."""
