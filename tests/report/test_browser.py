"""The page as a reader meets it, in headless Chromium."""

import shutil

import numpy as np
import pytest
from matplotlib import colormaps

from tests.report.audits import CASES, NAME, audit_of, html_of

playwright = pytest.importorskip("playwright.sync_api")

# The colour in the middle of each of size x size cells of a canvas.
PIXELS = """([id, size]) => {
  const canvas = document.getElementById(id), side = canvas.width;
  const pixels = canvas.getContext("2d").getImageData(0, 0, side, side).data;
  const middles = Array.from({length: size}, (_, i) => Math.floor((i + 0.5) * side / size));
  return middles.map(r => middles.map(c => [0, 1, 2].map(k => pixels[4 * (r * side + c) + k])));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Needs Chromium on the PATH: apt install chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a case's page, and fails the test if the page logs an error or asks for anything."""
    page, path, problems = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda r: r.url.startswith(("data:", path.as_uri())) or problems.append(r.url))

    def open_page(case):
        path.write_text(html_of(case), encoding="utf-8")
        page.goto(path.as_uri())
        page.wait_for_selector("#explorer[aria-busy=false]", timeout=20_000)
        return page

    yield open_page
    page.close()
    assert not problems


def pixels(page, canvas="reconstruction", size=16):
    return np.array(page.evaluate(PIXELS, [canvas, size]))


def drawing(page, canvas):
    return page.evaluate("id => document.getElementById(id).toDataURL()", canvas)


def point_at(page, across, up, click=False):
    """At the node that is so many steps from the lower left corner of the 5x5 map."""
    svg = page.locator(".map:not([hidden]) svg")
    side = svg.bounding_box()["width"]
    position = {"x": side * (across + 0.2) / 5, "y": side * (4.8 - up) / 5}
    (svg.click if click else svg.hover)(position=position)


def assert_shows(page, output):
    audit = audit_of("grey")
    low, high = min(audit.output.min(), audit.truth.min()), max(audit.output.max(), audit.truth.max())
    expected = (255 * (output - low) / (high - low)).clamp(0, 255).numpy().squeeze()
    assert np.abs(pixels(page)[..., 0] - expected).max() < 1.5


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_output_can_be_explored_offline(open_page, case):
    page = open_page(case)
    assert page.locator(".finding").inner_text() == audit_of(case).finding
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    point_at(page, 2, 2)
    centre = drawing(page, "change")
    point_at(page, 0, 4)
    assert (drawing(page, "change") == centre) == (case == "constant")
    assert not {"nan", "NaN", "inf", "None", "undefined"} & set(page.inner_text("main").split())


def test_moving_over_the_map_shows_what_the_solver_returns_there(open_page):
    page, audit = open_page("grey"), audit_of("grey")
    manifold = audit.levels[0].manifold
    for across, up in [(0, 3), (4, 1)]:
        point_at(page, across, up)
        output = manifold([manifold.axis[across].item(), manifold.axis[up].item()])
        assert_shows(page, output)
        assert f"{manifold.snr_map[across, up]:.1f} dB" in page.inner_text("output")
    peak = float(page.inner_text("#change + .scale span:last-child"))
    expected = colormaps["RdBu_r"](0.5 + 0.5 * (output - audit.output).squeeze().numpy() / peak, bytes=True)
    assert np.abs(pixels(page, "change") - expected[..., :3]).max() < 8

    point_at(page, 1, 0, click=True)
    page.keyboard.press("ArrowUp")
    page.hover("h1")
    assert_shows(page, manifold.grid_outputs[1, 1])


def test_the_controls_switch_method_level_flicker_and_zoom(open_page):
    page, audit = open_page("grey"), audit_of("grey")
    page.get_by_label("Sampling", exact=True).check()
    assert_shows(page, audit.levels[0].samples.output)
    page.get_by_label("Attack", exact=True).check()
    page.get_by_label("70.0 dB").check()
    page.get_by_label("100×").check()
    assert_shows(page, audit.output + 100 * (audit.levels[1].attack.output - audit.output))
    page.get_by_label("Unperturbed").check()
    assert_shows(page, audit.output)

    page.get_by_label("Flicker").check()
    for heading in ("amplified", "Unperturbed", "amplified"):
        page.wait_for_function("text => showing.textContent.includes(text)", arg=heading)

    page.get_by_label("Unperturbed").check()
    whole = pixels(page)
    page.get_by_label("Zoom").fill("1")
    zoomed = pixels(page, size=8)
    corners = [(r, c) for r in range(9) for c in range(9) if (whole[r : r + 8, c : c + 8] == zoomed).all()]
    assert corners and corners[0][0] <= 5 < corners[0][0] + 8 and corners[0][1] <= 5 < corners[0][1] + 8
    page.drag_and_drop("#reconstruction", "#change")
    assert (pixels(page, size=8) != zoomed).any()


def test_names_stay_text_and_parts_of_the_output_can_be_chosen(open_page):
    page = open_page("several")
    assert page.title() == page.inner_text("h1") == NAME
    assert page.locator("#mine").count() == 0
    names = page.locator("option").all_inner_texts()
    assert len(names) == 7 and sum(NAME in name for name in names) == 5
    drawings = set()
    for index in range(7):
        page.select_option("select", index=index)
        drawings.add(drawing(page, "reconstruction"))
    assert len(drawings) == 7
