"""lm-evaluation-harness gets the same results through its own `hf` model type, ours, and our server."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import build_tiny_model, oracle, raises_zoo_error
from support.datasets import write_json_lines
from support.sentencepiece_vocabulary import LLAMA_VOCAB_SIZE, write_llama_tokenizer
from support.server import run_server
from zoo.evaluation.harness import ZooLM

ROWS = [
    {"question": "The capital of France is", "choices": ["Paris", "a kind of cheese"], "answer": 0},
    {"question": "One, two, three,", "choices": ["ten", "four"], "answer": 1},
    {"question": "Cats like to drink", "choices": ["petrol", "naïve milk"], "answer": 0},
]
TASKS = [
    {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    {"task": "roll", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    {
        "task": "write",
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
    },
]


def build_requests(*argument_tuples):
    return [SimpleNamespace(args=arguments) for arguments in argument_tuples]


def generate_text(language_model, prompt, **settings):
    return language_model.generate_until(build_requests((prompt, settings)))[0]


def run_harness(model_type, model_arguments):
    """Return the generated texts, and all log-likelihoods."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    shared_keys = {"dataset_path": str(Path("rows").absolute()), "test_split": "test", "doc_to_text": "question"}
    results = lm_eval.simple_evaluate(
        model_type,
        model_arguments,
        tasks=[shared_keys | task for task in TASKS],
        task_manager=TaskManager(include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
    )
    responses = {name: [sample["filtered_resps"] for sample in samples] for name, samples in results["samples"].items()}
    logprobs = [logprob for choices in responses["choose"] for logprob, _ in choices]
    return responses["write"], logprobs + [logprob for (logprob,) in responses["roll"]]


def test_model_type_and_server_match_hflm(gpt2, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("rows").mkdir()
    write_json_lines("rows/test.jsonl", ROWS)
    expected_texts, expected_logprobs = run_harness("hf", {"pretrained": "openai-community/gpt2"})
    with run_server(gpt2) as client:
        server_arguments = {"model": "gpt2", "base_url": f"{client.url}/v1/completions"}
        server_arguments |= {"tokenizer": "openai-community/gpt2", "tokenizer_backend": "huggingface"}
        served_results = run_harness("local-completions", server_arguments)
    for texts, logprobs in (run_harness("zoo", {"pretrained": "gpt2", "trust_remote_code": True}), served_results):
        assert texts == expected_texts
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)


def test_encoder_decoder_matches_hflm(pretrained):
    from lm_eval.models.huggingface import HFLM

    actual_model = ZooLM(pretrained("t5-small"))
    reference_model, tokenizer = oracle.open_pretrained("google-t5/t5-small")
    expected_model = HFLM(reference_model, tokenizer=tokenizer)
    requests = build_requests(*(("Is the sky green?", answer) for answer in (" yes", " no", " banana")), ("", "Hello"))
    actual, expected = (
        [logprob for logprob, _ in model.loglikelihood(requests)] for model in (actual_model, expected_model)
    )
    assert actual == pytest.approx(expected, abs=1e-3)
    settings = {"until": ["."], "max_new_tokens": 30, "num_beams": 2, "repetition_penalty": 3.0}
    prompt = "translate English to German: The dog sees the other dog."
    assert generate_text(actual_model, prompt, **settings) == generate_text(expected_model, prompt, **settings)


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"repetition_penalty": 5.0}, {"repetition_penalty": 5.0}), ({"num_beams": 4}, {"beams": 4})],
)
def test_generation_settings_are_applied(settings, options):
    model = build_tiny_model(tokenizer="ids")
    text = generate_text(ZooLM(model), "1 2 3", max_new_tokens=12, **settings)
    assert text == model.generate("1 2 3", max_new_tokens=12, **options).text
    assert text != model.generate("1 2 3", max_new_tokens=12).text


def test_unknown_generation_setting_is_rejected():
    with raises_zoo_error("penalty_alpha"):
        generate_text(ZooLM(build_tiny_model()), "a", penalty_alpha=0.5)


def test_sampling_follows_the_seed_and_differs_between_requests():
    model = build_tiny_model(tokenizer="ids")

    def sample_twice(seed):
        torch.manual_seed(seed)
        request = ("1 2", {"do_sample": True, "max_gen_toks": 8})
        return ZooLM(model).generate_until(build_requests(request, request))

    first_text, second_text = sample_twice(1)
    assert first_text != second_text and [first_text, second_text] == sample_twice(1) != sample_twice(2)


def test_max_gen_toks_above_the_context_keeps_the_prompt():
    model = build_tiny_model(tokenizer="ids")
    prompt = "5 6 7 8 9"
    assert generate_text(ZooLM(model), prompt, max_gen_toks=1000) == model.generate(prompt, max_new_tokens=59).text


def test_chat_template_is_applied_with_one_bos_token():
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '>' if add_generation_prompt }}"
    tokenizer_table = write_llama_tokenizer("llama", chat_template=template)
    language_model = ZooLM(build_tiny_model(vocab_size=LLAMA_VOCAB_SIZE, tokenizer=tokenizer_table))
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Answer:"}]
    assert language_model.apply_chat_template(messages[:1]) == "<s>[Hi]>"
    assert language_model.apply_chat_template(messages, add_generation_prompt=False) == "<s>[Hi][Answer:"
    assert language_model.chat_template(True) == template and language_model.tokenizer_name
    assert [language_model.tok_encode(text).count(1) for text in ("<s>[Hi]>", "Hi")] == [1, 1]
