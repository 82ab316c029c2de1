"""`kanzoo generate MODEL`: continues a prompt with a language model."""

import torch
from transformers import TextStreamer

from kanzoo.cli.parser import MAX_SEED, MODEL_HELP, Parser
from kanzoo.data.text.conversations import ConversationEncoder
from kanzoo.errors import check_int, check_number
from kanzoo.tasks.language_models import limit_new_tokens, load_model, load_model_tokenizer
from kanzoo.training.devices import create_accelerator

_MIN_TEMPERATURE = 1e-6


def main(arguments: list[str]) -> None:
    parser = Parser(prog="kanzoo generate", description="Prints a prompt and the model's continuation of it.")
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--prompt", default="", help="The text to continue. By default a new document starts.")
    parser.add_argument(
        "--chat", action="store_true", help="Treat the prompt as a user message, with the tokenizer's chat template."
    )
    parser.add_argument(
        "--max_new_tokens",
        type=int,
        default=200,
        help="The maximum number of tokens to generate. Generation also stops at the end-of-text token.",
    )
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="The sampling temperature. 0 selects greedy decoding."
    )
    parser.add_argument(
        "--top_k", type=int, default=50, help="The number of most probable tokens to sample from. 0 uses all."
    )
    parser.add_argument("--seed", type=int, help="The random seed. By default sampling is not reproducible.")
    options = parser.parse_args(arguments)
    check_int("max_new_tokens", options.max_new_tokens)
    check_int("top_k", options.top_k, 0)
    if options.temperature != 0:
        check_number("temperature", options.temperature, _MIN_TEMPERATURE)
    if options.seed is not None:
        check_int("seed", options.seed, 0, MAX_SEED)

    model = load_model(options.model)
    tokenizer = load_model_tokenizer(model, options.model)
    model.to(create_accelerator("fp32").device)
    if options.chat:
        prompt_ids = ConversationEncoder(tokenizer).encode_chat_prompt(options.prompt)
    else:
        prompt_ids = tokenizer.prompt_prefix_ids + tokenizer.encode([options.prompt])[0].tolist()
    prompt_ids = prompt_ids or [tokenizer.end_of_text]
    input_ids = torch.tensor([prompt_ids], device=model.device)
    sampling_options = {"temperature": options.temperature, "top_k": options.top_k} if options.temperature else {}
    torch.manual_seed(torch.seed() if options.seed is None else options.seed)
    model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=limit_new_tokens(model, len(prompt_ids), options.max_new_tokens),
        do_sample=bool(sampling_options),
        streamer=TextStreamer(tokenizer.to_transformers(), skip_prompt=options.chat, skip_special_tokens=True),
        **sampling_options,
    )
