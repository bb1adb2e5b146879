"""Selects parameters by address, for the options `freeze` and `lr_multipliers`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from zoo.errors import ZooError


def match_addresses(pattern: str, addresses: Iterable[str], option_name: str) -> list[str]:
    """Return the `addresses` that match the glob `pattern`, or that are inside a module that matches it.

    Raises:
        ZooError: If there are none. The message names `option_name`.
    """
    matches = [
        address for address in addresses if fnmatchcase(address, pattern) or fnmatchcase(address, f"{pattern}.*")
    ]
    if not matches:
        raise ZooError(f'{option_name}: "{pattern}" matches no parameter. See `zoo show MODEL --tensors`.')
    return matches
