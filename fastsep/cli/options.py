"""The arguments and options that several commands share."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fastsep

if TYPE_CHECKING:
    from fastsep.banks.base import Bank

FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


class ApiOption(click.Option):
    """An option whose default is that of a public function's parameter, which only `--help` looks up.

    `default_from` is "function.parameter", by default the names of the command and the option. When the
    option is absent its value is None, and `select_given` omits it from the call.
    """

    def __init__(self, *args: Any, default_from: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._default_from = default_from

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        function_name, parameter_name = (self._default_from or f"{ctx.command.name}.{self.name}").split(".")
        function = getattr(fastsep, function_name.replace("-", "_"))
        extra = super().get_help_extra(ctx)
        if (default := inspect.signature(function).parameters[parameter_name].default) is not None:
            extra["default"] = str(default)
        return extra


def create_api_option(*declarations: str, **attributes: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(*declarations, cls=ApiOption, **attributes)


def select_given(values: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments for the options that the user gave. `--lowpass 0` stands for `lowpass=None`."""
    arguments = {name: value for name, value in values.items() if value is not None}
    if arguments.get("lowpass") == 0:
        arguments["lowpass"] = None
    return arguments


def require_suffix(*suffixes: str) -> Callable[[click.Context, click.Parameter, Path | None], Path | None]:
    """An option callback that accepts only paths with one of `suffixes`."""

    def check_suffix(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
        if path is not None and path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"{path} must end in {' or '.join(suffixes)}")
        return path

    return check_suffix


def parse_size(text: str) -> tuple[int, ...]:
    return tuple(int(length) for length in text.lower().split("x"))


def _parse_lowpass(text: str) -> float | str:
    return text if text == "auto" else float(text)


inputs = click.argument("inputs", metavar="IN...", nargs=-1, required=True, type=click.Path(path_type=Path))
batch_output = click.option(
    "-o", "--output", type=click.Path(), metavar="OUT", required=True, help="A directory, or a file for a single input."
)
npz_output = click.option(
    "-o", "--output", type=FILE, required=True, callback=require_suffix(".npz"), help="The .npz file to write."
)
output_format = click.option(
    "--format",
    "output_format",
    type=click.Choice(["png", "tif", "jpg", "bmp", "npy"]),
    help="The format of the files in an output directory.  [default: that of each input]",
)
model = click.option("--model", type=FILE, help="A denoiser from train-denoiser.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace existing output files.")
workers = click.option("--workers", type=int, help="The thread count.  [default: the cores available to the process]")
device = click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Where to compute.  [default: cpu]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON object.")
seed = create_api_option("--seed", "rng", type=click.IntRange(0), help="The seed of the random initialization.")
lam = click.option(
    "--lam", type=float, help="The weight of the l1 penalty, in the file's units.  [default: estimated from the data]"
)
BOUNDARY = click.Choice(["constant", "wrap"])
boundary = create_api_option("--boundary", type=BOUNDARY, help="The boundary condition of the convolution.")
lowpass = create_api_option(
    "--lowpass",
    type=_parse_lowpass,
    metavar="FLOAT|auto",
    help="The smoothing weight of the low-pass component, which is not coded; 0 codes the whole image.",
)


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse, before any work, an output that exists without `overwrite` or that cannot be written."""
    from fastsep.io.atomic_write import check_writable_path

    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    check_writable_path(path)


def load_object(name: str | Path) -> Any:
    """The object stored in the file `name`, or else the pretrained bank of that name."""
    from fastsep.banks.pretrained import PRETRAINED_NAMES

    if Path(name).exists():
        return fastsep.load(name)
    if str(name) not in PRETRAINED_NAMES:
        raise FileNotFoundError(f"{name} is neither a file nor a pretrained bank ({', '.join(PRETRAINED_NAMES)})")
    return fastsep.pretrained(str(name))


def load_bank(name: str | Path) -> Bank:
    from fastsep.banks.base import Bank

    if not isinstance(bank := load_object(name), Bank):
        raise TypeError(f"{name} is not a bank: it contains {bank}")
    return bank
