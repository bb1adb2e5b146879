"""The local paths that a model was loaded from, which no output may replace."""

from collections import deque
from pathlib import Path

from zoo.checkpoint.model_files import MANIFEST, PEFT_CONFIG, list_model_files
from zoo.checkpoint.repository import Files
from zoo.config.variant import Variant
from zoo.filesystem import read_toml


def list_input_paths(variant: Variant) -> list[Path]:
    """Return the directories and files of the variant's weights, of its tokenizer and of any adapter's base."""
    tokenizer = variant["tokenizer"]
    location_options = [name for name, option in tokenizer.signature.options.items() if option.is_location]
    locations = deque([variant.weights, *(tokenizer.options.get(name) for name in location_options)])
    paths: list[Path] = []
    while locations:
        location = locations.popleft()
        if not isinstance(location, str) or not Path(location).exists() or Path(location) in paths:
            continue
        paths.append(Path(location))
        if Path(location).is_file():
            continue
        files = Files(location)
        paths += [Path(location, name) for name in list_model_files(files)]
        locations.append(files.read_json(PEFT_CONFIG).get("base_model_name_or_path"))
        if files.find_file(MANIFEST):
            transforms = read_toml(files.fetch_file(MANIFEST)).get("transforms", [])
            locations += [transform.get("base") for transform in transforms if transform["type"] == "adapter"]
    return paths
