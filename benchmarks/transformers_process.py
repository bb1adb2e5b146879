"""transformers' side of the jobs that need a new process: `start HUB_ID`, or `train HUB_ID PRECISION STEPS`."""

import sys
import time

import torch
import transformers


def generate_once(model, hub_id):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)
    token_ids = model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=50)
    print(tokenizer.decode(token_ids[0]))


def time_training(model, precision, step_count):
    """Print the tokens per second of the fastest step."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, fused=True)
    step_seconds = []
    for _ in range(int(step_count)):
        token_ids = torch.randint(1000, (4, 256))
        start_time = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model(token_ids, labels=token_ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_seconds.append(time.perf_counter() - start_time)
    print(token_ids.numel() / min(step_seconds))


job, hub_id, *arguments = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
if job == "start":
    generate_once(model, hub_id)
else:
    time_training(model, *arguments)
