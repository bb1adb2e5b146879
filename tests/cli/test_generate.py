import json
from pathlib import Path

import pytest

import zoo
from support import build_tiny_model, import_example, require_hub, run_cli, run_python


@pytest.fixture
def model():
    build_tiny_model().save("saved")
    return zoo.load("saved")


def run_generate(*arguments, input=None):
    return json.loads(run_cli("generate", "saved", "--json", *arguments, input=input).stdout)["completions"]


def test_readme_command_prints_the_greedy_text_of_gpt2():
    require_hub()
    result = run_python("-m", "zoo", "generate", "gpt2", "Once upon a time", "--max-new-tokens", 50)
    assert result.stdout.startswith(", the world was a place of great beauty and great danger.")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--temperature .8 --top-k 5 --seed 1 --n 2", {"temperature": 0.8, "top_k": 5, "seed": 1, "n": 2}),
        ("--beams 3 --early-stopping --length-penalty -1", {"beams": 3, "early_stopping": True, "length_penalty": -1}),
        ("--stop 5 --stop true --first-token 53", {"stop": ["5", "true"], "first_token": 53}),
        ("--choices 1 --choices 2 --stop-tokens 0", {"choices": ["1", "2"], "stop_tokens": [0]}),
        ("--regex [1] --stop-tokens 0", {"regex": "[1]", "stop_tokens": [0]}),
        ("--json-schema schema.json --stop-tokens 0", {"json_schema": {"type": "boolean"}, "stop_tokens": [0]}),
        ('--logit-bias {"65":100} --guard personal_data', {"logit_bias": {65: 100}, "guards": ["personal_data"]}),
        ("--slide --max-new-tokens 70 --draft saved", {"slide": True, "max_new_tokens": 70}),
    ],
)
def test_flags_match_the_keywords_of_generate(model, flags, options):
    Path("schema.json").write_text('{"type": "boolean"}')
    actual = [(row["text"], row["token_ids"], row["finish_reason"]) for row in run_generate("ab", *flags.split())]
    completions = model.generate_batch(["ab"], **options)
    assert actual == [(completion.text, completion.token_ids, completion.finish_reason) for completion in completions]


def test_plugin_processor_gets_a_flag(model):
    plugin_flags = ["--plugin", import_example("top-sigma").__file__, "--disable-plugin", "zoo-top-sigma"]
    assert run_generate("ab", "--top-sigma", 0, *plugin_flags) == run_generate("ab")


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("p.txt", b"one\ntwo words\n"),
        ("p.txt", b"\xef\xbb\xbfone\r\n\r\ntwo words"),
        ("p.JSONL", b'{"prompt": "one"}\n"two words"\n'),
        ("-", b"one\ntwo words\n"),
    ],
)
def test_prompts_from_a_file_or_stdin_are_completed_in_order(model, file_name, content):
    Path(file_name).write_bytes(content)
    expected = run_generate("one") + run_generate(input="two words\n")
    assert run_generate("--prompts", file_name, input=content) == expected
