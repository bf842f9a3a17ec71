"""Small images, and helpers that the tests of image files share."""

import io
from pathlib import Path

import numpy as np
import reference
from PIL import Image

from fastsep.io.images import open_image

GREY = (255 * reference.load_photo(30, 44)).astype(np.uint8)
RGB = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
RGB16 = RGB.astype(np.uint16) * 251 + 3


def load_with_pillow(path):
    return Image.open(io.BytesIO(Path(path).read_bytes()))


def transform_file(input_path, output_path, function=np.copy, spatial_ndim=2):
    with open_image(input_path) as file:
        file.write_transformed(output_path, lambda image, _, block: function(np.ma.getdata(block)), spatial_ndim)
