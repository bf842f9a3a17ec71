"""The thesis's tables and figures, from the measurements."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from fastsep import plot
from fastsep.coding.encode import encode
from fastsep.experiments.figures import draw_image, draw_panels, save_figure
from fastsep.experiments.thesis.measurements import (
    CATEGORIES,
    CG_TOLERANCES,
    LEARNED_KINDS,
    TIMING_LAM,
    Measurements,
    compute_metrics,
)
from fastsep.io.atomic_write import open_atomically

_TASK_AND_METRIC_BY_TABLE = {
    "4.1": ("denoising", "SSIM"),
    "4.2": ("inpainting", "SSIM"),
    "A.1": ("denoising", "PSNR"),
    "A.2": ("denoising", "SNR"),
    "A.3": ("inpainting", "PSNR"),
    "A.4": ("inpainting", "SNR"),
}
_TIMED_SOLVERS = ("working-set", "fista", "admm")


def _escape_markdown(text: str) -> str:
    return re.sub(r"[^\w .-]", lambda match: f"&#{ord(match[0])};", text)


def _format_table(
    title: str, sizes: Sequence[int], columns: Sequence[str], format_cell: Callable[[str, int, str], str]
) -> str:
    """A Markdown table with a row for each bank. `format_cell` takes its category, its size and the column."""
    header = ["bank", "size", *map(_escape_markdown, columns)]
    rows = [header, ["---"] * len(header)]
    for category, size in product(CATEGORIES, sizes):
        rows.append([category, f"{size}x{size}", *(format_cell(category, size, column) for column in columns)])
    return f"## {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def write_tables(measurements: Measurements, path: Path) -> None:
    def format_best_metric(task: str, metric: str, category: str, size: int, image_name: str) -> str:
        best = max(record[metric] for record in measurements.measure_lam_grid(task, category, size, image_name))
        return f"{best:.4f}" if metric == "SSIM" else f"{best:.2f}"

    def format_seconds(category: str, size: int, solver: str) -> str:
        return f"{measurements.measure_coding_seconds(category, size, solver):.3f}"

    sizes = measurements.profile.filter_sizes
    image_names = list(measurements.test_images)
    tables = []
    for number, (task, metric) in _TASK_AND_METRIC_BY_TABLE.items():
        title = f"Table {number}: {task}, {metric} at the best lam"
        tables.append(_format_table(title, sizes, image_names, partial(format_best_metric, task, metric)))
    title = f"Table 4.1, times: seconds to denoise the first image at lam {TIMING_LAM}"
    tables.append(_format_table(title, sizes, _TIMED_SOLVERS, format_seconds))
    with open_atomically(path) as file:
        file.write("\n".join(tables).encode())


def _write_denoising_figures(measurements: Measurements, directory: Path) -> None:
    """Figures 4.1 to 4.3: the SSIM against lam, the best denoised images, and the banks."""
    image_name = measurements.first_image_name
    size = measurements.profile.figure_filter_size
    noisy, _ = measurements.degrade_image("denoising", image_name)
    curve_figure, (curve_panel,) = draw_panels(1, 1, 5)
    image_figure, (noisy_panel, *image_panels) = draw_panels(1, 4)
    bank_figure, bank_panels = draw_panels(1, 3)

    draw_image(noisy_panel, noisy, "noisy")
    for category, image_panel, bank_panel in zip(CATEGORIES, image_panels, bank_panels, strict=True):
        records = measurements.measure_lam_grid("denoising", category, size, image_name)
        bank = measurements.get_bank(category, size)
        curve_panel.plot([record["lam"] for record in records], [record["SSIM"] for record in records], label=category)
        best_lam = max(records, key=lambda record: record["SSIM"])["lam"]
        restored = encode(noisy, bank, best_lam).reconstruct()
        ssim = compute_metrics(restored, measurements.test_images[image_name])["SSIM"]
        draw_image(image_panel, restored, f"{category}, lam {best_lam:.2f}, SSIM {ssim:.4f}")
        plot.bank(bank, bank_panel).set_title(category)
    curve_panel.set(xlabel="lam", ylabel="SSIM")
    curve_panel.set_title(f"Denoising {image_name}", parse_math=False)
    curve_panel.legend()
    for number, figure in enumerate((curve_figure, image_figure, bank_figure), 1):
        save_figure(figure, directory / f"figure-4.{number}.png")


def _write_timing_figure(measurements: Measurements, path: Path) -> None:
    """Figure 4.4: the time of a learning iteration against the image count, and against the filter count."""
    profile = measurements.profile
    image_count = len(measurements.training_images)
    figure, panels = draw_panels(1, 3)
    *image_count_panels, filter_count_panel = panels
    for color, category in zip(("C0", "C1"), LEARNED_KINDS, strict=True):
        for panel, cg_tol, style in zip(image_count_panels, CG_TOLERANCES, ("o-", "s:"), strict=True):
            measure_seconds = partial(measurements.measure_iteration_seconds, category, cg_tol=cg_tol)
            seconds = [measure_seconds(count, profile.filter_count) for count in profile.timed_image_counts]
            panel.plot(profile.timed_image_counts, seconds, "o-", color=color, label=category)
            panel.set(xlabel="training images", title=f"CG tolerance {cg_tol:g}")
            seconds = [measure_seconds(image_count, count) for count in profile.timed_filter_counts]
            label = f"{category}, {cg_tol:g}"
            filter_count_panel.plot(profile.timed_filter_counts, seconds, style, color=color, label=label)
    filter_count_panel.set(xlabel="filters", title=f"{image_count} images")
    for panel in panels:
        panel.set(ylabel="seconds per iteration", ylim=(0, None))
        panel.legend()
    save_figure(figure, path)


def _write_objective_figure(measurements: Measurements, path: Path) -> None:
    """Figure 4.5: the objective of learning against the iteration."""
    figure, (panel,) = draw_panels(1, 1, 5)
    for category in LEARNED_KINDS:
        panel.plot(measurements.measure_objectives(category, measurements.profile.figure_filter_size), label=category)
    panel.set(xlabel="iteration", ylabel="objective")
    panel.legend()
    save_figure(figure, path)


def write_figures(measurements: Measurements, directory: Path) -> None:
    _write_denoising_figures(measurements, directory)
    _write_timing_figure(measurements, directory / "figure-4.4.png")
    _write_objective_figure(measurements, directory / "figure-4.5.png")
