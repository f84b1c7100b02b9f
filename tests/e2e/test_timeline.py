"""The interactive timeline in Chromium: with a kernel, reopened without one, and in the book."""

import re

import nbformat
import pytest
from jupyterlab_page import NOTEBOOK
from playwright.sync_api import expect

from labsupport.course.site.building import build_site

pytestmark = pytest.mark.e2e

MARKUP = '<img src=x> </script> $a$, "b"'
RANKS = f"""%%torchrun -n 2 --device cpu -o run
import time, torch, torch.distributed as dist
from torch.profiler import record_function
x = torch.ones(1000)
dist.barrier()
with record_function("step"):
    with record_function({MARKUP!r}):
        time.sleep(0.4)
    with record_function("forward"):
        time.sleep(0.2 + 0.4 * rank)
    dist.all_reduce(x)  # <b>sum</b>
    with record_function("backward"):
        time.sleep(0.3)
    dist.recv(x, 0) if rank else dist.send(x, 1)"""
CELLS = [
    "%load_ext labsupport\nfrom labsupport import plots",
    RANKS,
    "plots.timeline(run.trace.within('step'))",
]


@pytest.fixture
def notebook():
    return "timeline.ipynb", CELLS


class Chart:
    """The only timeline on a page."""

    def __init__(self, page):
        self.page, self.svg = page, page.locator(".vega-embed svg.marks")
        expect(self.bar("forward")).to_be_visible()
        self.svg.evaluate("svg => svg.scrollIntoView({block: 'center', behavior: 'instant'})")

    def bar(self, name):
        return self.svg.get_by_label(f"rank 0: {name}", exact=True)

    def tooltip(self, name):
        """Point at one of rank 0's bars, and return the rows of its tooltip."""
        self.page.mouse.move(0, 0)  # The last tooltip may cover the bar.
        self.bar(name).hover()
        tooltip = self.page.locator("#vg-tooltip-element.visible")
        expect(tooltip.locator("h2")).to_have_text(name)
        assert tooltip.locator("img, b").count() == 0
        keys, values = (tooltip.locator(f"td.{c}").all_inner_texts() for c in ("key", "value"))
        return {key.rstrip(":"): value for key, value in zip(keys, values, strict=True)}

    def extent(self):
        """The left end and the width of the forward pass, once the chart has been redrawn."""
        self.page.evaluate(
            "new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))"
        )
        box = "bar => [bar.getBBox().x + bar.getScreenCTM().e, bar.getBBox().width]"  # no stroke
        return tuple(self.bar("forward").evaluate(box))

    def read_the_bars(self):
        call = self.tooltip("all_reduce")
        assert (call["size"], call["group"]) == ("4 kB, float32", "ranks 0, 1")
        assert call["source"].endswith("line 11")
        assert call["code"] == "dist.all_reduce(x) # <b>sum</b>"
        assert re.fullmatch(r"[\d.]+ [mµ]?s", call["duration"])
        assert self.tooltip("wait for all_reduce")["source"] == call["source"]
        assert self.tooltip(MARKUP)["source"].endswith("line 7")
        span = self.tooltip("forward")
        assert span["code"] == 'with record_function("forward"):'
        assert span["source"].endswith("line 9") and "size" not in span
        assert re.fullmatch(r"[\d.]+ m?s", span["duration"])

    def zoom_and_pan(self):
        mouse, keyboard = self.page.mouse, self.page.keyboard
        self.bar("forward").hover()
        whole = left, width = self.extent()
        keyboard.down("Control")
        mouse.wheel(0, -120)
        keyboard.up("Control")
        while self.extent() == whole:  # Chromium delivers a scroll later
            pass
        zoomed_left, zoomed_width = self.extent()
        assert zoomed_width > 1.2 * width
        assert zoomed_left + zoomed_width / 2 == pytest.approx(left + width / 2, abs=2)

        y = self.bar("forward").bounding_box()["y"] + 5
        mouse.move(left, y)
        mouse.down()
        mouse.move(left - 40, y, steps=3)
        mouse.up()
        assert self.extent() == pytest.approx((zoomed_left - 40, zoomed_width), abs=1)
        assert "line 9" in self.tooltip("forward")["source"]

        self.bar("forward").dblclick()
        assert self.extent() == pytest.approx(whole)
        self.svg.get_by_text("zoom in", exact=True).click()
        assert self.extent() != pytest.approx(whole)
        self.svg.get_by_text("reset", exact=True).click()
        assert self.extent() == pytest.approx(whole)

        # A scroll without Ctrl is left to the page.
        scroll = "bar => bar.dispatchEvent(new WheelEvent('wheel', %s))"
        plain = "{deltaY: -120, bubbles: true, cancelable: true}"
        assert self.bar("forward").evaluate(scroll % plain)
        assert self.extent() == pytest.approx(whole)

    def fits_its_output(self):
        self.page.wait_for_function(
            "svg => Math.abs(svg.clientWidth - svg.parentElement.clientWidth) < 2",
            arg=self.svg.element_handle(),
        )


def reopen_without_a_kernel(student):
    student.page.evaluate(
        """async () => {
            const preference = {shouldStart: false, canStart: false};
            await jupyterapp.commands.execute(
                "docmanager:open", {path: "timeline.ipynb", kernelPreference: preference});
        }"""
    )
    student.until(f"{NOTEBOOK}?.title.label == 'timeline.ipynb' && {NOTEBOOK}.isRevealed")
    assert student.page.evaluate(f"!{NOTEBOOK}.sessionContext.session?.kernel")


def read_in_the_book(browser, saved, folder, artefacts):
    (folder / "docs").mkdir(parents=True)
    (folder / "notebooks").mkdir()
    (folder / "README.md").write_text("# A course\n")
    lab = nbformat.read(saved, 4)
    lab.cells.insert(0, nbformat.v4.new_markdown_cell("# A lab"))
    nbformat.write(lab, folder / "notebooks" / saved.name)
    site = build_site(folder, folder.with_name("site")).parent
    assert "charts.js" not in (site / "index.html").read_text()
    address = (site / "notebooks" / "timeline.html").as_uri()

    with browser.new_context(offline=True, color_scheme="dark") as context:
        page, faults = context.new_page(), []
        page.on("request", lambda r: r.url.startswith("file:") or faults.append(r.url))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.goto(address)
        expect(page.locator(".cell_output img")).to_be_hidden()
        chart = Chart(page)
        chart.fits_its_output()
        chart.read_the_bars()
        page.screenshot(path=artefacts / "timeline-book.png")
        chart.zoom_and_pan()
        assert faults == []
    with browser.new_context(offline=True, java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(address)
        assert page.locator(".cell_output img").is_visible()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")  # Sphinx's, to its extensions
def test_a_timeline_is_interactive_wherever_it_is_read(student, browser, tmp_path, artefacts):
    page, saved = student.page, tmp_path / "timeline.ipynb"
    student.open(saved.name)
    student.command("notebook:run-all-cells")
    Chart(page).read_the_bars()
    page.screenshot(path=artefacts / "timeline-live.png")

    page.evaluate(f"{NOTEBOOK}.context.save()")
    page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
    page.evaluate(f"{NOTEBOOK}.dispose()")
    page.evaluate(
        "jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})"
    )
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    reopen_without_a_kernel(student)
    chart = Chart(page)
    chart.read_the_bars()
    page.screenshot(path=artefacts / "timeline-reopened.png")
    chart.zoom_and_pan()
    page.set_viewport_size({"width": 1200, "height": 2000})
    page.mouse.move(5, 5)
    chart.fits_its_output()

    # Jupyter does not trust a notebook that was changed elsewhere. Current versions then show the
    # picture, and older ones still draw the chart.
    page.evaluate(f"{NOTEBOOK}.dispose()")
    saved.write_text(saved.read_text("utf-8").replace("import plots", "import  plots"), "utf-8")
    reopen_without_a_kernel(student)
    assert not page.evaluate(f"{NOTEBOOK}.model.cells.get(2).trusted")
    expect(page.locator(".jp-RenderedImage img, .vega-embed svg.marks")).to_be_visible()

    read_in_the_book(browser, saved, tmp_path / "course", artefacts)
