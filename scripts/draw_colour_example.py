"""Draws docs/colour.png, the figure of the colour example in docs/sporco.md."""

from pathlib import Path

from matplotlib.figure import Figure
from skimage import data
from sporco import util

import fastsep as fs


def main() -> None:
    photograph = data.astronaut()[30:222, 130:322]
    bank = fs.DenseBank.from_sporco(util.convdicts()["RGB:8x8x3x64"])
    result = fs.encode(photograph, bank, channel_axis=-1)
    figure = Figure((11, 3), layout="constrained")
    bank_axes, image_axes, code_axes = figure.subplots(1, 3, width_ratios=(1, 2, 1))
    fs.plot.bank(bank, bank_axes)
    fs.plot.before_after(photograph, result.reconstruct(), image_axes)
    fs.plot.codes(result, ax=code_axes, most=1000).set_title(f"the largest of {result.codes.nnz:,} codes")
    path = Path(__file__).parents[1] / "docs/colour.png"
    figure.savefig(path, dpi=70)


if __name__ == "__main__":
    main()
