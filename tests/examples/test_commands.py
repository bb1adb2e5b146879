"""The model part of each example plugin works in every command that takes a model."""

import json
from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, import_example, run_cli
from support.server import run_server

SETTING_BY_EXAMPLE = {
    "differential-attention": "attention=differential",
    "dynamic-tanh": "norm=dynamic_tanh",
    "hyper-connections": "stack=hyper_connections",
    "kerple": "position=kerple",
    "linear-attention": "attention=linear",
    "switch-experts": "feedforward=switch",
}
TRAINING_FLAGS = "--data corpus.txt --steps 2 --batch-size 2 --block-size 32"


@pytest.mark.parametrize(("example", "setting"), SETTING_BY_EXAMPLE.items())
def test_example_part_works_in_every_command(example, setting):
    plugin = import_example(example)
    plugin_flags = ["--plugin", plugin.__file__, "--disable-plugin", f"zoo-{example}"]

    def run_command(line, expected_exit_code=0):
        result = run_cli(*line.split(), *plugin_flags)
        assert result.exit_code == expected_exit_code, f"{line}\n{result.output}"
        return result.stdout

    def measure_perplexity(model_directory):
        return json.loads(run_command(f"eval {model_directory} --data corpus.txt --json"))["perplexity"]

    Path("corpus.txt").write_text(ARITHMETIC_CORPUS[:3000])
    run_command(f"train gpt-tiny --set emb_dim=64 --set n_layers=2 --set {setting} {TRAINING_FLAGS} --out trained")
    assert setting.partition("=")[2] in run_command("show trained")
    run_command("prune trained --method layers --amount 0.5 --data corpus.txt --out pruned")
    run_command(f"distill pruned --teacher trained {TRAINING_FLAGS} --out distilled")
    run_command("quantize distilled --method int8 --data corpus.txt --out quantized")
    assert measure_perplexity("quantized") == pytest.approx(measure_perplexity("distilled"), rel=0.02)
    run_command("bench quantized")
    run_command("inspect quantized abc --out page.html")
    study_flags = "--vary head=tied,linear --seeds 1 --jobs 1 --out study"
    run_command(f"ablate gpt-tiny --set n_layers=1 --set {setting} {TRAINING_FLAGS} {study_flags}")

    run_command("export distilled --format hf --out exported", expected_exit_code=1)  # No family has this part.
    assert not Path("exported").exists()

    generated = json.loads(run_command("generate quantized abc --max-new-tokens 8 --json"))
    with run_server({"quantized": zoo.load("quantized", plugins=[plugin])}) as client:
        response = client.completions.create(model="quantized", prompt="abc", max_tokens=8, temperature=0)
    assert response.choices[0].text == generated["completions"][0]["text"]
