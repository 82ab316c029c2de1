"""`kanzoo export MODEL`: exports a saved model to ONNX."""

import logging
import warnings
from pathlib import Path

import torch

from kanzoo.cli.parser import MODEL_HELP, Parser, check_new_file
from kanzoo.errors import check_int
from kanzoo.models.zoo import from_pretrained
from kanzoo.tools.onnx import export_onnx

_MAX_TOKENS = 1024


def main(arguments: list[str]) -> None:
    description = (
        "Exports the network to ONNX in float32, without its tokenizer or scaling, and checks it in ONNX Runtime."
    )
    parser = Parser(prog="kanzoo export", description=description)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--out", default="model.onnx", help="A new .onnx file.")
    parser.add_argument(
        "--tokens",
        type=int,
        help="The fixed sequence length of a recurrent language model. By default its context length.",
    )
    options = parser.parse_args(arguments)
    output_path = Path(options.out)
    check_new_file("--out", output_path, ".onnx")
    if options.tokens is not None:
        check_int("tokens", options.tokens, 1, _MAX_TOKENS)
    model = from_pretrained(options.model, dtype=torch.float32)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        relative_error = export_onnx(model, output_path, options.tokens)
    print(
        f"Wrote {output_path}, whose input is {model.main_input_name}. "
        f"In ONNX Runtime its relative error is {relative_error:.1e}."
    )
