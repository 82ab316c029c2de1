"""`kanzoo eval MODEL`: evaluates a saved model on a whole split."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from accelerate import Accelerator
from jsonargparse import Namespace

from kanzoo.cli.data_options import add_data_arguments, create_evaluator, create_table_source
from kanzoo.cli.parser import MODEL_HELP, Parser, check_new_image_file
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.files import create_file_atomically
from kanzoo.models.kan import KAN
from kanzoo.tasks.language_models import load_model
from kanzoo.training.devices import configure_cpu_training, create_accelerator, synchronize_without_timeout
from kanzoo.training.evaluation import compute_metric_sums
from kanzoo.training.metrics import format_metric
from kanzoo.training.plots import plot_confusion


def main(arguments: list[str]) -> None:
    parser = Parser(prog="kanzoo eval", description="Evaluates a saved model on a whole split, in float32.")
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--batch_size", type=int, help="The number of windows or images per forward pass.")
    parser.add_argument("--plot", help="For a classifier, a new .png, .pdf or .svg file for its confusion matrix.")
    parser.add_argument("--format", default="text", help="The output format: text or json.")
    add_data_arguments(parser)
    options = parser.parse_args(arguments)
    check_choice("format", options.format, ("text", "json"))
    if options.batch_size is not None:
        check_int("batch_size", options.batch_size)
    accelerator = create_accelerator("fp32", can_shard=False)
    configure_cpu_training(accelerator, None)
    results = _evaluate_model(options, accelerator)
    if accelerator.is_main_process:
        print(json.dumps(results) if options.format == "json" else _format_results(results))
    accelerator.end_training()


def _format_results(results: Mapping[str, float | str]) -> str:
    return "\n".join(
        f"{name:15} {format_metric(value) if isinstance(value, float) else value}" for name, value in results.items()
    )


def _evaluate_model(options: Namespace, accelerator: Accelerator) -> Mapping[str, float | str]:
    model = load_model(options.model)
    if options.plot is not None:
        if model.main_input_name != "pixel_values":
            raise KanzooError("--plot draws a confusion matrix, which only an image classifier has.")
        check_new_image_file("--plot", Path(options.plot))
    if isinstance(model, KAN):
        return _evaluate_table_model(options)
    with synchronize_without_timeout(accelerator):
        evaluator, default_batch_size = create_evaluator(model, options, with_confusion=options.plot is not None)
    model.to(accelerator.device)
    sums = compute_metric_sums(evaluator, accelerator, options.batch_size or default_batch_size, show_progress=True)
    metrics = evaluator.compute_metrics(sums)
    if not math.isfinite(metrics["loss"]):
        raise KanzooError(f"The loss is not finite: the weights of {options.model} are damaged or have diverged.")
    if options.plot is not None and accelerator.is_main_process:
        with create_file_atomically(Path(options.plot)) as temporary_path:
            plot_confusion(sums["confusion"], model.config.id2label).savefig(temporary_path, dpi=120)
    results: dict[str, float | str] = dict(metrics)
    if evaluator.description is not None:
        results["scored"] = evaluator.description
    if progress := getattr(model.config, "training_progress", None):
        results["step"] = progress["weights_step"]
    return results


def _evaluate_table_model(options: Namespace) -> Mapping[str, float | str]:
    # Imported on use, because pandas and scikit-learn are slow to import.
    from kanzoo.science.estimators.predictor import TablePredictor
    from kanzoo.tasks.tables import evaluate_table

    if options.data.path is None:
        raise KanzooError("Give the table to evaluate with --data.path.")
    return evaluate_table(TablePredictor.load(options.model), options.data.path, create_table_source(options))
