import re
from dataclasses import fields, is_dataclass, replace

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.patches import Circle

from invfold import InvfoldError
from invfold.report.page import write_report
from invfold.report.pictures import Scene
from invfold.report.summary import summary
from tests.report.audits import NAME, audit_of, fragile, html_of, noise, run


def test_figures_show_the_audits_numbers_and_leave_matplotlib_alone():
    audit, before = audit_of("grey"), (dict(matplotlib.rcParams), pyplot.get_fignums())
    figures = audit.figures()
    assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == before
    assert set(figures) == {"images", "spectrum", "snr_map", "pixel_map", "methods_30dB", "methods_70dB"}
    assert [bar.get_height() for bar in figures["spectrum"].axes[0].patches] == audit.spectrum.values.tolist()

    axes, level = figures["snr_map"].axes[0], audit.levels[0]
    # The first coordinate runs along the horizontal axis, in the map as for the star.
    assert axes.images[0].get_array()[1, 4] == level.manifold.snr_map[4, 1]
    np.testing.assert_allclose(
        axes.lines[0].get_xydata()[0] * level.radius, level.manifold.worst_coordinates, 1e-5
    )
    radii = sorted({round(patch.radius, 6) for patch in axes.patches if isinstance(patch, Circle)})
    assert radii == [0.01, 1]

    change = figures["methods_30dB"].axes[-1].images[0].get_array()
    np.testing.assert_allclose(change, (level.attack.output - audit.output).squeeze(), atol=1e-6)


def test_the_page_says_what_is_approximate_or_unknown():
    assert "linear prediction</b>" in html_of("pair") and "linear prediction</b>" not in html_of("grey")
    assert "accuracy is unknown" in html_of("pair") and "accuracy is unknown" not in html_of("grey")
    assert 0 < float(re.search(r"within ([\d.]+)% of the true", html_of("grey"))[1]) <= 1


def test_with_a_region_the_figures_look_at_that_region():
    region = torch.zeros(5, 24, 24)
    region[3, 18:22, 2:6] = 1
    # Whatever moves the region moves the first slice far more.
    audit = run(
        lambda y: y + 10 * (torch.arange(5) == 0)[:, None, None] * y[3].flip(0, 1),
        noise(5, 24, 24),
        region=region,
    )
    scene = Scene.of(audit)
    assert scene.view.index == 3 and region[3][scene.zooms(scene.level)[0]].sum() == 16


def test_the_users_matplotlib_settings_do_not_reach_the_page():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.grid": True}):
        theirs = audit_of("number")._repr_html_()
        assert matplotlib.rcParams["text.usetex"]
    assert theirs == audit_of("number")._repr_html_()


def test_an_existing_page_is_kept_and_other_results_are_refused(tmp_path):
    audit, path = audit_of("number"), tmp_path / "report.html"
    path.write_text("mine")
    with pytest.raises(InvfoldError, match="exists"):
        audit.report(path)
    with pytest.raises(InvfoldError, match="Spectrum has no report"):
        write_report(audit.spectrum, path, overwrite=True)
    assert path.read_text() == "mine" and list(tmp_path.iterdir()) == [path]


def test_the_notebook_view_is_a_fragment_without_scripts():
    html = replace(audit_of("number"), notes=(NAME,))._repr_html_()
    assert "&lt;/script&gt;" in html and "data:image/" in html
    assert not re.search("<script|<html|<style|<b id", html)


def test_the_summary_holds_each_methods_result_and_the_accuracy():
    audit = replace(audit_of("grey"), notes=("Noise was held fixed.",))
    text = " ".join(summary(audit).split())
    assert text.startswith(audit.finding) and "Noise was held fixed." in text
    for level in audit.levels:
        worst = (level.samples, level.manifold.worst, level.attack)
        assert " ".join(f"{each.output_snr_db:.1f} dB" for each in worst) in text
    assert f"PSNR: {audit.psnr_db:.1f} dB" in text
    assert "infinite" in summary(audit_of("constant")) and "PSNR" not in summary(audit_of("constant"))


def enlarged(value, shape, generator):
    """Every image of a result, replaced by incompressible noise of a larger shape."""
    if is_dataclass(value):
        return replace(
            value, **{f.name: enlarged(getattr(value, f.name), shape, generator) for f in fields(value)}
        )
    if isinstance(value, tuple):
        return tuple(enlarged(each, shape, generator) for each in value)
    if isinstance(value, torch.Tensor) and value.ndim >= len(shape):
        return torch.rand(*value.shape[: -len(shape)], *shape, generator=generator)
    return value


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 3, 256, 256), (1, 1, 5, 256, 256)])
def test_the_page_stays_under_10_mb_when_nothing_compresses(tmp_path, shape):
    small = run(fragile, noise(*shape[:-3], 1, 5, 5), (50, 70))
    enlarged(small, shape, torch.Generator().manual_seed(0)).report(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
