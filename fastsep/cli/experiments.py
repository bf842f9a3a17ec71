"""`fastsep warmup`, `fastsep demo` and the papers' experiments."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from fastsep.cli import options
from fastsep.cli.report import is_interactive, print_results

_output_directory = click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="The output directory."
)


def _create_logger(as_json: bool) -> Callable[[str], None]:
    """Progress messages go to standard error when standard output is reserved for JSON."""
    return partial(click.echo, err=as_json)


def _print_output_path(as_json: bool, path: Path) -> None:
    if as_json:  # otherwise the experiment's own messages name it
        print_results(as_json, [{"output": path}])


@click.command()
@click.option(
    "--dtype",
    "dtypes",
    type=click.Choice(["float32", "float64"]),
    multiple=True,
    help="The precision to compile for.  [default: both]",
)
@options.as_json
def warmup(dtypes: tuple[str, ...], as_json: bool) -> None:
    """Compile every kernel into the cache, before a cluster job.

    Run it on the processor model that the job will use. Image files need only float32.

    \b
    Example:
      NUMBA_CACHE_DIR=$HOME/fastsep-cache fastsep warmup --dtype float32
    """
    from fastsep.experiments.warmup import run_warmup

    dtypes = dtypes or ("float32", "float64")
    print_results(as_json, [{"output": run_warmup(dtypes, is_interactive()), "compiled": " and ".join(dtypes)}])


@click.command()
@click.option(
    "-o", "--output", type=options.FILE, help="The figure to write.  [default: fastsep-demo.png, replaced if it exists]"
)
@options.overwrite
@options.as_json
def demo(output: Path | None, overwrite: bool, as_json: bool) -> None:
    """Learn a bank, encode and denoise an image, and plot the result.

    \b
    Example:
      fastsep demo
    """
    from fastsep.experiments.demo import run_demo

    output_path = output or Path("fastsep-demo.png")
    options.check_output(output_path, overwrite or output is None)
    run_demo(output_path, _create_logger(as_json), is_interactive())
    _print_output_path(as_json, output_path)


@click.command()
@click.argument("training", type=options.EXISTING_DIRECTORY)
@click.argument("test", type=options.EXISTING_DIRECTORY)
@_output_directory
@click.option("--quick", is_flag=True, help="Use minimal problem sizes, as a smoke test.")
@options.as_json
def reproduce(training: Path, test: Path, output: Path, quick: bool, as_json: bool) -> None:
    """Write the tables and figures of Quesada's thesis.

    TRAINING and TEST are directories of images. Run it again with the same output directory to resume.

    \b
    Example:
      fastsep reproduce kodak/ thesis/ -o results/
    """
    from fastsep.experiments.thesis import run_thesis_experiments

    run_thesis_experiments(training, test, output, quick, _create_logger(as_json))
    _print_output_path(as_json, output)


@click.command("reproduce-chains")
@_output_directory
@click.option("--quick", is_flag=True, help="Fit one tap count instead of five.")
@options.overwrite
@options.as_json
def reproduce_chains(output: Path, quick: bool, overwrite: bool, as_json: bool) -> None:
    """Write the figures of Chabiron et al.

    \b
    Example:
      fastsep reproduce-chains -o results/
    """
    from fastsep.experiments.chains import run_chain_experiments

    output.mkdir(parents=True, exist_ok=True)
    for name in "figure-1", "figure-2", "error-against-taps":
        options.check_output(output / f"{name}.png", overwrite)
    run_chain_experiments(output, quick, _create_logger(as_json))
    _print_output_path(as_json, output)
