"""The summary sentences and the tables that `evaluate` prints and the HTML report shows."""

import math
from collections.abc import Sequence

import numpy as np

from fmchurn.evaluation.drift import FieldDrift
from fmchurn.evaluation.evaluate import Costs, EvaluationReport, EvaluationResult, Gains
from fmchurn.evaluation.periods import compute_period_metrics
from fmchurn.exceptions import format_count, format_names
from fmchurn.model.metrics import Metrics
from fmchurn.model.model import Model

Table = list[list[str]]  # the headings, then the rows


def summarize_training(model: Model, result: EvaluationResult | None) -> list[str]:
    """Return the opening paragraphs of a new model's report. `result` is of its held-out rows."""
    target, training = _describe_target(model), model.training
    method = f"It was trained on {format_count(training.row_count, 'row')} of {training.source}"
    if not result:
        return [target, f"{method}. That is too few to hold out a test set, so it is untested."]
    method += " and tested on held-out rows."
    if model.validation and model.validation.split:
        method += " " + model.validation.split.description
    if training.is_selected_on_test_data:
        method += " Early stopping used the test rows, so the metrics are slightly optimistic."
    means = _describe_means(result, f"the {format_count(len(result.labels), 'test row')}")
    return [f"{target} {means}", method, _describe_metric(result), *_describe_top_decile(result)]


def summarize_evaluation(model: Model, report: EvaluationReport) -> list[str]:
    """Return the opening paragraphs of `evaluate`'s output and of its report."""
    target, drift = _describe_target(model), _describe_drift(report.drifts)
    if not (result := report.result):
        reason = f"{report.source} has no known value of {get_label_name(model)}"
        rows = format_count(report.row_count, "row")
        return [target, f"{reason} in its {rows}, so only drift is measured.", *drift]
    rows = f"the {format_count(len(result.labels), 'row')} of {report.source}"
    lines = [f"{target} {_describe_means(result, rows)}", _describe_metric(result)]
    if bias := result.compute_bias():
        lines[0] += f" The predictions are significantly too {'high' if bias > 0 else 'low'}."
    if report.has_training_rows:
        lines.append("These appear to be the training rows, so the metrics are optimistic.")
    else:
        lines += _describe_metric_change(result, report.drifts)
    lines += _describe_top_decile(result)
    if report.costs:
        [(class_name, gains)] = result.gains.items()
        lines.append(_describe_profit(gains, report.costs, _describe_event(model, class_name)))
    return lines + drift


def compare_metrics(result: EvaluationResult) -> dict[str, Metrics]:
    """Return the summary metrics "at training", as far as the model stores them, and "now"."""
    current = result.model.task.select_summary_metrics(result.metrics)
    if not (stored := result.model.validation and result.model.validation.metrics):
        return {"now": current}
    return {"at training": {key: stored[key] for key in current if key in stored}, "now": current}


def build_gains_table(gains: Gains, model: Model) -> Table:
    """Return a row per decile. Lift and recall are included if there are positives."""
    has_positives = bool(model.labels and gains.actual_mean)
    table = [["decile", "rows", "lowest score", "predicted", "actual", "lift", "found so far"]]
    for number, (count, score, predicted, actual, recall) in enumerate(gains.compute_deciles(), 1):
        row = [str(number), f"{count:,.0f}" if count >= 10 else f"{count:.2g}"]
        row.append(f"{score:.4f}" if model.labels else _format_prediction(score, model))
        row += [_format_prediction(predicted, model), _format_prediction(actual, model)]
        table.append([*row, f"{actual / (gains.actual_mean or 1):.2f}", f"{recall:.1%}"])
    return table if has_positives else [row[:-2] for row in table]


def build_period_table(result: EvaluationResult) -> Table | None:
    """Return a row per period, or None if the rows have no times."""
    model, rows = result.model, []
    for name, row_count, actual, predicted, metric in compute_period_metrics(result):
        means = [_format_prediction(mean, model) for mean in (actual, predicted)]
        text = "n/a" if metric is None else _format_metric(metric, model)
        rows.append([name, f"{row_count:,}", *means, text])
    suffix = f" {model.classes[result.output_indices[0]]}" if model.classes else ""
    headings = ["period", "rows", f"actual{suffix}", f"predicted{suffix}"]
    return [[*headings, model.task.primary_metric.upper()], *rows] if rows else None


def build_drift_table(drifts: Sequence[FieldDrift]) -> Table:
    """Return a row per field."""
    table = [["column", "stability index", "verdict", "what grew most"]]
    for drift in drifts:
        change = drift.describe() if drift.has_drifted else ""
        table.append([drift.field_name, f"{drift.psi:.4f}", drift.severity, change])
    return table


def format_table(table: Table) -> str:
    """Return the table as indented lines with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table)
    return "\n".join(f"  {line}" for line in lines)


def format_effect(effect: float, model: Model, max_effect: float) -> str:
    """Return percentage points or label units, to the second digit of `max_effect`."""
    scale = 100 if model.labels else 1
    decimals = 1 - math.floor(math.log10(scale * max_effect or 1))
    return f"{scale * effect:+z,.{max(decimals, 1 if scale * max_effect < 100 else 0)}f}"


def get_label_name(model: Model) -> str:
    """Return the name of the label column, or "the label" if the model stores none."""
    return (model.encoder.label if model.encoder else None) or "the label"


def _format_number(number: float) -> str:
    """Return four significant digits, or all the integer digits if there are more."""
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:#.4g}".rstrip(".")


def _format_prediction(number: float, model: Model) -> str:
    if model.labels:
        return f"{number:.2%}" if 0 < number < 0.01 else f"{number:.1%}"
    return f"{number:,.12g}" if model.has_float64_output else _format_number(number)


def _format_metric(value: float, model: Model) -> str:
    return f"{value:.3f}" if model.labels else _format_number(value)


def _join_phrases(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _describe_event(model: Model, class_name: str = "") -> str:
    """Return a phrase such as "churn is yes"."""
    value = class_name or " or ".join(getattr(model.labels, "positive", []))
    return f"{get_label_name(model)} is {value}"


def _describe_target(model: Model) -> str:
    target = f"whether {_describe_event(model)}" if model.labels else get_label_name(model)
    if model.classes:
        target = f"{get_label_name(model)}, which has {len(model.classes)} classes"
    return f"The model predicts {target}."


def _describe_means(result: EvaluationResult, rows: str) -> str:
    model, all_gains = result.model, result.gains.values()
    actual = [_format_prediction(gains.actual_mean, model) for gains in all_gains]
    predicted = _join_phrases([_format_prediction(g.predicted_mean, model) for g in all_gains])
    if model.classes:
        rates = [f"{rate} are {name}" for rate, name in zip(actual, result.gains, strict=True)]
        return f"Of {rows}, {_join_phrases(rates)}; the model predicts {predicted}."
    statistic = "positive rate" if model.labels else "mean"
    return f"In {rows}, the {statistic} is {actual[0]} and the mean prediction is {predicted}."


def _describe_metric(result: EvaluationResult) -> str:
    model, name = result.model, result.model.task.primary_metric
    if (value := result.metrics[name]) is None:
        return "The AUC is undefined, because all the rows are of one class."
    text = _format_metric(value, model)
    if (half_width := result.ci_half_width) is not None:
        bounds = np.clip([value - half_width, value + half_width], 0, 1 if model.labels else None)
        text += " (95% interval: {} to {})".format(*(_format_metric(b, model) for b in bounds))
    if not model.labels:
        baseline = _format_number(result.compute_base_rate_metrics()["rmse"] or 0)
        return f"The RMSE is {text}, against {baseline} for always predicting the mean."
    text = f"{text}, where 0.5 is a random ranking and 1 is a perfect one."
    if not model.classes:
        return f"The AUC is {text}"
    accuracy, baseline_metrics = result.metrics["accuracy"], result.compute_base_rate_metrics()
    return (
        f"The one-vs-rest AUC is {text} The accuracy is {accuracy:.0%}, against "
        f"{baseline_metrics['accuracy']:.0%} for always predicting the most frequent class."
    )


def _describe_metric_change(result: EvaluationResult, drifts: Sequence[FieldDrift]) -> list[str]:
    model, validation = result.model, result.model.validation
    name = model.task.primary_metric
    stored, current = validation.metrics.get(name) if validation else None, result.metrics[name]
    if validation is None or stored is None or current is None:
        return []
    half_width = (validation.split and validation.split.ci_half_width) or 0
    if validation.split and validation.split.is_by_time:
        half_width /= 2**0.5  # that interval already includes the sampling error of later rows
    degradation = stored - current if model.labels else current - stored
    verdict = "the model has become worse, so refit it" if degradation > 0 else "it is better here"
    # A leak's few informative rows barely move its PSI, so any significant change counts.
    changed = [d.field_name for d in drifts if d.anomaly or d.psi > d.noise_level]
    if degradation > 0 and (leaks := [name for name in changed if name in model.leak_columns]):
        verdict = (
            f"the model has become worse, and the probable leak in {format_names(leaks)} has "
            "changed. A refit would learn it again, so drop what is unknown at prediction time"
        )
    if abs(degradation) <= math.hypot(half_width, result.ci_half_width or 0):
        verdict = "the difference is within sampling error"
    return [f"At training the {name.upper()} was {_format_metric(stored, model)}: {verdict}."]


def _describe_top_decile(result: EvaluationResult) -> list[str]:
    model, prefix = result.model, "Ranked by score, the top 10%"
    if not model.labels:
        deciles = result.gains[""].compute_deciles()
        top, bottom = (_format_prediction(deciles[i].actual_mean, model) for i in (0, -1))
        return [f"{prefix} have an actual mean of {top}, and the bottom 10% of {bottom}."]
    recalls = {k: g.compute_recall(np.array(0.1)) for k, g in result.gains.items() if g.actual_mean}
    if len(recalls) > 1:
        text = _join_phrases([f"{recall:.0%} of {name}" for name, recall in recalls.items()])
        return [f"Ranked by each class's score, the top 10% hold {text}; a random 10% hold 10%."]
    return [
        f"{prefix} hold {recall:.0%} of the rows where {_describe_event(model, name)}, "
        f"a lift of {10 * recall:.1f}."
        for name, recall in recalls.items()
    ]


def _describe_profit(gains: Gains, costs: Costs, event: str) -> str:
    cost, value = costs
    prefix = f"If a contact costs {cost:,.10g} and earns {value:,.10g} where {event}"
    if not (best := int((profits := gains.compute_profits(costs)).argmax())):
        return f"{prefix}, no threshold is profitable: contact nobody."
    rows, positives = gains.row_totals, gains.label_totals
    return (
        f"{prefix}, the best threshold is a score of {gains.round_threshold(best)} or more. It "
        f"takes the top {rows[best] / rows[-1]:.1%} ({rows[best]:,.0f} rows), with "
        f"{positives[best]:,.0f} of the {positives[-1]:,.0f} positives, for a profit of "
        f"{profits[best]:,.2f}."
    )


def _describe_drift(drifts: Sequence[FieldDrift]) -> list[str]:
    if not (drifted := [drift for drift in drifts if drift.has_drifted]):
        return ["No column has drifted significantly since training."] if drifts else []
    count, largest = format_count(len(drifted), "column"), drifted[0]
    return [f"{count} drifted since training, led by {largest.field_name}: {largest.describe()}."]
