"""The fused proximal step of the solvers on dense maps."""
