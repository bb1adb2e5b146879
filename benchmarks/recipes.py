"""The training recipes at full length: python benchmarks/recipes.py [JOB ...]"""

import random
import sys
import tempfile

from harness import SHAKESPEARE, WIKITEXT, print_row, run_zoo_command

import zoo

HELD_OUT_CHAT_COUNT = 20
TRAINING_CHAT_COUNT = 64


def measure_perplexity():
    result, seconds, _ = run_zoo_command("eval", "gpt2", "--data", WIKITEXT)
    print_row("gpt2 on WikiText-2", f"{result['perplexity']:.2f} over {result['tokens']:,} tokens", f"{seconds:.0f} s")


def train_character_model():
    with tempfile.TemporaryDirectory() as output_directory:
        result, seconds, _ = run_zoo_command(
            "train", "shakespeare-char", "--data", SHAKESPEARE, "--out", output_directory
        )
    print_row("shakespeare-char", f"validation loss {result['val_loss']:.3f}", f"{seconds:.0f} s")


def create_chat(a, b):
    question = {"role": "user", "content": f"Add {a} and {b}."}
    answer = {"role": "assistant", "content": f"Aye, {a} and {b} be {a + b}."}
    return [question, answer]


def tune_chat_format():
    """The base SmolLM2 has no chat template, and never generates an EOS token."""
    all_operands = [(a, b) for a in range(1, 12) for b in range(1, 12)]
    operands = random.Random(0).sample(all_operands, HELD_OUT_CHAT_COUNT + TRAINING_CHAT_COUNT)
    chats = [create_chat(a, b) for a, b in operands]
    model = zoo.train("smollm2-135m", [{"messages": chat} for chat in chats[HELD_OUT_CHAT_COUNT:]], lora=True).model
    answers = [model.chat(chat[:1], max_new_tokens=30) for chat in chats[:HELD_OUT_CHAT_COUNT]]
    correct_count = sum(answer.text.startswith("Aye, ") and answer.finish_reason == "stop" for answer in answers)
    summary = f"{correct_count} of {HELD_OUT_CHAT_COUNT} unseen chats in the format, and stopped"
    print_row("LoRA on SmolLM2", summary, answers[0].text)


JOBS = {"perplexity": measure_perplexity, "characters": train_character_model, "chat": tune_chat_format}

if __name__ == "__main__":
    for job_name in sys.argv[1:] or JOBS:
        JOBS[job_name]()
