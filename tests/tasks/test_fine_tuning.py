"""Stock models, their tokenizers and conversations, through the commands."""

import json
import math

import pytest
import torch
import transformers as hf
from helpers import capture_error, capture_output, generate_text, have_equal_weights, run_training
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from kanzoo.cli.main import main
from kanzoo.data.text.corpus import TextSettings, load_corpus
from kanzoo.training.metrics import read_metrics

CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{% endif %}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 128}


def create_tokenizer(kind):
    if kind == "wordpiece":
        backend = Tokenizer(models.WordPiece())
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        special_tokens = {"unk_token": "[UNK]", "sep_token": "[SEP]"}
        trainer_class = trainers.WordPieceTrainer
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        special_tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        trainer_class = trainers.BpeTrainer
    trainer = trainer_class(vocab_size=80, special_tokens=list(special_tokens.values()), show_progress=False)
    backend.train_from_iterator([generate_text(), "user assistant"], trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special_tokens)


def save_stock_model(directory, tokenizer_kind="sentencepiece"):
    """Save a Granite model, whose logits are not the plain output of its head."""
    tokenizer = create_tokenizer(tokenizer_kind)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.GraniteConfig(vocab_size=len(tokenizer), logits_scaling=0.05, **SIZES, **heads)
    model = hf.GraniteForCausalLM(config).eval()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def write_chats(path, count=12):
    chats = [
        [
            {"role": "user", "content": "The cat" + " sees" * index},
            {"role": "assistant", "content": "Zoë" * (index + 1)},
        ]
        for index in range(count)
    ]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return chats


def compute_nats(model, ids, first_target):
    log_probabilities = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return -sum(log_probabilities[index - 1, ids[index]].item() for index in range(first_target, len(ids)))


def evaluate(capsys, model, data):
    return json.loads(capture_output(capsys, "eval", model, f"--data.path={data}", "--format=json"))


@pytest.mark.parametrize(("kind", "prefix"), [("sentencepiece", [2, 1]), ("wordpiece", [1])])
def test_eval_divides_by_the_bytes_of_the_text_with_a_lossy_tokenizer(tmp_path, capsys, kind, prefix):
    model, tokenizer = save_stock_model(tmp_path / "model", kind)
    text = "Zoë  sees 三 stars.\n\nThe cat likes a café."
    (tmp_path / "text.txt").write_text(text)
    nats = compute_nats(model, prefix + tokenizer(text, add_special_tokens=False).input_ids, len(prefix))
    results = evaluate(capsys, tmp_path / "model", tmp_path / "text.txt")
    assert results["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-5)


def test_held_out_text_of_a_lossy_tokenizer_has_an_exact_size(tmp_path):
    tokenizer = create_tokenizer("wordpiece")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "text.txt").write_text("The cat.  " * 9 + "A dog sees")
    corpus = load_corpus(TextSettings(str(tmp_path / "text.txt"), tokenizer=str(tmp_path / "tokenizer")), context=4)
    assert (corpus.train.text_bytes, corpus.validation.text_bytes) == (90, 10)
    assert tokenizer.decode(corpus.validation.__array__().tolist()) == "[SEP] a dog sees"
    assert "dog" not in tokenizer.decode(corpus.train.__array__().tolist())


def test_eval_scores_only_the_answers(tmp_path, capsys):
    model, tokenizer = save_stock_model(tmp_path / "model")
    nats = token_count = byte_count = 0
    for messages in write_chats(tmp_path / "chats.jsonl"):
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        nats += compute_nats(model, ids, len(prompt))
        token_count += len(ids) - len(prompt)
        byte_count += len(f" {messages[1]['content']}".encode())
    results = evaluate(capsys, tmp_path / "model", tmp_path / "chats.jsonl")
    assert results["loss"] == pytest.approx(nats / token_count, rel=1e-5)
    assert results["bits_per_byte"] == pytest.approx(nats / math.log(2) / byte_count, rel=1e-5)


def test_stock_model_trains_on_conversations_and_resumes(tmp_path, capsys):
    save_stock_model(tmp_path / "model")
    data = tmp_path / "data"
    data.mkdir()
    for split in ("train", "validation"):
        write_chats(data / f"{split}.jsonl")
    command = ["train", "gpt", f"--model.pretrained={tmp_path / 'model'}", f"--data.path={data}", "--train.log_every=1"]
    command += ["--train.decay=0", "--train.accumulation=3"]
    main([*command, "--train.epochs=2", f"--out={tmp_path / 'whole'}"])
    main([*command, "--train.epochs=1", f"--out={tmp_path / 'resumed'}"])
    main(["train", "gpt", f"--resume={tmp_path / 'resumed'}", "--train.epochs=2"])
    assert have_equal_weights(tmp_path / "whole", tmp_path / "resumed")

    # One step covers the data, so its loss is the mean over all answer tokens, whatever the micro-batches hold.
    first, last = read_metrics(tmp_path / "whole")
    base_loss = evaluate(capsys, tmp_path / "model", data / "train.jsonl")["loss"]
    assert first["loss"] == pytest.approx(base_loss, rel=1e-5)
    assert evaluate(capsys, tmp_path / "whole", data / "train.jsonl")["loss"] == pytest.approx(last["val_loss"])
    assert last["val_loss"] < base_loss
    assert type(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "whole" / "model")) is hf.GraniteForCausalLM


def test_generate_matches_transformers_with_and_without_chat(tmp_path, capsys):
    model, tokenizer = save_stock_model(tmp_path)
    command = "generate", tmp_path, "--prompt=The cat", "--temperature=0", "--max_new_tokens=5"
    output = model.generate(**tokenizer("The cat", return_tensors="pt"), max_new_tokens=5)[0]
    assert capture_output(capsys, *command).strip() == tokenizer.decode(output, skip_special_tokens=True).strip()
    messages = [{"role": "user", "content": "The cat"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
    expected = tokenizer.decode(answer, skip_special_tokens=True)
    assert capture_output(capsys, *command, "--chat").strip() == expected.strip()


def test_new_model_saves_the_default_chat_template(tmp_path, capsys):
    chats = write_chats(tmp_path / "chats.jsonl", count=4)
    run_training(tmp_path / "chats.jsonl", tmp_path / "run", model__context=64, train__steps=1)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    expected = [*"User:\nThe cat\nAssistant:\nZoë".encode(), 256, 10]
    assert tokenizer.apply_chat_template(chats[0])["input_ids"] == expected
    assert "44 answer tokens" in evaluate(capsys, tmp_path / "run", tmp_path / "chats.jsonl")["scored"]


def test_commands_reject_unusable_stock_models(tmp_path):
    model, _ = save_stock_model(tmp_path / "model")
    command = ["train", "gpt", f"--out={tmp_path / 'run'}"]
    assert "context is 128" in capture_error(
        [*command, f"--model.pretrained={tmp_path / 'model'}", "--model.context=129"]
    )
    model.save_pretrained(tmp_path / "no-tokenizer")
    assert "tokenizer" in capture_error(["generate", tmp_path / "no-tokenizer"])
    model.config.num_hidden_layers = 2
    model.config.save_pretrained(tmp_path / "model")
    assert "lacks 9 tensor(s)" in capture_error(["generate", tmp_path / "model"])
    hf.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path / "bert")
    assert "'bert' model" in capture_error([*command, f"--model.pretrained={tmp_path / 'bert'}"])


def test_converted_model_trains_only_its_functions_on_conversations(tmp_path, capsys):
    save_stock_model(tmp_path / "stock")
    data, run = tmp_path / "chats.jsonl", tmp_path / "run"
    write_chats(data)
    main(["convert", str(tmp_path / "stock"), f"--out={tmp_path / 'converted'}"])
    base_loss = evaluate(capsys, tmp_path / "stock", data)["loss"]
    assert evaluate(capsys, tmp_path / "converted", data)["loss"] == pytest.approx(base_loss, rel=1e-5)
    flags = f"--model.pretrained={tmp_path / 'converted'}", "--train.only_functions=true", "--train.recompute=true"
    main(["train", "gpt", *flags, f"--data.path={data}", "--train.steps=1", f"--out={run}"])
    main(["train", "gpt", f"--resume={run}", "--train.steps=2"])
    assert evaluate(capsys, run, data)["loss"] < base_loss
    assert capture_output(capsys, "generate", run, "--chat", "--prompt=The cat", "--max_new_tokens=2")
