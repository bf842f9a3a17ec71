"""`fastsep events`."""

import csv
import io
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING

import click

import fastsep
from fastsep.cli import options
from fastsep.cli.batch import expand_inputs
from fastsep.cli.report import escape_control_characters, print_results

if TYPE_CHECKING:
    from fastsep._types import Array

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def _escape_spreadsheet_text(text: str) -> str:
    """`text` on one line, after an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = escape_control_characters(text)
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(_FORMULA_PREFIXES) else text


def _read_events(path: Path, sampling_rate: float | None) -> dict[str, Array]:
    """The columns of the events of one file of codes."""
    codes = fastsep.load(path)
    if not isinstance(codes, fastsep.Codes):
        raise TypeError(f"{path} contains {codes}, not codes; write those with fastsep encode")
    events = codes.find_events()
    columns = {name: events[name] for name in events.dtype.names or ()}
    if sampling_rate is not None:
        time_axes = [axis for axis in range(len(codes.shape) - 1) if axis not in codes.channel_axis]
        if len(time_axes) != 1:
            raise ValueError(
                f"--sampling-rate is for signals, but the codes in {path} have {len(time_axes)} spatial axes"
            )
        columns["seconds"] = events[f"axis_{time_axes[0]}"] / sampling_rate
    return columns


def _format_table(columns_by_path: dict[Path, dict[str, Array]]) -> bytes:
    first_path, first_columns = next(iter(columns_by_path.items()))
    table = io.StringIO()
    table.write(",".join(["file", *first_columns]) + "\r\n")
    writer = csv.writer(table, quoting=csv.QUOTE_STRINGS)  # also where a semicolon or a tab separates the columns
    for path, columns in columns_by_path.items():
        if columns.keys() != first_columns.keys():
            raise ValueError(f"the codes in {path} and {first_path} differ in their axis count; write two tables")
        name = _escape_spreadsheet_text(str(path))
        writer.writerows([name, *row] for row in zip(*columns.values(), strict=True))
    text = table.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # without a BOM, Excel assumes a local encoding


@click.command()
@options.inputs
@click.option(
    "-o",
    "--output",
    type=options.FILE,
    required=True,
    callback=options.require_suffix(".csv"),
    help="The .csv file to write.",
)
@click.option("--sampling-rate", type=float, metavar="HZ", help="Add a column of times in seconds.")
@options.overwrite
@options.as_json
def events(inputs: list[Path], output: Path, sampling_rate: float | None, overwrite: bool, as_json: bool) -> None:
    """Write one CSV table of the events in files of codes.

    Its columns are file, filter, an index for each axis of the maps, and amplitude.

    \b
    Examples:
      fastsep learn recording.npy --multichannel --filters 5 --size 80 -o atoms.npz
      fastsep encode recording.npy --bank atoms.npz -o codes.npz
      fastsep events codes.npz --sampling-rate 250 -o events.csv
    """
    from fastsep._checks import check_number
    from fastsep.io.atomic_write import open_atomically

    sampling_rate = None if sampling_rate is None else check_number(sampling_rate, "--sampling-rate")
    options.check_output(output, overwrite)
    columns_by_path = {path: _read_events(path, sampling_rate) for path in expand_inputs(inputs, [".npz"])}
    table = _format_table(columns_by_path)
    with open_atomically(output) as file:
        file.write(table)
    event_count = sum(len(columns["filter"]) for columns in columns_by_path.values())
    print_results(as_json, [{"output": output, "files": len(columns_by_path), "events": event_count}])
