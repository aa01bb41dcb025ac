"""`python -m gradwire`: the program's commands info and plan. The library has their flags and their logic."""

import argparse
import ctypes
import json
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from . import _abi
from ._library import Error, ErrorCode, call, version

_READERS: dict[bytes, Callable[[str], object]] = {
    b"null": lambda _: None,
    b"bool": json.loads,
    b"int": int,
    b"float": float,
    b"str": str,
    b"list": lambda _: [],
}


def _place(parent: Any, keys: Sequence[str], value: object) -> object:
    """Gives `parent`, or a new container for None, with the value at that path. Lists are filled in order."""
    if not keys:
        return value
    if keys[0].isdigit():
        items, index = parent or [], int(keys[0])
        items[index:] = [_place(items[index] if index < len(items) else None, keys[1:], value)]
        return items
    members = parent or {}
    return members | {keys[0]: _place(members.get(keys[0]), keys[1:], value)}


def _document_from(function: str, *arguments: object) -> Any:
    fields: list[tuple[bytes, bytes, bytes]] = []
    call(function, *arguments, _abi.Sink(lambda *field: fields.append(field)))
    document = None
    for pointer, kind, text in fields:
        value = _READERS[kind](text.decode(errors="replace"))
        document = _place(document, pointer.decode().split("/")[1:], value)
    return document


class _Pass(argparse.Action):
    """Keeps a flag and its text for the library, in the order given."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.given = [*namespace.given, (self.option_strings[0], values or "")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m gradwire", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gradwire {version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about in _document_from("detail_list_commands").items():
        command = commands.add_parser(
            name,
            help=about["summary"],
            description=about["summary"],
            epilog="Example:\n" + textwrap.indent(about["example"], "  python -m "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(given=[], refuse=command.error)
        for flag in about["flags"]:
            value = {"metavar": flag["value_name"]} if flag["value_name"] else {"nargs": 0}
            command.add_argument(flag["name"], action=_Pass, help=flag["help"].replace("%", "%%"), **value)
        command.add_argument(
            "--json", action="store_true", help="Print one JSON document in place of the table"
        )
    return parser


def _c_strings(texts: Sequence[str]) -> object:
    return (ctypes.c_char_p * len(texts))(*map(os.fsencode, texts))


def _run(arguments: argparse.Namespace) -> str:
    flags, values = [flag for flag, _ in arguments.given], [value for _, value in arguments.given]
    try:
        answer = _document_from(
            "detail_run_command",
            arguments.command.encode(),
            _c_strings(flags),
            _c_strings(values),
            len(flags),
        )
    except Error as error:
        if error.code == ErrorCode.INVALID_ARGUMENT:
            arguments.refuse(str(error))
        raise
    return json.dumps(answer["json"], indent=2) + "\n" if arguments.json else str(answer["text"])


if __name__ == "__main__":
    try:
        print(_run(_parser().parse_args()), end="", flush=True)
    except (Error, OSError) as failure:
        sys.exit(f"gradwire: {failure}")
