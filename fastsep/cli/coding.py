"""`fastsep encode` and `fastsep decode`."""

from pathlib import Path
from typing import Any

import click

import fastsep
from fastsep.cli import options
from fastsep.cli.batch import Conversion, run_batch
from fastsep.cli.report import Record, get_attributes


@click.command()
@options.inputs
@options.batch_output
@options.create_api_option("--bank", default_from="pretrained.name", help="A file, or the name of a pretrained bank.")
@options.lam
@options.create_api_option("--solver", type=click.Choice(["auto", "working-set", "fista", "ista", "admm"]))
@options.boundary
@options.lowpass
@options.create_api_option("--tol", type=float, help="The relative duality gap at which to stop.")
@options.create_api_option("--max-iter", type=int, help="The maximum number of iterations.")
@click.option("--positive", is_flag=True, help="Constrain the codes to be non-negative.")
@options.device
@options.overwrite
@options.workers
@options.as_json
def encode(
    inputs: list[Path],
    output: str,
    bank: str | None,
    overwrite: bool,
    workers: int | None,
    as_json: bool,
    **api_options: Any,
) -> None:
    """Compute the sparse codes of image files and directories.

    Each output contains the codes, the bank, the low-pass component and the file's metadata, so decode needs
    no other input.

    \b
    Examples:
      fastsep encode photo.png -o photo.npz
      fastsep encode photos/ -o codes/ --bank bank.npz --lam 20
    """
    from fastsep.cli.encoded_file import write_encoded_file
    from fastsep.cli.stacks import arrange_bank_channels
    from fastsep.io.images import SUFFIXES, open_image

    filters = options.load_bank(bank) if bank else fastsep.pretrained()
    arguments = options.select_given(api_options)

    def encode_file(input_path: Path, output_path: Path) -> Record:
        with open_image(input_path) as file:
            image = file.read_image()
            pixels, channel_axis = arrange_bank_channels(file.get_only_image(), image.pixels, filters)
            result = fastsep.encode(pixels, filters, channel_axis=channel_axis, **arguments)
            write_encoded_file(output_path, result, file, image)
        return {"nnz": result.codes.nnz, **get_attributes(result, "lam", "objective", "gap", "converged", "n_iter")}

    conversion = Conversion(encode_file, list(SUFFIXES), [".npz"], lambda input_path: f"{input_path.stem}.npz")
    run_batch(conversion, inputs, output, overwrite, workers, as_json)


@click.command()
@options.inputs
@options.batch_output
@click.option("--bank", help="The bank of codes that were saved from Python, which contain none.")
@options.create_api_option(
    "--boundary", type=options.BOUNDARY, default_from="encode.boundary", help="The boundary condition of those codes."
)
@options.output_format
@options.overwrite
@options.workers
@options.as_json
def decode(bank: str | None, boundary: str | None, output_format: str | None, **batch_options: Any) -> None:
    """Reconstruct images from their codes.

    \b
    Examples:
      fastsep decode photo.npz -o decoded.png
      fastsep decode codes/ -o decoded/
    """
    from fastsep.cli.encoded_file import EncodedFile, get_default_suffix
    from fastsep.io.images import SUFFIXES

    filters = options.load_bank(bank) if bank else None

    def decode_file(input_path: Path, output_path: Path) -> Record:
        EncodedFile(input_path, filters, boundary).write_decoded(output_path)
        return {}

    def get_output_name(input_path: Path) -> str:
        return input_path.stem + (f".{output_format}" if output_format else get_default_suffix(input_path))

    output_suffixes = [f".{output_format}"] if output_format else list(SUFFIXES)
    run_batch(Conversion(decode_file, [".npz"], output_suffixes, get_output_name), **batch_options)
