import json

import datasets
import numpy as np
import pandas as pd
import pytest

from kanzoo.data.text.conversation_corpus import split_conversations, tokenize_conversations
from kanzoo.data.text.conversations import ConversationEncoder
from kanzoo.data.text.files import ConversationRecord
from kanzoo.data.text.sources import find_splits
from kanzoo.data.text.tokenizers import create_byte_tokenizer
from kanzoo.errors import KanzooError

MESSAGES = [
    {"role": role, "content": content}
    for role, content in [("system", "S"), ("user", "Q1"), ("assistant", "é"), ("user", "Q2"), ("assistant", "A2")]
]
PAIRS = [{"prompt": f"{index}+1=", "completion": f"{index + 1}."} for index in range(20)]


def encode_answers(*values, chat_template=None):
    """Return the target ids of each example of one record."""
    encoder = ConversationEncoder(create_byte_tokenizer())
    encoder.chat_template = chat_template or encoder.chat_template
    examples = encoder.encode_record(ConversationRecord("line 1", values))
    return [example.ids[example.is_target].tolist() for example in examples]


def write_split(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return find_splits(str(path))["all"]


def test_encoder_targets_each_answer_and_its_end_token():
    assert encode_answers(MESSAGES) == [[*"é".encode(), 256, *b"A2", 256]]
    assert encode_answers(MESSAGES[:4], MESSAGES[4:]) == [[*b"A2", 256]]
    assert encode_answers("1+1=", "2") == encode_answers("", "2") == [[*b"2", 256]]


def test_encoder_splits_turns_when_the_template_rewrites_earlier_ones():
    template = "{% for m in messages %}[{{ m.content if loop.last or m.role != 'assistant' }}]{% endfor %}"
    assert encode_answers(MESSAGES, chat_template=template) == [list("[é]".encode()), list(b"[A2]")]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([MESSAGES[:2]], "no message with role 'assistant'"),
        ([[{"from": "human", "value": "Hi"}]], "'role' and 'content'"),
        (["prompt", None], "str and NoneType"),
        (["prompt", "\ud800"], "surrogate"),
    ],
)
def test_encoder_rejects_invalid_records(values, message):
    with pytest.raises(KanzooError, match=f"line 1: .*{message}"):
        encode_answers(*values)


def test_conversations_are_read_from_every_format(tmp_path, monkeypatch):
    pd.DataFrame(PAIRS).to_csv(tmp_path / "pairs.csv")
    pd.DataFrame({"messages": [MESSAGES]}).to_parquet(tmp_path / "chats.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"all": datasets.Dataset.from_list(PAIRS)})
    pairs = [list(pair.values()) for pair in PAIRS]
    sources = {tmp_path / "pairs.csv": pairs, tmp_path / "chats.parquet": [[MESSAGES]], "owner/pairs": pairs}
    for source, expected in sources.items():
        split = find_splits(str(source), revision="c" * 40)["all"]
        assert split.has_conversations() and [list(record.values) for record in split.read_conversations()] == expected
    assert not write_split(tmp_path / "text.jsonl", [{"text": "Hi", "messages": MESSAGES}]).has_conversations()


def test_split_conversations_keeps_duplicates_together(tmp_path):
    splits = split_conversations(write_split(tmp_path / "pairs.jsonl", PAIRS * 2), 0.1)
    training, validation = ([record.values[0] for record in split.read_conversations()] for split in splits)
    assert (len(training), len(validation)) == (36, 4) and not set(training) & set(validation)


def test_truncation_is_reported(tmp_path, caplog):
    split, tokenizer = write_split(tmp_path / "pairs.jsonl", PAIRS), create_byte_tokenizer()
    examples = tokenize_conversations(split, tokenizer, 4, "train")
    assert examples.read_batch(np.array([3]), 6).ids.tolist() == [[*b"3+1=4", 0]]
    assert len(examples) == 10 and "leaves 10 without an answer. The longest needs a context of 8" in caplog.text
    with pytest.raises(KanzooError, match="No answer"):
        tokenize_conversations(split, tokenizer, 3, "train")
