"""Times GPT training and generation for each kind of block, against the SwiGLU baseline."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import kanzoo
from benchmarks.timing import DEVICE, ON_GPU, Row, measure_median_milliseconds
from kanzoo.training.metrics import read_metrics

BLOCK_KINDS = ("swiglu", "dense", "shared", "gated")
_SCRIPT = Path(__file__).parent.parent / "train" / "gpt.py"
_GPT2_SMALL_SETTINGS = {
    "model.layers": 12,
    "model.width": 768,
    "model.heads": 12,
    "model.context": 1024,
    "train.batch_size": 16,
    # GPT-2's vocabulary size, without a download.
    "data.tokenizer": "bpe",
    "data.vocab_size": 50257,
}


def time_training(quick: bool) -> Iterator[Row]:
    """Time `accelerate launch train/gpt.py`, with 124M parameters at batch size 16 on a GPU and the demo on a CPU."""
    settings = {"train.steps": 2 if quick else 110, "train.log_every": 1 if quick else 10, "data.held_out": 0.002}
    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "words.txt")
        letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (200_000, 7), dtype=np.uint8)
        letters[:, 0] = ord(" ")
        text_path.write_bytes(letters.tobytes())
        for optimizer in ("adamw",) if quick else ("adamw", "muon"):
            results = {}
            for kind in BLOCK_KINDS[:2] if quick else BLOCK_KINDS:
                run_directory = Path(directory, f"{optimizer}-{kind}")
                run_settings = {
                    "model.ffn": kind,
                    "train.optimizer": optimizer,
                    "data.path": text_path,
                    "out": run_directory,
                }
                flags = (_GPT2_SMALL_SETTINGS if ON_GPU and not quick else {}) | settings | run_settings
                arguments = [f"--{name}={value}" for name, value in flags.items()]
                speed, memory = _launch_training(arguments, run_directory)
                results[kind] = speed, memory
                baseline_speed, baseline_memory = results["swiglu"]
                yield {
                    "optimizer": optimizer,
                    "block": kind,
                    "tokens/s": f"{speed:,.0f} ({speed / baseline_speed:.0%})",
                    "memory, GB": f"{memory:.2f} ({memory / baseline_memory:.2f}x)",
                }


def _launch_training(flags: list[str], run_directory: Path) -> tuple[float, float]:
    """Return the median tokens per second and the peak memory in GB."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", str(_SCRIPT), *flags]
    environment = os.environ | {"KANZOO_CACHE": str(run_directory.parent)}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        sys.exit(process.stderr)
    # The first row includes compilation time.
    rows = list(read_metrics(run_directory))[1:]
    return statistics.median(row["tokens_per_second"] for row in rows), max(row["memory_gb"] for row in rows)


def time_generation(quick: bool) -> Iterator[Row]:
    """Measure the tokens per second of greedy `generate` with a KV cache, after a 16-token prompt."""
    sizes = {"0.8M": {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 257}}
    if quick:
        new_token_count = 2
    else:
        new_token_count = 64 if ON_GPU else 16
        sizes["124M"] = {}
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    for name, size in sizes.items():
        models = {kind: kanzoo.KANGPTForCausalLM(kanzoo.KANGPTConfig(ffn=kind, **size)) for kind in BLOCK_KINDS}
        for batch_size in (1, 32):
            prompt = torch.randint(256, (batch_size, 16), device=DEVICE)
            options = {"max_new_tokens": new_token_count, "do_sample": False, "attention_mask": torch.ones_like(prompt)}
            steps = {
                kind: partial(model.to(DEVICE, dtype).eval().generate, prompt, **options)
                for kind, model in models.items()
            }
            times = measure_median_milliseconds(steps, quick)
            row: Row = {"size": name, "batch": batch_size}
            for kind, milliseconds in times.items():
                tokens_per_second = 1e3 * batch_size * new_token_count / milliseconds
                row[kind] = f"{tokens_per_second:,.0f} ({times['swiglu'] / milliseconds:.0%})"
            yield row
