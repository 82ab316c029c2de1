"""Adds a finished run to `checkpoints/`: its model in bf16, and a model card with the metrics of that bf16 copy."""

import argparse
import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import kanzoo
from kanzoo.cli.main import main as run_command
from kanzoo.files import get_bundled_directory, write_directory_atomically
from kanzoo.tools.example_inputs import create_example_input
from kanzoo.tools.hooks import call_model

# The metric that a model card reports, by the model's `main_input_name`.
PRIMARY_METRICS = {"input_ids": "bits_per_byte", "pixel_values": "accuracy", "past_values": "mse"}

REQUIRED_FLAGS = {
    "name": "The name of the new checkpoint.",
    "run": "The run directory of the model.",
    "twin-run": "The run directory of its MLP baseline.",
    "data": "The path of the evaluation data.",
    "data-name": "The data path that the card's `kanzoo eval` command shows.",
    "held-out": "A description of the evaluation data, for the card's table.",
    "command": "The command that trained the model.",
    "twin-flags": "The flags that make that command train the MLP baseline.",
    "summary": "A one-sentence description of the model.",
    "credit": "The source and license of the data.",
    "limits": "The model's limitations.",
}

CARD_TEMPLATE = """---
library_name: transformers
tags: [kanzoo, kolmogorov-arnold-network]
---

# {name}

{summary} It has {parameter_count:,} parameters, stored in bf16.

| On {held_out} | This model | Its MLP baseline, with {baseline_parameter_count:,} parameters |
|---|---|---|
| {metric} | {figure:.4f} | {twin_figure:.4f} |

Both were trained once, on one CPU core, with the same data, steps and optimizer settings.

```console
{command}
kanzoo eval {name} --data.path {data_name}{split_flag}
```

For the MLP baseline, add `{twin_flags}` to the first command.

**Data.** {credit}

**Limits.** {limits}
"""


def compute_reference_output(model: torch.nn.Module) -> list[float]:
    """Return the last 16 output values for the model's example input, which the tests compare with `card.json`."""
    with torch.no_grad():
        output = call_model(model, create_example_input(model))
    return [round(value, 5) for value in output.flatten()[-16:].tolist()]


def evaluate_model(model_path: Path | str, data_path: str, split: str | None) -> dict[str, float]:
    """Return the metrics that `kanzoo eval` prints."""
    arguments = ["eval", str(model_path), f"--data.path={data_path}", "--format=json"]
    if split:
        arguments.append(f"--split={split}")
    with redirect_stdout(io.StringIO()) as stdout:
        run_command(arguments)
    return json.loads(stdout.getvalue())


def save_bf16_model(run_directory: str, output_directory: Path) -> None:
    """Copy the run's model to `output_directory`, in the current format and with bf16 weights."""
    shutil.copytree(Path(run_directory, "model"), output_directory, dirs_exist_ok=True)
    kanzoo.from_pretrained(run_directory).save_pretrained(output_directory)
    if (output_directory / "preprocessor_config.json").exists():
        kanzoo.KANImageProcessor.from_pretrained(output_directory).save_pretrained(output_directory)
    # The config keeps float32, so the model loads in float32.
    weights_path = output_directory / "model.safetensors"
    tensors = {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor.clone()
        for name, tensor in load_file(weights_path).items()
    }
    save_file(tensors, weights_path, {"format": "pt"})


def write_model_card(model_directory: Path, options: argparse.Namespace) -> None:
    """Evaluate the model and its MLP baseline, and write `card.json` and `README.md` to `model_directory`."""
    model = kanzoo.from_pretrained(model_directory)
    baseline = kanzoo.from_pretrained(options.twin_run)
    metric = PRIMARY_METRICS[model.main_input_name]
    card = {
        "summary": options.summary,
        "metric": metric,
        "figure": evaluate_model(model_directory, options.data, options.split)[metric],
        "twin_figure": evaluate_model(options.twin_run, options.data, options.split)[metric],
        "reference_output": compute_reference_output(model),
    }
    (model_directory / "card.json").write_text(json.dumps(card) + "\n")
    derived_fields = {
        "parameter_count": model.num_parameters(),
        "baseline_parameter_count": baseline.num_parameters(),
        "split_flag": f" --split {options.split}" if options.split else "",
    }
    (model_directory / "README.md").write_text(CARD_TEMPLATE.format_map(vars(options) | card | derived_fields))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, help_text in REQUIRED_FLAGS.items():
        parser.add_argument(f"--{name}", required=True, help=help_text)
    parser.add_argument("--split", help="The split to evaluate, as for `kanzoo eval`.")
    options = parser.parse_args()
    output_directory = get_bundled_directory("checkpoints") / options.name
    if output_directory.exists():
        parser.error(
            f"{output_directory} exists, and every version of a checkpoint stays in git's history: "
            "choose another --name."
        )
    with write_directory_atomically(output_directory) as temporary_directory:
        save_bf16_model(options.run, temporary_directory)
        write_model_card(temporary_directory, options)


if __name__ == "__main__":
    main()
