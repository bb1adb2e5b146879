"""Collects the checks of a part or a plugin, and runs them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any
from unittest import SkipTest

from zoo.errors import ZooError, describe_exception, suggest_names
from zoo.model.assembly import use_seed
from zoo.pretrained.loading import outline
from zoo.registry.plugins import BUILTIN_PACKAGE, Plugin, is_same_package
from zoo.registry.registry import Registry, import_target
from zoo.testing.assertions import ContractError
from zoo.testing.contracts import CheckFunction, format_check_name, list_prerequisites, list_variant_checks
from zoo.testing.part_under_test import PartUnderTest, VariantUnderTest

MAX_VARIANT_PARAMETERS = 150_000_000
EARLIER_FAILURE = "it depends on an earlier failure"


@dataclass(frozen=True)
class Check:
    """One test of one part. Calling it raises `ContractError` if the part violates its contract."""

    part: str
    """The label of the part, plugin or variant under test."""

    name: str

    run: Callable[[], object]

    prerequisites: tuple[str, ...] = ()
    """The names of the same part's checks whose failure would make this one fail too."""

    def __str__(self) -> str:
        return f"{self.part}: {self.name}"

    def __call__(self) -> None:
        """Run the check with a fixed seed, and without the log messages about its temporary models."""
        logger = logging.getLogger("zoo")
        was_disabled = logger.disabled
        logger.disabled = True
        try:
            with use_seed(self.name):
                self.run()
        finally:
            logger.disabled = was_disabled

    def find_failure(self) -> str | None:
        """Run the check, and return its failure message or None. An exception in the part counts as a failure.

        Raises:
            SkipTest: If the part does not provide what the check needs.
        """
        try:
            self()
        except SkipTest:
            raise
        except (ContractError, ZooError) as error:
            return str(error)
        except Exception as error:
            return _describe_crash(error)
        return None


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    check: Check

    failure: str | None = None
    """The failure message, or None if the check passed or was skipped."""

    skip_reason: str | None = None
    """Why the check has no result, or None if it passed or failed."""


def checks(
    plugin: str | Path | None = None, registry: Registry | None = None, *, model: str | None = None, **overrides: Any
) -> list[Check]:
    """Return the checks for everything that a plugin registers, or for the modules of one variant.

    Args:
        plugin: The name of an installed plugin, or the path of a Python file. The default is the registry's
            uninstalled plugins, or else all third-party plugins, or else the built-in one.
        registry: The registry in which to look up the plugin.
        model: A variant whose modules are checked together, instead of the plugin's parts one by one. Parts that
            depend on each other need this.
        **overrides: Keys that change `model`, such as smaller sizes.

    Raises:
        ZooError: If no enabled plugin has that name, or if `model` is unknown, invalid or too large.
    """
    registry = registry or Registry()
    if plugin is not None and str(plugin).endswith(".py"):
        registry = registry.copy_with_plugin(plugin)
        plugin = None
    selected_plugins = _select_plugins(registry, plugin)
    if model is not None:
        return _list_variant_checks(VariantUnderTest(registry, "model", model, overrides))
    if overrides:
        raise ZooError(f"the overrides {', '.join(overrides)} change a variant, and so require `model` (--model).")
    return [check for selected in selected_plugins for check in _iterate_plugin_checks(registry, selected)]


def check_part(kind: str, part: str | type, registry: Registry | None = None, **options: Any) -> None:
    """Run all checks of `kind` on one part.

    Args:
        kind: The part's kind, such as "norm".
        part: A class, or a registered name.
        registry: The registry that supplies the model's other parts.
        **options: The part's options.

    Raises:
        ContractError: If any check fails. The message has one line for each failure.
    """
    part_under_test = PartUnderTest(registry or Registry(), kind, part, options)
    results = run_checks(_list_part_checks(part_under_test))
    failures = [f"{result.check}: {result.failure}" for result in results if result.failure]
    if failures:
        raise ContractError("\n".join(failures))


def run_checks(checks: Iterable[Check]) -> Iterator[CheckResult]:
    """Run `checks` in order and yield their results, so that one fault is reported once.

    A check is skipped if a prerequisite did not pass, or if it fails with a message that was already reported.
    """
    unpassed_checks: set[tuple[str, str]] = set()
    reported_failures: list[tuple[Check, str]] = []
    for check in checks:
        if any((check.part, name) in unpassed_checks for name in check.prerequisites):
            result = CheckResult(check, skip_reason=EARLIER_FAILURE)
        else:
            result = _run_check(check, reported_failures)
        if result.failure is not None:
            reported_failures.append((check, result.failure))
        if result.failure is not None or result.skip_reason is not None:
            unpassed_checks.add((check.part, check.name))
        yield result


def _run_check(check: Check, reported_failures: list[tuple[Check, str]]) -> CheckResult:
    try:
        failure = check.find_failure()
    except SkipTest as skip:
        return CheckResult(check, skip_reason=str(skip))
    if failure is not None and _is_reported(check, failure, reported_failures):
        return CheckResult(check, skip_reason=EARLIER_FAILURE)
    return CheckResult(check, failure)


def _is_reported(check: Check, failure: str, reported_failures: list[tuple[Check, str]]) -> bool:
    """Return whether an earlier failure has the same cause: the same part's, or a plugin's import error."""
    return any(
        failure in earlier_failure and (earlier.part == check.part or earlier.name == "loads")
        for earlier, earlier_failure in reported_failures
    )


def _describe_crash(error: Exception) -> str:
    frames = extract_tb(error.__traceback__)
    plugin_frames = [frame for frame in frames if not {"torch", "zoo"} & set(Path(frame.filename).parts)]
    frame = (plugin_frames or frames)[-1]
    return f"It crashed at {Path(frame.filename).name}:{frame.lineno} with {describe_exception(error)}"


def _select_plugins(registry: Registry, name: str | Path | None) -> list[Plugin]:
    enabled = [plugin for plugin in registry.plugins if plugin.enabled]
    if name is None:
        third_party = [plugin for plugin in enabled if plugin.name != BUILTIN_PACKAGE]
        uninstalled = [plugin for plugin in third_party if not plugin.installed]
        return uninstalled or third_party or enabled
    matching = [plugin for plugin in enabled if is_same_package(plugin.name, Path(name).name)]
    if not matching:
        suggestion = suggest_names(name, [plugin.name for plugin in enabled])
        raise ZooError(f'no installed plugin is called "{name}". {suggestion}')
    return matching


def _iterate_plugin_checks(registry: Registry, plugin: Plugin) -> Iterator[Check]:
    yield Check(plugin.name, "loads", partial(_assert_plugin_loads, registry, plugin))
    for kind, names in registry.list_plugin_entries(plugin.name).items():
        for name in names:
            if kind == "variant":
                yield Check(f'variant "{name}"', "assembles", partial(outline, name, registry=registry))
            elif kind != "kind":
                yield from _list_part_checks(PartUnderTest(registry, kind, name))


def _assert_plugin_loads(registry: Registry, plugin: Plugin) -> None:
    if errors := registry.list_plugin_errors(plugin):
        raise ContractError(" ".join(errors))


def _list_part_checks(part: PartUnderTest) -> list[Check]:
    load_check = Check(part.label, "loads", lambda: part.part_class)
    if load_check.find_failure():
        return [load_check]
    contract = import_target(part.registry.get_kind(part.kind).contract)
    return _create_checks(part, contract(part) if contract else ())


def _list_variant_checks(variant: VariantUnderTest) -> list[Check]:
    meta_model = outline(str(variant.part), registry=variant.registry, **variant.host_variant)
    parameter_count = sum(parameter.numel() for parameter in meta_model.parameters())
    if parameter_count > MAX_VARIANT_PARAMETERS:
        raise ZooError(
            f"{variant.label} has {parameter_count:,} parameters, and the checks allow {MAX_VARIANT_PARAMETERS:,}. "
            "Make it smaller with overrides, such as --set emb_dim=64."
        )
    return _create_checks(variant, list_variant_checks())


def _create_checks(part: PartUnderTest, functions: Iterable[CheckFunction]) -> list[Check]:
    return [
        Check(part.label, format_check_name(function), partial(function, part), list_prerequisites(function))
        for function in functions
    ]
