"""`zoo.bench`: measures a model's prefill and decode speed on this machine."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch

from zoo.errors import ZooError
from zoo.pretrained.loading import ensure_model
from zoo.pretrained.model import Model

ENERGY_COUNTER = Path("/sys/class/powercap/intel-rapl:0/energy_uj")  # Linux, for the first CPU package; also on AMD


@dataclass(frozen=True)
class Timings:
    """The result of `bench`."""

    prompt_tokens_per_second: float
    """The prefill speed."""
    tokens_per_second: float
    """The decode speed, without speculative decoding."""
    cpu_seconds_per_token: float
    """The CPU time of all threads for one decoded token."""
    joules_per_token: float | None
    """The CPU's energy for one decoded token, or None if the machine does not report it."""
    memory_bytes: int
    """The resident memory of the whole process."""
    warm_up_seconds: float
    """The duration of the first generation, which includes compilation."""
    threads: int
    """The number of CPU threads."""


class _Usage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    joules: float


def bench(model: Model | str | Path, *, prompt_tokens: int = 512, new_tokens: int = 128, repeats: int = 3) -> Timings:
    """Return the medians of `repeats` timings of prefill and of decoding, after one warm-up.

    Args:
        model: A model, or anything that `zoo.load` accepts.
        prompt_tokens: The length of the random prompt for prefill, limited to the context length.
        new_tokens: The number of tokens to decode after a one-token prompt, limited to the context length.
        repeats: The number of timings of each.
    """
    for name, count in {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "repeats": repeats}.items():
        if count < 1:
            raise ZooError(f"{name} must be at least 1, got {count}.")
    model = ensure_model(model)
    context_length = min(stack.settings["context_length"] for stack in model.variant.stacks.values())
    prompt_tokens = min(prompt_tokens, context_length - 1)
    new_tokens = min(new_tokens, context_length - 1)
    generator = torch.Generator().manual_seed(0)
    prompt_ids = torch.randint(model.variant["vocab_size"], [prompt_tokens], generator=generator).tolist()
    options: dict[str, Any] = dict.fromkeys(model.variant.generation.keys() - {"max_new_tokens"})
    options |= {"ignore_end": True, "draft": False}

    def run_prefill() -> None:
        model.generate(prompt_ids, max_new_tokens=1, **options)

    def run_decode() -> None:
        model.generate(prompt_ids[:1], max_new_tokens=new_tokens, **options)

    warm_up = _measure_usage(run_decode, 1)
    prefill = _measure_usage(run_prefill, repeats)
    decode = _measure_usage(run_decode, repeats)
    return Timings(
        prompt_tokens_per_second=prompt_tokens / prefill.wall_seconds,
        tokens_per_second=new_tokens / decode.wall_seconds,
        cpu_seconds_per_token=decode.cpu_seconds / new_tokens,
        joules_per_token=decode.joules / new_tokens if decode.joules > 0 and model.device.type == "cpu" else None,
        memory_bytes=psutil.Process().memory_info().rss,
        warm_up_seconds=warm_up.wall_seconds,
        threads=torch.get_num_threads(),
    )


def _measure_usage(job: Callable[[], None], repeat_count: int) -> _Usage:
    """Return the median of each kind of usage over `repeat_count` runs of `job`."""
    usages = []
    for _ in range(repeat_count):
        start = _read_counters()
        job()
        usages.append([after - before for before, after in zip(start, _read_counters(), strict=True)])
    return _Usage(*map(median, zip(*usages, strict=True)))


def _read_counters() -> _Usage:
    joules = 0.0
    with suppress(OSError):
        joules = int(ENERGY_COUNTER.read_text()) / 1e6
    return _Usage(time.perf_counter(), time.process_time(), joules)
