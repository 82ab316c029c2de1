"""Exports a model to ONNX, and verifies the result in ONNX Runtime."""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kanzoo.errors import KanzooError, summarize_error
from kanzoo.files import create_file_atomically
from kanzoo.models.kanified import KanifiedModel
from kanzoo.tools.example_inputs import create_example_input

_MAX_RELATIVE_ERROR = 1e-3
_MAX_FILE_BYTES = 2_000_000_000
_BYTES_PER_PARAMETER = 4
_DEFAULT_CONTEXT_LENGTH = 512


class _MainOutput(nn.Module):
    """Returns only the first output of a model, as a tensor."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(x, use_cache=False) if self.model.can_generate() else self.model(x)
        return output if torch.is_tensor(output) else output[0]


def _describe_missing_package(name: str | None) -> str:
    message = f"Exporting needs the package {name}: run pip install -e '.[onnx]' in the kanzoo clone."
    if name == "onnxruntime" and sys.version_info >= (3, 15):
        message += " Use Python 3.14 for that, because onnxruntime has no build for Python 3.15."
    return message


@torch.no_grad()
def export_onnx(model: PreTrainedModel, output_path: Path, token_count: int | None = None) -> float:
    """Write `model` to `output_path`, and return ONNX Runtime's relative error on an input of a different size.

    The batch dimension is dynamic, and so is the sequence length of a transformer. A recurrence is unrolled, so a
    recurrent language model takes exactly `token_count` tokens (by default, `max_position_embeddings`).
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    except ImportError as error:
        raise KanzooError(_describe_missing_package(error.name)) from error
    if getattr(model.config, "is_encoder_decoder", False):
        raise KanzooError(f"A {type(model).__name__} has an encoder and a decoder, and export writes one network.")
    if _BYTES_PER_PARAMETER * model.num_parameters() > _MAX_FILE_BYTES:
        raise KanzooError("This model's weights exceed the 2 GB limit of an ONNX file.")

    # The model is traced with one input, and verified with an input that differs in every dynamic dimension.
    is_converted_text_model = isinstance(model, KanifiedModel) and model.main_input_name == "input_ids"
    default_length = _DEFAULT_CONTEXT_LENGTH if is_converted_text_model else 1
    context_length = getattr(model.config, "max_position_embeddings", default_length)
    dynamic_axes = {0: "batch"}
    is_transformer = is_converted_text_model or (model.can_generate() and hasattr(model.base_model, "blocks"))
    if is_transformer and context_length > 2:
        dynamic_axes[1] = "tokens"
        trace_length = min(5, context_length - 1)
        verification_length = min(9, context_length)
    else:
        trace_length = verification_length = token_count or context_length
    trace_input = create_example_input(model, batch_size=2, token_count=trace_length)
    verification_input = create_example_input(model, batch_size=3, token_count=verification_length)

    wrapper = _MainOutput(model).eval()
    try:
        program = torch.onnx.export(
            wrapper,
            (trace_input,),
            input_names=[model.main_input_name],
            output_names=["output"],
            dynamic_shapes=(dynamic_axes,),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise KanzooError(
            f"This model cannot be exported to ONNX: {summarize_error(error.__cause__ or error)}"
        ) from error
    assert program is not None
    # The exporter records stack traces, which contain local file paths.
    ClearMetadataAndDocStringPass()(program.model)
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {model.main_input_name: verification_input.numpy()})
    expected = wrapper(verification_input)
    relative_error = ((torch.from_numpy(actual) - expected).norm() / expected.norm().clamp(min=1e-30)).item()
    # The negated comparison also rejects NaN.
    if not relative_error <= _MAX_RELATIVE_ERROR:
        raise KanzooError(
            f"In ONNX Runtime the output differs by a relative error of {relative_error:.2g}, so nothing was written."
        )
    with create_file_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(content)
    return relative_error
