"""Training speed on a CUDA GPU, in bfloat16: ZOO_CUDA_FAST_PATH=1 python benchmarks/gpu_training.py [JOB ...]

Weights are random and the text is generated. A step's time is the median wall-clock interval between steps after
the warm-up, so it includes loading the batch and logging. The script uses only the public API, so it also measures
an older checkout that is first on PYTHONPATH.
"""

import random
import statistics
import string
import sys
import time
from itertools import pairwise

import torch
from plain_gpt import train_plain_gpt

import zoo

WARM_UP_STEPS = 10
GPT2_OPTIONS = {"steps": 40, "batch_size": 32, "block_size": 1024}


class StepTimer:
    """A logger that records when each step ends."""

    def __init__(self):
        self.start_time = time.perf_counter()
        self.end_times = []
        self.losses = []

    def log(self, metrics):
        if "loss" in metrics:
            self.end_times.append(time.perf_counter())
            self.losses.append(metrics["loss"])

    def print_row(self, name, tokens_per_step):
        seconds = statistics.median(end - start for start, end in pairwise(self.end_times[WARM_UP_STEPS:]))
        warm_up_seconds = self.end_times[WARM_UP_STEPS] - self.start_time
        print(
            f"| {name} | {1000 * seconds:.2f} ms | {tokens_per_step / seconds:,.0f} tokens/s "
            f"| warm-up {warm_up_seconds:.0f} s | loss {self.losses[0]:.2f} to {self.losses[-1]:.2f} |",
            flush=True,
        )


def generate_documents(document_count, word_count):
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_letters, k=rng.randint(2, 8))) for _ in range(2000)]
    return [" ".join(rng.choices(words, k=word_count)) for _ in range(document_count)]


def measure_zoo(name, variant, documents, options):
    model = zoo.build(variant, tokenizer="bytes", drop_rate=0.0, device="cuda")
    timer = StepTimer()
    zoo.train(model, documents, loggers=[timer], eval_every=options["steps"], eval_tokens=1024, **options)
    timer.print_row(name, options["batch_size"] * options["block_size"])


def measure_baseline(name):
    token_ids = torch.tensor(list(generate_documents(1, 400_000)[0].encode()))
    batch_size = GPT2_OPTIONS["batch_size"]
    block_size = GPT2_OPTIONS["block_size"]
    timer = StepTimer()
    train_plain_gpt(token_ids, batch_size, block_size, GPT2_OPTIONS["steps"], timer.log)
    timer.print_row(name, batch_size * block_size)


JOBS = {
    "baseline": measure_baseline,
    "gpt2": lambda name: measure_zoo(name, "gpt2", generate_documents(1, 400_000), GPT2_OPTIONS),
    "gpt2-compiled": lambda name: measure_zoo(
        name, "gpt2", generate_documents(1, 400_000), GPT2_OPTIONS | {"compile": True}
    ),
    "gpt2-compiled-packed": lambda name: measure_zoo(
        name, "gpt2", generate_documents(8000, 50), GPT2_OPTIONS | {"compile": True}
    ),
    "gpt-tiny": lambda name: measure_zoo(
        name, "gpt-tiny", generate_documents(1, 100_000), {"steps": 400, "batch_size": 8, "block_size": 128}
    ),
}

if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for job_name in sys.argv[1:] or JOBS:
        JOBS[job_name](job_name)
        torch.cuda.empty_cache()
