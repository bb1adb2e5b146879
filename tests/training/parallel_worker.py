"""The program of each of two processes, whose rank is its argument."""

import contextlib
import json
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

import zoo
from support import build_tiny_model
from support.cross_layer_parts import ConfigurableAttention
from support.training import PAIRS, PARALLEL_MODES, PARALLEL_OPTIONS, ProjectionTrainer, create_interrupt
from zoo.training.model_source import ModelSource


def run_training(model, out, **options):
    return zoo.train(model, PAIRS, out, **PARALLEL_OPTIONS | options)


def run_all_modes():
    for mode in PARALLEL_MODES:
        run_training("base", mode, parallel=mode).model.save(f"{mode}-result-{dist.get_rank()}")
        run_training("base", f"{mode}-resumed", parallel=mode, resume=True)
        with contextlib.suppress(KeyboardInterrupt):
            run_training("base", f"{mode}-interrupted", parallel=mode, loggers=[create_interrupt(3, signal.SIGTERM)])
        model = zoo.load("base")
        run_training(model, None, parallel=mode)
        model.save(f"{mode}-passed-{dist.get_rank()}")


def run_fsdp_cases():
    for name, options in json.loads(Path("cases.json").read_text()).items():
        run_training(options.pop("model", "base"), name, parallel="fsdp", **options)
    run_training("base", "trainer", parallel="fsdp", trainer=ProjectionTrainer)


def count_whole_blocks():
    """Return the largest number of blocks whose whole weights this process held while loading."""
    counts = []
    load_block = ModelSource.load_block

    def load_counted_block(source, block, device):
        load_block(source, block, device)
        weights = [block.attention.qkv.weight for block in source.model.get_blocks()]
        expected_weights = [block.attention.qkv.weight for block in zoo.load("base").get_blocks()]
        pairs = zip(weights, expected_weights, strict=True)
        counts.append(sum(type(weight) is nn.Parameter and weight.equal(expected) for weight, expected in pairs))

    ModelSource.load_block = load_counted_block
    run_training("base", "counted", parallel="fsdp", steps=1)
    ModelSource.load_block = load_block
    return max(counts)


def collect_errors():
    scalar_model = build_tiny_model()
    scalar_model.decoder.final_norm.gain = nn.Parameter(torch.tensor(1.0))
    cases = {
        "scalar": (scalar_model, {"parallel": "fsdp"}),
        "lora": ("base", {"parallel": "tensor", "lora": True}),
        "one layer": (build_tiny_model(n_layers=1), {"parallel": "pipeline"}),
        "unet": (build_tiny_model(stack="unet"), {"parallel": "pipeline"}),
        "shared": (
            build_tiny_model(attention={"type": ConfigurableAttention, "value_residual": True}),
            {"parallel": "pipeline"},
        ),
    }
    errors = {}
    for name, (model, options) in cases.items():
        try:
            run_training(model, None, **options)
        except zoo.ZooError as error:
            errors[name] = str(error)
    return errors


dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/rendezvous", rank=int(sys.argv[1]), world_size=2)
run_all_modes()
run_fsdp_cases()
report = {"whole_block_count": count_whole_blocks(), "errors": collect_errors()}
Path(f"report-{dist.get_rank()}.json").write_text(json.dumps(report))
dist.destroy_process_group()

# Like a group with NCCL alone, this one cannot communicate tensors on the CPU.
dist.init_process_group("cuda:gloo", f"file://{Path.cwd()}/rendezvous-2", rank=int(sys.argv[1]), world_size=2)
run_training("base", "no-cpu-backend")
dist.destroy_process_group()
