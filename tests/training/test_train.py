"""The arguments of `zoo.train` and `zoo.distill`, and the `zoo train` command."""

import json
import random
from dataclasses import fields
from pathlib import Path

import pytest
import safetensors.torch
import torch

import zoo
from support import ARITHMETIC_CORPUS, TINY, build_tiny_model, raises_zoo_error, run_cli
from zoo.config.training_options import FOREIGN_OPTION_NAMES
from zoo.training.tensor_stream import TensorStream


def test_encoder_decoder_learns_to_reverse_words():
    rng = random.Random(0)
    words = dict.fromkeys("".join(rng.choices("abcdefgh", k=rng.randint(3, 6))) for _ in range(3000))
    rows = [{"source": word, "target": word[::-1]} for word in words]
    model = zoo.build("transformer-2017", tokenizer="chars", emb_dim=64, n_heads=4, n_layers=2, drop_rate=0.0)
    zoo.train(model, rows[50:], steps=400, batch_size=32, lr=2e-3)
    assert zoo.evaluate(model, rows[:50], "exact_match")["accuracy"] >= 0.9


def test_command_writes_a_model_a_record_metrics_a_plot_and_tensorboard_events():
    Path("sums.txt").write_text(ARITHMETIC_CORPUS)
    args = ["train", "gpt-tiny", "--set", "n_layers=1", "--data", "sums.txt", "--out", "run", "--steps", 3]
    flags = ["--betas", "0.8,0.9", "--lr-multipliers", "decoder.0.*=2", "--logger", "tensorboard", "--json"]
    summary = json.loads(run_cli(*args, *flags).stdout)

    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert summary["val_loss"] == min(line["val_loss"] for line in lines if "val_loss" in line)
    assert lines[-1]["sample"]
    options = json.loads(Path("run/run.json").read_text())["options"]
    assert (options["betas"], options["lr_multipliers"]) == ([0.8, 0.9], {"decoder.0.*": 2})
    assert "<svg" in Path("run/loss.svg").read_text()
    assert list(Path("run/tensorboard").iterdir())
    assert run_cli("generate", "run", "a").exit_code == 0
    assert "holds another run" in run_cli(*args).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 3}, 'Did you mean "steps"'),
        ({"learning_rate": 0.1}, 'equivalent option is "lr"'),
        ({"lr": -1}, "lr: must be greater than 0"),
        ({"steps": 1, "epochs": 1}, "steps or epochs, not both"),
        ({"optimizer": "adam"}, 'Did you mean "adamw"'),
        ({"block_size": 65}, "block_size.* 64"),
        ({"freeze": ["nothing"]}, 'freeze: "nothing" matches no'),
        ({"freeze": ["*"]}, "nothing is left"),
        ({"lr_multipliers": {"encoder": 2.0}}, 'lr_multipliers: "encoder" matches no'),
        ({"lora_alpha": 2.0}, "requires lora=True"),
        ({"trainer": "distill"}, '"teacher"'),
        ({"registry": "other.toml"}, "registry: it applies only to a model given by name"),
    ],
)
def test_invalid_option_fails_before_anything_is_written(options, message):
    with raises_zoo_error(message):
        zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", **options)
    assert not Path("run").exists()


def test_distill_and_the_command_name_the_equivalent_of_a_transformers_option():
    with raises_zoo_error('equivalent option is "clip"'):
        zoo.distill("student", "teacher", max_grad_norm=1.0)
    assert "equivalent flag is --warmup" in run_cli("train", "gpt-tiny", "--warmup_steps", 3).stderr


def test_typed_keywords_and_foreign_names_agree_with_the_options():
    names = [field.name for field in fields(zoo.TrainingOptions)]
    assert list(zoo.TrainingKeywords.__annotations__) == names
    assert set(FOREIGN_OPTION_NAMES.values()) <= {*names, "out", "val_data", "resume"}


def test_names_are_looked_up_in_the_registry_argument():
    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in TINY.items())
    Path("other.toml").write_text(f"[variants.custom]\n{settings}")
    registry = zoo.Registry(["other.toml"])
    options = {"steps": 1, "batch_size": 2, "registry": registry}
    assert zoo.train("custom", ARITHMETIC_CORPUS, **options).model.registry is registry
    assert zoo.distill("custom", "custom", ARITHMETIC_CORPUS, **options).model.registry is registry


def test_streamed_file_equals_what_safetensors_reads():
    tensors = {
        "mask": torch.tensor([True, False, True]),
        "transposed": torch.randn(3, 5).T,
        "half": torch.randn(7).bfloat16(),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
    }
    TensorStream(tensors, tensors.get).write_file(Path("tensors.safetensors"))
    torch.testing.assert_close(safetensors.torch.load_file("tensors.safetensors"), tensors, atol=0, rtol=0)
