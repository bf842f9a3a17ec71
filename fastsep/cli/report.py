"""A command's output: one line of text for each result, or one JSON object for all."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click

USER_ERRORS = (ValueError, TypeError, OSError, MemoryError)  # reported in one line, without a traceback
type Record = dict[str, Any]


def escape_control_characters(message: object) -> str:
    """`message` as one line, without the newlines and terminal escape sequences that a file name may contain."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(message))


def is_interactive() -> bool:
    return sys.stderr.isatty()


def get_attributes(instance: object, *names: str) -> Record:
    return {name: getattr(instance, name) for name in names}


def format_record(record: Record) -> str:
    fields = (
        f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in record.items()
        if name not in ("input", "output") and value is not None
    )
    path = record.get("output") or record["input"]
    return escape_control_characters(f"{path}: {', '.join(fields)}".removesuffix(": "))


def format_json(results: Sequence[Record], errors: Sequence[Record]) -> str:
    return json.dumps({"results": results, "errors": errors}, default=str)


def print_results(as_json: bool, results: Sequence[Record], errors: Sequence[Record] = ()) -> None:
    """Print `results`, and exit with status 1 if there are `errors`."""
    if as_json:
        click.echo(format_json(results, errors))
    else:
        for record in results:
            click.echo(format_record(record))
    if errors:
        raise SystemExit(1)
