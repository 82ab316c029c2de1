"""The entry point of `kanzoo`: runs a subcommand, and converts expected errors to one-line messages."""

import importlib
import signal
import sys

import torch
import transformers
from safetensors import SafetensorError

from kanzoo.cli.log_output import print_log_messages
from kanzoo.cli.parser import PLUGIN_HELP, split_plugin_arguments
from kanzoo.errors import KanzooError, check_choice, summarize_error
from kanzoo.plugins import load_plugin
from kanzoo.training.signals import TrainingInterrupted

COMMANDS = {
    "train": "train a model: kanzoo train gpt|vision|rnn|pde",
    "eval": "evaluate a saved model on a whole split",
    "generate": "continue a prompt",
    "predict": "classify images, forecast a series, or predict a table's target",
    "fit": "fit a KAN to a table, and compare it with a linear model and an MLP",
    "plot": "plot a saved model's learned functions",
    "compare": "train KAN variants and their MLP baselines under equal conditions, and test the difference",
    "convert": "convert a pretrained GPT-2, Llama or ViT to a model with KAN blocks",
    "export": "export a model to ONNX",
    "list": "list the bundled models, bases, block and unit kinds, configs and importers",
}


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv[1:]`. An expected error raises `SystemExit`."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        _run_command(sys.argv[1:] if arguments is None else arguments)
    except (KanzooError, OSError, SafetensorError) as error:
        sys.exit(f"error: {error}")
    except (torch.OutOfMemoryError, MemoryError) as error:
        sys.exit(
            f"error: Out of memory: use a smaller batch, more accumulation or a smaller model. {summarize_error(error)}"
        )
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error).lower():
            raise
        sys.exit(f"error: Another process of this job has died or timed out. {summarize_error(error)}")
    except TrainingInterrupted as interruption:
        # Only the main process has a message.
        if message := str(interruption):
            print(message, file=sys.stderr)
        sys.exit(interruption.exit_code)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _run_command(arguments: list[str]) -> None:
    plugins, arguments = split_plugin_arguments(arguments)
    command, *command_arguments = arguments or ["--help"]
    if command in ("-h", "--help"):
        print("usage: kanzoo COMMAND [--help] [--plugin FILE_OR_MODULE] ...\n")
        print("\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()))
        print(f"\n  --plugin  {PLUGIN_HELP}")
        return
    check_choice("command", command, COMMANDS)
    with print_log_messages():
        for plugin in plugins:
            load_plugin(plugin)
        importlib.import_module(f"kanzoo.cli.{command}").main(command_arguments)
