"""Train the article's factorization machine, evaluate it and export it.

usage: python train.py [--flag=value ...]

Reads churn_train.svm and churn_test.svm, or trains on synthetic demo data if there are none.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fm_graph import CHOICES, FM, tf
from fmchurn.architectures.deepfm import DeepFM
from fmchurn.architectures.ffm import FFM
from fmchurn.cli.parser import Command, Flags, print_message, set_default_flags
from fmchurn.model.saved_model import can_freeze, export_model
from fmchurn.training.inputs import TrainingConfig
from fmchurn.training.job import is_due, prepare_job
from fmchurn.training.runner import TrainingRunner
from fmchurn.training.steps import CompiledSteps, FedSteps
from fmchurn.training.trace import Tracer, read_trace_parameters
from fmchurn.training.trainer import Trainer
from fmchurn.utils.tf_runtime import Session, make_model_graph, make_session_config


def run_article_loop(model: FM, session: Session, batches: Iterable[tuple]) -> Iterator[tuple]:
    """The article's loop, which --nocompile runs. By default, XLA compiles the same steps."""
    for batch_x, batch_y in batches:
        feed_dict = {model.input_x: batch_x, model.input_y: batch_y, model.is_training: True}
        _, step, loss, auc_score, summary = session.run(
            [model.train_step, model.global_step, model.loss, model.auc_score, model.summary_op],
            feed_dict,
        )
        yield step, loss, auc_score[1], summary


def main(flags: Flags) -> None:
    if flags.check_trace:
        set_default_flags(flags, read_trace_parameters(Path(flags.check_trace)))
    config = TrainingConfig.from_mapping(flags.flag_values_dict())
    job = prepare_job(config, print_message)  # reads, validates and batches the data
    architectures = {"fm": FM, "ffm": FFM, "deepfm": DeepFM}

    with make_model_graph().as_default(), tf.Session(config=make_session_config()) as session:
        model = architectures[flags.architecture](**job.arguments)
        job = job.adapt_to_model(model)
        if flags.compile:
            trainer = Trainer(CompiledSteps(model, config.summary_every), session)
        else:
            trainer = Trainer(FedSteps(model, run_article_loop), session)
        tracer = Tracer(job, trainer)  # for --record_trace and --check_trace
        name = model.metric_name  # "auc"; "accuracy" for multiclass; "rmse" for regression

        with TrainingRunner(job, trainer) as runner:  # checkpoints, early stopping and replicas
            for step in runner.iter_steps():
                if is_due(step, config.summary_every):
                    runner.logger.add_summary(trainer.get_summary(), step)
                if is_due(step, config.log_every):
                    print(f"step: {step} loss: {trainer.loss!s} {name}: {trainer.get_metric()!s}")
                tracer.add_step(step)
                if job.is_evaluation_step(step):
                    test = runner.evaluate_model()
                    runner.logger.add_summary(test.to_summary(), step)
                    print(f"[evaluation] loss: {test.loss!s} {name}: {test.format_metric()}")

        if not job.cluster.is_chief:
            return
        result = runner.build_result()

    print_message(result.summary)
    tracer.finish_trace(result.test)
    if flags.check_trace:  # a test must not publish a model
        return
    # Freeze: the model's forward pass and its weights become a SavedModel and frozen_graph.pb.
    directory = export_model(result.model, Path(flags.export_dir), result.pages, result.equation)
    print(f"exported to {directory}")
    if not can_freeze(result.model):
        print("The model is too large for a frozen graph, so it has only the SavedModel.")
    for warning in result.model.warnings:
        print_message(f"warning: {warning}")


command = Command(__doc__, is_training=True)
flag = command.add_flag

# The article's flags: the arguments of `FM`, and then --epoches and --batch_size.
flag("feature_size", 186, "number of features; 0 infers it from the data", lower_bound=0)
command.add_hyperparameter_flags()

flag("architecture", "fm", "fm, ffm (field-aware) or deepfm", enum_values=["fm", "ffm", "deepfm"])
flag("compile", True, "compile the steps with XLA; --nocompile runs the article's loop")
flag("train_file", None, "libsvm file or glob, instead of churn_train.svm", Path)
flag("test_file", None, "libsvm file or glob, instead of churn_test.svm", Path)
flag("featindex", None, "feature index to store in the model, so that it can score a CSV", Path)
flag("positive_label", [], "labels that count as 1, unless they are 0/1 or -1/+1")
flag("shuffle", True, "reshuffle the rows in each epoch")
flag("initializer", FM.initializer, ", ".join(CHOICES["initializer"]))
flag("warm_start", None, "initial weights: an export, or an .npz of b, w and v", Path)
flag("early_stopping", 0, "stop after this many evaluations without improvement", lower_bound=0)
flag("log_every", 100, "steps between printed lines; 0 for none", lower_bound=0)
flag("eval_every", None, "steps between evaluations: 1000; 0 for only the last", int, lower_bound=0)
flag("summary_every", 100, "steps between TensorBoard summaries; 0 for none", lower_bound=0)
flag("checkpoint_every", 10_000, "steps between checkpoints; 0 for only on Ctrl-C", lower_bound=0)
flag("resume", False, "continue from the latest checkpoint with the same flags and data")
flag("replicas", 1, "data-parallel replicas, one per core", lower_bound=1, upper_bound=256)
flag("distributed", False, "join TF_CONFIG's workers; opens a port without authentication")
flag("sync_every", 100, "steps between averaging replicas, or TF_CONFIG's workers", lower_bound=1)
flag("peer_timeout", 60, "with --distributed: seconds to wait for another worker", lower_bound=1)
flag("report", False, "write report.html in the model's directory; needs test data")
flag("record_trace", None, "JSON file for the flags, and each step's loss and metric", Path)
flag("check_trace", None, "repeat the run in this file, and fail at the first other value", Path)
flag("log_dir", "FM_churn.log", "gets a numbered directory for each run", Path)
flag("export_dir", "FM_churn.pb", "gets a numbered directory for each model", Path)

if __name__ == "__main__":
    command.run_and_exit(main)
