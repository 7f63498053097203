"""Sphinx's settings. The site is the README and `docs/`, so links work as in the repository."""

import re
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import reference

import amonarch

project = html_title = "amonarch"
release = amonarch.__version__
root_doc = "README"
include_patterns = ["README.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
napoleon_use_ivar = True
add_module_names = toc_object_entries = False

html_theme = "furo"  # It loads no font or script from elsewhere.
html_show_copyright = html_copy_source = False


def sidebar(readme):
    """The README's table of pages, as one `toctree` for each of its parts."""
    rows = re.findall(r"^\| ([\w ]+) \| (\[.*)", readme, re.M)
    parts = {part: re.findall(r"\((docs/.*?)\.md\)", links) for part, links in rows}
    return "".join(
        "\n".join(["\n```{toctree}", ":hidden:", f":caption: {part}", "", *pages, "```\n"])
        for part, pages in parts.items()
    )


def expand(app, page, source):
    if page == root_doc:
        source[0] += sidebar(source[0])
    elif page == "docs/reference":
        source[0] = reference.for_the_site()


def add_index(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", expand)
    app.connect("build-finished", add_index)
