"""Figures of a report. They need matplotlib, and open no window."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from robustkernels._utils.files import Location, replacing
from robustkernels.evaluation.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_KIND = "robustkernels figure"
_WITH_METADATA, _WITH_EXIF = (
    ("png", "pdf", "svg", "ps", "eps"),
    ("jpg", "jpeg", "tif", "tiff", "webp"),
)
_SOFTWARE = 0x0131  # An EXIF tag.


def check_can_plot(path: Location) -> None:
    """Raises now what saving a figure to ``path`` would raise later."""
    formats = new_figure().canvas.get_supported_filetypes()
    if _format(path) not in formats:
        raise ValueError(f"cannot draw {path}: its suffix must be one of {', '.join(formats)}")


def new_figure(size: tuple[float, float] | None = None) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install 'robustkernels[plots]'") from error
    return Figure(figsize=size, layout="constrained")


def plot_curve(report: Report, path: Location | None = None) -> "Figure":
    """Accuracy against the radius, with its 95% interval.

    Args:
        report: from ``evaluate``.
        path: where to save the figure too. A file that is not such a figure is never replaced.
    """
    curve = {0.0: report.clean_accuracy, **report.curve}
    lows, highs = zip(*(report.interval(value) for value in curve.values()), strict=True)
    figure = new_figure((5.5, 3.8))
    axes = figure.subplots()
    axes.plot(
        list(curve),
        list(curve.values()),
        marker=None if report.is_minimal else "o",
        clip_on=False,
        label="accuracy",
    )
    axes.fill_between(list(curve), lows, highs, alpha=0.2, label="95% interval")
    axes.set(xlabel=f"eps ({report.settings['norm']})", ylabel="robust accuracy", ylim=(0, 1))
    axes.set_title(f"{report.protocol}, {len(report.samples):,} images")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)
    axes.legend()
    return save_figure(figure, path)


def plot_examples(report: Report, path: Location | None = None, *, count: int = 6) -> "Figure":
    """The first ``count`` kept images that an attack fooled: clean, perturbation and adversarial.

    Each perturbation is stretched to full contrast, with grey for no change.

    Args:
        report: from ``evaluate`` with ``keep_examples``.
        path: where to save the figure too. A file that is not such a figure is never replaced.
        count: the most rows.
    """
    images, adversarial, samples = report.images, report.adversarial, report.samples
    if images is None or adversarial is None:
        raise ValueError("plot_examples: the report has no images; evaluate with keep_examples")
    if images.dim() != 4 or images.shape[1] not in (1, 3):
        raise ValueError(f"plot_examples: needs images [n, 1 or 3, H, W], not {list(images.shape)}")
    if count < 1:
        raise ValueError(f"plot_examples: count must be at least 1, not {count}")
    fooled = [i for i in range(len(images)) if samples.distance[i]][:count]
    if not fooled:
        raise ValueError(f"plot_examples: no attack fooled any of the {len(images)} images kept")
    images, adversarial = images[fooled].float(), adversarial[fooled].float()
    lower = min(0.0, float(images.min()), float(adversarial.min()))
    upper = max(1.0, float(images.max()), float(adversarial.max()))
    figure = new_figure((6, 2.1 * len(fooled)))
    grid = figure.subplots(len(fooled), 3, squeeze=False)
    for row, i, clean, attacked in zip(grid, fooled, images, adversarial, strict=True):
        shift, size = attacked - clean, f"{report.settings['norm']} {samples.distance[i]:.3g}"
        peak = float(shift.abs().max())
        show_image(row[0], clean, lower, upper, f"image {i}: class {samples.label[i]}")
        show_image(row[1], shift, -peak, peak, f"perturbation: {size}")
        show_image(
            row[2],
            attacked,
            lower,
            upper,
            f"adversarial: class {samples.adversarial_prediction[i]}",
        )
    return save_figure(figure, path)


def show_image(axes: Any, image: Tensor, lower: float, upper: float, title: str) -> None:
    pixels = ((image - lower) / (upper - lower)).clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0)
    axes.imshow(pixels.numpy(), interpolation="nearest")
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()


def save_figure(figure: "Figure", path: Location | None, dpi: int = 150) -> "Figure":
    """The file says that it is ours where its format can, so that it may be drawn again."""
    if path is None:
        return figure
    path = path if Path(path).suffix else f"{path}.png"  # As matplotlib does.
    check_can_plot(path)
    mark: dict[str, Any] = {}
    if _format(path) in _WITH_METADATA:
        mark["metadata"] = {"Creator": FIGURE_KIND}
    elif _format(path) in _WITH_EXIF:
        from PIL import Image

        (exif := Image.Exif())[_SOFTWARE] = FIGURE_KIND
        mark["pil_kwargs"] = {"exif": exif.tobytes()}
    with replacing(path, FIGURE_KIND) as file:
        figure.savefig(file, format=_format(path), dpi=dpi, **mark)
    return figure


def _format(path: Location) -> str:
    return Path(path).suffix[1:].lower()
