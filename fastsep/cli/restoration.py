"""`fastsep denoise` and `fastsep inpaint`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

import fastsep
from fastsep.cli import options
from fastsep.cli.batch import run_image_batch
from fastsep.cli.report import Record

if TYPE_CHECKING:
    from fastsep._types import Array
    from fastsep.io.images import ImageFile, Selection, StoredImage

_MIN_VOLUME_DEPTH = 32  # of a block of pages that --volume denoises together


class _Settings(NamedTuple):
    arguments: dict[str, Any]  # bank, lam and model
    spatial_ndim: int


def _create_restoration_command(function: Callable[..., None]) -> click.Command:
    command = click.command()(options.inputs(options.batch_output(function)))
    for add_option in (
        click.option("--bank", help="Restore by sparse coding with this bank: a file, or a name such as separable-12."),
        options.lam,
        options.model,
        options.output_format,
        options.overwrite,
        options.workers,
        options.as_json,
    ):
        add_option(command)
    return command


def _restore_files(
    restore_file: Callable[[ImageFile, Path, _Settings], Record],
    bank: str | None,
    lam: float | None,
    model: Path | None,
    **batch_options: Any,
) -> None:
    from fastsep.restoration.options import select_prior

    arguments: dict[str, Any] = {
        "bank": bank and options.load_bank(bank),
        "lam": lam,
        "model": model and options.load_object(model),
    }
    settings = _Settings(arguments, getattr(select_prior("auto", **arguments), "ndim", 2))

    run_image_batch(lambda file, output_path: restore_file(file, output_path, settings), **batch_options)


def _parse_channel_values(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    values = [click.FLOAT(item, option, context) for item in text.split(",")]
    return values if len(values) > 1 else values[0]


def _create_noise_option(name: str, description: str) -> Callable[[Any], Any]:
    return click.option(name, metavar="X[,X...]", callback=_parse_channel_values, help=description)


@_create_restoration_command
@_create_noise_option("--sigma", "The noise's standard deviation in the file's units, or one for each channel.")
@_create_noise_option("--gain", "The file's units per photon; --sigma is then the read noise.")
@_create_noise_option("--offset", "The value without light, for --gain.")
@click.option("--volume", is_flag=True, help="Denoise the pages of a stack together, as a volume or a time-lapse.")
def denoise(sigma: Any, gain: Any, offset: Any, volume: bool, **shared_options: Any) -> None:
    """Remove noise from image files and directories.

    Without --sigma or --gain, the noise of each file is estimated and printed.

    \b
    Examples:
      fastsep denoise noisy.png -o clean.png
      fastsep denoise scans/ extra.tif -o clean/ --sigma 25
      fastsep denoise cells.tif -o clean.tif --gain 2.1 --offset 100 --sigma 3 --volume
    """
    import numpy as np

    from fastsep.cli.file_noise import describe_noise, estimate_file_noise, restore_bands, split_given_noise
    from fastsep.cli.stacks import arrange_axes

    if offset is not None and gain is None:
        raise click.UsageError("--offset needs --gain")
    if volume and not (shared_options["bank"] is None and shared_options["lam"] is None):
        raise click.UsageError("--volume takes no --bank or --lam; a bank with three axes reads volumes by itself")
    given = {"sigma": sigma} | ({} if gain is None else {"gain": gain, "offset": offset or 0.0})

    def denoise_file(file: ImageFile, output_path: Path, settings: _Settings) -> Record:
        spatial_ndim = 3 if volume else settings.spatial_ndim
        record = given
        noises: dict[int, list[Any]] = {}  # for each band, by the identity of the image
        for image in sorted(file.images, key=lambda image: np.prod(image.shape)):  # the largest is reported
            if sigma is None and gain is None and settings.arguments["lam"] is None:
                estimates = estimate_file_noise(file, image, settings.spatial_ndim, discounts_texture=spatial_ndim == 2)
                noises[id(image)] = [estimate.noise for estimate in estimates]
                record = describe_noise(estimates)
            else:
                noises[id(image)] = split_given_noise(image, fastsep.Noise(sigma or 0.0, gain or 0.0, offset or 0.0))

        def denoise_block(image: StoredImage, selection: Selection, block: Array) -> Array:
            def denoise_band(band: Array, noise: fastsep.Noise) -> Array:
                pixels, channel_axis = arrange_axes(image, band, spatial_ndim)
                denoised = fastsep.denoise(pixels, noise=noise, channel_axis=channel_axis, **settings.arguments)
                return np.ma.getdata(denoised).reshape(band.shape)  # in which unknown pixels are unchanged

            return restore_bands(image, selection, block, noises[id(image)], denoise_band)

        file.write_transformed(output_path, denoise_block, settings.spatial_ndim, _MIN_VOLUME_DEPTH if volume else 1)
        return record

    _restore_files(denoise_file, **shared_options)


def _contains_nan(file: ImageFile, spatial_ndim: int) -> bool:
    import numpy as np

    return any(
        np.isnan(np.ma.getdata(file.read_block(image, selection))).any()
        for image in file.images
        for selection in image.split_into_blocks(spatial_ndim)
    )


@_create_restoration_command
@click.option(
    "--mask",
    type=click.Path(exists=True, path_type=Path),
    help="An image that is not black where pixels are missing, or a directory of such images with the inputs' "
    "stems.  [default: the NaN pixels]",
)
@click.option("--biharmonic", is_flag=True, help="Only interpolate: 1 to 2 dB worse, and many times faster.")
def inpaint(mask: Path | None, biharmonic: bool, **shared_options: Any) -> None:
    """Fill in scattered pixels, scratches or overlaid text.

    \b
    Examples:
      fastsep inpaint scratched.png --mask scratches.png -o restored.png
      fastsep inpaint scans/ --mask masks/ -o restored/
    """
    import numpy as np

    from fastsep.cli.masks import MaskSource
    from fastsep.cli.stacks import arrange_axes, find_unknown_pixels

    mask_source = MaskSource(mask) if mask else None
    method = "biharmonic" if biharmonic else "auto"

    def inpaint_file(file: ImageFile, output_path: Path, settings: _Settings) -> Record:
        file_mask = mask_source.get_mask(Path(file.path).stem) if mask_source else None
        missing_counts = []
        if file_mask:
            for image in file.images:
                file_mask.broadcast_to(image)  # refuses a mask of another shape before any work
        elif not _contains_nan(file, settings.spatial_ndim):
            raise ValueError("the image contains no NaN; pass --mask to mark the missing pixels")

        def inpaint_block(image: StoredImage, selection: Selection, block: Array) -> Array:
            values = np.ma.getdata(block)
            if file_mask:
                is_missing = file_mask.broadcast_to(image)[selection] & ~np.ma.getmaskarray(block)
            else:
                is_missing = np.isnan(values)
            missing_counts.append(np.count_nonzero(is_missing))
            if not missing_counts[-1]:
                return values
            pixels, channel_axis = arrange_axes(image, values, settings.spatial_ndim)
            is_ignored = (find_unknown_pixels(block) & ~is_missing).reshape(pixels.shape)
            spatial_axes = tuple(axis for axis in range(pixels.ndim) if axis not in (channel_axis or ()))
            is_empty_plane = is_ignored.all(axis=spatial_axes, keepdims=True)  # which `inpaint` would refuse
            pixels = np.where(is_empty_plane, False, pixels)
            is_unknown = is_missing.reshape(pixels.shape) | (is_ignored & ~is_empty_plane)
            filled = fastsep.inpaint(pixels, is_unknown, method=method, channel_axis=channel_axis, **settings.arguments)
            return np.where(is_missing, filled.reshape(block.shape), values)

        file.write_transformed(output_path, inpaint_block, settings.spatial_ndim)
        return {"missing": float(sum(missing_counts) / sum(np.prod(image.shape) for image in file.images))}

    _restore_files(inpaint_file, **shared_options)
