"""The README, the manual and the notebooks hold together as one book."""

import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from labsupport.checks.registry import exercises

ROOT = Path(__file__).parents[2]
NOTEBOOKS = ROOT / "notebooks"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(NOTEBOOKS.glob("*.ipynb"))]
LABS = sorted(path.name for path in NOTEBOOKS.glob("[0-9]*.ipynb"))
PROJECTS = [name[:2] for name in LABS if "_project_" in name]


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return text
    cells = json.loads(text)["cells"]
    return "\n\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")


def tokens(page):
    return MarkdownIt().enable("table").parse(prose(page))


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[at + 1].content for at, t in enumerate(found) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    for link in filter(None, (t.attrGet("href") or t.attrGet("src") for t in inline)):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        found = target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))
        # A student's folder has the notebooks and the manual. Jupyter's anchors are not GitHub's.
        in_folder = re.fullmatch(r"\w+\.ipynb|\.\./docs/[\w-]+\.md", link)
        if not found or (page.suffix == ".ipynb" and not in_folder):
            yield link


def builds_on():
    """From the contents: each lab's number, and those in its last column."""
    rows = re.findall(r"(?m)^\| \[(\d\d) .*\|(.*)\|$", prose(NOTEBOOKS / "contents.ipynb"))
    return {lab: set(re.findall(r"\d\d", after)) for lab, after in rows}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_leads_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`, c\n[1](a.md#a-b-c) [2](#no) ![3](no.png) `[4](x)` [5](https://x.y)")
    assert list(broken_links(page)) == ["#no", "no.png"]
    notebook = tmp_path / "b.ipynb"
    cell = {"cell_type": "markdown", "source": "[1](b.ipynb) [2](a.md)"}
    notebook.write_text(json.dumps({"cells": [cell]}))
    assert list(broken_links(notebook)) == ["a.md"]


def test_the_contents_list_every_lab_after_those_it_builds_on():
    rows = re.findall(r"(?m)^\| \[(\d\d) [^]]*\]\((\S+)\)", prose(NOTEBOOKS / "contents.ipynb"))
    assert sorted(rows) == [(name[:2], name) for name in LABS]
    order = [number for number, _ in rows]
    labs = [number for number in order if number not in PROJECTS]
    assert labs == sorted(labs)
    assert all(builds_on()[lab] <= set(order[:at]) for at, lab in enumerate(order))
    # A project comes as soon as it can.
    assert all(order[order.index(project) - 1] in builds_on()[project] for project in PROJECTS)


def test_the_readme_has_the_order_of_the_contents_and_the_number_of_exercises():
    readme = prose(ROOT / "README.md")
    assert re.findall(r"(?m)^\| \**\[(\d\d) ", readme) == list(builds_on())
    assert re.findall(r"(\d+)\s+exercises", readme) == [str(len(exercises()))]


def test_the_glossary_has_terms_from_every_lab():
    links = re.findall(r"\[(\d\d)\]\((\S+?)\)", prose(NOTEBOOKS / "glossary.ipynb"))
    assert set(links) == {(name[:2], name) for name in LABS}


@pytest.mark.parametrize("path", ["Two weeks", "Six weeks", "A full term"])
def test_a_teaching_path_respects_prerequisites_and_ends_in_a_project(path):
    section = prose(ROOT / "docs" / "teaching.md").split(f"### {path}\n")[1].split("\n#")[0]
    taught = re.findall(r"\d\d", " ".join(re.findall(r"(?m)^\| \d+ \|([^|]*)\|", section)))
    assert taught[-1] in PROJECTS
    for at, lab in enumerate(taught):
        assert builds_on()[lab] <= set(taught[:at]), lab
    if path == "A full term":
        assert sorted(taught) == [name[:2] for name in LABS]
