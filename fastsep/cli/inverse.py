"""`fastsep deblur` and `fastsep upscale`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fastsep
from fastsep.cli import options
from fastsep.cli.batch import run_image_batch
from fastsep.cli.report import Record

if TYPE_CHECKING:
    from fastsep._types import Array
    from fastsep.io.images import ImageFile, Selection, StoredImage

_GAUSSIAN_RADIUS = 4  # in standard deviations


def _create_inverse_command(function: Callable[..., None]) -> click.Command:
    command = click.command()(options.inputs(options.batch_output(function)))
    for add_option in options.model, options.output_format, options.overwrite, options.workers, options.as_json:
        add_option(command)
    return command


def _parse_widths(text: str) -> tuple[float, ...]:
    widths = tuple(float(width) for width in text.lower().split("x"))
    if len(widths) > 3 or not all(0 <= width < 1e3 for width in widths):
        raise ValueError(f"{text} must be one, two or three standard deviations from 0 to 1000")
    return widths if len(widths) > 1 else 2 * widths


def _create_gaussian_psf(widths: tuple[float, ...]) -> Array:
    import numpy as np
    from scipy.ndimage import gaussian_filter

    radii = [round(_GAUSSIAN_RADIUS * width) for width in widths]
    impulse = np.pad(np.ones((1,) * len(widths)), np.transpose([radii, radii]))
    return np.asarray(gaussian_filter(impulse, widths, mode="constant", radius=radii))


def _read_psf_file(path: Path) -> Array:
    """Scaled to a sum of one, since the units of an image of a bead say nothing about the blur."""
    import numpy as np

    from fastsep.io.images import read_image
    from fastsep.restoration.inverse.psf import read_psf

    image = read_image(path)
    psf = np.ma.getdata(image.pixels)
    if image.channel_axis and path.suffix.lower() != ".npy":
        psf = psf.mean(axis=-1)
    return np.asarray(psf / read_psf(psf).gain)


@_create_inverse_command
@click.option(
    "--psf",
    "psf_path",
    type=options.FILE,
    help="An image or a stack of the point spread function, centred at its shape // 2. Its sum is scaled to one.",
)
@click.option(
    "--gaussian",
    type=_parse_widths,
    metavar="WIDTH",
    help="A Gaussian PSF of this standard deviation in pixels, such as 1.5, or 3x1x1 for volumes.",
)
@click.option("--sigma", type=float, help="The noise's standard deviation, in the file's units.  [default: estimated]")
def deblur(
    psf_path: Path | None,
    gaussian: tuple[float, ...] | None,
    sigma: float | None,
    model: Path | None,
    **batch_options: Any,
) -> None:
    """Undo a known blur, and remove the noise.

    \b
    Examples:
      fastsep deblur shaken.png --psf trail.png -o sharp.png
      fastsep deblur stacks/ --gaussian 3x1.2x1.2 -o sharp/
    """
    import numpy as np

    from fastsep.cli.stacks import arrange_axes

    if psf_path and not gaussian:
        psf = _read_psf_file(psf_path)
    elif gaussian and not psf_path:
        psf = _create_gaussian_psf(gaussian)
    else:
        raise click.UsageError("pass either --psf or --gaussian")
    denoiser = options.load_object(model) if model else None

    def deblur_block(image: StoredImage, selection: Selection, block: Array) -> Array:
        pixels, channel_axis = arrange_axes(image, block, psf.ndim)
        sharp = fastsep.deblur(pixels, psf, sigma, model=denoiser, channel_axis=channel_axis)
        return np.ma.getdata(sharp).reshape(block.shape)

    def deblur_file(file: ImageFile, output_path: Path) -> Record:
        file.write_transformed(output_path, deblur_block, psf.ndim)
        return {}

    run_image_batch(deblur_file, **batch_options)


@_create_inverse_command
@click.option(
    "--factor",
    type=options.parse_size,
    default="2",
    metavar="FACTOR",
    help="How many times as high and wide the result is. 2x2x2 or 4x1x1 also divides the pages of a volume.",
)
def upscale(factor: tuple[int, ...], model: Path | None, **batch_options: Any) -> None:
    """Increase the resolution: each pixel becomes a block with the same mean.

    \b
    Examples:
      fastsep upscale small.png -o large.png
      fastsep upscale stack.tif --factor 4x1x1 -o isotropic.tif
    """
    import numpy as np

    from fastsep.cli.stacks import arrange_axes
    from fastsep.io.images import check_format

    if len(factor) > 3 or min(factor) < 1:
        raise click.BadParameter("it must be one, two or three positive integers", param_hint="--factor")
    factors = factor if len(factor) > 1 else 2 * factor
    denoiser = options.load_object(model) if model else None

    def upscale_pixels(image: StoredImage, block: Array) -> Array:
        pixels, channel_axis = arrange_axes(image, block, len(factors))
        upscaled = np.ma.getdata(fastsep.upscale(pixels, factors, model=denoiser, channel_axis=channel_axis))
        return upscaled.reshape(upscaled.shape[: block.ndim])

    def upscale_file(file: ImageFile, output_path: Path) -> Record:
        image = file.get_only_image()
        data = file.read_image()
        check_format(output_path, data)
        data = data._replace(
            pixels=upscale_pixels(image, data.pixels),
            alpha=None if data.alpha is None else upscale_pixels(image._replace(channel_axis=None), data.alpha),
            dpi=data.dpi and (data.dpi[0] * factors[-1], data.dpi[1] * factors[-2]),
        )
        file.write_converted(output_path, data)
        return {"shape": data.pixels.shape}

    run_image_batch(upscale_file, **batch_options)
