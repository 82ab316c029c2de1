"""Times a training step of a converted model's functions beside PEFT's LoRA, on one CPU thread."""

import copy
import statistics
import time

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kanzoo

_STEP_COUNT = 8


def main() -> None:
    torch.set_num_threads(1)
    # SmolLM2-135M, with a fifth of its blocks and of its vocabulary.
    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=9830,
        tie_word_embeddings=True,
    )
    base_model = LlamaForCausalLM(config)
    models = {"functions": kanzoo.kanify(base_model)}
    for name, parameter in models["functions"].named_parameters():
        parameter.requires_grad_(name.endswith("coefficients"))
    for name, lora_config in {
        "LoRA, all linear layers": peft.LoraConfig(r=1, target_modules="all-linear"),
        "LoRA, query and value": peft.LoraConfig(r=6),
    }.items():
        models[name] = peft.get_peft_model(copy.deepcopy(base_model), lora_config)

    optimizers = {name: torch.optim.AdamW(model.parameters()) for name, model in models.items()}
    input_ids = torch.randint(config.vocab_size, (4, 128))
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_STEP_COUNT):
        for name, model in models.items():
            start_time = time.process_time()
            model(input_ids, labels=input_ids).loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            seconds[name].append(time.process_time() - start_time)
    for name, model in models.items():
        # The first step compiles the kernels.
        step_seconds = statistics.median(seconds[name][1:])
        print(f"{name}: {model.num_parameters(only_trainable=True):,} trainable parameters, {step_seconds:.3f} s")


if __name__ == "__main__":
    main()
