"""GGUF export, checked by running the file in llama.cpp."""

import gguf
import pytest
import torch

import zoo
from support import SEQ2SEQ, assert_close, build_tiny_model, compute_logits, raises_zoo_error
from support.gguf import CASES, LLAMA_PARTS, SAMPLE_TEXT, load_case, start_llama_server

NON_ASCII_BIAS = dict.fromkeys([0, *range(128, 256)], -1000.0)  # The server reports only valid text.
YARN = {"method": "yarn", "factor": 4.0, "trained_length": 16}


def request_logprobs(send_request, token_ids):
    reply = send_request(
        "completion", prompt=token_ids, n_predict=1, n_probs=256, temperature=0, logit_bias=[[ord("a"), 100]]
    )
    logprobs = {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
    return torch.tensor([logprobs[token_id] for token_id in range(256)])


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_same_logits_and_greedy_tokens(case):
    model = load_case(case)
    path = zoo.export(model, "model.gguf", "gguf")
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == CASES[case][2]
    token_ids = model.tokenizer.encode(SAMPLE_TEXT)
    with start_llama_server(path) as send_request:
        logprobs = request_logprobs(send_request, token_ids)
        options = {"cache_prompt": False, "n_predict": 12, "temperature": 0, "logit_bias": list(NON_ASCII_BIAS.items())}
        reply = send_request("completion", prompt=token_ids, return_tokens=True, **options)
    uses_gelu = case.startswith(("gpt", "gemma"))  # llama.cpp looks it up in a float16 table.
    assert_close(logprobs, compute_logits(model, token_ids)[0, -1].log_softmax(-1), 0.02 if uses_gelu else 2e-3)
    assert reply["tokens"] == model.generate(token_ids, max_new_tokens=12, logit_bias=NON_ASCII_BIAS).token_ids


@pytest.mark.parametrize(
    ("overrides", "precision", "type_names", "atol"),
    [
        ({"head": "linear", "qkv_bias": False}, "float32", "F32", 0.02),
        ({"block": "parallel", "position": {"type": "rotary", "fraction": 0.5, "base": 50.0}}, "float32", "F32", 0.02),
        (LLAMA_PARTS, "float16", "F16", 0.03),
        (LLAMA_PARTS, "bfloat16", "BF16", 0.1),
        (LLAMA_PARTS, "q8_0", "Q8_0", 0.3),
        (LLAMA_PARTS, "q4_0", "Q4_0 Q8_0", 1.5),
    ],
)
def test_assembled_model_runs_in_llama_cpp_at_every_precision(overrides, precision, type_names, atol):
    model = build_tiny_model(**overrides)
    path = zoo.export(model, "model.gguf", "gguf", precision=precision)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"F32", *type_names.split()}
    token_ids = model.tokenizer.encode(SAMPLE_TEXT)
    with start_llama_server(path) as send_request:
        assert send_request("tokenize", content=SAMPLE_TEXT)["tokens"] == token_ids
        logprobs = request_logprobs(send_request, token_ids)
    assert_close(logprobs, compute_logits(model, token_ids)[0, -1].log_softmax(-1), atol)


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"activation": "relu"}, 'the activation "relu"'),
        ({"attention.scale": 1.0}, "scale = 1.0"),
        ({"block": "post_ln"}, 'the block "post_ln"'),
        (SEQ2SEQ, "encoder and decoder"),
        (LLAMA_PARTS | {"attention.qk_norm": True, "qkv_bias": True, "attention.out_bias": True}, "bias"),
        (LLAMA_PARTS | {"layers.0.attention.window": 4}, "window"),
        (LLAMA_PARTS | {"position.scaling": YARN | {"fast_turns": 8.0}}, "scaling"),
    ],
)
def test_variant_that_llama_cpp_would_compute_differently_is_rejected(overrides, difference, tmp_path):
    with raises_zoo_error(difference):
        zoo.export(build_tiny_model(**overrides), "model.gguf", "gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gpt2", "smollm2-135m-instruct", "pythia-70m"])
def test_llama_cpp_gives_the_same_ids_and_greedy_tokens_on_real_weights(name, pretrained):
    model = pretrained(name)
    path = zoo.export(model, "model.gguf", "gguf")
    with start_llama_server(path) as send_request:
        assert send_request("tokenize", content=SAMPLE_TEXT)["tokens"] == model.tokenizer.encode(SAMPLE_TEXT)
        assert model.tokenizer.chat_template in (None, send_request("props")["chat_template"])
        reply = send_request("completion", prompt="Once upon a time", n_predict=20, temperature=0, return_tokens=True)
    assert reply["tokens"] == model.generate("Once upon a time", max_new_tokens=20).token_ids
    imported_model = zoo.load(path)
    assert imported_model.tokenizer.encode(SAMPLE_TEXT) == model.tokenizer.encode(SAMPLE_TEXT)
    assert imported_model.generate("Once upon a time", max_new_tokens=20).token_ids == reply["tokens"]
