"""`rlexport inspect` on a model's versions, or on a folder of models."""

from collections.abc import Mapping
from typing import Any

from msgspec import UNSET

from rlexport.cli.terminal import command_line, print_json, print_rows, print_table
from rlexport.errors import Error
from rlexport.formats.artifact import read_spec
from rlexport.formats.folders import find_models, find_versions, read_pin
from rlexport.storage.stores import Place, is_outage

_FACTS = ("trial", "iteration", "steps", "metric", "score")
_FORMS = {"steps": ",", "score": ".6g", "pin": ".1%"}


def show_versions(given: str, folder: Place, as_json: bool) -> bool:
    """List the versions in a folder, newest first, from their specs alone. Return False if it has none."""
    own = find_versions(folder)
    if None in own:
        return False
    models = {"": own} if own else find_models(folder)
    if not models:
        return False
    rows: list[dict[str, Any]] = []
    problems: list[str] = []
    for name, versions in models.items():
        rows += [
            {"model": name or folder.name, **row} for row in _described(folder / name, versions, problems)
        ]
    if as_json:
        print_json({"kind": "versions", "versions": rows, "problems": problems})
        return True
    columns = ["version", "id", *_FACTS, "pin"] if own else ["model", "version", "id", *_FACTS, "pin"]
    print_table(columns, ([_cell(row[name], name) for name in columns] for row in rows))
    print_rows((("problem", message) for message in problems), indent=0)
    print(f"Next: {command_line('rlexport', 'serve', given)}")
    return True


def _described(
    model: Place, versions: Mapping[str | None, Place], problems: list[str]
) -> list[dict[str, Any]]:
    pin: dict[str, float] = {}
    try:
        pin = {} if None in versions else read_pin(model, list(map(str, versions)))
    except Error as error:
        problems.append(error.message)
    rows = []
    for label, folder in versions.items():
        row = {"version": label, "id": None, **dict.fromkeys(_FACTS), "pin": pin.get(str(label))}
        try:
            spec = read_spec(folder)
        except Error as error:
            if is_outage(folder, error):
                raise
            problems.append(error.message)
        else:
            facts = {name: getattr(spec.source, name) for name in _FACTS}
            row |= {"id": spec.id} | {name: value for name, value in facts.items() if value is not UNSET}
        rows.append(row)
    return rows


def _cell(value: object, column: str) -> str:
    return "-" if value is None else format(value, _FORMS.get(column, ""))
