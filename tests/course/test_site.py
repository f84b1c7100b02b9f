"""The book: built by Sphinx, and read from its files in Chromium with no network."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from labsupport.course.site.api import exports, public_modules
from labsupport.course.site.building import build_site
from labsupport.specs import SpecError

ROOT = Path(__file__).parents[2]
PATIENCE_MS = 120_000


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def course(tmp_path):
    root = tmp_path / "a course"
    (root / "docs").mkdir(parents=True)
    (root / "README.md").write_text("# A course\n")
    (root / "docs" / "one.md").write_text("# One\n\n[Home](../README.md)\n")
    return root


@pytest.mark.parametrize("name", ["thesis.tex", "index.html", ".labsupport-site.json"])
def test_a_folder_of_someone_elses_is_refused(course, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("mine")
    with pytest.raises(SpecError, match="Name another folder"):
        build_site(course, tmp_path / "mine")
    assert list(files(tmp_path / "mine").values()) == [b"mine"]


def test_a_file_is_not_a_folder_and_a_wheel_is_not_a_clone(course, tmp_path):
    with pytest.raises(SpecError, match="Cannot write the site"):
        build_site(course, course / "README.md")
    with pytest.raises(SpecError, match="in a clone"):
        build_site(tmp_path, tmp_path / "site")


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")  # Sphinx's, to its extensions
def test_a_rebuild_touches_only_its_own_files_and_a_failed_one_none(course, tmp_path, capfd):
    site = build_site(course, tmp_path / "site").parent
    (site / "CNAME").write_text("mine")
    (site / "docs" / "two.html").write_text("mine")
    before = files(site)

    (course / "docs" / "one.md").unlink()
    (course / "docs" / "two.md").write_text("# Two\n\n[a](one.md) [b](../README.md#nowhere)\n")
    with pytest.raises(SpecError, match="not written"):
        build_site(course, site)
    assert re.search(r"(?s)one\.md.*nowhere", capfd.readouterr().err)
    (course / "docs" / "two.md").write_text("# Two\n")
    with pytest.raises(SpecError, match=r"overwrite your .*two.html"):
        build_site(course, site)
    assert files(site) == before

    (site / "docs" / "two.html").unlink()
    build_site(course, site)
    assert [path.name for path in (site / "docs").iterdir()] == ["two.html"]
    assert (site / "CNAME").read_text() == "mine"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not program:  # In CI, a skip would pass for a test that ran.
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "labsupport.course.site", folder], check=True)
    return folder


@pytest.fixture
def visit(browser, site):
    """Opens a page. The test fails if one asks for the network or a missing file, or crashes."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 900})
    context.set_default_timeout(PATIENCE_MS)
    page, faults = context.new_page(), []

    def watch(request):
        url = urlsplit(request.url)
        if url.scheme != "file" or not Path(unquote(url.path)).exists():
            faults.append(request.url)

    page.on("request", watch)
    page.on("pageerror", lambda error: faults.append(error.message))

    def open_page(name, scheme="light"):
        page.emulate_media(color_scheme=scheme)
        page.goto(f"{site.as_uri()}/{name}")
        page.evaluate("window.MathJax?.startup.promise.then(() => document.fonts.ready).then()")
        return page

    yield open_page
    context.close()
    assert set(faults) <= {"Failed to fetch"}  # A search's excerpts, which need a web server.


@pytest.mark.full
def test_every_page_is_there_with_its_links_and_figures(site):
    sources = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    front = (site / "index.html").read_text()
    for source in sources:
        name = source.relative_to(ROOT).with_suffix(".html")
        assert f'href="{name}"' in front
        text = (site / name).read_text()
        for link in re.findall(r'(?:href|src)="([^"#?:]+)[#?"]', text):
            assert ((site / name).parent / unquote(link)).exists(), (name, link)
        assert not re.search(r'<(script|link|img)[^>]*(src|href)="(https?:)?//', text)
        if source.suffix == ".ipynb":
            cells = json.loads(source.read_bytes())["cells"]
            outputs = [output for cell in cells for output in cell.get("outputs", [])]
            pictures = [output for output in outputs if "image/png" in output.get("data", {})]
            alts = re.findall(r'<img alt="([^"]*)"[^>]*_images/', text)
            assert len(alts) == len(pictures), name
            assert not any(alt.endswith(".png") for alt in alts), name
            article = re.search(r"(?s)<article.*</article>", text)[0]
            words = re.sub(r"(?s)<(pre|code).*?</\1>", "", article)
            assert not re.search(r"\$(?!\d)", words), f"{name} has maths left as text"


@pytest.mark.full
def test_the_api_reference_has_every_export_with_its_docstring(site):
    text = (site / "docs" / "api.html").read_text()
    for module in public_modules():
        assert [name for name in exports(module) if f'id="{module}.{name}"' not in text] == []
    assert "Register the decorated function as the check of an exercise." in text


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_lab_reads_offline(visit, scheme):
    page = visit("notebooks/01_collectives.html", scheme)
    assert page.locator("html").get_attribute("data-theme") == scheme
    assert page.locator(".math mjx-container").count() == page.locator(".math").count() > 20
    assert page.locator("mjx-merror").count() == 0
    page.locator(".labsupport-chart.drawn svg.marks").wait_for(state="attached")
    assert page.locator(".cell_output img").evaluate_all("all => all.every(i => i.naturalWidth)")
    assert page.locator(".cell", has_text="plots.explore").locator("img").is_visible()
    assert page.locator(".cell_input", has_text="%%torchrun").locator("span.k").count() > 0
    assert page.locator("article pre").evaluate_all(
        "a => a.every(p => p.scrollWidth <= p.clientWidth)"
    )

    hint = page.locator("details", has_text="Hint 1").first
    assert not hint.locator("p").first.is_visible()
    hint.locator("summary").click()
    assert hint.locator("p").first.is_visible()


@pytest.mark.full
def test_every_formula_parses(visit, site):
    text = "".join(path.read_text() for path in site.glob("notebooks/*.html"))
    found = re.findall(r'(?s)class="math [^>]*>\s*\\[(\[](.*?)\\[)\]]\s*</(?:span|div)>', text)
    assert len(found) == text.count('class="math ')
    formulas = sorted({html.unescape(formula) for formula in found})
    faulty = "all => all.filter(tex => /merror|mathcolor=.red/.test(MathJax.tex2mml(tex)))"
    page = visit("notebooks/sheet.html")
    assert page.evaluate(faulty, [*formulas, r"\misspelt", "{"]) == [r"\misspelt", "{"]


@pytest.mark.full
def test_search_finds_a_lab(visit):
    page = visit("index.html")
    page.locator(".search-button__button:visible").first.click()
    page.keyboard.type("zigzag")
    page.keyboard.press("Enter")
    page.wait_for_url("**/search.html?q=zigzag")
    page.locator("ul.search a[href*='12_ring_attention']").first.click()
    page.wait_for_url("**/12_ring_attention.html*")


@pytest.mark.full
@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_the_sheet_prints_on_one_page(visit, paper):
    pdf = visit("notebooks/sheet.html").pdf(format=paper, prefer_css_page_size=True)
    assert len(re.findall(rb"/Type /Page\b", pdf)) == 1


@pytest.mark.full
def test_a_prediction_s_result_and_explanation_are_folded(visit):
    page = visit("notebooks/01_collectives.html")
    assert page.locator(".cell_output", has_text="You made no prediction").count() > 0
    assert page.locator("details summary", has_text="Explanation").count() > 0
    shown = page.locator("article").inner_text()
    assert "You made no prediction" not in shown and "assert " not in shown
    assert "reveal(" in shown


@pytest.mark.full
def test_no_page_scrolls_sideways_on_a_phone(visit):
    # Only a table or a cell's output may be wider than the screen, if it scrolls by itself.
    cut_off = """() => [...document.querySelectorAll("article :is(mjx-math > *, table, img, code)")]
        .filter(item => {
            for (let e = item.parentElement; e.tagName != "ARTICLE"; e = e.parentElement)
                if (getComputedStyle(e).overflowX == "auto" && !e.closest("div.math")) item = e;
            const box = item.getBoundingClientRect();
            return box.width && (box.right > innerWidth || box.left < 0);
        }).map(item => item.outerHTML.slice(0, 200))"""
    for source in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("docs/*.md")]:
        page = visit(source.relative_to(ROOT).with_suffix(".html"))
        page.set_viewport_size({"width": 390, "height": 800})
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate(cut_off) == [], source.name
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, source.name


@pytest.mark.full
def test_figures_keep_their_colours_in_dark_mode(visit):
    page = visit("notebooks/01_collectives.html", "dark")
    filters = page.locator("article img").evaluate_all(
        "a => a.map(i => getComputedStyle(i).filter)"
    )
    assert set(filters) == {"none"}
