"""`kanzoo predict MODEL IMAGE...`: classifies images. Other models go to `predict_series` or `predict_table`."""

import importlib
import json
from pathlib import Path

import torch

from kanzoo.cli.parser import MODEL_HELP, Parser
from kanzoo.data.images.directories import select_image_files
from kanzoo.data.paths import list_visible_files
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.models.image_decoding import open_image
from kanzoo.models.image_processing import KANImageProcessor
from kanzoo.models.zoo import find_model_class
from kanzoo.tasks.classification import load_classifier
from kanzoo.training.devices import create_accelerator

_BATCH_SIZE = 32
# The module that handles a model, by its `main_input_name`.
_MODULES_BY_INPUT_NAME = {"past_values": "predict_series", "x": "predict_table"}


def main(arguments: list[str]) -> None:
    has_model_argument = bool(arguments) and not arguments[0].startswith("-")
    input_name = find_model_class(arguments[0]).main_input_name if has_model_argument else None
    if input_name in _MODULES_BY_INPUT_NAME:
        importlib.import_module(f"kanzoo.cli.{_MODULES_BY_INPUT_NAME[input_name]}").main(arguments)
    else:
        _classify_images(arguments)


def _classify_images(arguments: list[str]) -> None:
    description = (
        "Prints the most probable classes of each image. For series and tables, see `kanzoo predict MODEL --help`."
    )
    parser = Parser(prog="kanzoo predict", description=description)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("images", nargs="+", help="Image files, or directories of them.")
    parser.add_argument("--top_k", type=int, default=3, help="The number of classes to print.")
    parser.add_argument("--format", default="text", help="The output format: text, or json for one object per line.")
    options = parser.parse_args(arguments)
    check_int("top_k", options.top_k)
    check_choice("format", options.format, ("text", "json"))
    files = [file for argument in options.images for file in _list_image_files(Path(argument))]

    model, processor, classes = load_classifier(options.model)
    model.to(create_accelerator("fp32").device)
    for start in range(0, len(files), _BATCH_SIZE):
        batch = files[start : start + _BATCH_SIZE]
        pixel_values = torch.cat([_load_pixel_values(file, processor) for file in batch])
        with torch.no_grad():
            logits = model(pixel_values.to(model.device)).logits
        for file, is_finite in zip(batch, logits.isfinite().all(1).tolist(), strict=True):
            if not is_finite:
                raise KanzooError(
                    f"The output for {file} is not finite: the weights or the image processor of {options.model} "
                    "are damaged, or its training diverged."
                )
        top_classes = logits.softmax(1).topk(min(options.top_k, len(classes)))
        for file, indices, values in zip(batch, top_classes.indices.tolist(), top_classes.values.tolist(), strict=True):
            probabilities = {classes[index]: value for index, value in zip(indices, values, strict=True)}
            print(_format_prediction(file, probabilities, options.format))


def _format_prediction(file: Path, probabilities: dict[str, float], output_format: str) -> str:
    """Format one image's `probabilities`, which are ordered from the most probable class."""
    if output_format == "json":
        return json.dumps({"image": str(file), "label": next(iter(probabilities)), "scores": probabilities})
    return f"{file}: {', '.join(f'{name} {probability:.1%}' for name, probability in probabilities.items())}"


def _load_pixel_values(file: Path, processor: KANImageProcessor) -> torch.Tensor:
    with open_image(file) as image:
        return processor(image)["pixel_values"]


def _list_image_files(path: Path) -> list[Path]:
    if path.exists() and not path.is_dir():
        # `select_image_files` raises for a camera raw file. The decoder determines whether any other file is an image.
        return select_image_files([path]) or [path]
    files = select_image_files(list_visible_files(path, lambda _: True)) if path.is_dir() else []
    if not files:
        raise KanzooError(f"There is no image at {path}.")
    return files
