"""Fitting chains of sparse kernels to a large atom (Chabiron et al.). Their Algorithm 1 is `als.run_als`."""
