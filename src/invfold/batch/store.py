"""A run's folder. Workers share nothing but this, and every file in it appears whole or not at all."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from invfold.atomic import atomic_path, refuse_existing
from invfold.batch.records import INTERRUPTED, Record, worst_first
from invfold.errors import InvfoldError
from invfold.stability.results import Audit

FORMAT = "invfold run"
VERSION = 1
AFRESH = "Choose another folder, or start afresh with overwrite=True (--overwrite)."
_OWN_FILES = ("results.csv", "report.html", "contents.json")


@dataclass(frozen=True)
class Store:
    """The settings, the contents, a record for each solver and item, and the `keep` least stable audits."""

    folder: Path
    keep: int

    def open(self, settings: dict[str, Any], overwrite: bool) -> None:
        """Start a run, or check that this one continues the run in the folder."""
        manifest = self.folder / "run.json"
        if not manifest.exists():
            # These are replaced or pruned later on, so they must be this run's own.
            for name in ("records", "audits"):
                if (self.folder / name).exists():
                    raise InvfoldError(f"{self.folder / name} belongs to no run. Choose another folder.")
            for name in _OWN_FILES:
                refuse_existing(self.folder / name, overwrite)
        elif (before := _read_json(manifest))["settings"] == settings and not overwrite:
            return
        elif not overwrite and self.has_results():
            changes = ", ".join(
                f"{name} was {before['settings'].get(name)} and is now {settings.get(name)}"
                for name in sorted(before["settings"] | settings)
                if before["settings"].get(name) != settings.get(name)
            )
            raise InvfoldError(f"{self.folder} holds a run with other settings: {changes}. {AFRESH}")
        else:
            for name in ("records", "audits"):
                if (self.folder / name).exists():
                    shutil.rmtree(self.folder / name)
            for name in _OWN_FILES:
                (self.folder / name).unlink(missing_ok=True)
        _write_json(manifest, {"settings": settings})

    def write_contents(self, solvers: list[str], seeds: dict[str, int]) -> None:
        """The solvers, and the items with their seeds, in order."""
        _write_json(self.folder / "contents.json", {"solvers": solvers, "items": seeds})

    def read_all(self, why_missing: Callable[[str, int], str]) -> tuple[Record, ...]:
        """A record for each item and solver. `why_missing` gets a solver's name and an item's index."""
        contents, records = _read_json(self.folder / "contents.json"), []
        for index, (item, seed) in enumerate(contents["items"].items()):
            for solver in contents["solvers"]:
                record = self.read(solver, item)
                if record is None or record.error == INTERRUPTED:
                    record = Record(solver, item, seed, why_missing(solver, index))
                records.append(record)
        return tuple(records)

    def has_results(self, solver: str | None = None) -> bool:
        paths = self.folder.glob(f"records/{'*' if solver is None else _file_name(solver)}/[!.]*.json")
        return any(not self._load(path).error for path in paths)

    def read(self, solver: str, item: str) -> Record | None:
        path = self._path("records", solver, item, ".json")
        return self._load(path) if path.exists() else None

    def is_finished(self, solver: str, item: str) -> bool:
        record = self.read(solver, item)
        return record is not None and not record.error

    def write(self, record: Record, audit: Audit | None = None) -> None:
        """The record comes last: it is what marks the item as finished."""
        if record.error and self.is_finished(record.solver, record.item):
            return  # A job from an earlier submission got there first.
        kept = audit is not None and self._is_among_worst(record)
        if audit is not None and kept:
            audit.save(self.audit_path(record), overwrite=True)
        _write_json(self._path("records", record.solver, record.item, ".json"), {"record": asdict(record)})
        if kept:
            self.prune(record.solver)

    def prune(self, solver: str) -> None:
        """Safe beside other workers: an audit goes only once `keep` less stable ones are there."""
        if len(self._audit_files(solver)) > self.keep:
            for record in self._kept(solver)[self.keep :]:
                for suffix in (".html", ".h5"):
                    self.audit_path(record, suffix).unlink(missing_ok=True)

    def audit_path(self, record: Record, suffix: str = ".h5") -> Path:
        return self._path("audits", record.solver, record.item, suffix)

    def _is_among_worst(self, record: Record) -> bool:
        if len(self._audit_files(record.solver)) < self.keep:
            return True
        return (
            sum(worst_first(other) < worst_first(record) for other in self._kept(record.solver)) < self.keep
        )

    def _audit_files(self, solver: str) -> list[Path]:
        return list((self.folder / "audits" / _file_name(solver)).glob("[!.]*.h5"))

    def _kept(self, solver: str) -> list[Record]:
        paths = (
            self.folder / "records" / p.parent.name / f"{p.stem}.json" for p in self._audit_files(solver)
        )
        records = (self._load(path) for path in paths if path.exists())
        return sorted((record for record in records if not record.error), key=worst_first)

    def _path(self, kind: str, solver: str, item: str, suffix: str) -> Path:
        return self.folder / kind / _file_name(solver) / (_file_name(item) + suffix)

    @staticmethod
    def _load(path: Path) -> Record:
        return Record(**_read_json(path)["record"])


def read_settings(folder: Path) -> dict[str, Any]:
    if not all((folder / name).is_file() for name in ("run.json", "contents.json")):
        raise InvfoldError(f"{folder} holds no run on a data set. Give the folder that has its run.json.")
    return _read_json(folder / "run.json")["settings"]


def _file_name(name: str) -> str:
    """Readable, safe on any file system and in a link, and distinct even where case is ignored."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[-60:]
    return f"{readable}_{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_path(path, overwrite=True) as draft:
        draft.write_text(json.dumps({"format": FORMAT, "format_version": VERSION} | content), "utf-8")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        kind = content["format"], content["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvfoldError(
            f"{path} is damaged, or not invfold's. Move it away, or choose another folder."
        ) from error
    if kind != (FORMAT, VERSION):
        raise InvfoldError(f"{path} has the format {kind}. Upgrade invfold, or choose another folder.")
    return content
