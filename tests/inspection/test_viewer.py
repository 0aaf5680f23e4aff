"""The HTML view, in headless Chromium."""

import os
import re
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from test_formats import DIAMOND, NAMES, named
from viewer_graphs import (
    NESTED,
    branches,
    captured,
    kernels,
    late_branches,
    layers,
    nested_tangle,
    program,
    skips,
    tangle,
    with_nodes,
)

import unigraph as ug
from unigraph.runner.passes import optimize


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    pages, faults = [], []

    def show(description, width=1500, height=900, **options):
        if isinstance(description, str):
            description = captured(description, tmp_path)
        pages.append(
            page := browser.new_page(viewport={"width": width, "height": height}, **options)
        )
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.on("request", lambda sent: sent.url.startswith("file:") or faults.append(sent))
        page.goto(description.dump(tmp_path / "graph.html").as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert not faults


def settled(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return settled(page)


def search(page, text):
    page.click("#search")
    page.keyboard.type(text)


def details(page):
    names, values = (page.locator(f"#details {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def boxes(page, text=""):
    found = settled(page).locator(".node", has_text=text).locator("rect")
    return found.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")


def in_view(page):
    view = page.locator("#graph").evaluate("each => each.getBoundingClientRect().toJSON()")
    return [
        box
        for box in boxes(page)
        if view["left"] <= box["left"] and box["right"] <= view["right"]
        if view["top"] <= box["top"] and box["bottom"] <= view["bottom"]
    ]


def captions(page, kind):
    return settled(page).locator(f".caption.{kind} text").all_text_contents()


def rows(page):
    return [row.split("\t") for row in page.locator("tbody tr").all_inner_texts()]


def check(page, name):
    source = Path(__file__).with_name("viewer_checks.js").read_text()
    return settled(page).evaluate(f"() => {{ {source}; return {name}(); }}")


def is_within(page, inner, outer):
    a, b = (settled(page).locator(each).first.bounding_box() for each in (inner, outer))
    sides = [("x", "width"), ("y", "height")]
    return all(b[at] <= a[at] <= b[at] + b[size] - a[size] for at, size in sides)


def test_repeated_layers_open_folded_and_readable(show):
    page = show(layers(30))
    assert page.locator(".node").count() == 48
    assert page.locator(".node text").first.bounding_box()["height"] > 10
    page.get_by_text("\u00d730, 46 nodes").click()
    assert settled(page).locator(".node").count() > 48
    page.check("#fold")
    assert settled(page).locator(".node").count() == 48


def test_a_large_graph_draws_only_what_is_in_view(show):
    page = show(layers(1000))
    page.uncheck("#fold")
    assert 48 < settled(page).locator(".node").count() < 300
    page.mouse.click(5, 400)
    assert 48 < press(page, *["ArrowRight"] * 15).locator(".node").count() < 300
    assert max(box["right"] for box in boxes(page)) > page.locator("#graph").bounding_box()["width"]


def test_pan_and_zoom(show):
    page = show(DIAMOND)
    before = boxes(page)[0]
    page.mouse.move(100, 600), page.mouse.down(), page.mouse.move(160, 630), page.mouse.up()
    after = boxes(page)[0]
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((60, 30), abs=0.1)
    page.mouse.wheel(0, 200)
    page.wait_for_function("() => canvas.scale < 1")
    assert boxes(page)[0]["width"] < before["width"]
    page.click("#fit")
    assert boxes(page)[0] == before
    for button, factor in [("Zoom in", 1.25), ("Zoom out", 1)]:
        page.get_by_label(button).click()
        assert boxes(page)[0]["width"] == pytest.approx(before["width"] * factor)


def test_search_details_colours_and_the_critical_path(show):
    page = show(DIAMOND)
    search(page, "A.PY")
    assert page.inner_text("#matches") == "1 found"
    assert settled(page).locator(".node.dimmed").count() == 4
    press(page, "Enter")
    assert all(text in page.inner_text("#details") for text in ("slow é", "a.py:3", "9.0"))
    page.locator(".node", has_text="inner").click()
    assert "of node 2" in page.inner_text("#details")
    fills = "boxes => boxes.map(box => box.getAttribute('fill'))"
    by_time = press(page, "Escape").locator(".node rect").evaluate_all(fills)
    assert page.inner_text("#legend") == "0 to 9.0 µs"
    page.uncheck("#heat"), page.check("#critical")
    by_kind = settled(page).locator(".node rect").evaluate_all(fills)
    assert by_time[1] != by_time[3] and by_kind[1] == by_kind[3] != by_kind[0]
    assert page.locator(".node.critical").count() == 3
    assert page.inner_text("#legend").split("\n") == ["kernel", "memset", "other", "critical path"]


def test_the_search_box_takes_every_key(show):
    page = show(layers(3))
    before = boxes(page)
    search(page, "fun p/+-=")  # Elsewhere these are shortcuts.
    press(page, "ArrowLeft", "Backspace", "Home", "Delete")
    assert (page.input_value("#search"), page.inner_text("#matches")) == ("un p/+=", "0 found")
    assert boxes(press(page, "Enter")) == before and not details(page)


@pytest.mark.parametrize("width", [1500, 600])
def test_tab_visits_every_control_with_a_ring(show, width):
    page, visited = show("branches", width), []
    search(page, "silu")
    focused = """() => [
        document.activeElement.id || document.activeElement.textContent,
        getComputedStyle(document.activeElement).outlineStyle]"""
    while "gemmSN_TN_kernel" not in visited and len(visited) < 20:
        page.keyboard.press("Tab")
        name, ring = page.evaluate(focused)
        assert ring == "solid", name
        visited.append(name)
    controls = {"previous", "next", "fold", "heat", "critical", "graph", "zoom-in", "fit", "Count"}
    assert controls < set(visited)
    assert press(page, "Enter").inner_text("#matches") == "1 of 16"
    assert press(page, "Shift+Tab").evaluate(focused)[0] == "Each"


@pytest.mark.parametrize("is_folded", [True, False])
def test_the_search_steps_through_every_match_both_ways(show, is_folded):
    page = show("llama")
    page.set_checked("#fold", is_folded)
    search(page, "silu")
    assert page.inner_text("#matches") == "30 found"
    for keys, turn in [(["Enter"] * 3, 3), (["Shift+Enter"] * 3, 30), (["Enter"], 1)]:
        assert press(page, *keys).inner_text("#matches") == f"{turn} of 30"
        assert details(page)["Node"] == f"{28 + 45 * turn}, in repeat {turn} of 30"
        assert is_within(page, "#selection", "#graph")
    page.click("#next"), page.click("#next"), page.click("#previous")
    assert page.inner_text("#matches") == "2 of 30"


@pytest.mark.parametrize("steps_out", [0, 3])
def test_the_critical_path_and_the_selection_show_from_afar(show, steps_out):
    page = show("llama-parallel")
    search(page, "silu"), press(page, "Enter")
    page.uncheck("#fold"), page.click("#fit"), press(page, *"-" * steps_out)
    assert not page.locator(".node, #graph .critical").count()
    page.check("#critical")
    assert is_within(page, "#selection", "#graph")
    assert page.locator("#selection").bounding_box()["height"] >= 15
    assert page.get_attribute(".boxes.critical", "d").count("z") == 912
    assert page.get_attribute(".edges.critical", "d").count("M") == 911
    for drawn in page.locator("#graph .critical, #selection").all():
        style = drawn.evaluate("each => ({ ...getComputedStyle(each) })")
        assert (
            style["vectorEffect"] == "non-scaling-stroke" and float(style["strokeWidth"][:-2]) > 1
        )
    ring = page.locator("#selection").bounding_box()
    press(page, "Escape")
    page.mouse.click(ring["x"] + ring["width"] / 2, ring["y"] + ring["height"] / 2)
    assert details(page)["Operator"] == "aten::silu"


def test_a_shortcut_between_critical_nodes_is_not_critical(show):
    page = show(kernels("abc", [(0, 1), (1, 2), (0, 2)]))
    page.check("#critical")
    assert settled(page).get_attribute(".edges.critical", "d").count("M") == 2


def test_a_sum_is_called_a_sum_and_unfolding_updates_everything(show):
    page = show(kernels([*"ab" * 30, "middle", *"cd" * 5]))
    page.get_by_text("Σ 30.0 µs", exact=True).first.click()
    assert details(page)["Time"] == "1.0 µs for this node"
    assert details(page)["Sum"] == "30.0 µs for all 30 in the box"
    tick = "tick => tick.indeterminate ? 'mixed' : tick.checked"
    settled(page).get_by_text("\u25b8 \u00d730, 2 nodes").click()
    assert page.locator("#fold").evaluate(tick) == "mixed"
    assert details(page)["Time"] == "1.0 µs" and "Sum" not in details(page)
    settled(page).get_by_text("\u25b8 \u00d75, 2 nodes").click()
    assert page.locator("#fold").evaluate(tick) is False
    assert "Σ" not in settled(page).text_content("main")
    page.check("#fold")
    assert "Sum" in details(page) and "Σ sum" in page.inner_text("#legend")


def test_a_row_picks_out_exactly_its_nodes(show):
    page = show(kernels(["add_bias", "add", "ADD", "mul(add)", "add"]))
    search(page, "mul")
    row = page.get_by_role("button", name="add", exact=True)
    row.click()
    assert page.input_value("#search") == ""
    assert (page.inner_text("#matches"), details(page)["Node"]) == ("1 of 2", "1")
    assert settled(page).locator(".node:not(.dimmed)").count() == 2
    page.click("#next"), page.get_by_role("button", name="Kernel").click()
    assert details(page)["Node"] == "4" and row.get_attribute("aria-pressed") == "true"
    row.click()
    assert not settled(page).locator(".dimmed").count()


def test_the_table_sorts(show):
    page, firsts = show(layers(3)), []
    for column in (None, "Count", "Kernel", "Kernel"):
        column and page.get_by_role("button", name=column).click()
        firsts.append(page.locator("tbody td").first.inner_text())
    assert firsts == ["head", "step0", "embed", "step9"]


@pytest.mark.parametrize("width", [1500, 600])
def test_details_are_in_sight_however_the_table_is_scrolled(show, width):
    page = show(layers(3), width)
    page.hover("#headlines"), page.mouse.wheel(0, 2000)
    page.wait_for_function("() => byId('kernels-pane').scrollTop > 300")
    page.locator(".node", has_text="embed").click()
    assert is_within(page, "#details", "#node-pane") and is_within(page, "#node-pane", "body")


@pytest.mark.parametrize("is_folded", [True, False])
def test_captured_branches_are_side_by_side(show, is_folded):
    page = show("branches")
    page.set_checked("#fold", is_folded)
    rows = Counter(box["y"] for box in boxes(page, "silu"))
    assert list(rows.values()) == ([4] if is_folded else [4, 4])
    assert len({box["x"] for box in boxes(page, "silu")}) == 4
    assert "\u00d72, 19 nodes" in page.text_content(".caption")
    assert page.get_attribute(".edges", "d").count("M") == (22 if is_folded else 49)
    assert check(page, "pointsBehindBoxes") == 0


@pytest.mark.parametrize(("count", "names"), [(12, ["a"]), (5, ["a", "b"]), (3, ["a", "b"] * 9)])
def test_like_branches_are_never_folded_together(show, count, names):
    page = show(branches(count, names), 4500, 400)
    firsts = boxes(page, re.compile("^a"))
    assert len(firsts) == count and len({box["y"] for box in firsts}) == 1


@pytest.mark.parametrize(
    ("names", "edges", "counts"),
    [
        ("a" * 9, [], []),
        ("ab" * 5, [(at - 2 + at % 2, at) for at in range(1, 10)], []),
        ("ab" * 5, [(at, at + 2) for at in range(8)] + [(at, at + 1) for at in range(0, 9, 2)], []),
        ("a" * 9 + "b", [*pairwise(range(9)), (3, 9)], [4, 5]),
        ("b" + "a" * 9, [*pairwise(range(1, 10)), (0, 6)], [5, 4]),
        ("b" + "a" * 9 + "c", [*pairwise(range(11)), (0, 6), (3, 10)], [9]),
    ],
    ids=["apart", "side shoots", "pipeline", "leaves midway", "joins midway", "skips"],
)
def test_a_fold_hides_no_overlap(show, names, edges, counts):
    found = captions(show(kernels(names, edges)), "repeat")
    assert [int(re.search(r"\d+", caption)[0]) for caption in found] == counts


@pytest.mark.parametrize("graph", ["llama-parallel", DIAMOND, *map(tangle, range(5))], ids=range(7))
def test_edges_go_round_boxes(show, graph):
    page = show(graph, 2400, 500)  # A low window makes for many columns.
    assert check(page, "layoutFaults") == []
    if page.is_enabled("#fold"):
        page.uncheck("#fold")
        assert check(page, "layoutFaults") == []


@pytest.mark.parametrize("graph", [NESTED, *map(nested_tangle, range(4))], ids=range(5))
def test_edges_go_round_blocks_and_boxes_keep_to_their_bodies(show, graph):
    page = show(graph, 2400, 500)
    assert check(page, "layoutFaults") == []
    if page.is_enabled("#fold"):
        page.uncheck("#fold")
        assert check(page, "layoutFaults") == []


def test_each_body_has_a_labelled_frame(show):
    page = show(NESTED)
    assert captions(press(page, "f"), "body") == [
        *("while", "if", "else", "case 0", "case 1: empty", "case 2"),
        *("if: empty", "else", "while: empty"),
    ]
    assert page.locator(".frame.block").count() == 5
    assert page.get_attribute(".edges", "d").count("M") == len(NESTED.edges)
    page.locator(".node", has_text="two").click()
    assert details(page)["Inside"] == "case 2 of node 6"
    settled(page).locator(".caption", has_text="else").first.click()
    assert details(page)["Name"] == "if"
    page.locator("#details").get_by_title("shrink").click()
    assert details(page)["Inside"] == "else of node 3"
    page.locator("#details").get_by_title("conditional if").click()
    assert details(page)["Node"] == "3"


def test_keys_and_the_search_go_through_blocks_in_reading_order(show):
    page = show(NESTED)
    assert [details(press(page, "n"))["Name"] for _ in NESTED.nodes] == [
        node.name for node in NESTED.nodes
    ]
    search(page, "while")
    assert [details(press(page, "Enter"))["Node"] for _ in range(3)] == ["1", "12", "1"]


def test_the_critical_path_takes_the_longest_body(show):
    page = show(program("a", ("if", ["short"], ["long", "longer"]), "b"))
    page.check("#critical")
    titles = settled(page).locator(".node:not(.critical) text").all_text_contents()
    assert "".join(titles) == "short" and page.locator(".block.critical").count() == 1
    assert page.get_attribute(".edges.critical", "d").count("M") == 3


def test_a_model_in_a_loop_folds(show):
    page = show(program("start", ("while", [node.name for node in layers(30).nodes]), "end"))
    assert page.locator(".node").count() == 51
    page.get_by_text("\u00d730, 46 nodes").click()
    assert not page.is_checked("#fold") and check(page, "layoutFaults") == []
    search(page, "step45"), press(page, "Shift+Enter", "Escape")
    assert details(page)["Node"] == "1382, in repeat 30 of 30"
    assert is_within(page, "#selection", "#graph")
    assert press(page, "u", "f").locator(".node").count() == 51


def test_layers_fold_with_their_blocks_only_if_those_agree(show):
    def layer(expert):
        return ["norm", ("if", [expert] * 6, ["skip"]), "add"]

    page = show(program(*layer("dense") * 8, *layer("sparse")))
    assert [int(re.search(r"\d+", each)[0]) for each in captions(page, "repeat")] == [8, 6, 6]
    search(page, "skip"), press(page, "Enter", "Enter", "Escape")
    assert details(page)["Inside"] == "else of node 11" and len(boxes(page, "skip")) == 2
    assert len(boxes(press(page, "u"), "skip")) > 2 and is_within(page, "#selection", "#graph")
    assert check(page, "layoutFaults") == []


def test_it_opens_on_boxes_however_many_edges_pass_them(show):
    page = show(skips(1000))
    assert boxes(page, "step0") and is_within(page, ".node", "#graph")


@pytest.mark.parametrize("width", [600, 360, 800])
def test_a_narrow_window(show, width):
    page = show("llama", width, 800)
    assert page.locator("tbody td").first.bounding_box()["width"] > 170
    assert page.locator("#graph").bounding_box()["width"] >= min(width, 430)
    for part in ("#search", "#critical", "#zoom-in", "#zoom-out", "#fit", "#legend li", "#hint"):
        assert is_within(page, part, "body"), part


def test_the_keyboard_alone(show):
    page = show(layers(30))
    fitted = boxes(press(page, "f"))[0]
    assert boxes(press(page, "ArrowRight", "ArrowUp"))[0]["x"] == pytest.approx(fitted["x"] - 80)
    assert boxes(press(page, "f", "-"))[0]["width"] == pytest.approx(fitted["width"] / 1.25)
    assert boxes(press(page, "+", "+", "F"))[0] == fitted
    assert details(press(page, "p"))["Name"] == "head"
    assert details(press(page, "n", "n"))["Name"] == "step0"
    assert not press(page, "u").is_checked("#fold") and is_within(page, "#selection", "#graph")
    press(page, "/").keyboard.type("step45")
    assert press(page, "Enter", "Escape", "Enter").inner_text("#matches") == "2 of 30"
    assert details(press(page, *["Tab"] * 6, "Enter"))["Node"] == "93, in repeat 3 of 30"
    assert not details(press(page, "Escape")) and page.is_visible("#keys")


def test_touch(show):
    page = show(layers(30), 600, has_touch=True, is_mobile=True)
    devtools = page.context.new_cdp_session(page)

    def swipe(*moments, end="touchEnd"):
        for at, fingers in enumerate(moments):
            points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(fingers)]
            kind = "touchMove" if at else "touchStart"
            devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            settled(page)
        devtools.send("Input.dispatchTouchEvent", {"type": end, "touchPoints": []})
        return boxes(page, "embed")[0]

    start = boxes(page, "embed")[0]
    x, y = start["x"] + 20, start["y"] + 10
    moved = swipe([(x, y)], [(x + 220, y)], [(x + 60, y + 40)], end="touchCancel")
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((60, 40), abs=1)
    pinched = swipe([(x, y), (x + 100, y)], [(x, y), (x + 150, y)])
    assert pinched["width"] == pytest.approx(1.5 * start["width"], abs=1) and not details(page)
    x, y = pinched["x"] + 20, pinched["y"] + 10
    swipe([(x, y)], [(x + 5, y + 3)])  # A finger slips as it taps.
    assert details(page)["Name"] == "embed" and page.is_visible("#details")
    page.get_by_text("\u00d730, 46 nodes").tap()
    assert not page.is_checked("#fold")
    page.tap("#show-kernels"), page.get_by_role("button", name="step0").tap(), page.tap("#next")
    assert page.inner_text("#matches") == "2 of 30"
    assert page.locator("#zoom-in").bounding_box()["height"] >= 40


@pytest.mark.parametrize("name", [*NAMES, "<img src=x onerror=alert(1)>"], ids=range(6))
def test_names_stay_text(show, name):
    page = show(named(name))
    settled(page).locator(".node").click()
    assert page.title() == page.locator("tbody td").first.inner_text() == name
    assert page.inner_text("#details").count(name) == 3 and not page.locator("img").count()


def test_an_empty_graph(show):
    assert "0 nodes" in show(ug.Description((), ())).inner_text("#headlines")


def test_a_fused_node_is_found_by_any_of_its_operators(show, choose, monkeypatch):
    choose("cpu")
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(optimize, "time_ratio", lambda *_: 1.0)
    fast = ug.graphed(lambda x: (x.cumsum(0) + 1).tanh() * 2, optimize=True)
    fast(torch.ones(4)), fast(torch.ones(4))
    search(page := show(ug.describe(fast)), "aten::tanh")
    (title,) = fast.stats().fused
    listed = press(page, "Enter").locator("#details li")
    where, *operators = listed.all_text_contents()
    assert f"{', '.join(operators)} ({where})" == title and where.startswith("test_viewer.py:")
    assert len({each.bounding_box()["y"] for each in listed.all()}) == 4
    assert page.locator(".node .title").last.text_content() == "add, tanh, mul"


def test_fused_operators_are_listed_under_their_lines(show):
    fused = ["a, b (my (1); x.py:3); c; a (y.py:14)", "not fused (at all)"]
    page = press(show(with_nodes(kernels("fg"), operator=fused)), "n")
    lists = [each.split("\n") for each in page.locator("#details ul").all_inner_texts()]
    assert lists == [["my (1); x.py:3", "a", "b"], ["c"], ["y.py:14", "a"]]
    assert details(press(page, "n"))["Operator"] == fused[1]


@pytest.mark.parametrize("width", [1500, 600])
def test_the_keys_work_after_a_click_on_anything(show, width):
    page, position = show("branches", width), "() => [canvas.x, canvas.y]"
    controls = ["#next", "#previous", "#fold", "label:has(#fold)", "#heat", "#critical", "#zoom-in"]
    controls += ["#zoom-out", "#fit", "#title", "#hint", "#details dd", "#details button"]
    in_summary = ["th button", "#headlines", "td button", "tbody tr:nth-child(2) td:nth-child(2)"]
    search(page, "silu"), press(page, "Enter")
    for control in controls + in_summary + ["#show-node", "#show-kernels"] * (width == 600):
        if control in in_summary and width == 600:
            page.click("#show-kernels")
        page.locator(control).first.click()
        x, y = page.evaluate(position)
        moved = press(page, "ArrowRight", "ArrowDown").evaluate(position)
        assert moved == pytest.approx([x - 80, y - 80]), control
        before = page.inner_text("#matches")
        after = press(page, "Enter").inner_text("#matches")
        assert " of " in after and after != before, control


def test_a_control_reached_with_tab_keeps_only_the_keys_that_it_needs(show):
    page = show(layers(3))
    search(page, "step7"), press(page, "Tab", "Tab", "Tab")
    assert press(page, "Enter").inner_text("#matches") == "1 of 3" and page.is_checked("#fold")
    assert not press(page, "Space").is_checked("#fold")
    before = page.evaluate("canvas.y")
    assert press(page, "ArrowUp").evaluate("canvas.y") == pytest.approx(before + 80)
    page.get_by_role("button", name="step0").click()
    assert [press(page, key).inner_text("#matches") for key in ("Tab", "Enter", "Enter")] == [
        *("1 of 3", "1 of 3", "2 of 3")
    ]
    assert details(page)["Name"] == "step1" and not press(page, "Space").inner_text("#matches")
    before = boxes(page)
    assert boxes(press(page, "ArrowDown")) == before
    page.wait_for_function("() => byId('kernels-pane').scrollTop > 0")


def test_the_controls_agree_with_the_picture_after_back_and_forward(show, tmp_path):
    page = show(layers(3))
    (tmp_path / "other.html").write_text("<p>Elsewhere</p>")
    url, other = page.url, (tmp_path / "other.html").as_uri()

    def back():
        page.goto(other), page.go_back()

    def forward():
        page.go_back(), page.go_forward()

    page.goto(other), page.goto(url)
    for leave_and_return in (back, forward, page.reload):
        for box in ("#fold", "#heat", "#critical"):
            page.click(box)
        search(page, "head")
        leave_and_return()
        assert settled(page).is_checked("#fold") == ("\u25b8" in captions(page, "repeat")[0])
        assert page.is_checked("#heat") == ("µs" in page.inner_text("#legend"))
        assert page.is_checked("#critical") == bool(page.locator(".node.critical").count())
        assert bool(page.input_value("#search")) == bool(page.locator(".dimmed").count())


def test_the_fold_box_ignores_repeats_that_a_fold_hides(show):
    page = show(program(*["norm", ("if", ["expert"] * 6, ["skip"])] * 4))
    page.get_by_text("\u00d74, 2 nodes").click()
    settled(page).get_by_text("\u00d76, 1 node").nth(1).click()
    settled(page).get_by_text("\u00d74, 2 nodes").click()
    assert all("\u25b8" in each for each in captions(page, "repeat")) and page.is_checked("#fold")


@pytest.mark.parametrize("width", [1500, 800, 360])
def test_a_name_is_first_and_whole_and_its_ending_shows_in_its_box(show, width):
    names = [f"nvjet_sm90_tst_{'128x64_' * 14}v_bz_{ending}" for ending in ("TNN", "TNT")]
    page = show(kernels(names), width, 700)
    assert [row[0].strip() for row in rows(page)] == names
    cell = page.locator("td button").first
    assert cell.evaluate("each => each.scrollHeight <= each.clientHeight")
    assert [each[-4:] for each in page.locator(".node .title").all_text_contents()] == [
        *("_TNN", "_TNT")
    ]
    assert page.locator(".node title").all_text_contents() == names
    page.locator(".node").first.click()
    assert next(iter(details(page).items())) == ("Name", names[0])
    assert is_within(page, "#details dd", "#node-pane")


def test_the_details_grow_and_say_when_they_are_cut(show):
    names = [f"void tiled<{'at::native::Functor<float>, ' * count}4>(int)" for count in (45, 200)]
    page = press(show(kernels(names)), "n")
    assert (details(page)["Name"], details(page)["Full name"]) == ("tiled", names[0])
    assert is_within(page, "#details", "#node-pane") and not page.is_visible("#more")
    assert press(page, "n").is_visible("#more") and is_within(page, "#more", "#node-pane")
    page.hover("#details dd"), page.mouse.wheel(0, 9000)
    page.wait_for_selector("#more", state="hidden")
    row = press(page, "Escape").locator("td button").first
    before = row.bounding_box()
    row.click()
    assert settled(page).is_visible("#more") and row.bounding_box() == before


def test_every_neighbour_can_be_reached(show):
    page = press(show(branches(20, ["a"])), "n")
    page.get_by_text("and 8 more").click()
    page.locator("#details").get_by_role("button", name="20", exact=True).click()
    assert details(page)["Node"] == "20"


def test_a_row_of_several_full_names_says_so_and_opens(show):
    types = ["float", "c10::Half", "float"]
    names = [*(f"void at::fill<{each}>()" for each in types), "f<a, b>()", "f<b, a>()", "g"]
    page = show(kernels(names))
    assert [" ".join(row[0].split()) for row in rows(page)] == [
        *("fill \u25b8 2 variants", "f \u25b8 2 variants", "g")
    ]
    for _ in range(2):
        page.get_by_text("\u25b8 2 variants").first.click()
    variants = [each.split() for each in page.locator(".variant").all_inner_texts()]
    assert [" ".join(each[:-2]) for each in variants] == [
        *("with float 2", "with Half 1", "f<a, b>() 1", "f<b, a>() 1")
    ]
    assert not page.inner_text("#matches")
    page.get_by_text("with Half").click()
    assert (page.inner_text("#matches"), details(page)["Full name"]) == ("1 of 1", names[1])


def test_the_summary_in_text_neither_merges_nor_cuts_in_silence():
    text = repr(kernels(["fill<float>()", "fill<int>()", "x" * 90 + "_TNN", "x" * 90 + "_TNT"]))
    assert "fill [2 variants]" in text and re.search(r"x\.\.\.x+_TNN\n.*x_TNT$", text)


def test_a_node_without_a_time_is_not_shown_as_free(show):
    assert [each.strip() for each in rows(show(DIAMOND))[-2]] == ["inner", "1", "\u2013", "\u2013"]


def test_a_fold_says_what_differs_among_its_nodes(show):
    lines, times = [3, 9, 4, 9, 4, 9, 5, 9], [1, 1, 2, 1, 7, 1, 1, 1]
    graph = with_nodes(kernels("ab" * 4), file=["m.py"] * 8, line=lines, time_us=times)
    page = show(with_nodes(graph, segment=[0, 0, 1, 1, 2, 2, 3, 3]))
    assert captions(page, "repeat") == ["\u25b8 \u00d74, 2 nodes, lines differ"]
    assert page.locator(".remark").all_text_contents() == ["3 lines"]
    page.locator(".node").first.click()
    assert details(page)["Other lines"] == "m.py:4 \u00d72m.py:5 \u00d71"
    assert details(page)["Range"] == "1.0 µs to 7.0 µs"
    assert details(page)["Segment"] == "0; 0 to 3 in the box"
    page.get_by_text("m.py:5").click()
    assert (details(page)["Node"], details(page)["Line"]) == ("6, in repeat 4 of 4", "m.py:5")
    assert "Other lines" not in details(press(page, "n"))
    assert "lines" not in press(page, "u").text_content("#graph")


def test_a_fold_tells_of_lines_in_its_bodies_and_keeps_other_launches_apart(show):
    graph = program(*[("if", ["a"])] * 4, *"bbbb")
    lines, shared = [1, 2, 1, 2, 1, 3, 1, 2, 7, 7, 7, 7], [0] * 11 + [64]
    page = show(with_nodes(graph, file=["m.py"] * 12, line=lines, shared_bytes=shared))
    assert captions(page, "repeat") == ["\u25b8 \u00d74, 1 node, lines differ"]
    assert page.locator(".remark").all_text_contents() == ["2 lines"]


def test_a_fold_says_how_many_of_its_nodes_are_critical(show):
    edges = [(at + a, at + b) for at in (0, 4, 8) for a, b in [(0, 1), (0, 2), (1, 3), (2, 3)]]
    graph = kernels("fabj" * 3, [*edges, (3, 4), (7, 8)])
    page = show(with_nodes(graph, time_us=[1, 5, 1, 1, 1, 5, 1, 1, 1, 1, 5, 1]))
    assert details(press(page, "n", "n"))["Critical"] == "yes; 2 of 3 in the box are"


LOOPS = {
    "in place": (lambda x, y: (x.add_(1), y), ["while"]),
    "new arrays": (
        lambda x, y: (x + 1, y),
        [
            *("if (round 1, before the loop)", "while (rounds 2, 3, ...)"),
            *("case 0 (after round 0)", "case 1 (after round 1, 2, ...)"),
        ],
    ),
    "swapped": (
        lambda x, y: (y.add_(1), x),
        [
            *("while (rounds 1, 3, ...)", "if (rounds 2, 4, ...)"),
            *("case 0 (after round 0, 2, ...)", "case 1 (after round 1, 3, ...)"),
        ],
    ),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_each_copy_of_a_loops_body_says_when_it_runs_and_why(show, choose, tmp_path, kind):
    choose("cpu")
    torch, (body, labels) = pytest.importorskip("torch"), LOOPS[kind]

    @ug.graphed
    def count(start):
        x = ug.cond(start.sum() > 9, lambda: start - 9, lambda: start + 0)
        return ug.while_loop(lambda s: s[0].sum() < 5, lambda s: body(*s), (x, start.clone()))

    count(torch.zeros(1)), count(torch.zeros(1))
    saved = ug.describe(ug.describe(count).dump(tmp_path / "graph.json"))
    page = show(saved, height=1400)
    assert captions(page, "body") == ["if", "else", *labels]
    assert all(label in repr(saved) for label in labels)
    is_copied = len(labels) > 1
    assert ("appears more than once" in page.inner_text("#headlines")) == is_copied
    if is_copied:
        page.locator(".node", has_text="loop body, copy 2 of 2").click()
        assert "Each round runs just one of the copies" in details(page)["Why"]


OPENINGS = {
    "captured": "llama-parallel",
    "late branches": late_branches(9),
    "long edges": skips(300),
    "a switch": program(("switch", *[[]] * 3, *[list("abcdefgh")] * 3)),
    "nested": nested_tangle(2),
}


@pytest.mark.parametrize("name", OPENINGS)
def test_a_graph_opens_on_its_boxes_at_any_size(show, name):
    page = show(OPENINGS[name], 600, 800)
    assert len(in_view(page)) >= 7
    for width, height, fewest in [(320, 480, 2), (900, 300, 3), (1500, 900, 15), (600, 800, 7)]:
        page.set_viewport_size({"width": width, "height": height})
        assert len(in_view(page)) >= fewest, (width, height)
        assert len(in_view(page.reload() and page)) >= fewest, (width, height)


def test_a_smaller_window_keeps_the_users_view_unless_it_is_blank(show):
    page = show(layers(1))
    before = boxes(press(page, "ArrowUp"))[0]
    page.set_viewport_size({"width": 1450, "height": 900})
    assert boxes(page)[0] == before
    press(page, *["ArrowLeft"] * 8).set_viewport_size({"width": 500, "height": 900})
    assert in_view(page)
