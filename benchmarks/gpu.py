"""bfloat16 decoding on a GPU, beside transformers and a gpt-fast baseline: python benchmarks/gpu.py [MODEL ...]

All contenders have the same random weights, so nothing is downloaded. A figure times a whole call, prefill included.
"""

import os
import statistics
import sys
import tempfile
import time

import torch
import transformers
from plain_decoder import PlainDecoder

import zoo

os.environ["ZOO_CUDA_FAST_PATH"] = "1"

CONFIGS = {
    "gpt2": transformers.GPT2Config(),
    "llama-3.2-1b": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
}
BATCH_SIZES = (1, 64)
PROMPT_LENGTH = 8
NEW_TOKEN_COUNT = 256
TOP_P = 0.9
ROUND_COUNT = 3
MAX_RELATIVE_ERROR = 0.05  # Between two implementations' bfloat16 logits.


def create_models(name):
    """Return transformers' model with random weights, and gpt-zoo's with the same weights."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        reference = transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16).eval()
    reference.generation_config.eos_token_id = None
    with tempfile.TemporaryDirectory() as directory:
        reference.save_pretrained(directory)
        return reference, zoo.load(directory, tokenizer="ids", device="cuda", dtype="bfloat16")


def create_contenders(reference, model, batch_size):
    """Return functions that each generate `NEW_TOKEN_COUNT` tokens for every row, by name."""
    prompt_ids = torch.randint(1000, (batch_size, PROMPT_LENGTH), device="cuda")
    prompts = prompt_ids.tolist()
    baseline = PlainDecoder(model, batch_size, PROMPT_LENGTH + NEW_TOKEN_COUNT)
    with torch.no_grad():
        expected = reference(prompt_ids).logits[:, -1].float()
        for logits in (model(prompt_ids)[:, -1], baseline(prompt_ids, torch.arange(PROMPT_LENGTH, device="cuda"))):
            assert (logits - expected).norm() < MAX_RELATIVE_ERROR * expected.norm()

    def generate_with_zoo(compiles):
        options = {"max_new_tokens": NEW_TOKEN_COUNT, "top_p": TOP_P, "ignore_end": True, "compile": compiles}
        return [completion.token_ids for completion in model.generate_batch(prompts, batch_size, **options)]

    def generate_with_transformers():
        options = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": True, "top_p": TOP_P, "top_k": None}
        output_ids = reference.generate(prompt_ids, attention_mask=torch.ones_like(prompt_ids), **options)
        return output_ids[:, PROMPT_LENGTH:].tolist()

    return {
        "transformers": generate_with_transformers,
        "zoo": lambda: generate_with_zoo(compiles=False),
        "baseline": lambda: baseline.generate_greedily(prompt_ids, NEW_TOKEN_COUNT),
        "zoo, compiled": lambda: generate_with_zoo(compiles=True),
    }


def time_generation(generate):
    start_time = time.perf_counter()
    rows = generate()
    seconds = time.perf_counter() - start_time
    assert all(len(row) == NEW_TOKEN_COUNT for row in rows)
    return seconds


def measure_median_seconds(contenders):
    """Time the warmed-up contenders in turns, so that a busy moment affects all alike."""
    rounds = [{name: time_generation(generate) for name, generate in contenders.items()} for _ in range(ROUND_COUNT)]
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in contenders}


def print_row(name, model, batch_size, seconds):
    speeds = [f"{batch_size * NEW_TOKEN_COUNT / duration:,.0f}" for duration in seconds.values()]
    weight_bytes = sum(tensor.nbytes for tensor in model.tensors().values())
    cells = [
        f"{name}, batch {batch_size}",
        *speeds,
        f"{seconds['transformers'] / seconds['zoo']:.1f}×",
        f"{seconds['baseline'] / seconds['zoo, compiled']:.2f}×",
        f"{weight_bytes * NEW_TOKEN_COUNT / seconds['zoo, compiled'] / 1e12:.2f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    print(torch.cuda.get_device_name())
    print(
        "| tokens/s | transformers | zoo | baseline | zoo, compiled | zoo / transformers | compiled / baseline | TB/s |"
    )
    for name in sys.argv[1:] or CONFIGS:
        reference, model = create_models(name)
        for batch_size in BATCH_SIZES:
            contenders = create_contenders(reference, model, batch_size)
            first_seconds = {key: round(time_generation(generate), 1) for key, generate in contenders.items()}
            print("seconds of the first call:", first_seconds, file=sys.stderr)
            print_row(name, model, batch_size, measure_median_seconds(contenders))


if __name__ == "__main__":
    main()
