import pytest

import zoo
from support import assert_same_weights, build_tiny_model, raises_zoo_error, run_cli


def test_command_rejects_the_input_directory_as_output():
    build_tiny_model().save("saved")
    result = run_cli("export", "saved", "--format", "hf", "--out", "saved", "--overwrite")
    assert "is also the input" in result.stderr
    assert_same_weights(zoo.load("saved"), build_tiny_model())


@pytest.mark.parametrize("output", ["saved", "saved/.", "saved/model.safetensors", "saved/zoo.toml"])
def test_loaded_model_is_not_exported_over_its_files(output):
    build_tiny_model().save("saved")
    with raises_zoo_error("is also the input"):
        zoo.export(zoo.load("saved"), output, "gguf", overwrite=True)


def test_new_file_may_be_exported_into_the_input_directory():
    build_tiny_model().save("saved")
    assert zoo.export("saved", "saved/model.gguf", "gguf").is_file()
    assert_same_weights(zoo.load("saved"), build_tiny_model())
