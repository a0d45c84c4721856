"""Write the pages that the code defines: python docs/generate.py"""

import inspect
import json
import re
from pathlib import Path

import typer.main

import rlexport
from rlexport.cli import make_app
from rlexport.errors import MEANINGS
from rlexport.formats.spec import json_schema

NOTE = "<!-- Generated from the code by `make docs`. -->"


def table(*rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def cli_page():
    parts = ["# Command line", NOTE, inspect.getdoc(rlexport.cli.main)]
    described = {}  # An option that several commands share is described under the first.
    for name, command in typer.main.get_command(make_app()).commands.items():
        rows, shared = [], {}
        for item in command.params:
            usage, text = item.get_help_record(typer.Context(command))
            owner = described.setdefault((usage, text), name)
            if owner == name or item.param_type_name == "argument":
                rows.append(
                    [
                        f"`{usage.removesuffix(' <str>').removesuffix(' <list[str]>')}`",
                        re.sub(r"env var: \w+(; )?", "", text).replace("[]", "").replace("  ", " ").strip(),
                    ]
                )
            else:
                shared.setdefault(owner, []).append(f"`{max(item.opts, key=len)}`")
        parts += [f"## {name}", command.help, *([table(["Option", "Meaning"], *rows)] if rows else [])]
        parts += [f"As for [`{owner}`](#{owner}): {', '.join(flags)}." for owner, flags in shared.items()]
    return parts


def prose(thing):
    """Return a docstring as Markdown, with its Args and Attributes as lists."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing) or "")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE).replace(
        "Returns:\n    ", "Returns: "
    )
    return re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", text, flags=re.MULTILINE)


def call(name, function):
    signature = inspect.signature(function)
    own = [
        item.replace(annotation=item.empty) for item in signature.parameters.values() if item.name != "self"
    ]
    return f"`{name}{inspect.Signature(own)}`"


def python_page():
    parts = [
        "# Python API",
        NOTE,
        "The names in `rlexport` are the whole public API. Its submodules are private.",
    ]
    for name in sorted(rlexport.__all__, key=lambda name: not name.islower()):
        thing = getattr(rlexport, name)
        parts += [f"## {name}", *([] if inspect.isclass(thing) else [call(name, thing)]), prose(thing)]
        members = vars(thing).items() if inspect.isclass(thing) else ()
        rows = [
            [
                f"`{key}`" if isinstance(member, property) else call(key, member),
                " ".join(prose(member).split()),
            ]
            for key, member in members
            if key[0] != "_" and (isinstance(member, property) or inspect.isfunction(member))
        ]
        parts += [table(["Member", "Meaning"], *rows)] if rows else []
    return [
        *parts,
        "## Error codes",
        table(["Code", "Meaning"], *([f"`{code}`", text] for code, text in MEANINGS.items())),
    ]


def pages():
    return {
        "cli.md": "\n\n".join(cli_page()) + "\n",
        "python-api.md": "\n\n".join(python_page()) + "\n",
        "spec.schema.json": json.dumps(json_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
