"""What is done inside the process that runs cells of Python."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def reseed() -> None:
    """Copies of one kernel would all give the same numbers."""
    for name in ("random", "numpy.random", "torch"):
        with contextlib.suppress(Exception):
            sys.modules[name].seed()


def prepare_ipython() -> None:
    """Makes IPython's results what E2B's SDKs expect."""
    shell = sys.modules["IPython"].get_ipython()
    shell.run_line_magic("colors", "nocolor")
    shell.display_formatter.formatters["text/plain"].max_seq_length = 0
    usual_forms = shell.display_formatter.format

    def all_forms(value: object, *arguments: Any, **options: Any) -> Any:
        forms, metadata = usual_forms(value, *arguments, **options)
        # A value that cannot be given as data still has its other forms.
        with contextlib.suppress(Exception):
            forms.update(as_data(value) if forms else {})
        return forms, metadata

    shell.display_formatter.format = all_forms
    with contextlib.suppress(ImportError):
        show_saved_images(importlib.import_module("PIL.Image").Image)


def as_data(value: Any) -> dict[str, object]:
    def is_a(module: str, name: str) -> bool:
        return isinstance(value, getattr(sys.modules.get(module), name, ()))

    if is_a("pandas", "DataFrame"):
        return {"e2b/data": as_json({str(name): cells for name, cells in value.to_dict("list").items()})}
    if is_a("matplotlib.figure", "Figure"):
        return {"e2b/chart": as_json(importlib.import_module("e2b_charts").chart_figure_to_dict(value))}
    return {"application/json": as_json(value)} if isinstance(value, (dict, list)) else {}


def as_json(value: object) -> object:
    def simplify(part: Any) -> object:
        return part.tolist() if hasattr(part, "tolist") else part.isoformat()

    # JSON has no NaN and no infinity.
    return json.loads(json.dumps(value, default=simplify), parse_constant=lambda _: None)


def show_saved_images(image_class: Any) -> None:
    save = image_class.save

    def save_and_show(image: object, fp: object, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            importlib.import_module("IPython.display").display(image)

    image_class.save = save_and_show
