"""`fastsep show`, `fastsep optimize`, `fastsep approximate` and `fastsep fit-chain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fastsep
from fastsep.cli import options
from fastsep.cli.report import print_results

if TYPE_CHECKING:
    from fastsep._types import Array
    from fastsep.banks.base import Bank

_SUMMARY_ATTRIBUTES = ("kind", "n_filters", "n_channels", "size", "n_taps", "shape", "nnz", "dtype")

_preserve_sum = click.option(
    "--preserve-sum/--no-preserve-sum", default=True, help="Keep each filter's response to a constant (the default)."
)


def _plot_object(name: str, stored: Any, output_path: Path) -> None:
    from fastsep import plot
    from fastsep.cli.encoded_file import EncodedFile
    from fastsep.experiments.figures import draw_panels, save_figure

    if stored.kind == "denoiser":
        raise ValueError(f"{name} contains a denoiser, which cannot be plotted")
    figure, (ax,) = draw_panels(1, 1, 7)
    if stored.kind == "codes":
        encoded = EncodedFile(Path(name))
        plot.codes(stored, encoded.reconstruct_pixels() if encoded.bank else None, ax)
    elif stored.kind == "chain":
        plot.chain(stored, ax)
    else:
        plot.bank(stored, ax)
    save_figure(figure, output_path)


@click.command()
@click.argument("file")
@click.option(
    "-o",
    "--output",
    type=options.FILE,
    callback=options.require_suffix(".png", ".pdf", ".svg"),
    help="The figure to write.",
)
@options.overwrite
@options.as_json
def show(file: str, output: Path | None, overwrite: bool, as_json: bool) -> None:
    """Summarise a bank, a chain or codes, and with -o plot them.

    \b
    Examples:
      fastsep show bank.npz -o bank.png
      fastsep show separable-12 --json
    """
    stored = options.load_object(file)
    if output:
        options.check_output(output, overwrite)
        _plot_object(file, stored, output)
    summary = {name: getattr(stored, name) for name in _SUMMARY_ATTRIBUTES if getattr(stored, name, None) is not None}
    print_results(as_json, [{"input": file, "output": output, **summary}])


def _load_filters(name: str) -> Bank:
    if Path(name).suffix.lower() != ".npy":
        return options.load_bank(name)
    import numpy as np

    return fastsep.DenseBank(np.lib.format.open_memmap(name, "r"))


@click.command()
@click.argument("bank")
@options.npz_output
@click.option("--rank", type=int, help="The number of separable filters.")
@click.option("--tol", type=float, help="Instead of --rank: the largest relative error of any filter.")
@_preserve_sum
@options.create_api_option("--method", type=click.Choice(["auto", "tensor", "svd", "nuclear"]))
@options.seed
@options.overwrite
@options.as_json
def approximate(bank: str, output: Path, overwrite: bool, as_json: bool, **api_options: Any) -> None:
    """Approximate a bank by linear combinations of separable filters.

    \b
    Examples:
      fastsep approximate dense.npz --rank 24 -o mixed.npz
      fastsep approximate dense.npz --tol 0.05 -o mixed.npz
    """
    if (api_options["rank"] is None) == (api_options["tol"] is None):
        raise click.UsageError("pass either --rank or --tol")
    options.check_output(output, overwrite)
    result = fastsep.approximate(_load_filters(bank), **options.select_given(api_options))
    result.bank.save(output)
    assert result.errors is not None
    errors = {"error": result.error, "max_error": float(result.errors.max())}
    print_results(as_json, [{"input": bank, "output": output, "bank": result.bank, **errors}])


@click.command()
@click.argument("bank")
@options.npz_output
@options.create_api_option(
    "--tol",
    type=float,
    default_from="optimize_bank.tol",
    help="The largest relative error of any filter; 0 finds exact structure only.",
)
@options.create_api_option(
    "--seed", "rng", type=click.IntRange(0), default_from="optimize_bank.rng", help="The seed of the fits."
)
@options.overwrite
@options.as_json
def optimize(bank: str, output: Path, overwrite: bool, as_json: bool, **api_options: Any) -> None:
    """Convert a bank to the form that is fastest to apply.

    BANK is a saved bank, a pretrained one, or a .npy array of shape (K, *size).

    \b
    Example:
      fastsep optimize gabor.npy --tol 0.02 -o fast.npz
    """
    options.check_output(output, overwrite)
    optimized = fastsep.optimize_bank(_load_filters(bank), **options.select_given(api_options))
    optimized.save(output)
    print_results(as_json, [{"input": bank, "output": output, "bank": optimized}])


def _read_single_channel(path: Path) -> Array:
    from fastsep.io.images import read_image

    image = read_image(path)
    if image.channel_axis is None:
        return image.pixels
    if (image.pixels != image.pixels[..., :1]).any():
        raise ValueError(f"{path} has {image.pixels.shape[-1]} distinct channels, and a chain has one")
    return image.pixels[..., 0]


@click.command("fit-chain")
@click.argument("kernel", type=options.FILE)
@options.npz_output
@options.create_api_option("--taps", type=int, help="The total tap count, for which supports are selected.")
@click.option("--dilated", type=(int, int), metavar="DEPTH SIDE", help="Use the paper's dilated supports instead.")
@click.option("--input", "signal", type=options.FILE, help="The image whose periodic convolution gives KERNEL.")
@click.option("--periodic", is_flag=True, help="The kernel's origin is its first pixel, not its centre.")
@_preserve_sum
@options.create_api_option("--restarts", type=int, help="The number of random initializations.")
@options.seed
@options.overwrite
@options.workers
@options.as_json
def fit_chain(
    kernel: Path,
    output: Path,
    dilated: tuple[int, int] | None,
    signal: Path | None,
    periodic: bool,
    overwrite: bool,
    as_json: bool,
    **api_options: Any,
) -> None:
    """Fit a chain of sparse convolutions to a large kernel.

    \b
    Examples:
      fastsep fit-chain psf.tif --taps 100 -o chain.npz
      fastsep fit-chain blurred.npy --input sharp.npy --dilated 7 5 -o chain.npz
    """
    options.check_output(output, overwrite)
    target = _read_single_channel(kernel)
    result = fastsep.fit_chain(
        target,
        _read_single_channel(signal) if signal else None,
        supports=fastsep.dilated_supports(*dilated, target.ndim) if dilated else None,
        centred=not (periodic or signal),
        **options.select_given(api_options),
    )
    result.chain.save(output)
    print_results(as_json, [{"input": kernel, "output": output, "chain": result.chain, "error": result.error}])
