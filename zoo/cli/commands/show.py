"""`zoo show`: a model's resolved variant and resource estimate, or the differences between two models."""

from dataclasses import asdict

import click

from zoo.cli.flags import ModelLoader, add_model_flags, get_current_registry, json_flag
from zoo.cli.printing import format_bytes, format_json, print_json, print_table
lazy from zoo.inspection.costs import costs
lazy from zoo.inspection.variant_diff import LayerValue, compare_variants
lazy from zoo.pretrained.loading import outline
lazy from zoo.pretrained.model import Model

MAX_DIFF_VALUE_LENGTH = 60  # characters; --json has the whole values


@click.command("show")
@click.argument("models", nargs=-1, required=True, metavar="MODEL [OTHER]")
@click.option("--diff", is_flag=True, help="List the differences between two models. --set changes the second.")
@click.option("--tensors", is_flag=True, help="List the address and shape of every tensor.")
@json_flag
@add_model_flags
def command(models: list[str], diff: bool, tensors: bool, as_json: bool, model_loader: ModelLoader) -> None:
    """Show a model's resolved variant, parameters, memory and FLOPs. No weights are downloaded."""
    if len(models) != (2 if diff else 1):
        raise click.UsageError(f"expected one model, or two with --diff, got {len(models)}.")
    model = model_loader.outline_model(models[-1])
    if diff:
        _print_diff(outline(models[0], registry=get_current_registry()), model, as_json)
    elif as_json:
        _print_model_json(model, include_tensors=tensors)
    else:
        _print_model(model, include_tensors=tensors)


def _print_model_json(model: Model, *, include_tensors: bool) -> None:
    variant = model.variant
    document = {"name": variant.name, "weights": variant.weights, **asdict(costs(model))}
    document["variant"] = variant.to_table()
    document["origins"] = _collect_origins(model)
    if include_tensors:
        document["tensors"] = _collect_shapes(model)
    print_json(document)


def _print_model(model: Model, *, include_tensors: bool) -> None:
    variant = model.variant
    estimate = costs(model)
    click.echo(f"{variant.name}: {variant.description}" if variant.description else variant.name)
    click.echo(f"weights: {variant.weights or 'none'}\n")

    values = variant.to_flat_table()
    key_rows = [(key, _format_value(values[key]), origin) for key, origin in _collect_origins(model).items()]
    print_table(["key", "value", "set by"], key_rows)
    click.echo()

    counts = estimate.parts | {"total": estimate.parameters}
    count_rows = [(kind, count, f"{count / estimate.parameters:.1%}") for kind, count in counts.items()]
    print_table(["part", ">parameters", ">fraction"], count_rows)
    click.echo()

    memory_rows = [[dtype, *map(format_bytes, sizes.values())] for dtype, sizes in estimate.memory.items()]
    print_table(["memory", ">weights", ">cache at full context", ">training, without activations"], memory_rows)
    click.echo(f"\nFLOPs per token: {estimate.flops_per_token:,}")
    if include_tensors:
        click.echo()
        print_table(["tensor", "shape"], _collect_shapes(model).items())


def _print_diff(first: Model, second: Model, as_json: bool) -> None:
    names = [first.variant.name, second.variant.name]
    estimates = [costs(first), costs(second)]
    parameter_counts = [estimate.parameters for estimate in estimates]
    cache_sizes = [estimate.memory["float32"]["cache"] for estimate in estimates]
    flops = [estimate.flops_per_token for estimate in estimates]
    if as_json:
        document = {"models": names, "differences": first.variant.compute_diff(second.variant)}
        print_json(document | {"parameters": parameter_counts, "cache": cache_sizes, "flops_per_token": flops})
        return

    differences = compare_variants(first.variant, second.variant)
    rows: list[list[str | int]] = [[key, *map(_format_layer_values, pair)] for key, pair in differences.items()]
    rows.append(["parameters", *parameter_counts])
    rows.append(["float32 cache at full context", *map(format_bytes, cache_sizes)])
    rows.append(["FLOPs per token", *flops])
    print_table(["key", *names], rows)


def _collect_origins(model: Model) -> dict[str, str]:
    return {key: model.variant.get_origin(key) for key in model.variant.to_flat_table() if key != "description"}


def _collect_shapes(model: Model) -> dict[str, list[int]]:
    return {address: list(tensor.shape) for address, tensor in model.tensors().items()}


def _format_layer_values(layer_values: list[LayerValue]) -> str:
    lines = []
    for value, layers in layer_values:
        text = _format_value(value)
        if len(text) > MAX_DIFF_VALUE_LENGTH:
            text = f"{text[: MAX_DIFF_VALUE_LENGTH // 2]}…{text[-MAX_DIFF_VALUE_LENGTH // 2 :]}"
        lines.append(text if layers is None else f"{text} ({layers})")
    return "\n".join(lines) or "-"


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else format_json(value)
