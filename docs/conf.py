"""Sphinx's settings. Build with ``python -m sphinx -W docs docs/_build/html``."""

import cupyloss

project = "cupyloss"
release = cupyloss.__version__

extensions = ["sphinx.ext.autodoc", "numpydoc", "myst_nb"]
exclude_patterns = ["_build", "**.ipynb_checkpoints"]
default_role = "code"

# The docstrings give the types, and in words.
autodoc_typehints = "none"
add_module_names = False
numpydoc_show_class_members = False

myst_heading_anchors = 3

# The notebooks are stored with their outputs, but only running them shows that they still work.
nb_execution_mode = "force"
nb_execution_raise_on_error = True
nb_execution_timeout = 120
nb_merge_streams = True

html_theme = "furo"
html_title = f"cupyloss {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
