"""Checks of model families and exporters."""

import tempfile
from pathlib import Path

import torch

from zoo.checkpoint.tensors import write_tensors
from zoo.config.training_options import TrainingKeywords
from zoo.filesystem import write_json
from zoo.pretrained.loading import build, load
from zoo.testing.assertions import assert_true
from zoo.testing.part_under_test import PartUnderTest
from zoo.training.train import train


def reads_back_what_it_writes(part: PartUnderTest) -> None:
    """The family's example model keeps its tensors and options through a checkpoint in the family's format."""
    family = part.create_instance({})
    assert_true(family.example, "It needs `example`, the config of a tiny model.")
    model = build(registry=part.registry, **family.read_config(dict(family.example), None))
    for tensor in model.tensors().values():
        tensor.detach().normal_()
    with tempfile.TemporaryDirectory() as directory:
        write_json(Path(directory, "config.json"), {"model_type": part.part} | family.write_config(model))
        write_tensors(Path(directory), family.build_state_dict(model.tensors(), model))
        loaded_model = load(directory, registry=part.registry)

    loaded_tensors = loaded_model.tensors()
    for address, tensor in model.tensors().items():
        assert_true(torch.equal(loaded_tensors[address], tensor), f"{address} changes between writing and reading.")
    loaded_parts = loaded_model.get_parts()
    for address, module in model.get_parts().items():
        assert_true(
            loaded_parts[address].options == module.options,
            f"The options of {address} are {module.options} before writing the config, "
            f"and {loaded_parts[address].options} after reading it.",
        )


def writes_and_leaves_the_model_unchanged(part: PartUnderTest) -> None:
    """The exporter writes at `path` and nowhere else, and does not modify the model's tensors."""
    model = part.build_host_model()
    exporter = part.create_instance({})
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as base_directory:
        if exporter.exports_adapters:
            model.save(base_directory)
            options: TrainingKeywords = {"lora": True, "lora_rank": 2, "steps": 1, "lr": 0.01}
            model = train(base_directory, ["abc" * 100], registry=model.registry, **options).model
        original_tensors = {address: tensor.clone() for address, tensor in model.tensors().items()}
        exporter.write(model, Path(directory, "out"))
        written_names = [path.name for path in Path(directory).iterdir()]
    assert_true(written_names == ["out"], f'It wrote {written_names} for path="out". It must write only at `path`.')
    for address, tensor in model.tensors().items():
        assert_true(torch.equal(original_tensors[address], tensor), f"It changed the model's {address}. Use a copy.")
