"""The results in docs/compression.md: python benchmarks/compression_quality.py [recovery] [labels] [chain]"""

import contextlib
import math
import tempfile

from harness import SHAKESPEARE, WIKITEXT, print_row, run_selected_jobs, run_zoo_command

import zoo

SWAPS = {"activation": "relu", "norm": "rmsnorm", "position": "rotary"}
CHAIN = [
    "prune gpt2 --method layers --amount 0.17 --out shallow",
    "prune shallow --method neurons --amount 0.6 --out pruned",
    "distill pruned --teacher gpt2 --steps 250 --batch-size 2 --labels 0.8 --out taught",
    "quantize taught --method int8 --out small",
    "train distilgpt2 --out peer",
]


def benchmark_recovery():
    """How much of the loss that a swap adds does distillation remove?"""
    for kind, name in SWAPS.items():
        with tempfile.TemporaryDirectory() as directory:
            flags = ["--set", f"{kind}={name}", "--teacher", "gpt2", "--data", WIKITEXT, "--out", directory]
            result = run_zoo_command("distill", "gpt2", *flags)
        original, swapped = zoo.compare(zoo.load("gpt2"), zoo.load("gpt2", **{kind: name}), WIKITEXT)
        original_loss = math.log(original.perplexity)
        swapped_loss = math.log(swapped.perplexity)
        recovered_loss = math.log(result.output["after"]["perplexity"])
        recovered_fraction = (swapped_loss - recovered_loss) / (swapped_loss - original_loss)
        values = (original_loss, swapped_loss, recovered_loss, result.output["after"]["kl"])
        cells = [f"{value:.3f}" for value in values]
        print_row(f"{kind}={name}", *cells, f"{recovered_fraction:.1%}", f"{result.seconds:.0f} s")


def benchmark_labels():
    """A smaller gpt-tiny, trained on the labels alone and with a teacher."""
    teacher = zoo.train("gpt-tiny", SHAKESPEARE).model
    for seed in range(3):
        options = {"steps": 300, "eval_every": 300, "eval_tokens": 50000, "seed": seed}
        sizes = {"n_layers": 2, "emb_dim": 64, "seed": seed}
        trained = zoo.train(zoo.build("gpt-tiny", **sizes), SHAKESPEARE, **options)
        distilled = zoo.distill(zoo.build("gpt-tiny", **sizes), teacher, SHAKESPEARE, **options)
        print_row(f"seed {seed}", f"labels alone: {trained.val_loss:.3f}", f"distilled: {distilled.val_loss:.3f}")


def benchmark_chain():
    """The commands of docs/compression.md, and distilgpt2 fine-tuned on the same text."""
    gpt2 = zoo.load("gpt2")
    for text in (SHAKESPEARE, WIKITEXT):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for command in CHAIN:
                seconds = run_zoo_command(*command.split(), "--data", text).seconds
                original, compressed = zoo.compare(gpt2, zoo.load(command.split()[-1]), text)
                print_row(text.stem, command, f"{seconds:.0f} s", compressed)
            print_row(text.stem, "gpt2", original)


run_selected_jobs({"recovery": benchmark_recovery, "labels": benchmark_labels, "chain": benchmark_chain})
