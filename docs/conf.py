"""Sphinx's settings. Build with `sphinx-build docs docs/_build`."""

import fastsep

project, release = "fastsep", fastsep.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 2
autodoc_member_order, autodoc_typehints = "bysource", "none"
napoleon_use_ivar = True
html_theme_options = {"page_width": "1200px"}
