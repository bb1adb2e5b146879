import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import zoo
from support import build_tiny_model, compute_logits, get_shared_path, oracle, raises_zoo_error, run_cli
from support.chat_templates import build_chat, read_template
from support.datasets import CHATML_TEMPLATE, prepare_run, write_json_lines
from zoo.plugin_api import compute_total_loss, encode_context_continuation


def test_perplexity_matches_transformers_over_disjoint_windows(gpt2):
    text = get_shared_path("wikitext2-test.txt").read_text()[:1500]
    reference_model, tokenizer = oracle.open_pretrained("openai-community/gpt2")
    windows = torch.tensor(tokenizer(text).input_ids)[None].split(256, dim=1)
    with torch.no_grad():
        total_loss = sum(reference_model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in windows)
    token_count = sum(ids.shape[1] - 1 for ids in windows)
    metrics = zoo.evaluate(gpt2, text, window=256)
    assert len(windows) == 2 and metrics["tokens"] == token_count
    assert metrics["perplexity"] == pytest.approx(math.exp(total_loss / token_count), rel=1e-4)


def test_default_window_is_the_context_length():
    metrics = zoo.evaluate(build_tiny_model(), "a b " * 32)
    assert (metrics["tokens"], metrics["method"]) == (126, "windows of 64 tokens, stride 64")


@pytest.mark.parametrize("seed", range(12))
def test_every_token_counts_once_at_any_window_and_stride(seed):
    rng = random.Random(seed)
    model = build_tiny_model(position="alibi", context_length=8)
    window = rng.randint(2, 20)
    token_ids = rng.choices(range(97, 123), k=rng.randint(2, 60))
    stride = rng.randint(1, window)
    losses = []
    for index in range(1, len(token_ids)):
        start = max(0, math.ceil((index + 1 - window) / stride)) * stride  # of the first window that reaches it
        if start < index:
            logits = compute_logits(model, token_ids[start:index])[0, -1]
            losses.append(F.cross_entropy(logits, torch.tensor(token_ids[index])).item())
    metrics = zoo.evaluate(model, [{"text": bytes(token_ids).decode()}], window=window, stride=stride)
    assert metrics["tokens"] == len(losses)
    assert metrics["bits_per_byte"] == pytest.approx(sum(losses) / len(losses) / math.log(2), rel=1e-4)


def test_window_beyond_learned_positions_is_rejected():
    with raises_zoo_error("64"):
        zoo.evaluate(build_tiny_model(), "a b " * 99, window=100)


@pytest.mark.parametrize("name", ["ibm-granite-granite-4.0", "Qwen-Qwen3-0.6B"])
def test_perplexity_of_chats_is_the_validation_loss_of_training(name):
    model = build_tiny_model(chat_template=read_template(name), context_length=1024, n_layers=1)
    rows = [{"messages": build_chat()}, {"prompt": "Why?", "completion": "Because."}]
    batches = prepare_run(model, rows, rows).validation_dataset.iterate_batches(10**6, 4)
    total_loss, token_count = compute_total_loss(model, batches)
    metrics = zoo.evaluate(model, rows)
    assert metrics["tokens"] == token_count
    assert metrics["loss"] == pytest.approx(total_loss / token_count, abs=1e-4)


def test_perplexity_does_not_silently_skip_long_rows():
    with raises_zoo_error("1 of 1 rows are longer than window=64"):
        zoo.evaluate(build_tiny_model(), [{"prompt": "a" * 99, "completion": "b"}])


def test_last_word_accuracy(gpt2):
    texts = ["the United States of America", "the United States of Narnia", "Thank you very much"]
    assert zoo.evaluate(gpt2, texts, "last_word")["accuracy"] == pytest.approx(2 / 3)


def test_multiple_choice_takes_an_index_or_a_choice(gpt2):
    question = {"prompt": "The capital of France is ", "choices": ["a banana", "Paris"]}
    rows = [question | {"answer": answer} for answer in (1, "Paris", "1", 0)]
    assert zoo.evaluate(gpt2, rows, "multiple_choice")["accuracy"] == 0.75


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_answer_that_could_be_an_index_or_a_choice_needs_answer_type(gpt2, name):
    Path("a.csv").write_text('prompt,choices,answer\n"5 4 3","[""1"",""2"",""3""]",1')
    write_json_lines("a.jsonl", [{"prompt": "5 4 3", "choices": ["1", "2", "3"], "answer": 1}])
    with raises_zoo_error("the answer 1 is ambiguous.*answer_type"):
        zoo.evaluate(gpt2, name, "multiple_choice")
    assert zoo.evaluate(gpt2, name, "multiple_choice", answer_type="index")["accuracy"] == 1
    assert zoo.evaluate(gpt2, name, "multiple_choice", answer_type="text")["accuracy"] == 0


def test_exact_match_compares_up_to_the_last_line_of_the_completion(gpt2):
    rows = [{"prompt": "a=1\nb=2\nc=3\nd=", "completion": answer} for answer in (4, "44")]
    assert zoo.evaluate(gpt2, rows, "exact_match")["accuracy"] == 0.5


@pytest.mark.parametrize(
    "template",
    [
        CHATML_TEMPLATE,
        CHATML_TEMPLATE.replace("{{ message.content", "{{ '</t> ' if loop.index == 2 }}{{ message.content"),
    ],
    ids=["plain", "reasoning"],
)
def test_exact_match_applies_the_chat_template_as_training_does(template):
    model = build_tiny_model(chat_template=template, context_length=96)
    zoo.train(
        model, [{"prompt": str(number), "completion": "yes"} for number in range(40)], steps=80, batch_size=8, lr=0.01
    )
    rows = [
        {"prompt": "17", "completion": "yes"},
        {"conversations": [{"from": "human", "value": "17"}, {"from": "gpt", "value": "yes"}]},
        {"instruction": "17", "output": "ye"},
        {"prompt": "17", "completion": "yes!"},
    ]
    assert zoo.evaluate(model, rows, "exact_match")["accuracy"] == 0.5
    assert zoo.evaluate(model, rows[:1], "exact_match", chat_template=False)["accuracy"] == 0


def test_token_that_spans_the_boundary_belongs_to_the_continuation(gpt2):
    context_ids, continuation_ids = encode_context_continuation(gpt2.tokenizer, "It is ", "Paris")
    assert context_ids + continuation_ids == gpt2.tokenizer.encode("It is Paris")
    assert gpt2.tokenizer.decode(continuation_ids) == " Paris"


def test_missing_column_is_reported_with_its_line():
    write_json_lines("a.jsonl", [{"prompt": "a", "answer": 0}])
    with raises_zoo_error('a.jsonl, line 1: there is no column "choices"'):
        zoo.evaluate(build_tiny_model(), "a.jsonl", "multiple_choice")


def test_command_prints_one_table_for_several_models():
    for seed in (0, 1):
        build_tiny_model(seed=seed).save(f"model-{seed}")
    Path("a.txt").write_text("some words")
    assert len(run_cli("eval", "model-0", "model-1", "--data", "a.txt").stdout.splitlines()) == 3


def test_command_maps_columns_and_passes_the_encoding():
    build_tiny_model().save("model")
    Path("a.csv").write_text("Ticket;Reply\nHelp;é\n", encoding="cp1252")
    flags = ["--column", "prompt=Ticket", "--column", "completion=Reply", "--encoding", "cp1252", "--no-chat-template"]
    assert json.loads(run_cli("eval", "model", "--data", "a.csv", *flags, "--json").stdout)["tokens"] == 3
