"""Every snippet of the manual and every example runs as written, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("invfold ")]


def run(command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(p, "python") or commands(p)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run([sys.executable, "page.py"], tmp_path)
    for command in commands(page):
        run(["bash", "-c", f'"$0" -m {command}', sys.executable], tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_example(example, tmp_path):
    assert run([sys.executable, example, "--quick", "--out", "out"], tmp_path).strip()
    assert any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_demo_runs_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run([*pip, "wheel", "--no-deps", ROOT], tmp_path)
        [package] = tmp_path.glob("*.whl")
    # The working folder comes first on the path of `python -m`, ahead of an editable install.
    run([*pip, "install", "--no-deps", "--target", "installed", package], tmp_path)
    installed = tmp_path / "installed"
    assert str(installed) in run([sys.executable, "-c", "import invfold; print(invfold.__file__)"], installed)
    run([sys.executable, "-m", "invfold", "demo", "--size", "32", "--out", "../demo"], installed)
    assert {path.name for path in (tmp_path / "demo").iterdir()} == {"audit.h5", "report.html"}
