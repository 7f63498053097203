"""Packages that only some launchers need."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import json
import shlex
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlparse

#: The folder from which this package was imported.
IMPORTED_FROM = Path(__file__).parents[2]


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        target = shlex.quote(f"{_project_path()}[{extra}]")
        raise ModuleNotFoundError(
            f"{extra}_mesh needs {module}; install it with: pip install {target}", name=module
        ) from None


def _project_path() -> str:
    """By its name alone, pip would look on PyPI, where the project is not."""
    if not (IMPORTED_FROM / "pyproject.toml").exists():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, KeyError):
            origin = importlib.metadata.distribution("amonarch").read_text("direct_url.json")
            if (url := urlparse(json.loads(origin or "{}")["url"])).scheme == "file":
                return unquote(url.path)
        return "path/to/amonarch"
    return str(IMPORTED_FROM)
