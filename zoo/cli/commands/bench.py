"""`zoo bench`."""

import click

from zoo.cli.flags import ModelLoader, add_model_flags, json_flag
from zoo.cli.printing import format_bytes, print_json, print_table
lazy from zoo.evaluation.bench import bench

COUNT = click.IntRange(1)


@click.command("bench")
@click.argument("name", metavar="MODEL")
@click.option("--prompt-tokens", type=COUNT, default=512, show_default=True, help="The prompt length for prefill.")
@click.option("--new-tokens", type=COUNT, default=128, show_default=True, help="The number of tokens to decode.")
@click.option("--repeats", type=COUNT, default=3, show_default=True, help="The number of timings for each median.")
@json_flag
@add_model_flags
def command(name: str, as_json: bool, model_loader: ModelLoader, **counts: int) -> None:
    """Measure a model's speed, memory and CPU time on this machine."""
    timings = bench(model_loader.load_for_inference(name), **counts)
    if as_json:
        print_json(timings)
        return
    joules = timings.joules_per_token
    rows = {
        "prefill": f"{timings.prompt_tokens_per_second:,.0f} tokens/s",
        "decode": f"{timings.tokens_per_second:,.1f} tokens/s",
        "CPU time": f"{timings.cpu_seconds_per_token * 1e3:,.1f} ms/token, on {timings.threads} threads",
        "energy": f"{joules:.3f} J/token" if joules else "not reported by this machine",
        "memory": format_bytes(timings.memory_bytes),
        "warm-up": f"{timings.warm_up_seconds:.1f} s",
    }
    print_table(["", ""], rows.items())
