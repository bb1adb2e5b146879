"""Runs 200 clients against the server, some of them slow or malformed: python benchmarks/soak.py [SECONDS]"""

import asyncio
import collections
import random
import sys
import time

import psutil
from harness import print_row
from server_client import ZOO_SERVE, post_completion, start_server, stream_completion

SOAK_CLIENT_COUNT = 200
SOAK_SEED_COUNT = 20
DEFAULT_SOAK_SECONDS = 600
SOAK_BEHAVIORS = ["valid", "valid", "valid", "malformed", "slow", "abandoned"]
MALFORMED_BODIES = [b"{", {"top_p": 7}, {"prompt": [10**9]}, {"logit_bias": {"99999999": 1}}]


def stream_seeded_completion(port, seed):
    return stream_completion(port, f"Story {seed}:", 12, seed=seed, temperature=1)


async def send_soak_request(port, rng, expected_texts):
    """Send one request with a random behavior, and return its outcome and its status."""
    behavior = rng.choice(SOAK_BEHAVIORS)
    if behavior == "valid":
        seed = rng.randrange(SOAK_SEED_COUNT)
        result = await stream_seeded_completion(port, seed)
        is_wrong = result.status == 200 and result.text != expected_texts[seed]
        return "WRONG" if is_wrong else behavior, result.status
    is_slow = behavior == "slow"
    body = {"prompt": "a", "max_tokens": 2 if is_slow else 900, "stream": True}
    if behavior == "malformed":
        body = rng.choice(MALFORMED_BODIES)
    status, reader, writer = await post_completion(port, body, delay_seconds=3 if is_slow else 0)
    await reader.read(-1 if is_slow else 1)
    writer.close()
    return behavior, status


def run_soak_test():
    duration_seconds = next((int(argument) for argument in sys.argv if argument.isdecimal()), DEFAULT_SOAK_SECONDS)
    outcome_counts = collections.Counter()
    resident_megabytes = []

    async def run_client(port, rng, expected_texts, deadline):
        while time.monotonic() < deadline:
            outcome = await send_soak_request(port, rng, expected_texts)
            outcome_counts[outcome] += 1
            await asyncio.sleep(rng.random())

    async def run_clients(process, port):
        expected_texts = [(await stream_seeded_completion(port, seed)).text for seed in range(SOAK_SEED_COUNT)]
        deadline = time.monotonic() + duration_seconds
        clients = asyncio.gather(
            *(run_client(port, random.Random(index), expected_texts, deadline) for index in range(SOAK_CLIENT_COUNT))
        )
        for _ in range(10):
            await asyncio.sleep(duration_seconds / 10)
            resident_megabytes.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
        await clients

    with start_server(*ZOO_SERVE, "distilgpt2", "--max-queue", 128) as (process, port):
        asyncio.run(run_clients(process, port))
    print_row("outcomes", dict(sorted(outcome_counts.items())))
    print_row("MB, after each tenth of the duration", resident_megabytes)


if __name__ == "__main__":
    run_soak_test()
