"""The HTML view, in headless Chromium."""

import os
import shutil

import pytest

import unigraph as ug
from test_formats import DIAMOND, NAMES, named
from unigraph.inspection import NodeInfo, Profile


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    page, faults = browser.new_page(viewport={"width": 1500, "height": 900}), []
    page.on("pageerror", faults.append)
    page.on("console", faults.append)
    page.on("request", lambda request: request.url.startswith("file:") or faults.append(request))

    def show(description):
        page.goto(description.dump(tmp_path / "graph.html").as_uri())
        return page

    yield show
    page.close()
    assert not faults


def settled(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page


def layers(count):
    names = ["embed", *[f"step{at}" for at in range(46)] * count, "head"]
    nodes = tuple(NodeInfo("kernel", name, time_us=50 if name == "head" else 1) for name in names)
    edges = tuple((at, at + 1) for at in range(len(nodes) - 1))
    return ug.Description(nodes, edges, profile=Profile(5, 100, 0))


def test_repeated_layers_open_folded_and_readable(show):
    page = show(layers(30))
    assert page.locator(".node").count() == 48
    assert page.locator(".node text").first.bounding_box()["height"] > 10
    page.get_by_text("\u00d730, 46 nodes").click()
    assert settled(page).locator(".node").count() > 48
    page.uncheck("#fold"), page.check("#fold")
    assert settled(page).locator(".node").count() == 48


def test_a_large_graph_draws_only_what_is_in_view(show):
    page = show(layers(1000))
    page.uncheck("#fold")
    assert 48 < settled(page).locator(".node").count() < 300


def test_pan_and_zoom(show):
    page = show(DIAMOND)
    before = settled(page).locator(".node").first.bounding_box()
    page.mouse.move(100, 600), page.mouse.down(), page.mouse.move(160, 630), page.mouse.up()
    after = settled(page).locator(".node").first.bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((60, 30), abs=0.1)
    page.mouse.wheel(0, 200)
    page.wait_for_function("canvas.scale < 1")
    assert settled(page).locator(".node").first.bounding_box()["width"] < before["width"]


def test_search_details_colours_and_the_critical_path(show):
    page = show(DIAMOND)
    page.fill("#search", "A.PY")
    assert page.inner_text("#matches") == "1 found"
    assert settled(page).locator(".node.dimmed").count() == 4
    page.press("#search", "Enter")
    assert all(text in page.inner_text("#details") for text in ("slow é", "a.py:3", "9.0"))
    settled(page).locator(".node", has_text="inner").click()
    assert "of node 2" in page.inner_text("#details")
    fills = "boxes => boxes.map(box => box.getAttribute('fill'))"
    by_time = settled(page).locator(".node rect").evaluate_all(fills)
    page.uncheck("#heat"), page.check("#critical")
    by_kind = settled(page).locator(".node rect").evaluate_all(fills)
    assert by_time[1] != by_time[3] and by_kind[1] == by_kind[3]
    assert page.locator(".node.critical").count() == 3


def test_the_table_sorts(show):
    page, firsts = show(layers(3)), []
    for column in (None, "Count", "Kernel", "Kernel"):
        column and page.get_by_role("button", name=column).click()
        firsts.append(page.locator("tbody td").first.inner_text())
    assert firsts == ["head", "step0", "embed", "step9"]


@pytest.mark.parametrize("name", [*NAMES, "<img src=x onerror=alert(1)>"], ids=range(6))
def test_names_stay_text(show, name):
    page = show(named(name))
    settled(page).locator(".node").click()
    assert page.title() == page.locator("tbody td").first.inner_text() == name
    assert page.inner_text("#details").count(name) == 3 and not page.locator("img").count()


def test_an_empty_graph(show):
    assert "0 nodes" in show(ug.Description((), ())).inner_text("#headlines")
