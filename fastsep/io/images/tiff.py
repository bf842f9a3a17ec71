"""TIFF files: which pages form an image, along the axes that tifffile names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple
from xml.sax.saxutils import quoteattr

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from fastsep._types import Array, Shape
from fastsep.io.images.image_data import Blocks, ImageData, Selection, StoredImage
from fastsep.io.images.tiff_plane import Plane
from fastsep.io.images.tiff_writer import rewrite_tiff

_PLANE_AXES = "ZYXS"
_AXIS_ORDER = "TZYXCS"  # of the pixels; all other axes come first
_GUESSED_SERIES = ("generic", "uniform", "geotiff")  # grouped by storage properties, so not always in page order
_PREVIEW_NAMES = ("thumbnail", "label", "macro")
_OME_FILE_NAME = re.compile(r"""(<(?:\w+:)?UUID\s+FileName=)("[^"]*"|'[^']*')""")
_OME_TIFF_DATA = re.compile(r"<(?:\w+:)?TiffData\b")
_OME_METADATA_FILE = re.compile(r"""<(?:\w+:)?BinaryOnly\s[^>]*MetadataFile=("[^"]*"|'[^']*')""")


class _Layout(NamedTuple):
    """What the series of one image have in common."""

    axes: str  # the axes that enumerate a series' pages, followed by the names of a plane's four axes
    page_shape: Shape
    plane_shape: Shape
    dtype: np.dtype


class _Stack:
    """Planes as one array, whose axes are in `_AXIS_ORDER`. Axes of length one are removed, except Y and X."""

    def __init__(self, layout: _Layout, series: list[list[Plane]]) -> None:
        self._plane_shape = layout.plane_shape
        full_shape = (len(series), *layout.page_shape, *layout.plane_shape)
        full_names = f"Q{layout.axes}"
        kept_axes = [axis for axis, name in enumerate(full_names) if full_shape[axis] > 1 or name in "YX"]
        names = [full_names[axis] for axis in kept_axes]
        self._stored_shape = tuple(full_shape[axis] for axis in kept_axes)
        page_ndim = sum(axis <= len(layout.page_shape) for axis in kept_axes)
        self.planes = np.array(series, object).reshape(self._stored_shape[:page_ndim])
        axis_order = _AXIS_ORDER.replace("C", "") if "S" in names else _AXIS_ORDER  # the samples are the channels
        self._order = np.argsort([axis_order.find(name) for name in names], stable=True).tolist()
        self.image = StoredImage(
            shape=tuple(self._stored_shape[axis] for axis in self._order),
            dtype=layout.dtype,
            channel_axis=-1 if names[self._order[-1]] in "CS" else None,
            is_color=series[0][0].is_color,
            read_block=self._read_block,
            stored_axes=np.argsort(self._order).tolist(),
            page_ndim=page_ndim,
        )

    def _select_planes(self, selection: Selection) -> Array:
        page_selection = tuple(selection[axis] for axis in self.image.stored_axes[: self.planes.ndim])
        return self.planes[page_selection] if page_selection else self.planes

    def _read_block(self, selection: Selection) -> Array:
        planes = self._select_planes(selection)
        block = np.empty((planes.size, *self._plane_shape), self.image.dtype)
        for index, plane in enumerate(planes.flat):
            pixels = plane.read_pixels()
            if np.ma.is_masked(pixels):
                block = np.ma.asarray(block)
            block[index] = pixels
        return block.reshape(planes.shape + self._stored_shape[planes.ndim :]).transpose(self._order)

    def read_alpha(self) -> Array | None:
        alphas = [alpha for plane in self.planes.flat if (alpha := plane.read_alpha()) is not None]
        if len(alphas) < self.planes.size:
            return None
        alpha_by_channel = np.broadcast_to(np.stack(alphas)[..., None], (len(alphas), *self._plane_shape))
        alpha = alpha_by_channel.reshape(self._stored_shape).transpose(self._order)
        return alpha[..., 0] if self.image.channel_axis else alpha

    def split_into_planes(self, blocks: Blocks) -> Iterator[tuple[Plane, Array]]:
        for selection, block in blocks:
            stored = block.transpose(self.image.stored_axes).reshape(-1, *self._plane_shape)
            yield from zip(self._select_planes(selection).flat, stored, strict=True)


def _check_single_file(tiff: Any) -> None:
    xml = tiff.ome_metadata or ""
    references = [match[2] for match in _OME_FILE_NAME.finditer(xml)]
    if 0 < len(references) < len(_OME_TIFF_DATA.findall(xml)):  # planes without a reference are in this file
        references.append(quoteattr(tiff.filename))
    names = sorted(set(references))
    advice = "convert the set to a single file, for example with bfconvert"
    if match := _OME_METADATA_FILE.search(xml):
        raise NotImplementedError(f"it is part of a multi-file OME set whose metadata is in {match[1]}; {advice}")
    if len(names) > 1:
        listing = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise NotImplementedError(f"it is part of a multi-file OME set of {len(names)} files ({listing}); {advice}")


def _check_complete(tiff: Any, pages: list[Any]) -> None:
    """tifffile only logs missing data. The last page's link to the next page must be zero."""
    ends = (map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)) for page in pages)
    is_complete = pages and all(max(page_ends, default=0) <= tiff.filehandle.size for page_ends in ends)
    if is_complete:
        tiff.filehandle.seek(tiff.pages.next_page_offset)
    if not is_complete or tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError("it is truncated")
    first = pages[0]
    if len(pages) == 1 and first.is_final and first.offset < first.dataoffsets[0]:  # an ImageJ stack may have one page
        stated_size = (tiff.imagej_metadata or {}).get("images", 1) * first.nbytes // first.samplesperpixel
        if first.nbytes < tiff.filehandle.size - first.dataoffsets[0] < stated_size:
            raise ValueError("it is truncated")


def _get_page_layout(plane: Plane) -> _Layout:
    return _Layout(_PLANE_AXES, (), plane.shape, plane.dtype)


def _get_series_layout(planes: list[Plane], axes: str, shape: Shape) -> _Layout | None:
    """The layout of a series with these `axes` and this `shape`, or None if its planes do not fit them."""
    first = planes[0]
    series_axes = [(name, size) for name, size in zip(axes, shape, strict=True) if size > 1]
    page_axes = [(name, size) for name, size in zip(first.page.axes, first.page.shape, strict=True) if size > 1]
    outer_axes = series_axes[: len(series_axes) - len(page_axes)]
    inner_axes = series_axes[len(outer_axes) :]
    renamed = {page_name: name for (page_name, _), (name, _) in zip(page_axes, inner_axes, strict=False)}
    names = "".join([*(name for name, _ in outer_axes), *(renamed.get(name, name) for name in _PLANE_AXES)])
    page_shape = tuple(size for _, size in outer_axes)
    is_consistent = (
        [size for _, size in inner_axes] == [size for _, size in page_axes]
        and names.count("Y") == names.count("X") == 1
        and len(planes) == math.prod(page_shape)
        and all((plane.shape, plane.dtype) == (first.shape, first.dtype) for plane in planes)
    )
    return _Layout(names, page_shape, first.shape, first.dtype) if is_consistent else None


class TiffReader:
    def __init__(self, file: BinaryIO) -> None:
        # With `is_scanimage`, tifffile would compute the offsets of the pages and not parse their tags.
        self._tiff = tifffile.TiffFile(file, is_scanimage=False)
        pages = [self._tiff.pages.get(index) for index in range(len(self._tiff.pages))]
        _check_complete(self._tiff, pages)
        _check_single_file(self._tiff)
        named_series = []
        with suppress(Exception):  # metadata that tifffile cannot interpret is still copied
            named_series = [series for series in self._tiff.series if series.kind not in _GUESSED_SERIES]
        self._classify_pages(pages, named_series)
        self._stacks = self._group_planes(named_series)
        self.images = [stack.image for stack in self._stacks]
        if len(dtype_names := sorted({image.dtype.name for image in self.images})) > 1:
            raise NotImplementedError(
                f"its pages differ in depth ({', '.join(dtype_names)}); save them as separate files"
            )

    def _classify_pages(self, pages: list[Any], named_series: list[Any]) -> None:
        """Select the pages that an output has. Those that are not `_planes`, masks and previews, are copied."""
        previews = [
            series for series in named_series[1:] if series.name.lower().removesuffix(" image") in _PREVIEW_NAMES
        ]
        preview_offsets = {page.offset for series in previews for page in series if page}
        levels = [level for series in named_series for level in series.levels[1:] if series.kind != "shaped"]
        reduced_offsets = {page.offset for level in levels for page in level if page}
        if not all(page.is_reduced for page in pages):
            reduced_offsets |= {page.offset for page in pages if page.is_reduced}
        self._output_pages = []
        self._planes: dict[int, Plane] = {}  # by the offset of the page
        for page in pages:
            if page.subifds and any(child.size >= page.size for child in page.pages):
                raise NotImplementedError("it stores full-size images in SubIFDs; save them as pages")
            is_reduced = page.offset in reduced_offsets and page.offset not in preview_offsets
            if not is_reduced or self._tiff.is_ome:  # OME refers to pages by index
                self._output_pages.append(page)
            if is_reduced or page.offset in preview_offsets:
                continue
            if self._planes and (page.is_mask or page.photometric == PHOTOMETRIC.MASK):
                previous = next(reversed(self._planes.values()))
                if page.shape == previous.page.shaped[2:4]:
                    previous.mask_page = page
            else:
                self._planes[page.offset] = Plane(page)

    def _group_planes(self, named_series: list[Any]) -> list[_Stack]:
        """One stack for each layout. The pages that no metadata describes are stacked in file order."""
        groups = defaultdict(list)
        ungrouped = dict(self._planes)
        for series in named_series:
            offsets = [page.offset if page and page.parent is self._tiff else 0 for page in series]
            if len(set(offsets)) < len(offsets) or not all(offset in ungrouped for offset in offsets):
                continue
            planes = [ungrouped[offset] for offset in offsets]
            if series.is_truncated:
                starts = range(series.dataoffset, series.dataoffset + series.nbytes, series.keyframe.nbytes)
                if starts.stop > self._tiff.filehandle.size:
                    raise ValueError("it is truncated")
                planes += [Plane(planes[0].page, start) for start in starts[1:]]
            layout = _get_series_layout(planes, series.axes, series.shape)
            if layout not in (None, _get_page_layout(planes[0])):
                groups[layout].append(planes)
                for offset in offsets:
                    del ungrouped[offset]
            elif len(planes) > len(offsets):
                raise NotImplementedError(f"its axes {series.axes} of shape {series.shape} do not match its only page")
        for plane in ungrouped.values():
            groups[_get_page_layout(plane)].append([plane])
        return [_Stack(layout, series) for layout, series in groups.items() if layout]

    def add_metadata(self, image: ImageData) -> ImageData:
        stack = self._stacks[0]
        page = stack.planes.flat[0].page
        has_resolution = page.resolutionunit in (RESUNIT.INCH, RESUNIT.CENTIMETER) and "XResolution" in page.tags
        return image._replace(
            alpha=stack.read_alpha(),
            icc_profile=page.iccprofile,
            dpi=page.get_resolution(RESUNIT.INCH) if has_resolution else None,
            tiff_options={"extrasamples": [1]} if EXTRASAMPLE.ASSOCALPHA in page.extrasamples else {},
        )

    def rewrite_file(self, output: BinaryIO, output_name: str, blocks: Sequence[Blocks]) -> None:
        iterators: dict[Plane, Iterator[tuple[Plane, Array]]] = {}
        for stack, stack_blocks in zip(self._stacks, blocks, strict=True):
            iterators |= dict.fromkeys(stack.planes.flat, stack.split_into_planes(stack_blocks))
        pending: dict[Plane, Array] = {}

        def get_samples(plane: Plane) -> Array:
            while plane not in pending:
                pending.update([next(iterators[plane])])
            return plane.convert_pixels(pending.pop(plane))

        rewrite_tiff(self._tiff, output, self._output_pages, list(iterators), get_samples)
        if _OME_FILE_NAME.search(xml := self._tiff.ome_metadata or ""):  # else a reader would follow it to the input
            output.seek(0)
            xml = _OME_FILE_NAME.sub(lambda match: match[1] + quoteattr(output_name), xml)
            tifffile.TiffFile(output).pages.first.tags["ImageDescription"].overwrite(xml.encode())


open_reader = TiffReader


def find_unsupported(image: ImageData) -> str | None:
    return "a signal" if image.pixels.ndim < 2 else None


def write_new(output: BinaryIO, image: ImageData) -> None:
    is_rgb = image.channel_axis and image.pixels.shape[-1] == 3
    options: dict[str, Any] = {"photometric": "rgb" if is_rgb else "minisblack", "iccprofile": image.icc_profile}
    if image.dpi and min(image.dpi) > 0:
        options["resolution"] = image.dpi
    if image.alpha is not None:
        options["extrasamples"] = [EXTRASAMPLE.UNASSALPHA]
    if image.channel_axis or image.alpha is not None:
        options["planarconfig"] = "contig"
    options |= image.tiff_options
    if "colormap" in options:
        options |= {"colormap": np.array(options["colormap"], np.uint16), "photometric": None}
    tifffile.imwrite(output, image.merge_alpha(), **options)
