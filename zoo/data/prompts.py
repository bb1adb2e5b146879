"""Reads prompts from a file or a pipe, in bounded memory."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Self

from zoo.data.files import DataFile
from zoo.data.lists import iterate_list_items
from zoo.data.rows import ColumnSpecification, parse_column_mapping
from zoo.errors import ZooError, add_error_context
from zoo.generation.generation_config import GenerationConfig
from zoo.generation.request import MAX_PROMPT_CHARACTERS, Prompt, Request


class PromptFile:
    """The prompts in a file or a pipe: one on each line, in JSON, or in the column `prompt` of a table.

    Use it as a context manager. It can be iterated any number of times.

    Args:
        source: A path, or a binary stream such as standard input.
        column: The column that holds the prompts, as "Question" or "prompt=Question".
        encoding: The encoding, as `open` takes it. The default is UTF-8.
    """

    def __init__(
        self, source: Path | BinaryIO, *, column: ColumnSpecification = None, encoding: str | None = None
    ) -> None:
        column_mapping = parse_column_mapping(column, default_name="prompt")
        if unknown_names := column_mapping.keys() - {"prompt"}:
            raise ZooError(f'column: a prompt file has only the column "prompt", got "{min(unknown_names)}".')
        self.column_names = list(column_mapping.values()) or ["prompt"]
        self._cleanup = ExitStack()
        if isinstance(source, Path) and source.is_file():
            self.file = DataFile(source, encoding)
            return
        # The prompts are read twice, and a pipe can be read only once.
        copy_path = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "prompts")
        with source.open("rb") if isinstance(source, Path) else source as stream, copy_path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        self.file = DataFile(copy_path, encoding, display_name=str(source) if isinstance(source, Path) else "stdin")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._cleanup.close()

    def __iter__(self) -> Iterator[Prompt]:
        return (prompt for _, prompt in iterate_list_items(self.file, self.column_names))

    def validate_prompts(self, config: GenerationConfig) -> int:
        """Return the number of prompts.

        Raises:
            ZooError: If there are none, or if one is not valid under `config`. The message names its line.
        """
        prompt_count = 0
        for location, prompt in iterate_list_items(self.file, self.column_names):
            with add_error_context(location):
                Request(config, prompt)
            prompt_count += 1
        if not prompt_count:
            raise ZooError(f"{self.file} has no prompts.")
        return prompt_count


def read_piped(pipe: BinaryIO, encoding: str | None = None) -> str:
    """Return the content of `pipe` as one prompt, without the line ending that `echo` adds."""
    try:
        text = io.TextIOWrapper(pipe, encoding=encoding or "utf-8-sig").read(MAX_PROMPT_CHARACTERS + 2)
    except UnicodeError:
        raise ZooError(f"stdin is not {encoding or 'UTF-8'} text. Set --encoding.") from None
    except LookupError:
        raise ZooError(f'encoding: "{encoding}" is not a known text encoding.') from None
    return text.removesuffix("\n")
