"""Peak memory of FSDP on gloo against one process: python benchmarks/fsdp_memory.py [PROCESS_COUNT [LAYER_COUNT]]

The model has gpt2-medium's shape and random weights. Each run loads it from disk, trains, validates twice and saves.
Memory is the peak resident set size, less the resident size after torch has been imported.
"""

import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open

import zoo

OPTIONS = {"steps": 2, "batch_size": 4, "micro_batch_size": 1, "block_size": 32, "eval_every": 1, "eval_tokens": 128}


def read_memory_megabytes(key):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[key].split()[0]) / 1024


def run_worker(directory, rank, process_count):
    """Train in this process, and print its peak memory."""
    initial_megabytes = read_memory_megabytes("VmRSS")
    if process_count > 1:
        dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=process_count)
    text = "".join(random.Random(0).choices(string.ascii_lowercase, k=5000))
    zoo.train(directory / "base", text, directory / f"run-{process_count}", parallel="fsdp", save_every=2, **OPTIONS)
    print(read_memory_megabytes("VmHWM") - initial_megabytes)
    if process_count > 1:
        dist.destroy_process_group()


def measure_peak_megabytes(directory, process_count):
    """Return the peak memory of each of `process_count` workers."""
    commands = [
        [sys.executable, __file__, "--worker", str(directory), str(rank), str(process_count)]
        for rank in range(process_count)
    ]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    return [float(worker.communicate()[0]) for worker in workers]


def compute_weight_distance(first_directory, second_directory):
    """Return the Euclidean distance between the weights of two saved models."""
    first, second = (safe_open(path / "model.safetensors", "pt") for path in (first_directory, second_directory))
    names = first.keys()
    return torch.stack([torch.dist(first.get_tensor(name), second.get_tensor(name)) for name in names]).norm().item()


def main(process_count=4, layer_count=24):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        zoo.build("gpt2-medium", tokenizer="bytes", drop_rate=0.0, n_layers=layer_count).save(directory / "base")
        [single_peak] = measure_peak_megabytes(directory, 1)
        print(f"one process: {single_peak:,.0f} MB", flush=True)
        peaks = measure_peak_megabytes(directory, process_count)
        listed_peaks = ", ".join(f"{peak:,.0f}" for peak in peaks)
        print(f"fsdp: {listed_peaks} MB, at most {max(peaks) / single_peak:.1%} of one process")
        update = compute_weight_distance(directory / "run-1", directory / "base")
        difference = compute_weight_distance(directory / "run-1", directory / f"run-{process_count}")
        print(f"the weights differ by {difference / update:.2%} of the distance that training moved them")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        run_worker(Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    else:
        main(*map(int, sys.argv[1:]))
