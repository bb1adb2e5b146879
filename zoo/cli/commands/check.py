"""The `zoo check` command."""

from typing import Any

import click

from zoo.cli.flags import add_registry_flags, get_current_registry, json_flag, parse_settings
from zoo.cli.printing import print_json
lazy from zoo.testing.suite import CheckResult, checks, run_checks


@click.command("check")
@click.argument("plugin_name", metavar="[PLUGIN]", required=False)
@click.option("--model", metavar="VARIANT", help="Check this variant's modules together, for parts that cooperate.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a key of the --model variant.")
@json_flag
@add_registry_flags
def command(plugin_name: str | None, model: str | None, settings: list[str], as_json: bool) -> None:
    """Test a plugin's parts against their contracts.

    PLUGIN is the name of an installed package, or a Python file. The default is the files given with --plugin, or
    else all installed third-party plugins, or else the built-in parts.
    """
    overrides = parse_settings(settings, "--set")
    if reserved_keys := overrides.keys() & {"plugin", "registry", "model", "seed", "device", "dtype", "plugins"}:
        raise click.UsageError(f"--set {min(reserved_keys)}: this is not a key of a variant.")
    results = []
    for result in run_checks(checks(plugin_name, get_current_registry(), model=model, **overrides)):
        results.append(result)
        if not as_json:
            click.echo(_format_result(result))

    failed_count = sum(result.failure is not None for result in results)
    skipped_count = sum(result.skip_reason is not None for result in results)
    passed_count = len(results) - failed_count - skipped_count
    if as_json:
        counts = {"passed": passed_count, "failed": failed_count, "skipped": skipped_count}
        print_json(counts | {"results": [_serialize_result(result) for result in results]})
    elif skipped_count:
        click.echo(f"\n{passed_count} passed, {failed_count} failed, {skipped_count} skipped")
    else:
        click.echo(f"\n{passed_count} passed, {failed_count} failed")
    raise SystemExit(1 if failed_count else 0)


def _format_result(result: CheckResult) -> str:
    if result.failure is not None:
        return f"FAIL  {result.check}\n      {result.failure}"
    if result.skip_reason is not None:
        return f"skip  {result.check} ({result.skip_reason})"
    return f"ok    {result.check}"


def _serialize_result(result: CheckResult) -> dict[str, Any]:
    return {
        "part": result.check.part,
        "check": result.check.name,
        "failure": result.failure,
        "skip_reason": result.skip_reason,
    }
