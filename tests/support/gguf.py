"""Tiny models of every GGUF architecture, and llama.cpp's programs to check them with."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import zoo
from support import skip_outside_ci
from support.families import create_checkpoint

SAMPLE_TEXT = "It's 1984, and  the naïve\n\n\tcat 🙂 said"
LLAMA_PARTS = {"norm": "rmsnorm", "position": "rotary", "feedforward": "gated", "activation": "silu", "bias": False}
LLAMA_PARTS |= {"feedforward.hidden_dim": 96}

TRAINED_LENGTH = {"original_max_position_embeddings": 32}
SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 128}
HEADS = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
GPT2_SIZES = {"vocab_size": 256, "n_embd": 64, "n_positions": 128}
SLIDING, FULL = "sliding_attention", "full_attention"


def create_rope_config(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **parameters}}


LLAMA3_ROPE = create_rope_config("llama3", factor=4.0, low_freq_factor=1.5, high_freq_factor=3.0, **TRAINED_LENGTH)
LONGROPE_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
GEMMA3_ROPE = {
    FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0},
    SLIDING: {"rope_type": "default", "rope_theta": 70.0},
}

# For each case: the model type, its config values, and the expected GGUF architecture.
CASES = {
    "gpt2": ("gpt2", GPT2_SIZES, "gpt2"),
    "gpt_neox": ("gpt_neox", SIZES | {"tie_word_embeddings": True}, "gptneox"),
    "llama3": ("llama", HEADS | LLAMA3_ROPE | {"attention_bias": True, "mlp_bias": True}, "llama"),
    "linear_rope": ("llama", HEADS | create_rope_config("linear", factor=2.0) | {"head_dim": 8}, "llama"),
    "yarn": ("qwen2", HEADS | create_rope_config("yarn", factor=4.0, attention_factor=1.3, **TRAINED_LENGTH), "qwen2"),
    "windowed_mistral": ("mistral", HEADS | {"sliding_window": 5, "tie_word_embeddings": True}, "mimo2"),
    "mistral": ("mistral", HEADS | {"sliding_window": 128}, "llama"),
    "pruned_qwen2": ("qwen2", HEADS | {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32}, "granite"),
    "qwen3": ("qwen3", HEADS | {"head_dim": 32}, "qwen3"),
    "phi3": (
        "phi3",
        HEADS
        | create_rope_config("longrope", partial_rotary_factor=0.5, **LONGROPE_FACTORS)
        | {"max_position_embeddings": 1024, "original_max_position_embeddings": 256, "sliding_window": 2048},
        "phi3",
    ),
    "smollm3": ("smollm3", HEADS | {"num_hidden_layers": 5, "no_rope_layer_interval": 4}, "smollm3"),
    "granite": (
        "granite",
        HEADS
        | {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2},
        "granite",
    ),
    "gemma": ("gemma", HEADS, "gemma"),
    "gemma2": (
        "gemma2",
        HEADS | {"sliding_window": 5, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
        "gemma2",
    ),
    "gemma3": (
        "gemma3_text",
        HEADS
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING], "sliding_window": 5}
        | {"query_pre_attn_scalar": 9, "rope_parameters": GEMMA3_ROPE},
        "gemma3",
    ),
    "lfm2": (
        "lfm2",
        HEADS | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "block_multiple_of": 32},
        "lfm2",
    ),
    "qwen3_5": (
        "qwen3_5_text",
        HEADS
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", FULL, "linear_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32}
        | {"linear_value_head_dim": 32},
        "qwen35",
    ),
}


def load_case(name):
    """Return a random model that transformers made, with the byte tokenizer."""
    model_type, config_values, _ = CASES[name]
    create_checkpoint(model_type, Path(name), **json.loads(json.dumps(config_values)))
    return zoo.load(Path(name), tokenizer="bytes")


def require_program(name):
    if not shutil.which(name):
        skip_outside_ci(f"{name} is not installed")


def run_program(name, *args):
    """Run one of llama.cpp's programs, and return its standard output."""
    require_program(name)
    result = subprocess.run([name, *map(str, args)], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def start_llama_server(model_path):
    """Run llama-server on loopback in float32, and yield a function that sends it a request."""
    require_program("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        port = unused_socket.getsockname()[1]

    def send_request(route, **body):
        content = json.dumps(body).encode() if body else None
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{route}", content) as response:
            return json.load(response)

    options = f"--host 127.0.0.1 --port {port} -c 128 -np 1 -t 1 -ctk f32 -ctv f32 -fa off -fit off --no-warmup"
    with subprocess.Popen(["llama-server", "-m", model_path, *options.split()], stdout=subprocess.DEVNULL) as server:
        try:
            _wait_until_healthy(server, send_request)
            yield send_request
        finally:
            server.kill()


def _wait_until_healthy(server, send_request):
    while server.poll() is None:
        with suppress(OSError):
            send_request("health")
            return
        time.sleep(0.02)
    pytest.fail("llama-server did not start")
