"""The report's figures, as SVG. Each is sized so that its text can be read on a phone."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from speccost.core.estimate import ENDS
from speccost.core.record import PRICED
from speccost.decision.frames import latency_frame
from speccost.decision.recommend import Recommendation
from speccost.report.evidence import Evidence
from speccost.report.grid import some
from speccost.subjects.kind import Kind
from speccost.tables.replica import prefill_frame
from speccost.tables.table import CostTable, read_frame
from speccost.timing.phases import PHASES

STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.titley": 1.02,  # a fixed place saves a pass over the whole layout
    "svg.hashsalt": "speccost",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}
MOST_TICKS, MOST_LINES, MOST_DEPTHS, MOST_WIDTHS = 7, 8, 4, 3
c = pl.col


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str


def _chart(title: str, caption: str, draw: Callable[[Axes], None]) -> Chart:
    with matplotlib.rc_context(STYLE):
        figure, out = Figure((4.2, 3.7)), io.StringIO()
        # Fixed margins, since a layout engine draws everything twice.
        figure.subplots_adjust(left=0.18, right=0.96, bottom=0.27, top=0.91)
        axes = figure.add_subplot(title=title)
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            options: Any = {"ncols": 4, "frameon": False, "columnspacing": 0.9, "handlelength": 1.2}
            figure.legend(loc="lower center", borderaxespad=0, handletextpad=0.4, **options)
        figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return Chart(title, caption, out.getvalue())


def _line(axes: Axes, frame: pl.DataFrame, x: str, y: str, label: str, is_plain: bool = False) -> None:
    """Draws a band for the interval of `y`, where there is one."""
    (line,) = axes.plot(frame[x], frame[y], "ko--" if is_plain else "o-", markersize=3, label=label)
    if f"{y}_low" in frame.columns:
        ends = frame.filter(c(f"{y}_high").is_finite()).select(x, f"{y}_low", f"{y}_high")
        if len(ends) == 1:
            axes.vlines(*ends, color=line.get_color(), alpha=0.4)
        else:
            axes.fill_between(*ends, color=line.get_color(), alpha=0.15, linewidth=0)


def _by_depth(cells: pl.DataFrame) -> Iterator[tuple[int, pl.DataFrame]]:
    for k in some(sorted(set(cells["k"])), MOST_LINES):
        yield k, cells.filter(k=k)


def speedup_map(table: pl.DataFrame, chosen: dict[int, int], axes: Axes) -> None:
    widths = some(sorted(set(table["n"])), MOST_TICKS)
    chosen = {n: k for n, k in chosen.items() if n in widths}
    depths = sorted({*some(sorted(set(table["k"])), MOST_LINES), *chosen.values()})
    values = np.full((len(depths), len(widths)), np.nan)
    for n, k, value in table.select("n", "k", "speedup").drop_nulls().iter_rows():
        if n in widths and k in depths:
            values[depths.index(k), widths.index(n)] = value
    mesh = axes.pcolormesh(range(len(widths)), range(len(depths)), values, cmap="RdBu", norm=CenteredNorm(1))
    for (y, x), value in np.ndenumerate(values):
        is_dark = not np.isnan(value) and np.dot(mesh.cmap(mesh.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5
        text = "-" if np.isnan(value) else f"{value:.2f}"
        axes.text(x, y, text, ha="center", va="center", color="white" if is_dark else "black", size=9)
    for n, k in chosen.items():
        xs, ys = np.array([-1, 1, 1, -1, -1]) * 0.47, np.array([-1, -1, 1, 1, -1]) * 0.46
        axes.plot(widths.index(n) + xs, depths.index(k) + ys, "darkorange", lw=1.8)
    axes.set_xticks(range(len(widths)), map(str, widths))
    axes.set_yticks(range(len(depths)), map(str, depths))
    axes.set(xlabel="batch size", ylabel="depth k")
    axes.figure.subplots_adjust(bottom=0.14)


def against_width(cells: pl.DataFrame, column: str, label: str, axes: Axes) -> None:
    for k, line in _by_depth(cells := cells.drop_nulls(column)):
        _line(axes, line, "n", column, f"k={k}", is_plain=not k)
    axes.set_xscale("log", base=2)
    axes.minorticks_off()
    widths = sorted(set(cells["n"]))
    if len(widths) > MOST_TICKS:
        widths = some(
            [1 << power for power in range(17) if widths[0] <= 1 << power <= widths[-1]], MOST_TICKS
        )
    axes.set_xticks(widths, map(str, widths))
    axes.set(xlabel="batch size", ylabel=label, ylim=(0, None))


def time_against_joules(cells: pl.DataFrame, axes: Axes) -> None:
    for k, line in _by_depth(cells.drop_nulls("j_per_token")):
        _line(axes, line, "ms_per_token", "j_per_token", f"k={k}", is_plain=not k)
        ends = line.drop_nulls("ms_per_token_low")
        axes.hlines(
            ends["j_per_token"], ends["ms_per_token_low"], ends["ms_per_token_high"], color="0.5", lw=0.8
        )
    axes.set(xlabel="TPOT, ms", ylabel="joules a token", xlim=(0, None), ylim=(0, None))


def latency_against_load(found: Recommendation, axes: Axes) -> None:
    load, own = found.plain.scenario.load, [each for each in found.options if each.draft == found.plain.draft]
    assert load
    x, slo = "concurrency" if load.concurrency else "requests_per_second", load.ms_per_token
    for option in {each.policy: each for each in (found.plain, *own[: MOST_LINES - 2])}.values():
        _line(axes, latency_frame([option]), x, "p95_ms_per_token", option.policy, is_plain=not option.depth)
    if slo:
        axes.axhline(slo, color="C3", linestyle=":", label="limit")
    label = "clients of one replica" if load.concurrency else "requests/s to one replica"
    axes.set(xlabel=label, ylabel="p95 TPOT, ms", xlim=(0, None), ylim=(0, None))


def _cell_axis(frame: pl.DataFrame, axes: Axes) -> pl.DataFrame:
    """Returns as many cells as can be told apart, labelled down the y axis."""
    depths, widths = some(sorted(set(frame["k"])), MOST_DEPTHS), some(sorted(set(frame["n"])), MOST_WIDTHS)
    frame = frame.filter(c("k").is_in(depths), c("n").is_in(widths))
    axes.set_yticks(range(len(frame)), [f"n={n} k={k}" for n, k in frame.select("n", "k").iter_rows()])
    axes.invert_yaxis()
    axes.figure.subplots_adjust(left=0.26)
    return frame


def phase_bars(phases: pl.DataFrame, axes: Axes) -> None:
    frame = _cell_axis(phases.drop_nulls("residual_ms"), axes)
    left = np.zeros(len(frame))
    for phase in (*PHASES, "residual"):
        if frame[f"{phase}_ms"].is_not_null().any():
            ms = frame[f"{phase}_ms"].fill_null(0).to_numpy()
            colour = "0.75" if phase == "residual" else f"C{PHASES.index(phase)}"
            axes.barh(range(len(frame)), ms, left=np.where(ms < 0, 0, left), label=phase, color=colour)
            left = left + ms
    axes.set(xlabel="ms a step", xlim=(min(0, *frame["residual_ms"]), 1.05 * axes.dataLim.xmax))


def step_spread(distributions: pl.DataFrame, axes: Axes) -> None:
    frame = _cell_axis(distributions.filter(c("stage") == "step").drop_nulls("median_ms"), axes)
    rows = range(len(frame))
    axes.hlines(rows, frame["median_ms"], frame["p95_ms"], color="0.6")
    axes.plot(frame["median_ms"], rows, "o", markersize=4, label="median")
    axes.plot(frame["p95_ms"], rows, "|", color="C3", markersize=10, label="p95")
    axes.set(xlabel="ms a step", xlim=(0, None))


def tokens_by_depth(cells: pl.DataFrame, axes: Axes) -> None:
    tokens = cells.drop_nulls("tokens_per_step").group_by("k").agg(c("^tokens_per_step.*$").mean()).sort("k")
    _line(axes, tokens, "k", "tokens_per_step", "tokens a step")
    for n in some(sorted(set(cells["n"])), MOST_WIDTHS):
        _line(axes, cells.filter(n=n).drop_nulls("cost_ratio"), "k", "cost_ratio", f"cost, n={n}")
    axes.set(
        xticks=some(tokens["k"].to_list(), MOST_TICKS), xlabel="depth k", ylabel="times k=0", ylim=(0, None)
    )


def prefill_by_length(prefill: pl.DataFrame, axes: Axes) -> None:
    for (is_drafting,), line in prefill.sort("is_drafting", "tokens").group_by(
        "is_drafting", maintain_order=True
    ):
        _line(axes, line, "tokens", "ms", "with the drafter" if is_drafting else "without", not is_drafting)
    axes.locator_params(axis="x", nbins=5)
    axes.set(xlabel="prompt tokens", ylabel="TTFT, ms", xlim=(0, None), ylim=(0, None))


def load_chart(found: Recommendation) -> Chart | None:
    if not (found.plain.capacity and found.plain.capacity.curve):
        return None
    caption = "Each curve ends where the replica nears saturation, or the largest batch in the table."
    return _chart("Latency against load (simulated)", caption, partial(latency_against_load, found))


def _by_token(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the cells that have a cost, with a token's time and joules."""
    return table.filter(c("status").is_in(PRICED)).with_columns(
        (c(step + end) / pl.coalesce(f"tokens_per_step{other}", "tokens_per_step") / width).alias(name + end)
        for name, step, width in (("ms_per_token", "wall_ms", pl.lit(1)), ("j_per_token", "step_j", c("n")))
        for end, other in zip(ENDS, ("", "_high", "_low"), strict=True)
    )


def charts(evidence: Evidence, kind: Kind[Any], table: CostTable) -> Iterator[Chart]:
    """Returns those of one drafter at one context that have data."""
    cells, prefill, choice = (
        _by_token(table.frame),
        prefill_frame(table.provenance.replicas),
        evidence.recommendation.choice,
    )
    drafting = cells.filter(c("k") > 0).drop_nulls("speedup")
    drawn: list[tuple[object, str, str, Callable[[Axes], None]]] = [
        (
            len(drafting),
            "Speedup against k=0",
            "The recommended depth is outlined.",
            partial(speedup_map, table.frame, choice.depths if choice else {}),
        ),
        (
            cells["ms_per_token"].count(),
            "Time of a token",
            "What one sequence sees.",
            partial(against_width, cells, "ms_per_token", "TPOT, ms"),
        ),
        (
            len(drafting),
            "Gain and cost of depth",
            "A depth pays at a batch size where its tokens a step are above that size's cost.",
            partial(tokens_by_depth, cells),
        ),
        (
            cells["j_per_token"].count(),
            "Time against joules",
            "Along a line the batch grows. Lower left is better.",
            partial(time_against_joules, cells),
        ),
        (len(prefill), "Prefill", "On an idle replica.", partial(prefill_by_length, prefill)),
    ]
    if not evidence.scenario.is_predicted:
        phases, steps = (read_frame(kind.folder / f"{name}.parquet") for name in ("phases", "distributions"))
        caption = "The residual is the wall time less the timed phases, and may be negative."
        drawn.append(
            (phases["residual_ms"].count(), "Phases of a step", caption, partial(phase_bars, phases))
        )
        caption = f"The samples are {steps['samples_are'].drop_nulls().first()!s}."
        drawn.append(
            (steps["median_ms"].count(), "Spread of step times", caption, partial(step_spread, steps))
        )
    basis = " (predicted)" if evidence.scenario.is_predicted else ""
    return (_chart(title + basis, caption, draw) for has_data, title, caption, draw in drawn if has_data)
