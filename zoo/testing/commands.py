"""Checks of CLI commands."""

import click
from click.testing import CliRunner

from zoo.testing.assertions import assert_true
from zoo.testing.part_under_test import PartUnderTest


def has_help(part: PartUnderTest) -> None:
    """The part is a click command with a help text, and its `--help` succeeds."""
    command = part.part_class
    assert_true(isinstance(command, click.Command), f"It is a {type(command).__name__}, expected a click.Command.")
    assert_true(command.help, "It has no help text. Give its function a docstring.")
    exit_code = CliRunner().invoke(command, ["--help"]).exit_code
    assert_true(exit_code == 0, f"Its --help exits with code {exit_code}.")
