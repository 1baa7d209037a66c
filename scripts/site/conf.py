"""Sphinx's settings. Equations become MathML, so that the site loads nothing from elsewhere."""

import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

project = html_title = "promptlab"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"
html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_math_renderer = "mathml"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
nb_merge_streams = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
suppress_warnings = ["myst.header"]


def convert_math(node: nodes.Element, display: str) -> str:
    """MathML puts no space between a function's name and its operand, as in log p."""
    return convert(re.sub(r"\\(log|exp) ", r"\\\1\\, ", node.astext()), display=display)


def render_inline_math(writer: HTML5Translator, node: nodes.math) -> None:
    writer.body.append(convert_math(node, "inline"))
    raise nodes.SkipNode


def render_math_block(writer: HTML5Translator, node: nodes.math_block) -> None:
    writer.body.append(f'<div class="equation">{convert_math(node, "block")}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (render_inline_math, None), (render_math_block, None))
