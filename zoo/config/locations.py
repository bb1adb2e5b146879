"""Locations of a model's files: a local path, a hub id, or a file in a hub repository, with an optional `@revision`."""

import re
from pathlib import Path

NAME_PATTERN = r"\w[\w.-]*"
FILE_PATTERN = rf"(/{NAME_PATTERN})+\.[A-Za-z]\w*"
HUB_ID = re.compile(rf"{NAME_PATTERN}(/{NAME_PATTERN}({FILE_PATTERN})?)?(@[\w./-]+)?", re.ASCII)


def is_hub_id(location: str) -> bool:
    """Return whether `location` has the form `name`, `owner/name` or `owner/name/file.extension`."""
    return bool(HUB_ID.fullmatch(location))


def resolve_location(location: str, base: str | None) -> str:
    """Return a hub id unchanged, and a local path as an absolute path. A relative path starts at `base`."""
    if base and is_hub_id(base):  # A file on the hub can refer only to its own repository or to another one.
        return base if location == "." else location
    path = Path(base or ".", Path(location).expanduser())
    if is_hub_id(location) and not path.exists():
        return location
    return str(path.resolve())
