"""gpt-zoo against transformers and plain PyTorch: python benchmarks/against_pytorch.py [JOB ...]"""

import statistics
import tempfile
from pathlib import Path

import peers
import torch
from harness import (
    SHAKESPEARE,
    WIKITEXT,
    measure_interleaved,
    print_ratio,
    print_row,
    run_python_process,
    run_selected_jobs,
    run_zoo_command,
    time_job,
)

import zoo
from zoo.plugin_api import has_fast_bfloat16
from zoo.training.run_directory import RunDirectory

HUB_ID = "openai-community/gpt2"
TRANSFORMERS_SCRIPT = Path(__file__).with_name("transformers_process.py")
NANOGPT_SCRIPT = Path(__file__).with_name("plain_recipe.py")


@torch.no_grad()
def benchmark_inference():
    model = zoo.load("gpt2")
    article = model.tokenizer.encode(WIKITEXT.read_text()[:30000])
    side = peers.Zoo(model)
    peer = peers.Transformers(HUB_ID)
    side.time_decoding(article[:8], 150)
    speeds = measure_interleaved(
        {
            "zoo": lambda index: side.time_decoding(article[700 * index :][:16], 48),
            "peer": lambda index: peer.time_decoding(article[700 * index :][:16], 12),
        }
    )
    assert side.token_ids[:12] == peer.token_ids[:12]
    print_ratio("gpt2, greedy decoding", speeds["zoo"], "transformers", speeds["peer"], 4)

    token_ids = torch.tensor([article[:1024]])
    speeds = measure_interleaved(
        {
            "zoo": lambda _: time_job(1024, lambda: list(zoo.likelihoods(model, [(article[:1], article[1:1024])]))),
            "peer": lambda _: time_job(1024, lambda: peer.model(token_ids, labels=token_ids).loss),
        }
    )
    print_ratio("gpt2, perplexity scoring", speeds["zoo"], "transformers", speeds["peer"], 2)


def benchmark_training():
    targets = {"float32": 2, "bfloat16": 1.5} if has_fast_bfloat16(torch.device("cpu")) else {"float32": 2}
    for precision, target in targets.items():
        with tempfile.TemporaryDirectory() as directory:
            flags = ["--steps", 3, "--batch-size", 4, "--eval-every", 3, "--eval-tokens", 1, "--precision", precision]
            result = run_zoo_command("train", "gpt2", "--data", SHAKESPEARE, "--out", directory, *flags)
            speed = max(line.get("tokens_per_second", 0) for line in RunDirectory(directory).read_metrics())
        peer = run_python_process(TRANSFORMERS_SCRIPT, "train", HUB_ID, precision, 3)
        job = f"gpt2, a {precision} training step ({result.peak_megabytes:,.0f} against {peer.peak_megabytes:,.0f} MB)"
        print_ratio(job, speed, "transformers", float(peer.output), target)


def benchmark_cold_start():
    results = []
    peer_results = []
    for _ in range(3):
        results.append(run_zoo_command("generate", "gpt2", "Once upon a time", "--max-new-tokens", 50))
        peer_results.append(run_python_process(TRANSFORMERS_SCRIPT, "start", HUB_ID))
    seconds = statistics.median(result.seconds for result in results)
    peer_seconds = statistics.median(result.seconds for result in peer_results)
    memory = f"{results[-1].peak_megabytes:,.0f} against {peer_results[-1].peak_megabytes:,.0f} MB"
    print_time_ratio(f"gpt2, process start to the 50th token ({memory})", seconds, "transformers", peer_seconds, 2)


def benchmark_speedrun():
    """Both are whole processes. gpt-speedrun's final loss is then measured on all of the held-out tenth."""
    text = SHAKESPEARE.read_text()
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--set", "tokenizer=chars", "--data", SHAKESPEARE, "--out", directory]
        result = run_zoo_command("train", "gpt-speedrun", *flags)
        perplexity = zoo.evaluate(directory, text[len(text) * 9 // 10 :], window=64)["perplexity"]
    peer = run_python_process(NANOGPT_SCRIPT, SHAKESPEARE)
    losses = f"{torch.tensor(perplexity).log():.3f} against {float(peer.output):.3f}"
    print_time_ratio(f"gpt-speedrun (loss {losses})", result.seconds, "nanoGPT's recipe", peer.seconds, 5)


def print_time_ratio(job, seconds, peer_name, peer_seconds, target):
    ratio = peer_seconds / seconds
    ratio_text = f"{ratio:.2f}×" if ratio >= target else f"**{ratio:.2f}×**"
    print_row(job, f"{seconds:.1f} s", f"{peer_seconds:.1f} s, {peer_name}", ratio_text, f"{target}×")


run_selected_jobs(
    {
        "inference": benchmark_inference,
        "training": benchmark_training,
        "cold_start": benchmark_cold_start,
        "speedrun": benchmark_speedrun,
    }
)
