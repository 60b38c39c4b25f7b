"""The `invfold` command. Commands import torch inside their bodies, so that help is quick."""

import sys

import typer

from invfold import __version__
from invfold.cli import audit, demo, demo_projection, projection, report
from invfold.errors import InvfoldError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("audit")(audit.audit)
app.command("report")(report.report)
app.command("train")(projection.train)
app.command("project")(projection.project)

demos = typer.Typer(rich_markup_mode=None)
demos.callback(invoke_without_command=True)(demo.demo)
demos.command("toy")(demo_projection.toy)
demos.command("ct")(demo_projection.ct)
app.add_typer(demos, name="demo")


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Audit the stability of a reconstruction solver, and improve it from clean examples."""
    if version:
        print(__version__)


def main() -> None:
    try:
        app(prog_name="invfold")
    except InvfoldError as error:
        sys.exit("invfold: " + " ".join(str(error).split()))
