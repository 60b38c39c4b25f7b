"""Objects named as `module:name` or `file.py:name`."""

import hashlib
import importlib
import os
import re
import sys
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from invfold.errors import InvfoldError

_FORM = re.compile(r"(?P<module>.+):(?P<name>[^\W\d][\w.]*)")


def is_reference(text: str) -> bool:
    match = _FORM.fullmatch(text)
    return bool(match and re.fullmatch(r".*\.py|[\w.]+", match["module"]) and not Path(text).exists())


@dataclass(frozen=True)
class Reference:
    """An object that each worker imports for itself, so that it need not be picklable."""

    module: str
    name: str
    folder: Path

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if not is_reference(text):
            is_data = os.path.exists(text) and not text.endswith(".py")
            hint = " Data comes last, as one file, folder or quoted pattern." if is_data else ""
            raise InvfoldError(
                f"{text!r} names no Python object. Write it as file.py:name or module:name.{hint}"
            )
        module, name = text.rsplit(":", 1)
        if module.endswith(".py") and not Path(module).is_file():
            raise InvfoldError(f"There is no file {module}. Check the path.")
        return cls(module, name, Path.cwd())

    def load(self) -> Any:
        try:
            module = self._import()
        except (Exception, SystemExit) as error:
            raise InvfoldError(
                f"Importing {self.module} raised {type(error).__name__}: {error}. Fix that, and keep code "
                "that should run only as a script under `if __name__ == '__main__'`."
            ) from error
        try:
            return reduce(getattr, self.name.split("."), module)
        except AttributeError:
            own = [name for name, value in vars(module).items() if name[0] != "_" and callable(value)]
            raise InvfoldError(
                f"{self.module} has no {self.name!r}. Choose among its names: {', '.join(own[-20:])}."
            ) from None

    def _import(self) -> ModuleType:
        is_file = self.module.endswith(".py")
        path = (self.folder / self.module).resolve()
        # As under `python file.py` or `python -m module`, it can import its neighbours.
        if (home := str(path.parent if is_file else self.folder)) not in sys.path:
            sys.path.insert(0, home)
        if not is_file:
            return importlib.import_module(self.module)
        # Named after path and content: two files may both be solver.py, and one may be edited in a notebook.
        source = path.read_bytes()
        name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}".replace(".", "_")
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(path)
            try:
                exec(compile(source, path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
