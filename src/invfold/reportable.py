"""The methods that whole results share. They only delegate, to packages that load on first use."""

from typing import Any

from invfold.atomic import PathLike


class Reportable:
    def save(self: Any, path: PathLike, overwrite: bool = False) -> None:
        """Write versioned HDF5, which `invfold.load` restores."""
        from invfold.files.results import save_result

        save_result(self, path, overwrite)

    def report(self: Any, path: PathLike, overwrite: bool = False, title: str | None = None) -> None:
        """Write one self-contained HTML page."""
        from invfold.report.page import write_report

        write_report(self, path, overwrite, title)

    def figures(self: Any) -> dict[str, Any]:
        """The report's figures by name, as matplotlib figures."""
        from invfold.report.page import figures

        return figures(self)

    def _repr_html_(self: Any) -> str:
        from invfold.report.page import notebook_html

        return notebook_html(self)
