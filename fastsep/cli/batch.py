"""Running a conversion on many files, where an error in one file does not stop the others."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from fastsep.cli.options import check_output
from fastsep.cli.report import USER_ERRORS, Record, escape_control_characters, is_interactive, print_results

if TYPE_CHECKING:
    from fastsep.io.images import ImageFile


class Conversion(NamedTuple):
    convert_file: Callable[[Path, Path], Record]  # from an input path to an output path
    input_suffixes: Sequence[str]
    output_suffixes: Sequence[str]
    get_output_name: Callable[[Path], str]  # of an input path, within an output directory


def expand_inputs(inputs: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """The named files, and the files with one of `suffixes` in the named directories, without duplicates."""
    from fastsep.io.images import find_images

    paths = [path for name in inputs for path in (find_images(name, tuple(suffixes)) if name.is_dir() else [name])]
    return list({os.path.abspath(path): path for path in paths}.values())


def _get_output_paths(input_paths: list[Path], output: str, conversion: Conversion) -> list[Path]:
    path = Path(output)
    if path.is_dir() or output.endswith(("/", os.sep)) or not path.suffix:
        if any(input_path.exists() for input_path in input_paths):
            path.mkdir(parents=True, exist_ok=True)
        return [path / conversion.get_output_name(input_path) for input_path in input_paths]
    if path.suffix.lower() not in conversion.output_suffixes:
        raise ValueError(
            f"cannot write {path}: a file name must end in {', '.join(conversion.output_suffixes)}, "
            "and the name of a new directory that contains a dot must end in /"
        )
    if len(input_paths) > 1:
        raise ValueError(f"there are {len(input_paths)} inputs, so the output must be a directory, not {path}")
    return [path]


def _normalize_path(path: Path) -> str:
    return str(path.resolve()).casefold()  # some file systems ignore case


def _exit_on_signal(signal_number: int, frame: Any) -> None:
    from fastsep.io.atomic_write import remove_partial_files

    remove_partial_files()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


@contextmanager
def _exit_when_interrupted() -> Iterator[None]:
    """End the process at SIGINT or SIGTERM. An exception would wait for the other threads to finish their files."""
    with ExitStack() as stack:
        for signal_number in signal.SIGINT, signal.SIGTERM:
            is_default = signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler)
            if is_default and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, _exit_on_signal))
        yield


def run_batch(
    conversion: Conversion, inputs: Sequence[Path], output: str, overwrite: bool, workers: int | None, as_json: bool
) -> None:
    """Convert each input file and print the results. The exit status is 1 if any file failed."""
    from tqdm import tqdm

    from fastsep.backends import get_backend
    from fastsep.backends.common.workers import limit_workers

    input_paths = expand_inputs(inputs, conversion.input_suffixes)
    output_paths = _get_output_paths(input_paths, output, conversion)
    # The only input that may write each path: the input at that path, or else the first one that maps to it.
    owners = {_normalize_path(input_path): input_path for input_path in input_paths}
    for input_path, output_path in zip(input_paths, output_paths, strict=True):
        owners.setdefault(_normalize_path(output_path), input_path)

    def convert_file(index: int) -> Record:
        input_path = input_paths[index]
        output_path = output_paths[index]
        try:
            if (owner := owners[_normalize_path(output_path)]) != input_path:
                raise FileExistsError(f"its output {output_path} would replace {owner} or the output of that file")
            input_path.stat()
            check_output(output_path, overwrite)
            return {"input": input_path, "output": output_path, **conversion.convert_file(input_path, output_path)}
        except USER_ERRORS as error:
            message = str(error) if str(input_path) in str(error) else f"{input_path}: {error}"
            with tqdm.external_write_mode(nolock=not is_interactive()):
                click.echo(f"Error: {escape_control_characters(message)}", err=True)
            return {"input": input_path, "error": message}
        finally:
            progress_bar.update()

    with (
        _exit_when_interrupted(),
        limit_workers(workers),
        tqdm(total=len(input_paths), unit="file", disable=not is_interactive(), leave=False) as progress_bar,
    ):
        records = get_backend().map_parallel(convert_file, len(input_paths))
    errors = [record for record in records if "error" in record]
    print_results(as_json, [record for record in records if "error" not in record], errors)


def run_image_batch(
    convert_image: Callable[[ImageFile, Path], Record], output_format: str | None, **batch_options: Any
) -> None:
    """`run_batch` from each open image file to a path, in the input's format unless `output_format` is given."""
    from fastsep.io.images import SUFFIXES, open_image

    def convert_file(input_path: Path, output_path: Path) -> Record:
        with open_image(input_path) as file:
            return convert_image(file, output_path)

    def get_output_name(input_path: Path) -> str:
        return f"{input_path.stem}.{output_format}" if output_format else input_path.name

    output_suffixes = [f".{output_format}"] if output_format else list(SUFFIXES)
    run_batch(Conversion(convert_file, list(SUFFIXES), output_suffixes, get_output_name), **batch_options)
