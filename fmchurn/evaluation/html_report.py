"""The self-contained HTML report. This module computes its charts, and the templates draw them."""

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from fmchurn.data.dataset import SparseBatch
from fmchurn.evaluation import buckets, evaluate, text_report
from fmchurn.evaluation.evaluate import Costs, EvaluationReport, EvaluationResult, Gains
from fmchurn.evaluation.inspection import PartialDependence, build_inspector
from fmchurn.model.model import Model
from fmchurn.preprocessing.column_types import RARE_COUNT_THRESHOLD

MAX_TICK_CHARACTERS = 30  # the total length of the tick labels that fit along an axis
MAX_IMPORTANCE_FIELDS = 15  # in the bar chart of importances
MAX_DEPENDENCE_FIELDS = 9  # that get a partial dependence chart
MAX_MARKERS = 14  # a partial dependence curve with more points is drawn without markers
CURVE_FRACTIONS = np.linspace(0, 1, 201)  # the top fractions of the rows that a curve samples
ORIGIN, UNIT_INTERVAL = np.zeros(1), np.array([0.0, 1.0])
FRACTION_TITLE = "top fraction of rows, by score"
CODE_SPAN = re.compile(r"(?<![^\s(])`([a-z_][^`]*)`")  # a parameter or a command in a message

Line = tuple[np.ndarray, np.ndarray]  # x and y, each of shape [points]


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]  # normalized position and label

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as fractions of the distance from `low` to `high`."""
        return (values - self.low) / (self.high - self.low)


class Plot(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: Mapping[str, Line]  # by legend entry
    reference: Line | None = None  # dashed: a random ranking, zero effect or perfect calibration
    has_markers: bool = False
    caption: str = ""

    def normalize_points(self, line: Line) -> np.ndarray:
        """Return the line's coordinates within the unit square, shape [points, 2]."""
        return np.column_stack([self.x.normalize(line[0]), self.y.normalize(line[1])])


def render_html_report(
    model: Model,
    sample: SparseBatch,
    result: EvaluationResult | None,
    report: EvaluationReport | None = None,
) -> str:
    """Return the page of a new model, or with `report` of an evaluation. `sample` is inspected."""
    if report:
        summary = text_report.summarize_evaluation(model, report)
        metrics = text_report.compare_metrics(result) if result else {}
    else:
        summary = text_report.summarize_training(model, result)
        metrics = {name: model.task.select_summary_metrics(m) for name, m in model.metrics.items()}
    can_inspect = len(sample) >= RARE_COUNT_THRESHOLD and model.has_article_equation
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["split_code_spans"] = CODE_SPAN.split
    return environment.get_template("report.html").render(
        model=model,
        label=text_report.get_label_name(model),
        is_evaluation=report is not None,
        summary=summary,
        metrics=metrics,
        drift=text_report.build_drift_table(report.drifts) if report and report.drifts else None,
        performance=result and _build_performance_section(result, report.costs if report else None),
        inspection=_build_inspection_section(model, sample, result) if can_inspect else None,
    )


def try_render_pages(render_report: Callable[[], str]) -> dict[str, str]:
    """Return the pages to export by file name. If `render_report` fails, print a warning and
    return none, so that the trained model is still exported."""
    try:
        return {"report.html": render_report()}
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        print(f"warning: report.html could not be written ({cause})", file=sys.stderr)
        return {}


def build_axis(title: str, values: Sequence[np.ndarray], format_tick: Callable[..., str]) -> Axis:
    """Return an axis that spans all `values`, with as many round ticks as fit."""
    low, high = min(map(np.min, values)), max(map(np.max, values))
    if high - low <= 1e-12 * abs(high):
        low, high = low - (abs(low) or 1) / 100, high + (abs(high) or 1) / 100
    for max_count in (6, 4, 3, 2):
        ticks = _compute_ticks(low, high, max_count)
        if sum(len(format_tick(tick)) for tick in ticks) <= MAX_TICK_CHARACTERS:
            break
    return Axis(title, low, high, [((t - low) / (high - low), format_tick(t)) for t in ticks])


def _compute_ticks(low: float, high: float, max_count: int) -> list[float]:
    """Return up to `max_count` values in [low, high], 1, 2 or 5 times a power of ten apart."""
    power = math.floor(math.log10((high - low) / max_count))
    for step in np.array([1, 2, 5, 10, 20]) * 10.0**power:
        first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
        if last - first < max_count:
            break
    return [round(i * step, -power) + 0.0 for i in range(first, last + 1)]


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.6g}%"


def _format_number(value: float) -> str:
    return f"{value:,.12g}"


def _build_performance_section(result: EvaluationResult, costs: Costs | None) -> dict[str, Any]:
    model, all_gains = result.model, list(result.gains.values())
    plots = [_plot_gains(result)] if model.labels else []
    plots += [_plot_calibration(result), *(_plot_profit(g, costs) for g in all_gains if costs)]
    deciles = text_report.build_gains_table(all_gains[0], model) if len(all_gains) == 1 else None
    return {
        "plots": plots,
        "deciles": deciles,
        "periods": text_report.build_period_table(result),
        "class_metrics": result.compute_class_metrics(),
        "threshold_plots": _plot_thresholds(result) if model.labels else [],
    }


def _build_inspection_section(
    model: Model, sample: SparseBatch, result: EvaluationResult | None
) -> dict[str, Any]:
    inspector, names = build_inspector(model, sample), model.classes or [""]
    outputs = result.output_indices if result else [*range(len(names))]
    outputs = outputs[: evaluate.MAX_REPORTED_CLASSES]
    output_names = {index: names[index] for index in outputs}
    dependences = inspector.compute_dependences(MAX_DEPENDENCE_FIELDS)
    curves = [dependence.curve[1][:, outputs] for dependence in dependences if dependence.curve]
    bars = [effects[outputs] for d in dependences for effects in d.category_effects.values()]
    max_effect = max((np.abs(effects).max() for effects in curves + bars), default=1)
    axis, ranked = _build_effect_axis(model, curves), inspector.rank_fields(MAX_IMPORTANCE_FIELDS)
    return {
        "importances": {inspector.field_names[f]: inspector.importances[f] for f in ranked},
        "dependences": [(d, _plot_dependence(d, axis, output_names)) for d in dependences],
        "output_names": output_names,
        "format_effect": partial(text_report.format_effect, model=model, max_effect=max_effect),
        "bar_axis": _build_effect_axis(model, bars),
    } | inspector.find_interactions()._asdict()


def _build_effect_axis(model: Model, effects: Sequence[np.ndarray]) -> Axis:
    """Return one axis for the effects of all fields, so that their sizes are comparable."""
    scale, title = (100, "effect, in points") if model.labels else (1, "effect")
    return build_axis(title, [ORIGIN, *effects], lambda e: f"{scale * e:+,.6g}" if e else "0")


def _plot_rates(title: str, x_title: str, y_title: str, lines: dict[str, Line]) -> Plot:
    x, y = (build_axis(name, [UNIT_INTERVAL], _format_percent) for name in (x_title, y_title))
    caption = "The dashed line is a random ranking."
    return Plot(title, x, y, lines, (UNIT_INTERVAL, UNIT_INTERVAL), caption=caption)


def _plot_gains(result: EvaluationResult) -> Plot:
    fractions = CURVE_FRACTIONS
    lines = {name: (fractions, g.compute_recall(fractions)) for name, g in result.gains.items()}
    return _plot_rates("Cumulative gains", FRACTION_TITLE, "positives captured", lines)


def _plot_calibration(result: EvaluationResult) -> Plot:
    lines = {}
    for name, gains in result.gains.items():
        means = np.array([(d.predicted_mean, d.actual_mean) for d in gains.compute_deciles()])
        lines[name] = means[:, 0], means[:, 1]
    format_tick = _format_percent if result.model.labels else _format_number
    values = [ORIGIN] if result.model.labels else []
    values += [coordinates for line in lines.values() for coordinates in line]
    x, y = (build_axis(title, values, format_tick) for title in ("predicted", "actual"))
    diagonal = np.array([x.low, x.high])
    caption = "Each point is a decile. The dashed line is perfect calibration."
    return Plot("Calibration", x, y, lines, (diagonal, diagonal), True, caption)


def _plot_profit(gains: Gains, costs: Costs) -> Plot:
    """Plot the profit up to three times the best fraction, to show both its peak and its fall."""
    fractions, profits = gains.row_totals / gains.row_totals[-1], gains.compute_profits(costs)
    grid = CURVE_FRACTIONS * min(max(3 * fractions[profits.argmax()], 0.1), 1)
    line, zero_line = (grid, np.interp(grid, fractions, profits)), (grid[[0, -1]], np.zeros(2))
    x = build_axis(FRACTION_TITLE, [grid], _format_percent)
    y = build_axis("profit", [line[1]], _format_number)
    return Plot("Profit by fraction contacted", x, y, {"": line}, zero_line)


def _plot_thresholds(result: EvaluationResult) -> list[Plot]:
    """Plot the ROC curves; and precision and recall, if one output is reported."""
    roc_lines, plots = {}, []
    for name, (thresholds, rows, positives, _) in result.gains.items():
        negatives = rows - positives
        if not (positives[-1] and negatives[-1]):
            continue
        indices = np.unique(rows.searchsorted(CURVE_FRACTIONS * rows[-1]))
        roc_lines[name] = negatives[indices] / negatives[-1], positives[indices] / positives[-1]
        if len(result.gains) == 1:
            scores, selected = thresholds[indices[1:] - 1], positives[indices[1:]]
            x = build_axis("threshold", [ORIGIN, scores], _format_number)
            y = build_axis("", [UNIT_INTERVAL], _format_percent)
            precision, recall = selected / rows[indices[1:]], selected / positives[-1]
            lines = {"precision": (scores, precision), "recall": (scores, recall)}
            plots.append(Plot("Precision and recall", x, y, lines))
    roc_plot = _plot_rates("ROC curve", "false positive rate", "true positive rate", roc_lines)
    return [roc_plot, *plots] if roc_lines else []


def _plot_dependence(dependence: PartialDependence, y: Axis, names: dict[int, str]) -> Plot | None:
    """Plot a numeric field's curve for each of the outputs in `names`."""
    if not (dependence.curve and dependence.field):
        return None
    (values, effects), field = dependence.curve, dependence.field
    x = build_axis(buckets.get_unit(field), [values], partial(buckets.format_quantity, field))
    lines = {name: (values, effects[:, index]) for index, name in names.items()}
    zero_line = values[[0, -1]], np.zeros(2)
    return Plot(dependence.name, x, y, lines, zero_line, len(values) <= MAX_MARKERS)
