"""LoRA on short chats of uneven length: speed beside TRL, and the peak memory of QLoRA.

Usage: fine_tuning.py speed [--steps N] [--only NAME ...]
       fine_tuning.py memory [--model MODEL]
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import WIKITEXT

import zoo

SPEED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMORY_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCH_SIZE = 8
RANK = 16
LEARNING_RATE = 6e-4
HELD_OUT_ROWS = 16
TUNED_TRL_SETTINGS = {"bf16": False, "activation_checkpointing": False}
TRL_SETTINGS = {
    "trl-defaults": {},
    "trl-tuned": TUNED_TRL_SETTINGS,
    "trl-tuned-grouped": TUNED_TRL_SETTINGS | {"train_sampling_strategy": "group_by_length"},
    "trl-tuned-padding-free": TUNED_TRL_SETTINGS | {"padding_free": True, "max_length": None},
}


def build_chats(count):
    """Return chats that ask for the first words of a WikiText passage of 5 to 150 words, most of them short."""
    rng = random.Random(0)
    paragraphs = [line.split() for line in WIKITEXT.read_text(encoding="utf-8").splitlines() if len(line) > 900]
    rows = []
    for words in rng.choices(paragraphs, k=count):
        words = words[: min(5 + int(rng.expovariate(1 / 30)), 150)]
        question = {"role": "user", "content": " ".join(words)}
        answer = {"role": "assistant", "content": f"It begins: {' '.join(words[: len(words) // 3])}"}
        rows.append({"prompt": [question], "completion": [answer]})
    return rows


def train_with_zoo(model_name, train_rows, held_out_rows, output_directory, **options):
    """Train for one epoch, and return the seconds spent in training steps."""
    result = zoo.train(
        model_name,
        train_rows,
        output_directory,
        val_data=held_out_rows[:1],
        lora=True,
        lora_rank=RANK,
        adapter_only=True,
        epochs=1,
        batch_size=BATCH_SIZE,
        lr=LEARNING_RATE,
        eval_every=len(train_rows),
        **options,
    )
    return result.history[-1]["seconds"]


def train_with_trl(train_rows, output_directory, settings):
    """Train for one epoch with the same optimizer settings, and return the seconds spent in training steps."""
    import datasets
    import peft
    import transformers
    import trl

    class StepTimer(transformers.TrainerCallback):
        seconds = 0.0

        def on_step_begin(self, *args, **kwargs):
            self.seconds -= time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            self.seconds += time.perf_counter()

    config = trl.SFTConfig(
        output_directory,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        adam_beta2=0.95,
        weight_decay=0.01,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        warmup_steps=len(train_rows) // BATCH_SIZE // 20,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    timer = StepTimer()
    trainer = trl.SFTTrainer(
        SPEED_MODEL,
        config,
        train_dataset=datasets.Dataset.from_list(train_rows),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[timer],
    )
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    trainer.save_model(output_directory)
    return timer.seconds


def compare_speed(step_count, names, directory):
    rows = build_chats(HELD_OUT_ROWS + step_count * BATCH_SIZE)
    held_out_rows, train_rows = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
    print(f"Held-out loss before training: {zoo.evaluate(SPEED_MODEL, held_out_rows)['loss']:.3f}")
    print("| trainer | seconds per step | held-out loss |\n|---|---|---|")
    for name in names:
        output_directory = str(directory / name)
        if name == "zoo":
            seconds = train_with_zoo(SPEED_MODEL, train_rows, held_out_rows, output_directory)
        else:
            seconds = train_with_trl(train_rows, output_directory, TRL_SETTINGS[name])
        held_out_loss = zoo.evaluate(output_directory, held_out_rows)["loss"]
        print(f"| {name} | {seconds / step_count:.2f} | {held_out_loss:.3f} |", flush=True)


def compare_memory(model_name, directory):
    """Each run has its own process. Memory does not depend on the calibration, so a short text serves for it."""
    print("| base weights | peak memory in MB | seconds per step |\n|---|---|---|")
    for method in (None, "int8", "int4"):
        base = str(directory / method) if method else model_name
        if method:
            run_job("quantize", "--model", model_name, "--method", method, "--out", base)
        peak_megabytes, seconds = json.loads(run_job("train", "--model", base))
        print(f"| {method or 'float32'} | {peak_megabytes:,.0f} | {seconds:.1f} |", flush=True)


def run_job(*arguments):
    return subprocess.run([sys.executable, __file__, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["speed", "memory", "quantize", "train"], help="memory runs the last two")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--only", nargs="+", choices=["zoo", *TRL_SETTINGS], default=["zoo", *TRL_SETTINGS])
    parser.add_argument("--model", default=MEMORY_MODEL)
    parser.add_argument("--method")
    parser.add_argument("--out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.job == "speed":
            compare_speed(arguments.steps, arguments.only, Path(directory))
        elif arguments.job == "memory":
            compare_memory(arguments.model, Path(directory))
        elif arguments.job == "quantize":
            zoo.quantize(arguments.model, arguments.method, data=build_chats(4), out=arguments.out)
        else:
            rows = build_chats(2 * BATCH_SIZE)
            seconds = train_with_zoo(arguments.model, rows, rows, Path(directory, "run"))
            print(json.dumps([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, seconds / 2]))


if __name__ == "__main__":
    main()
