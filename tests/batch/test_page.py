import csv
import io
import shutil

import pytest
import torch
from typer.testing import CliRunner

from invfold import audit_dataset
from invfold.cli.app import app
from tests.batch.solvers import CHEAP, harsh, measurements, mild, table

NAME = '=HYPERLINK("x");+1 </td><b id="mine">é $x^$'


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    data = measurements(4)
    data[3, 0] = torch.nan
    with pytest.warns(UserWarning, match="failed"):
        solvers = {NAME: harsh, "_mild": mild}
        return audit_dataset(solvers, data, tmp_path_factory.mktemp("run"), truth=data, **CHEAP | {"keep": 1})


def test_names_stay_text_in_the_table_and_the_charts(comparison):
    cell = next(csv.DictReader(io.StringIO(table(comparison.folder))))["solver"]
    assert cell == "'" + NAME.replace(";", ";'")
    figure = comparison.figures()["accuracy"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [NAME, "_mild"]
    points = [[record.amplification_db, record.psnr_db] for record in comparison.finished["_mild"]]
    assert figure.axes[0].lines[1].get_xydata().tolist() == points
    assert "<b id" not in comparison._repr_html_()


def test_the_page_ranks_items_and_links_to_the_worst(comparison, tmp_path):
    """Rebuilt by `invfold report`, away from the run's folder."""
    CliRunner().invoke(
        app, ["report", str(comparison.folder), "--out", str(tmp_path)], catch_exceptions=False
    )
    assert (comparison.folder / "report.html").read_bytes().count(b'href="audits/') == 2
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Needs Chromium on the PATH: apt install chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        page, problems = driver.chromium.launch(executable_path=chromium).new_page(offline=True), []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda r: r.url.startswith(("data:", "file:")) or problems.append(r.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert NAME in page.inner_text("h1") and not page.locator("#mine").count()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
        ranked = sorted(comparison.finished[NAME], key=lambda record: -record.amplification_db)
        shown = page.locator("details").first.locator("td.text").all_inner_texts()
        assert shown == [record.item for record in ranked] and "y holds NaN" in page.inner_text("main")
        page.locator("details a").first.click()
        assert page.inner_text("h1") == f"Stability of {NAME} on {ranked[0].item}"
    assert not problems


def test_infinite_values_and_total_failure_still_give_a_page(tmp_path):
    data = measurements(2)
    solvers = {"constant": lambda y: 0 * y + 1, "exact": lambda y: y, "broken": lambda y: None}
    with pytest.warns(UserWarning, match="2 of 6"):
        comparison = audit_dataset(solvers, data, tmp_path, truth=data, **CHEAP)
    assert [standing.solver for standing in comparison.standings] == ["constant", "exact"]
    assert "nan" not in str(comparison) and "-infinite" in (tmp_path / "report.html").read_text(
        encoding="utf-8"
    )
