"""The `zoo` command. Each subcommand parses its flags, calls the Python API and prints the result.

Startup imports no torch, so `--help` and `list` answer at once.
"""

import atexit
import gc
import logging
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from zoo.cli.flags import CommandLine, add_registry_flags
from zoo.errors import ZooError
from zoo.hardware import tune_process_allocator

BUILTIN_COMMANDS = (
    *("list", "show", "generate", "chat", "train", "eval", "distill", "quantize", "prune"),
    *("ablate", "report", "inspect", "serve"),
    *("export", "push", "bench", "plugins", "new-plugin", "check", "schema"),
)


class CommandGroup(click.Group):
    """Imports a built-in or plugin command only when it runs, and turns a `ZooError` into one line on stderr."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.obj = CommandLine(args)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        with suppress(ZooError):  # Help must work also when a registry file is invalid.
            return list(dict.fromkeys([*BUILTIN_COMMANDS, *ctx.obj.registry.list_names("command")]))
        return list(BUILTIN_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in BUILTIN_COMMANDS:
            return import_module(f"zoo.cli.commands.{name.replace('-', '_')}").command
        if name in self.list_commands(ctx):
            return ctx.obj.registry.get_entry("command", name).import_part()
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List a plugin's command without importing it, so that it cannot slow down or break the help."""
        rows = []
        for name in self.list_commands(ctx):
            command = self.get_command(ctx, name) if name in BUILTIN_COMMANDS else None
            rows.append((name, command.get_short_help_str(80) if command else "Provided by a plugin."))
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("zoo")
        handler = DeduplicatingHandler()
        logger.addHandler(handler)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click exits quietly on this one.
            raise
        except (ZooError, OSError) as error:
            raise click.ClickException(str(error)) from None
        finally:
            logger.removeHandler(handler)


class DeduplicatingHandler(logging.Handler):
    """Prints each distinct log message once, to stderr."""

    def __init__(self) -> None:
        super().__init__()
        self.printed_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self.printed_messages:
            self.printed_messages.add(message)
            click.echo(f"Note: {message}", err=True)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="gpt-zoo")
@add_registry_flags
def main() -> None:
    """Assemble GPT models from interchangeable parts, and run them."""


def run() -> None:
    """The entry point of the `zoo` process, which may change process-wide settings."""
    gc.set_threshold(100_000)  # Importing torch creates many objects and no garbage.
    atexit.register(_skip_final_garbage_collection)
    tune_process_allocator()
    main(prog_name="zoo")


def _skip_final_garbage_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings report every object that outlives the interpreter as a leak.
        gc.freeze()
