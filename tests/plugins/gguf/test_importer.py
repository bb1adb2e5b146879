"""GGUF import, checked on files that llama.cpp's own programs wrote."""

import random
from pathlib import Path

import gguf
import numpy
import pytest
import torch

import zoo
from support import (
    ARITHMETIC_CORPUS,
    assert_close,
    assert_same_weights,
    build_tiny_model,
    compute_logits,
    raises_zoo_error,
    run_cli,
)
from support.gguf import CASES, LLAMA_PARTS, SAMPLE_TEXT, load_case, run_program
from zoo.checkpoint.transforms import dequantize_model

TOKEN_IDS = list(SAMPLE_TEXT.encode())


def export_llama(path="model.gguf", precision="float32", **overrides):
    return zoo.export(build_tiny_model(**LLAMA_PARTS | overrides), path, "gguf", precision=precision)


def rewrite_file(source, output, metadata=(), tensors=()):
    """Copy a GGUF file in float32 through `gguf.dequantize`. A value of None in `metadata` deletes its key."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= dict(metadata)
    writer = gguf.GGUFWriter(output, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    arrays = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, array in (arrays | dict(tensors)).items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def list_packed_bits(model):
    return [getattr(layer.weight, "bits", None) for layer in model.linear_layers().values()]


def assert_matches_dequantized_file(model, path):
    reference = zoo.load(rewrite_file(path, "dequantized.gguf"))
    expected_logits = compute_logits(reference, TOKEN_IDS)
    relative_error = (compute_logits(model, TOKEN_IDS) - expected_logits).norm() / expected_logits.norm()
    assert relative_error < 0.1  # Quantized layers may round their inputs.
    dequantize_model(model)
    assert_same_weights(model, reference)
    assert_close(compute_logits(model, TOKEN_IDS), expected_logits)


@pytest.mark.parametrize("case", CASES)
def test_every_architecture_imports_as_exported_and_as_quantized_by_llama_cpp(case):
    model = load_case(case)
    imported_model = zoo.load(zoo.export(model, "model.gguf", "gguf"))
    assert imported_model.load_report.list_warnings() == []
    assert_close(compute_logits(imported_model, TOKEN_IDS), compute_logits(model, TOKEN_IDS))

    run_program("llama-quantize", "model.gguf", "quantized.gguf", "Q4_0", 1)
    quantized_model = zoo.load("quantized.gguf")
    assert set(list_packed_bits(quantized_model)) == {4}
    assert_matches_dequantized_file(quantized_model, "quantized.gguf")


@pytest.mark.parametrize(
    ("options", "type_name", "expected_bits"),
    [
        ([], "Q8_0", {8}),
        ([], "Q4_K_M", {None}),
        ([], "Q5_1", {None}),
        ([], "BF16", {None}),
        (["--tensor-type", "attn_v=q8_0"], "Q4_0", {4, 8}),
        (["--tensor-type", "attn_v=q6_k"], "Q4_0", {4, None}),
    ],
)
def test_other_types_are_never_rounded_again(options, type_name, expected_bits):
    export_llama(emb_dim=256, n_layers=1, **{"feedforward.hidden_dim": 256})
    run_program("llama-quantize", *options, "model.gguf", "quantized.gguf", type_name, 1)
    model = zoo.load("quantized.gguf")
    assert set(list_packed_bits(model)) == expected_bits
    assert_matches_dequantized_file(model, "quantized.gguf")


@pytest.mark.parametrize("precision", ["q4_0", "q8_0"])
def test_quantized_import_survives_saving_and_another_export(precision):
    model = zoo.load(export_llama(precision=precision, chat_template="{{ messages[0].content }}"))
    model.save("saved")
    zoo.export(model, "second.gguf", "gguf", precision=precision)
    for location in ("saved", "second.gguf"):
        copy = zoo.load(location)
        assert torch.equal(compute_logits(copy, TOKEN_IDS), compute_logits(model, TOKEN_IDS))
        assert copy.chat("hi", max_new_tokens=3).token_ids == model.generate("hi", max_new_tokens=3).token_ids


@pytest.mark.parametrize("options", [{}, {"lora": True}])
def test_imported_model_trains_and_loads_again(options):
    result = zoo.train(export_llama(precision="q8_0"), [ARITHMETIC_CORPUS], "run", steps=2, batch_size=2, **options)
    assert_close(compute_logits(zoo.load("run"), TOKEN_IDS), compute_logits(result.model, TOKEN_IDS))


def test_commands_take_a_gguf_file_and_a_swapped_part():
    export_llama("Model.GGUF", precision="float16")
    assert "rmsnorm" in run_cli("show", "Model.GGUF").stdout
    assert run_cli("generate", "Model.GGUF", "a", "--max-new-tokens", 2, "--set", "activation=relu").exit_code == 0
    assert run_cli("quantize", "Model.GGUF", "--method", "int8", "--out", "quantized").exit_code == 0


def test_split_file_opens_from_its_first_shard():
    export_llama()
    run_program("llama-gguf-split", "--split-max-tensors", 12, "model.gguf", "shard")
    assert_same_weights("shard-00001-of-00002.gguf", "model.gguf")
    with raises_zoo_error("one of 2 shards"):
        zoo.load("shard-00002-of-00002.gguf")


def test_file_in_a_hub_repository_loads(hub):
    content = export_llama().read_bytes()
    commit = hub.publish_files("me/several", {"a.gguf": b"other", "b.gguf": content, "sub/c.gguf": content})
    hub.publish_files("me/single", {"config.json": b'{"model_type": "llama"}', "model.gguf": content})
    with hub.redirect_client():
        for location in ("me/single", "me/several/b.gguf", f"me/several/sub/c.gguf@{commit}"):
            model = zoo.load(location)
            assert_same_weights(model, "model.gguf")
            assert model.tokenizer.encode("a") == [97]
        with raises_zoo_error("has several models: a.gguf, b.gguf. Name one, as in me/several/a.gguf"):
            zoo.load("me/several")
    assert not any(path.endswith("a.gguf") for path in hub.request_paths)


def test_standard_llama3_scaling_is_recovered_from_its_frequency_factors():
    scaling = {"method": "llama3", "factor": 8.0, "trained_length": 8192, "slow_turns": 1.0, "fast_turns": 4.0}
    export_llama(position={"type": "rotary", "base": 5e5, "scaling": scaling})
    added_keys = [key for key in gguf.GGUFReader("model.gguf").fields if ".llama3." in key]
    model = zoo.load(rewrite_file("model.gguf", "standard.gguf", dict.fromkeys(added_keys)))
    assert model.variant["position"] == zoo.outline("model.gguf").variant["position"]


def test_arbitrary_frequency_factors_are_applied_and_exported():
    export_llama()
    factors = {"rope_freqs.weight": numpy.full(4, 2, numpy.float32)}
    model = zoo.load(rewrite_file("model.gguf", "scaled.gguf", tensors=factors))
    reference = zoo.load("model.gguf", **{"position.scaling": {"method": "linear", "factor": 2.0}})
    assert_close(compute_logits(model, TOKEN_IDS), compute_logits(reference, TOKEN_IDS))
    copy = zoo.load(zoo.export(model, "copy.gguf", "gguf"))
    assert_close(compute_logits(copy, TOKEN_IDS), compute_logits(reference, TOKEN_IDS))


def test_sampling_defaults_survive_export_and_import():
    defaults = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
    assert zoo.outline(export_llama(generation=defaults)).variant.generation == defaults


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, '"rwkv7" is not supported. Supported: gemma'),
        ({"llama.expert_count": 8}, "llama.expert_count is 8"),
        ({"llama.attention.causal": False}, "llama.attention.causal is False"),
        ({"llama.embedding_length": None}, "lacks llama.embedding_length"),
        ({"llama.block_count": 1}, "holds blk.1"),
        ({"llama.block_count": 10**9}, "block_count is 1000000000"),
        ({"llama.block_count": "two"}, "missing or invalid"),
        ({"llama.feed_forward_length": 8}, "does not give the shape"),
    ],
)
def test_unsupported_metadata_names_the_cause(metadata, message):
    with raises_zoo_error(message):
        zoo.load(rewrite_file(export_llama(), "edited.gguf", metadata))


def test_unknown_metadata_is_listed_in_the_load_report():
    metadata = {"llama.novel_setting": 1, "general.sampling.mirostat": 2, "tokenizer.ggml.pre": "novel"}
    model = zoo.load(rewrite_file(export_llama(), "edited.gguf", metadata))
    for name in ("llama.novel_setting", "general.sampling.mirostat", 'pre-tokenizer "novel"'):
        assert name in str(model.load_report)
    assert not model.tokenizer.reads_text


def test_file_truncated_anywhere_raises_zoo_error():
    content = export_llama().read_bytes()
    rng = random.Random(0)
    for length in [0, 3, 4, 30, *rng.sample(range(8000), 20), len(content) - 40]:
        Path("truncated.gguf").write_bytes(content[:length])
        with raises_zoo_error("not a GGUF file|truncated"):
            zoo.load("truncated.gguf")
