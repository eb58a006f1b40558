"""Draw learning curves and overestimation from run directories, and print a Markdown table of final returns.

Needs the tools extra: pip install ".[tools]"
"""

import dataclasses
import re
import sys
import textwrap
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
import scipy.stats
import tyro
from curves import Curve, find_runs, group_runs
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter


@dataclasses.dataclass
class Args:
    """Draw each environment's learning curves: the interquartile mean over seeds, with a 95% bootstrap interval."""

    directories: tyro.conf.Positional[list[Path]]  # run directories, or directories with runs anywhere below them
    out: Path = Path("curves.png")  # the output image: .png, .svg or .pdf
    x: Literal["steps", "time"] = "steps"  # time is wall-clock minutes, averaged over seeds at each evaluation
    y: str = "return_mean"  # the column of eval.csv to draw and to tabulate
    values: bool = True  # add a row of panels with predicted Q beside the real discounted return
    until: float | None = None  # exclude evaluations after this step, or after these minutes with --x time
    last: int = 1  # the table gives each seed's mean over this many last evaluations
    smooth: int = 1  # each point of a curve is a seed's mean over this many evaluations, ending at that point

    def __post_init__(self) -> None:
        for name in ("last", "smooth"):
            if getattr(self, name) < 1:
                raise ValueError(f"--{name} must be at least 1")


def compute_iqm(samples: np.ndarray, axis: int = 0) -> np.ndarray:
    return scipy.stats.trim_mean(samples, 0.25, axis=axis)


def compute_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% percentile bootstrap interval of the interquartile mean, for (seeds, steps) samples."""
    result = scipy.stats.bootstrap((samples,), compute_iqm, n_resamples=2000, method="percentile", rng=0)
    return result.confidence_interval


def compute_moving_average(samples: np.ndarray, window: int) -> np.ndarray:
    """Return the trailing mean of (seeds, steps) samples. The first steps have shorter windows."""
    means = []
    for index in range(samples.shape[1]):
        start = max(0, index + 1 - window)
        means.append(samples[:, start : index + 1].mean(axis=1))
    return np.stack(means, axis=1)


def draw_curve(
    axes: Axes, curve: Curve, column: str, against_time: bool, window: int, colour: str, dashed: bool = False
) -> None:
    x = curve.get_column("seconds").mean(axis=0) / 60 if against_time else np.array(curve.steps)
    samples = compute_moving_average(curve.get_column(column), window)
    finished = curve.runs[0].finished
    label = f"{curve.label} (n = {len(samples)})" if finished else curve.label
    marker = "x" if not finished else "o" if len(x) == 1 else ""
    axes.plot(
        x,
        compute_iqm(samples),
        "--" if dashed else "-",
        color=colour,
        label=label,
        marker=marker,
        markevery=[-1],
    )
    if len(samples) > 1:
        axes.fill_between(x, *compute_interval(samples), color=colour, alpha=0.15, linewidth=0)


def add_legend(axes: Axes, lines: list[Line2D], panel_width: float) -> None:
    """Add a legend below the panel, where it covers no curve, in as many columns as fit."""
    line_length = int(11 * panel_width)  # characters
    labels = [textwrap.fill(str(line.get_label()), line_length) for line in lines]
    columns = max(1, line_length // (max(map(len, labels), default=0) + 1))
    axes.legend(
        lines,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4.5,  # font sizes: below the axis label, whatever the height of the panel
        ncols=columns,
        fontsize="small",
        frameon=False,
        handlelength=1,
        columnspacing=1,
    )


def draw_figure(
    curves: list[Curve], against_time: bool, values: bool, y: str = "return_mean", window: int = 1
) -> Figure:
    env_ids = sorted({curve.env_id for curve in curves})
    labels = sorted({curve.label for curve in curves})
    panel_width = 5.5 if len(env_ids) < 3 else 3.7  # inches; text stays readable when 11 inches fill a page's width
    figure = Figure(figsize=(panel_width * len(env_ids), 3.6 * (1 + values)), layout="constrained")
    panels = figure.subplots(1 + values, len(env_ids), squeeze=False, sharex="col")
    for curve in curves:
        column = panels[:, env_ids.index(curve.env_id)]
        colour = f"C{labels.index(curve.label)}"
        if curve.steps:
            draw_curve(column[0], curve, y, against_time, window, colour)
        if curve.steps and values:
            draw_curve(column[1], curve, "q_start", against_time, window, colour, dashed=True)
            draw_curve(column[1], curve, "discounted_return", against_time, window, colour)
    y_label = "evaluation return" if y == "return_mean" else y
    if window > 1:
        y_label += f" (mean of last {window})"
    for env_id, column in zip(env_ids, panels.T, strict=True):
        column[0].set(title=env_id, ylabel=y_label)
        add_legend(column[-1], list(column[0].lines), panel_width)
        column[-1].set_xlabel("minutes" if against_time else "environment steps")
        if not against_time:
            column[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        if values:
            column[1].set_ylabel("predicted Q (dashed) and\nreal discounted return (solid)")
        for axes in column:
            axes.grid(alpha=0.3)
    legend_height = max(axes.get_legend().get_window_extent().height for axes in panels[-1]) / figure.dpi
    figure.set_figheight(figure.get_figheight() + legend_height)  # so that a long legend does not shrink the panels
    return figure


def format_value(value: Any) -> str:
    """Format a number with at least three significant figures."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\|`*\[\]<>&~$]|\b_|_\b)", r"\\\1", text)


def format_statistics(curve: Curve, y: str, last: int) -> list[str]:
    """Return the table's cells from "step" on. Each seed's score is its mean over its own last evaluations."""
    rows_by_run = [rows[-last:] for rows in curve.rows_by_run]

    def compute_scores(column: str) -> np.ndarray:
        return np.array([np.mean([row.get(column, np.nan) for row in rows]) for rows in rows_by_run])

    scores = compute_scores(y)
    iqm = format_value(compute_iqm(scores))
    mean = format_value(scores.mean())
    if len(scores) > 1:
        low, high = compute_interval(scores)
        iqm += f" [{format_value(low)}, {format_value(high)}]"
        mean += f" ({format_value(scores.std(ddof=1))})"
    steps = [int(row["step"]) for rows in rows_by_run for row in rows]
    step_range = sorted({min(steps), max(steps)})
    by_seed = [f"{run.flags['seed']}: {format_value(score)}" for run, score in zip(curve.runs, scores, strict=True)]
    return [
        " to ".join(f"{step:,}" for step in step_range),
        iqm,
        format_value(np.median(scores)),
        mean,
        "; ".join(by_seed),
        format_value(compute_iqm(compute_scores("q_start"))),
        format_value(compute_iqm(compute_scores("discounted_return"))),
    ]


def format_table(curves: list[Curve], y: str = "return_mean", last: int = 1) -> str:
    header = ["env", "runs", "step", "IQM [95% interval]", "median", "mean (std)", "by seed", "Q", "discounted return"]
    rows = [header, ["---"] * len(header)]
    for curve in curves:
        statistics = format_statistics(curve, y, last) if curve.steps else ["not yet evaluated"] + [""] * 6
        rows.append([escape_markdown(curve.env_id), escape_markdown(curve.label), *statistics])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(args: Args) -> None:
    if not args.directories:
        sys.exit("Name at least one directory of runs.")
    curves = group_runs(find_runs(args.directories, args.y), args.x == "time")
    if args.until is not None:
        for curve in curves:
            if args.x == "time":
                curve.truncate("seconds", 60 * args.until)
            else:
                curve.truncate("step", args.until)
    print(format_table(curves, args.y, args.last))
    matplotlib.rcParams["text.parse_math"] = False  # a $ in a flag is literal text
    figure = draw_figure(curves, args.x == "time", args.values, args.y, args.smooth)
    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.out, dpi=120)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {args.out}: {error}")


if __name__ == "__main__":
    main(tyro.cli(Args))
