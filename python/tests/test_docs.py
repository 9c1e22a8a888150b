"""The guide's examples run, and the reference keeps up with the code."""

import dataclasses
import inspect
import re
from pathlib import Path

import torpor
from torpor import Client

DOCS = Path(__file__).parents[2] / "docs"


def sections():
    parts = re.split(r"^#+ (.*)\n", (DOCS / "python-reference.md").read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_guides_examples_print_what_their_comments_say(stand_in, monkeypatch, capsys):
    program = "".join(re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.S))
    monkeypatch.setenv("TORPOR_SOCKET", stand_in.socket)
    exec(program, {})
    printed = list(filter(None, capsys.readouterr().out.splitlines()))
    assert printed == re.findall(r"print\(.*\)  # (.*)", program)
    assert stand_in.states() == {}


def test_the_reference_has_every_call_and_explains_every_argument():
    reference = sections()
    calls = {name: method for name, method in inspect.getmembers(Client) if not name.startswith("_")}
    assert {title.strip("`") for title in reference if title.startswith("`")} == set(calls)
    for name, method in calls.items():
        _, *parameters = inspect.signature(method).parameters.values()
        signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        text = reference[f"`{name}`"]
        assert f"`{name}{signature}`" in text
        for each in parameters:
            assert f"`{each.name}`" in text + reference["Common arguments"], (name, each.name)


def test_the_reference_has_every_result_field_and_error():
    reference = sections()
    for name in torpor.__all__:
        kind = getattr(torpor, name)
        if "__dataclass_fields__" in vars(kind):
            for field in dataclasses.fields(kind):
                assert f"`{field.name}`" in reference[f"class {name}"], (name, field.name)
        else:
            assert f"`{name}`" in reference["Errors" if issubclass(kind, Exception) else "Clients"]
