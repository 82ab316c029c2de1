"""`kanzoo convert MODEL --out DIRECTORY`: converts a pretrained transformers model to a KAN model."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from jsonargparse import Namespace
from PIL import Image
from transformers import PreTrainedModel

from kanzoo.cli.data_options import add_data_arguments, create_evaluator
from kanzoo.cli.parser import Parser, check_new_directory
from kanzoo.data.splits import TRAIN_OR_ALL_SPLIT
from kanzoo.errors import KanzooError, check_int, summarize_error
from kanzoo.files import write_directory_atomically
from kanzoo.models.image_processing import KANImageProcessor
from kanzoo.models.kanified import MODEL_TYPE as KANIFIED_MODEL_TYPE
from kanzoo.models.zoo import check_finite_weights, locate, translate_load_errors
from kanzoo.tools.distillation import distil
from kanzoo.tools.kanify import kanify, run_example
from kanzoo.training.devices import create_accelerator, to_device
from kanzoo.training.task import Batch, Evaluator

logger = logging.getLogger(__name__)

_DEFAULT_DISTILLATION_CONTEXT = 256


def main(arguments: list[str]) -> None:
    options = _create_parser().parse_args(arguments)
    output_directory = Path(options.out).expanduser()
    source = locate(options.model)
    check_new_directory("--out", output_directory)
    check_int("distil_batches", options.distil_batches)
    if bool(options.distil) != bool(options.data.path):
        raise KanzooError("--distil and --data.path go together: give both or neither.")

    original_model = _load_pretrained_model(source)
    model = kanify(
        original_model,
        target_modules=options.target_modules,
        basis=options.basis,
        groups=options.groups,
        **options.basis_options,
    )
    with write_directory_atomically(output_directory) as temporary_directory, translate_load_errors(source):
        _save_preprocessor(model, source, temporary_directory)
        if options.distil:
            _distill_blocks(model, options, temporary_directory)
        output_difference = _compute_max_output_difference(model.cpu(), original_model)
        model.save_pretrained(temporary_directory)
    added_parameter_count = model.num_parameters() - original_model.num_parameters()
    print(
        f"Wrote {output_directory}: {model.num_parameters():,} parameters ({added_parameter_count:+,}). "
        f"On a probe, outputs moved by {output_difference:.1e}."
    )


def _create_parser() -> Parser:
    parser = Parser(
        prog="kanzoo convert", description="Converts a pretrained model to KAN blocks, and preserves its outputs."
    )
    parser.add_argument("model", help="The directory or Hub id of a transformers model.")
    parser.add_argument("--out", required=True, help="A new directory for the converted model (`output_dir`).")
    parser.add_argument(
        "--target_modules",
        nargs="+",
        help="The names of the activation modules to convert, or regular expressions. By default all.",
    )
    parser.add_argument("--basis", default="bspline", help="The basis of the learned functions.")
    parser.add_argument(
        "--basis_options",
        type=dict[str, Any],
        default={},
        help="The options of the basis, as in --basis_options.grid_size 8.",
    )
    parser.add_argument(
        "--groups", type=int, help="The number of functions of an activation. By default one per channel."
    )
    parser.add_argument(
        "--distil", type=int, nargs="+", default=[], help="The indices, from 0, of blocks to distill into dense KANs."
    )
    parser.add_argument("--distil_steps", type=int, default=500, help="The number of Adam steps per distilled block.")
    parser.add_argument(
        "--distil_batches", type=int, default=16, help="The number of batches of --data.path to distill on."
    )
    add_data_arguments(parser)
    return parser


def _load_pretrained_model(source: str) -> PreTrainedModel:
    with translate_load_errors(source):
        config, _ = transformers.PreTrainedConfig.get_config_dict(source)
        if config.get("model_type") == KANIFIED_MODEL_TYPE:
            raise KanzooError(f"{source} is already converted. Pass the original model.")
        model, loading_info = _find_stock_class(source, config).from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise KanzooError(f"The model at {source} lacks {len(missing_keys)} tensor(s), such as {missing_keys[0]}.")
    check_finite_weights(model, source)
    return model


def _find_stock_class(source: str, config: dict[str, Any]) -> type[PreTrainedModel]:
    if config.get("model_type") == "timm_wrapper":
        return transformers.TimmWrapperForImageClassification
    class_name = (config.get("architectures") or [f"{config.get('model_type')} model"])[0]
    model_class = getattr(transformers, class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        raise KanzooError(
            f"{source} holds a {class_name}, which is not a class of transformers. "
            "Load it in Python, and call kanzoo.kanify."
        )
    return model_class


def _save_preprocessor(model: PreTrainedModel, source: str, directory: Path) -> None:
    """Save the tokenizer or the processor of `source` to `directory`, if it has one."""
    is_classifier = "ForImageClassification" in type(model).__name__
    auto_class = transformers.AutoImageProcessor if is_classifier else transformers.AutoProcessor
    try:
        processor = auto_class.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        logger.warning("The model is saved without a tokenizer or processor: %s", summarize_error(error))
        return
    (_convert_image_processor(processor) if is_classifier else processor).save_pretrained(directory)


def _convert_image_processor(processor: Any) -> KANImageProcessor:
    """Return the processor that kanzoo's commands read, with the size and normalization of `processor`."""
    if data_config := getattr(processor, "data_config", None):  # A timm model.
        return KANImageProcessor(
            data_config["input_size"][-1], [*data_config["mean"]], [*data_config["std"]], crop=True
        )
    size = processor(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"].shape[-1]
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0] * 3, [1.0] * 3)
    crop = bool(getattr(processor, "do_center_crop", False) or getattr(processor, "crop_pct", None))
    return KANImageProcessor(size, mean, std, crop=crop)


@torch.no_grad()
def _compute_max_output_difference(model: PreTrainedModel, original_model: PreTrainedModel) -> float:
    return (run_example(model)[0] - run_example(original_model)[0]).abs().max().item()


def _distill_blocks(model: PreTrainedModel, options: Namespace, directory: Path) -> None:
    """Replace the blocks in `options.distil` by dense KANs. `directory` holds the model's preprocessor."""
    # `create_evaluator` loads the preprocessor from `options.model`, which must also hold a config.
    model.config.save_pretrained(directory)
    options.model = str(directory)
    max_context = getattr(model.config, "max_position_embeddings", _DEFAULT_DISTILLATION_CONTEXT)
    options.context = options.context or min(_DEFAULT_DISTILLATION_CONTEXT, max_context)
    options.split = options.split or TRAIN_OR_ALL_SPLIT
    evaluator, batch_size = create_evaluator(model, options)
    device = create_accelerator("fp32").device
    *batches, held_out_batch = _load_spaced_batches(evaluator, batch_size, options.distil_batches + 1)
    if not batches:
        raise KanzooError("There is too little data to distil on: --data.path must hold at least two batches.")

    @torch.no_grad()
    def compute_held_out_loss() -> float:
        return evaluator.compute_metrics(evaluator.compute_sums(to_device(held_out_batch, device)))["loss"]

    model.to(device).eval()
    initial_loss = compute_held_out_loss()
    # The evaluator calls the model, so `distil` gets each batch as a function that runs the forward pass.
    forward_calls = (lambda _, batch=batch: [evaluator.compute_sums(to_device(batch, device))] for batch in batches)
    for block_index, error in distil(model, forward_calls, options.distil, options.distil_steps).items():
        print(f"Block {block_index} is now a dense KAN, with a median held-out relative error of {error:.1%}.")
    final_loss = compute_held_out_loss()
    print(f"On a batch that it did not learn from, the model's loss went from {initial_loss:.3f} to {final_loss:.3f}.")


def _load_spaced_batches(evaluator: Evaluator, batch_size: int, max_batch_count: int) -> list[Batch]:
    """Return up to `max_batch_count` disjoint batches that are evenly spaced over the evaluator's examples."""
    example_count = len(evaluator)
    stride = max(batch_size, example_count // max_batch_count)
    starts = range(0, example_count, stride)[:max_batch_count]
    return list(evaluator.iterate_batches([range(start, min(start + batch_size, example_count)) for start in starts]))
