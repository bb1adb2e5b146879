"""Names for the types that interfaces receive from layers that they may not import.

Annotate an override with the public class, such as `zoo.Model`, to have it type-checked.
"""

from typing import Any

type Model = Any  # zoo.Model
type Data = Any  # zoo.Data
type Files = Any  # zoo.Files
