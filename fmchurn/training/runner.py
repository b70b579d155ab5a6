"""Running a job: replica averaging, checkpoints and stopping, and then the resulting model."""

import signal
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fmchurn.data.dataset import Dataset
from fmchurn.evaluation.evaluate import EvaluationResult
from fmchurn.evaluation.html_report import render_html_report, try_render_pages
from fmchurn.exceptions import ParameterError, format_names
from fmchurn.model.equation import Equation
from fmchurn.model.metadata import TrainingInfo, ValidationInfo
from fmchurn.model.metrics import RANKING_METRICS, exclude_metrics, format_metrics
from fmchurn.model.model import Model, build_model
from fmchurn.model.tasks import get_task
from fmchurn.training import callbacks
from fmchurn.training.evaluator import Evaluation, Evaluator
from fmchurn.training.job import TrainingJob, is_due
from fmchurn.training.replicas import Replicas
from fmchurn.training.trainer import Trainer
from fmchurn.training.warm_start import initialize_weights
from fmchurn.utils.tf_runtime import assign_variables


class TrainingRunner:
    """A context manager for one run. In it, the first SIGINT or SIGTERM waits for a checkpoint."""

    logger: callbacks.RunLogger  # only the chief has it

    def __init__(self, job: TrainingJob, trainer: Trainer) -> None:
        self._job, self._trainer, self._cluster = job, trainer, job.cluster
        self._evaluator = Evaluator(trainer, job)
        self._last_evaluation: Evaluation | None = None
        self._early_stopping = callbacks.EarlyStopping(job.config.early_stopping)
        self._is_interrupted = False
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        job, trainer, cluster = self._job, self._trainer, self._cluster
        for fingerprint in cluster.gather(job.fingerprint):
            if fingerprint != job.fingerprint:
                difference = callbacks.describe_difference(fingerprint, job.fingerprint)
                message = f"another worker has {difference}; give all the same parameters"
                raise ParameterError("distributed", True, message)
        self._initialize_variables()
        if cluster.is_chief:
            self._open_logger()
        chief_step = cluster.gather(trainer.step)[0]
        assign_variables(trainer.session, [trainer.fm.global_step], [chief_step])
        self._replicas = Replicas(trainer, job)
        self._exit_stack.callback(self._replicas.close)
        signals = (signal.SIGINT, signal.SIGTERM)
        self._handlers = {number: signal.signal(number, self._on_signal) for number in signals}
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers()
        self._exit_stack.close()

    def iter_steps(self) -> Iterator[int]:
        """Train to the end. On the chief, yield at least each step that is logged or evaluated."""
        job, config, cluster = self._job, self._job.config, self._cluster
        early_stopping, bar = self._early_stopping, self._open_progress_bar()
        # Replicas have the same state only after averaging, so round the interval up to that.
        sync_every = config.sync_every if job.replica_count > 1 else 1
        checkpoint_every = config.checkpoint_every + -config.checkpoint_every % sync_every
        intervals = [config.log_every, config.summary_every, job.eval_every, checkpoint_every]
        intervals += [1] if config.record_trace or config.check_trace else []

        for step in self._replicas.iter_steps(intervals + job.sync_intervals):
            is_interrupted = is_finished = False
            if job.is_sync_step(step):
                self._replicas.average_state()
                stop_requests = np.array([self._is_interrupted, early_stopping.should_stop])
                is_interrupted, is_finished = cluster.reduce_any(stop_requests)
            if cluster.is_chief and not early_stopping.should_stop:
                bar.update(step - bar.n)
                with bar.external_write_mode():
                    yield step
                    sys.stdout.flush()
            is_saved = True
            if cluster.is_chief and (is_interrupted or is_due(step, checkpoint_every)):
                state = self._trainer.state | early_stopping.state
                is_saved = self.logger.save_checkpoint(state, job.fingerprint)
            if is_interrupted:
                cluster.wait_for_peers()
                hint = "continue with `resume`" if is_saved else "its checkpoint could not be saved"
                raise KeyboardInterrupt(f"interrupted at step {step}; {hint}")
            if is_finished or (early_stopping.should_stop and cluster.size == 1):
                break
        bar.close()
        cluster.wait_for_peers()
        if cluster.size > 1:
            checksum = zlib.crc32(b"".join(array.tobytes() for array in self._trainer.weights))
            worker = f"worker {cluster.index} of {cluster.size}"
            job.show_message(f"{worker} is done; weights checksum {checksum:08x}")

    def evaluate_model(self) -> Evaluation:
        """Return the evaluation of the current weights, and record it for early stopping."""
        self._last_evaluation = evaluation = self._evaluator.evaluate_model()
        if self._job.config.early_stopping:
            loss = evaluation.metrics[get_task(self._trainer.fm).loss_name]  # without the penalty
            values = self._trainer.weights, self._trainer.added_variables
            self._early_stopping.record_loss(evaluation.step, loss or 0.0, *values)
        return evaluation

    def build_result(self) -> TrainingResult:
        """Return the model of the finished run: that of early stopping's best step, if any."""
        test = self._restore_best_weights()
        return _build_training_result(self._job, self._trainer, self._evaluator, test)

    def _restore_best_weights(self) -> Evaluation | None:
        """Restore early stopping's best weights, if any, and return the final evaluation."""
        if not self._job.inputs.test:
            return None
        if best_weights := self._early_stopping.best_weights:
            self._trainer.weights = best_weights
            self._trainer.added_variables = self._early_stopping.best_variables
            return self._evaluator.evaluate_model()._replace(step=self._early_stopping.best_step)
        # A resumed run has no evaluation if no step was left.
        return self._last_evaluation or self._evaluator.evaluate_model()

    def _initialize_variables(self) -> None:
        job, trainer, warm = self._job, self._trainer, self._job.warm_start
        is_used = job.statistics.used_features
        trainer.weights = initialize_weights(
            trainer.weights, is_used, warm.weights if warm else None
        )
        if warm:
            trainer.added_variables = warm.added_variables
            if names := sorted(trainer.added_variables.keys() ^ warm.added_variables.keys()):
                owners = "only one of this model and `warm_start` has"
                job.show_message(f"{owners} {format_names(names)}, so they are not copied")

    def _open_progress_bar(self) -> callbacks.ProgressBar:
        disable = None if self._cluster.is_chief else True  # None: unless stderr is a terminal
        steps = {"total": self._job.last_step, "initial": self._trainer.step}
        bar = callbacks.ProgressBar(**steps, unit="step", disable=disable, leave=False)
        return self._exit_stack.enter_context(bar)

    def _open_logger(self) -> None:
        """Log to the directory of the resumed run, or else to a new one."""
        job, log_dir, directory = self._job, Path(self._job.config.log_dir), None
        if job.config.resume:
            fingerprints = job.fingerprint, job.fingerprint_defaults
            if directory := callbacks.restore_checkpoint(self._set_state, log_dir, *fingerprints):
                job.show_message(f"resuming {directory} after step {self._trainer.step}")
            else:
                job.show_message(f"{log_dir} has no checkpoint, so this run starts from step 0")
        parameters = {
            **job.config.parameters,
            "learning_rate": job.settings.learning_rate,
            "decaylearning_rate": job.settings.decaylearning_rate,
            "eval_every": job.eval_every,
        }
        self.logger = callbacks.RunLogger(log_dir, directory)
        self._exit_stack.callback(self.logger.close)
        self.logger.open(parameters, self._trainer.session.graph, self._trainer.step)

    def _set_state(self, state: Any) -> None:
        self._trainer.state = state
        self._early_stopping.restore_state(state)

    def _on_signal(self, *_: object) -> None:
        self._is_interrupted = True
        self._restore_handlers()  # so that a second signal acts immediately

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


class TrainingResult(NamedTuple):
    """The model of a finished run, and its description."""

    model: Model
    summary: str  # its test metrics, one set per line
    pages: dict[str, str]  # file name -> HTML, for its directory
    equation: Equation | None  # unless it is the article's
    test: Evaluation | None


def _build_training_result(
    job: TrainingJob, trainer: Trainer, evaluator: Evaluator, test: Evaluation | None
) -> TrainingResult:
    """Return the result for the trainer's current weights, whose evaluation is `test`."""
    inputs, statistics = job.inputs, job.statistics
    step_count = test.step if test else job.last_step
    equation, probes = evaluator.describe_equation()
    training = TrainingInfo(
        source=inputs.source,
        row_count=statistics.row_count,
        step_count=step_count,
        batch_size=job.batches[0].layout.batch_size,
        is_demo=inputs.is_demo,
        subclass=type(trainer.fm).__name__ if equation else None,
        is_selected_on_test_data=bool(job.config.early_stopping),
    )
    validation = _build_validation_info(job, test) if test else None
    deficit = validation and validation.describe_base_rate_deficit(get_task(job.settings))
    model = build_model(
        trainer.weights,
        job.settings,
        training,
        statistics.means,
        labels=inputs.train.labels,
        encoder=inputs.encoder,
        validation=validation,
        libffm_fields=statistics.libffm_fields,
        added_variables=trainer.added_variables,
        probes=probes,
        warnings=(_format_base_rate_warning(deficit, job),) if deficit else (),
    )
    if not (test and inputs.test):
        summary = "No test data, so nothing was evaluated; pass `test_file` to measure the model."
        return TrainingResult(model, summary, {}, equation, None)

    lines = []
    if job.config.early_stopping:
        lines.append(
            f"Keeping step {step_count:,} of {trainer.step:,}, which had the lowest test loss. "
            "It was selected on the test rows, so their metrics are slightly optimistic."
        )
    lines += [f"[{name}] {format_metrics(metrics)}" for name, metrics in model.metrics.items()]
    if inputs.best_auc:
        lines.append(f"[best possible] auc: {inputs.best_auc:.4f}")
    render = partial(_render_report, model, inputs.test, test)
    pages = try_render_pages(render) if job.config.report else {}
    return TrainingResult(model, "\n".join(lines), pages, equation, test)


def _build_validation_info(job: TrainingJob, test: Evaluation) -> ValidationInfo:
    base_rates = np.broadcast_to(job.statistics.base_rate, test.predictions.shape)
    baseline = get_task(job.settings).compute_metrics(test.labels, base_rates)
    exclude_ranking_metrics = partial(exclude_metrics, RANKING_METRICS)
    return ValidationInfo(exclude_ranking_metrics(test.metrics), exclude_ranking_metrics(baseline))


def _format_base_rate_warning(deficit: str, job: TrainingJob) -> str:
    is_untried = {
        "`learning_rate=0.01`": job.settings.learning_rate > 0.01,
        "`reg_param_v=0.1`": job.settings.reg_param_v < 0.1,
        "`early_stopping=5`": not job.config.early_stopping,
    }
    hint = "`fmchurn fit`, which scales large values and selects the hyperparameters"
    if parameters := " ".join(filter(is_untried.get, is_untried)):
        hint = f"{parameters}, or {hint}"
    return f"the model is worse than the base rate: {deficit}. Try {hint}"


def _render_report(model: Model, test_data: Dataset, test: Evaluation) -> str:
    row_count = len(test.labels)
    rows = test.labels, test.predictions, np.ones(row_count)
    half_width = model.task.compute_ci_half_width(*rows, np.arange(row_count))
    return render_html_report(model, test_data.sample(), EvaluationResult(model, *rows, half_width))
