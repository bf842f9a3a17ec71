"""Learn the banks that `fastsep.pretrained` returns: python scripts/learn_shipped_banks.py KODAK_DIRECTORY [NAME...]

The shipped ones are from the Kodak photographs without kodim23.
"""

import argparse

from skimage.util import img_as_float32

import fastsep as fs
from fastsep.banks.pretrained import PRETRAINED_NAMES
from fastsep.banks.stored import SHIPPED_DIRECTORY
from fastsep.io.images import find_images, read_grey, read_image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", help="a directory of photographs")
    parser.add_argument("names", nargs="*", choices=PRETRAINED_NAMES, help="the banks to learn; by default all")
    arguments = parser.parse_args()
    paths = find_images(arguments.image_directory)
    for name in arguments.names or PRETRAINED_NAMES:
        options = PRETRAINED_NAMES[name]
        images = [
            img_as_float32(read_image(path).pixels) if options.multichannel else read_grey(path) for path in paths
        ]
        channel_axis = -1 if options.multichannel else None
        result = fs.learn(
            images, lam=0.1, tol=0, max_iter=60, channel_axis=channel_axis, progress=True, **options._asdict()
        )
        result.bank.save(SHIPPED_DIRECTORY / f"{name}.npz")


if __name__ == "__main__":
    main()
