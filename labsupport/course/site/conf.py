"""Sphinx's settings. It reads the clone itself, so links mean what they do on GitHub."""

project = html_title = "Distributed LLM training"
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "**/.*", "build"]  # so that Sphinx does not walk .venv

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx-mathjax-offline",
    "labsupport.course.site.pages",
    "labsupport.course.site.charts",
]

default_role = "literal"  # Docstrings put code in single backticks.
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
add_module_names = False
python_use_unqualified_type_names = True
toc_object_entries = False

nb_execution_mode = "off"
nb_render_error_lexer = "myst-ansi"  # the course's errors are prose, not tracebacks
nb_code_prompt_show = "Show the result"
nb_code_prompt_hide = "Hide the result"
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True  # Jupyter needs no blank line around $$
myst_heading_anchors = 4
smartquotes = False  # they would turn an option's two hyphens into a dash
highlight_language = "none"

html_theme = "sphinx_book_theme"
html_theme_options = {
    "home_page_in_toc": True,
    "show_toc_level": 2,
    "toc_title": "On this page",
    "footer_content_items": [],
    "navbar_persistent": [],  # a second search box
    "use_fullscreen_button": False,
}
html_context = {"default_mode": "auto"}
html_static_path = ["static"]
html_css_files = ["book.css"]
html_sourcelink_suffix = ""  # the download button gives the notebook under its own name
html_use_index = False
