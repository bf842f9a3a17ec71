"""The `fastsep` command. Each subcommand imports its dependencies when it runs, so that `--help` is fast."""

import logging
import warnings
from typing import Any

import click

from fastsep import __version__
from fastsep.cli import coding, events, experiments, filters, inverse, learning, restoration
from fastsep.cli.report import USER_ERRORS, escape_control_characters, format_json


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {escape_control_characters(message)}", err=True)


class _CommandGroup(click.Group):
    """Lists the commands in order of registration, and prints each warning and user error in one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        logging.getLogger().addHandler(logging.NullHandler())  # the decoders log errors that they also raise
        as_json = "--json" in ctx.args
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _print_warning
                return super().invoke(ctx)
        except USER_ERRORS as error:
            if as_json:
                click.echo(format_json([], [{"error": str(error)}]))
            raise click.ClickException(escape_control_characters(error)) from error


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
    commands=[
        restoration.denoise,
        restoration.inpaint,
        inverse.deblur,
        inverse.upscale,
        learning.learn,
        coding.encode,
        coding.decode,
        events.events,
        filters.show,
        filters.optimize,
        filters.approximate,
        filters.fit_chain,
        learning.train_denoiser,
        experiments.warmup,
        experiments.demo,
        experiments.reproduce,
        experiments.reproduce_chains,
    ],
)
@click.version_option(__version__)
def main() -> None:
    """Convolutional sparse coding and dictionary learning with fast filters.

    \b
    Examples:
      fastsep denoise noisy.png -o clean.png
      fastsep learn photos/ -o bank.npz
      fastsep denoise photos/ -o restored/ --bank bank.npz
    """
