"""`zoo ablate`."""

import re
from typing import Any

import click

from zoo.cli.flags import ModelLoader, add_model_flags, json_flag, parse_value
from zoo.cli.printing import print_json, print_table
from zoo.cli.training_flags import TrainingCommand, add_data_flags, parse_training_flags
from zoo.errors import ZooError
lazy from zoo.ablation.ablate import ablate
lazy from zoo.reports.tables import format_cells

STUDY_FLAGS = ("data", "val_data", "out", "seeds", "one_at_a_time", "dry_run", "jobs")


@click.command("ablate", cls=TrainingCommand)
@click.argument("name", metavar="MODEL|STUDY.toml")
@click.option("--vary", multiple=True, metavar="KEY=ONE,OTHER", help="A part, size, option or `model`; repeatable.")
@add_data_flags(required=False)
@click.option("--out", type=click.Path(), help="The output directory. Finished runs in it are reused.")
@click.option("--seeds", type=int, help="The number of runs of each arm.  [3]")
@click.option("--one-at-a-time", is_flag=True, default=None, help="Change one key at a time, instead of the full grid.")
@click.option("--lr-sweep", metavar="ONE,OTHER", help="Compare each arm at the best of these learning rates.")
@click.option("--dry-run", is_flag=True, help="Only list the arms, with their parameter counts and estimated times.")
@click.option(
    "--jobs", type=click.IntRange(1), help="Parallel runs. By default one per GPU or, for small models, core."
)
@json_flag
@add_model_flags
def command(
    name: str, vary: list[str], lr_sweep: str | None, as_json: bool, model_loader: ModelLoader, **flags: Any
) -> None:
    """Train variants side by side, and report which is better."""
    keywords = {key: flags.pop(key) for key in STUDY_FLAGS}
    keywords |= parse_training_flags(flags, model_loader)
    if lr_sweep:
        keywords["lr_sweep"] = _parse_values(lr_sweep)
    varied_values = {}
    for argument in vary:
        key, _, values = argument.partition("=")
        if key.strip() in varied_values:
            raise ZooError(f"--vary {key.strip()} is given twice. List all its values in one flag.")
        varied_values[key.strip()] = _parse_values(values)

    device = model_loader.placement["device"]
    try:
        rows = ablate(
            name, varied_values, registry=model_loader.registry, set=model_loader.overrides, device=device, **keywords
        )
    except KeyboardInterrupt:
        raise ZooError("interrupted. Repeat the command to resume the study.") from None
    if as_json:
        print_json({"arms": rows})
        return
    headings, *body = format_cells(rows)
    print_table([heading if heading in ("arm", "verdict") else f">{heading}" for heading in headings], body)
    if not keywords["dry_run"]:
        click.echo(f"\nThe report is {keywords['out']}/report.html.", err=True)


def _parse_values(text: str) -> list[Any]:
    """Split `text` at the commas that are outside brackets and quotes, and parse each piece."""
    pieces = [""]
    depth = 0
    for token in re.findall(r'"[^"]*"|.', text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if token == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [parse_value(piece.strip()) for piece in pieces if piece.strip()]
