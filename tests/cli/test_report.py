import pytest
from typer.testing import CliRunner

from invfold import InvfoldError
from invfold.cli.app import app
from tests.report.audits import audit_of


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def test_a_saved_audit_gets_its_page_and_nothing_is_overwritten(tmp_path):
    audit, saved, page = audit_of("number"), tmp_path / "audit.h5", tmp_path / "report.html"
    audit.save(saved)
    assert str(page) in report(saved, "--title", "a < b").output
    html = page.read_text(encoding="utf-8")
    assert "<h1>a &lt; b</h1>" in html and f"{audit.levels[0].attack.output_snr_db:.1f} dB" in html
    with pytest.raises(InvfoldError, match="exists"):
        report(saved, "--out", tmp_path)
    with pytest.raises(InvfoldError, match="no name for a page"):
        report(saved, "--out", saved, "--overwrite")
    with pytest.raises(InvfoldError, match=r"missing\.h5"):
        report(tmp_path / "missing.h5", "--overwrite")
    assert page.read_text(encoding="utf-8") == html
