"""Saving a manifold, and its page."""

import math
import re
from pathlib import Path

import pytest
import torch

import invfold
from invfold import uncertainty_manifold
from tests.cli.test_report import report
from tests.files.test_results import assert_same
from tests.uncertainty.models import decay, decay_manifold, random, vector

# Written once, by decay_manifold(steps=2, cap=5).save(...). Never write it again.
VERSION_1 = Path(__file__).parents[1] / "files" / "fixtures" / "uncertainty-v1.h5"
NAME = "<b>$\\oops{$"


def test_a_file_of_version_1_loads_and_gets_its_page(tmp_path):
    manifold = invfold.load(VERSION_1)
    assert (manifold.dim, manifold.cap, manifold.ends) == (1, 5, ["cap", "", "", "", "cap"])
    for index in range(5):
        point = {name: values[index] for name, values in manifold.points.items()}
        assert (decay(point) - decay(manifold.x)).norm() <= manifold.radius == 0.01
    assert manifold.parameters[0].linear_error == math.inf

    report(VERSION_1, "--out", tmp_path, "--title", "a < b")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h1>a &lt; b</h1>" in html and manifold.finding in html
    assert "raise a by 1%, lower b by 1%" in html and f"{manifold.parameters[0].high:.4g}" in html


CASES = {
    "named": (lambda p: p[NAME] * p["b"], {NAME: 2.0, "b": 0.0}, 1, {"parameters"}),
    "number": (torch.exp, 1.0, 1, {"parameters"}),
    "many parameters": (lambda x: x.cumsum(0), random(20), 3, {"parameters"}),
    "signal": (lambda x: x[::2], random(100), 1, {"curve_1"}),
    "complex image": (lambda x: x[::2], random(8, 12, dtype=torch.complex64), 2, {"curve_1", "curve_2"}),
    "image and gain": (
        lambda p: p[NAME] * p["gain"],
        {"gain": vector(2), NAME: random(1, 3, 6, 6)},
        1,
        {"curve_1"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_any_manifold_is_saved_whole_and_drawn(tmp_path, name):
    forward, x, dim, drawn = CASES[name]
    manifold = uncertainty_manifold(forward, x, dim, 0.01, steps=2)
    manifold.save(tmp_path / "a.h5")
    loaded = invfold.load(tmp_path / "a.h5")
    assert_same(loaded, manifold)
    assert set(loaded.figures()) == {"misfit", *drawn}
    loaded.report(tmp_path / "a.html")
    html = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert html.count('<img src="data:') == 1 + len(drawn) and "<b>" not in html


def test_the_charts_show_the_manifolds_own_numbers():
    manifold = decay_manifold(steps=2)
    for axes, (name, values) in zip(
        manifold.figures()["parameters"].axes, manifold.points.items(), strict=True
    ):
        assert (axes.get_title(), axes.lines[0].get_ydata().tolist()) == (name, values.tolist())
    assert "not identifiable" in manifold._repr_html_()


def test_the_table_has_digits_enough_for_a_narrow_range():
    html = uncertainty_manifold(lambda x: x, 1.0, 1, 1e-7)._repr_html_()
    assert re.search(r"<td>0\.9999999\d*</td><td>1\.0000001\d*</td>", html)
