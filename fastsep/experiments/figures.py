"""Drawing shared by the experiments."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastsep._types import Array
from fastsep.io.atomic_write import open_atomically


def draw_panels(row_count: int, column_count: int, panel_inches: float = 3.6) -> tuple[Figure, list[Axes]]:
    """A new figure, and its panels in row-major order."""
    figure = Figure((panel_inches * column_count, (panel_inches + 0.3) * row_count), layout="constrained")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False).flat)


def draw_image(panel: Axes, image: Array, title: str, value_range: tuple[float, float] = (0, 1)) -> None:
    panel.imshow(image, "gray", vmin=value_range[0], vmax=value_range[1])
    panel.set_title(title)
    panel.set_axis_off()


def save_figure(figure: Figure, path: Path) -> None:
    with open_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=110)
