"""`fastsep learn` and `fastsep train-denoiser`."""

import os
import warnings
from pathlib import Path
from typing import Any

import click

import fastsep
from fastsep.cli import options
from fastsep.cli.batch import expand_inputs
from fastsep.cli.report import USER_ERRORS, get_attributes, is_interactive, print_results

# The task counts that launchers export, innermost first: mpiexec may itself run in a Slurm step.
_TASK_COUNT_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def _get_mpi_world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise click.ClickException('--mpi needs mpi4py and an MPI library: pip install "fastsep[mpi]" mpich') from error
    variable = next((name for name in _TASK_COUNT_VARIABLES if os.environ.get(name)), None)
    if variable and int(os.environ[variable]) > 1 and MPI.COMM_WORLD.Get_size() == 1:
        raise ValueError(
            f"the launcher started {os.environ[variable]} tasks ({variable}), but MPI has one rank, so every task "
            "would write its own bank; use the mpiexec of mpi4py's MPI library, or the matching srun --mpi option"
        )
    return MPI.COMM_WORLD


def _expand_size(
    size: tuple[int, ...] | None, first_path: Path, multichannel: bool, channel_axis: int | None
) -> tuple[int, ...]:
    """A length for each filter axis. One length applies to at most two axes, so the pages of a stack are images.

    With `multichannel`, one axis holds the channels, and the axes before an inner `channel_axis` are epochs.
    """
    from fastsep.io.images import open_image
    from fastsep.learning.options import DEFAULT_SIZE

    if size and len(size) > 1:
        return size
    with open_image(first_path) as file:
        ndim = len(file.images[0].shape)
    epoch_ndim = 0 if channel_axis is None or channel_axis % ndim == ndim - 1 else channel_axis % ndim
    return (size or (DEFAULT_SIZE,)) * min(max(ndim - multichannel - epoch_ndim, 1), 2)


@click.command()
@options.inputs
@options.npz_output
@options.create_api_option("--filters", "--n-filters", "n_filters", type=int, help="The number of filters.")
@options.create_api_option(
    "--size", type=options.parse_size, metavar="TAPS", help="The filter size, such as 12 or 9x11; 8x8x8 reads volumes."
)
@options.lam
@options.create_api_option("--kind", type=click.Choice(["separable", "dense", "chain"]), help="The kind of bank.")
@options.create_api_option("--method", type=click.Choice(["auto", "working-set", "online", "split", "apg"]))
@click.option("--multichannel", is_flag=True, help="Learn filters that span the colours, or the pages of a file.")
@click.option("--channel-axis", type=int, help="With --multichannel, the channels' axis in .npy files; 1 for epochs.")
@click.option("--positive", is_flag=True, help="Constrain the codes to be non-negative.")
@options.boundary
@options.lowpass
@options.create_api_option("--tol", type=float, help="The relative change per iteration at which to stop.")
@options.create_api_option("--max-iter", type=int, help="The maximum number of iterations.")
@click.option("--init", help="The initial bank.")
@options.seed
@click.option("--checkpoint", type=options.FILE, help="A file to update periodically, and to resume from.")
@click.option("--mpi", is_flag=True, help="Distribute the files over the ranks of mpiexec.")
@options.device
@options.overwrite
@options.workers
@options.as_json
def learn(
    inputs: list[Path],
    output: Path,
    size: tuple[int, ...] | None,
    init: str | None,
    mpi: bool,
    overwrite: bool,
    as_json: bool,
    **api_options: Any,
) -> None:
    """Learn a bank of filters from image files and directories.

    Options that are not given have the defaults of fastsep.learn.

    \b
    Examples:
      fastsep learn photos/ -o bank.npz
      fastsep learn photos/ --multichannel --kind dense --size 8 -o colour.npz
      fastsep learn volume.tif --filters 32 --size 8x8x8 -o bank.npz
      fastsep learn recording.npy --multichannel --filters 5 --size 80 -o atoms.npz
      mpiexec -n 4 fastsep learn --mpi photos/ -o bank.npz --checkpoint run.npz
    """
    from fastsep.io.images import SUFFIXES
    from fastsep.learning.communicator import Communicator

    if api_options["channel_axis"] is not None and not api_options["multichannel"]:
        raise click.UsageError("--channel-axis needs --multichannel")
    world = _get_mpi_world() if mpi else None
    communicator = Communicator(world)
    is_root = communicator.rank == 0
    if not is_root:
        warnings.simplefilter("ignore", fastsep.ConvergenceWarning)
    try:
        with communicator:
            paths = expand_inputs(inputs, list(SUFFIXES))
            initial_bank = options.load_bank(init) if init else None
            if is_root:
                options.check_output(output, overwrite)
                if initial_bank is None:
                    size = _expand_size(size, paths[0], api_options["multichannel"], api_options["channel_axis"])
        if world is not None:
            paths, size = world.bcast((paths, size))
        result = fastsep.learn(
            paths[communicator.rank :: communicator.size],
            size=size[0] if size and initial_bank and len(size) == 1 else size,
            init=initial_bank,
            comm=world,
            progress=is_interactive(),
            **options.select_given(api_options),
        )
    except USER_ERRORS:
        if not is_root:  # rank 0 has the same error, and reports it
            return
        raise
    if is_root:
        result.bank.save(output)
        summary = get_attributes(result, "bank", "lam", "objective", "converged", "n_iter")
        print_results(as_json, [{"output": output, "files": len(paths), **summary}])


@click.command("train-denoiser")
@click.argument("directory", type=options.EXISTING_DIRECTORY)
@options.npz_output
@click.option("--sigma", type=float, help="The typical noise level.  [default: estimated from the images' range]")
@options.create_api_option("--steps", type=int, help="The number of optimizer steps.")
@options.overwrite
@options.as_json
def train_denoiser(directory: Path, output: Path, overwrite: bool, as_json: bool, **api_options: Any) -> None:
    """Train the denoiser on the clean images in DIRECTORY.

    \b
    Examples:
      fastsep train-denoiser clean/ -o model.npz
      fastsep denoise noisy/ -o restored/ --model model.npz
    """
    from fastsep.io.images import find_images

    options.check_output(output, overwrite)
    arguments = options.select_given(api_options)
    model = fastsep.train_denoiser(find_images(directory), progress=is_interactive(), **arguments)
    model.save(output)
    print_results(as_json, [{"output": output, "model": model}])
