"""The data for calibration and comparison: the user's, split as for training, or text that the model generates."""

import json
import math
from pathlib import Path
from typing import Any

from tqdm import tqdm

from zoo.checkpoint.transforms import fingerprint_tensors
from zoo.config.training_options import TrainingOptions
from zoo.data.batches import PackedDataset
from zoo.data.corpus import Split, tokenize_dataset
from zoo.data.sources import Data, DataSource
from zoo.data.summary import DatasetSummary
from zoo.errors import ZooError
from zoo.filesystem import get_cache_directory, write_atomically
from zoo.generation.engine import Engine
from zoo.interfaces.training import Batch
from zoo.model.addresses import derive_seed
from zoo.pretrained.model import Model

BLOCK_SIZE = 256
BATCH_SIZE = 4
GENERATION_BATCH_SIZE = 32
HELD_OUT_TOKENS = 4096


def build_calibration_batches(
    model: Model, token_count: int, data: DataSource | None, val_data: DataSource | None
) -> list[Batch]:
    """Return about `token_count` tokens, none of which `build_validation_batches` returns."""
    val_fraction = TrainingOptions.val_fraction if data is not None and val_data is None else 0.0
    if data is None:
        data = generate_calibration_text(model, token_count, "train")
    training_split, _ = tokenize_dataset(model, DatasetSummary(Data(data)), val_fraction)
    return _split_into_batches(model, training_split, token_count, "data")


def build_validation_batches(model: Model, data: DataSource | None, val_data: DataSource | None) -> list[Batch]:
    """Return batches of `val_data`, or else of the held-out split of `data`, or else of generated text."""
    if data is not None and val_data is None:
        _, held_out_split = tokenize_dataset(model, DatasetSummary(Data(data)), TrainingOptions.val_fraction)
        return _split_into_batches(model, held_out_split, HELD_OUT_TOKENS, "data")
    if val_data is None:
        val_data = generate_calibration_text(model, HELD_OUT_TOKENS // 2, "validate")
    whole_split, _ = tokenize_dataset(model, DatasetSummary(Data(val_data)), 0.0)
    return _split_into_batches(model, whole_split, HELD_OUT_TOKENS, "val_data")


def generate_calibration_text(model: Model, token_count: int, purpose: str) -> Path:
    """Return a cached file with about `token_count` tokens sampled from the model. Each purpose has its own seeds."""
    if model.encoder is not None:
        raise ZooError("an encoder-decoder model cannot generate calibration text. Pass data with source and target.")
    settings_key = derive_seed(model.variant.to_table(), purpose, token_count)
    path = (
        get_cache_directory("generated-text") / f"{fingerprint_tensors(model.tensors().items())}-{settings_key:x}.jsonl"
    )
    if path.is_file():
        return path

    sample_length = min(BLOCK_SIZE, model.variant["context_length"]) - 1
    prompt = "" if model.tokenizer.start_id is not None else "the"
    options: Any = dict.fromkeys(model.variant.generation)  # Turns off the variant's defaults.
    options |= {"temperature": 1.0, "ignore_end": True, "skip_special": False, "max_new_tokens": sample_length}
    engine = Engine(model, GENERATION_BATCH_SIZE, frozen_model=True)
    sample_count = math.ceil(token_count / sample_length)
    requests = [engine.submit(prompt, **options, seed=derive_seed(purpose, index)) for index in range(sample_count)]
    lines = []
    for request in tqdm(requests, "Generating calibration text", delay=2, disable=None):
        (completion,) = engine.finish(request)
        lines.append(json.dumps({"text": prompt + completion.text}) + "\n")
    with write_atomically(path, overwrite=True) as temporary_path:
        temporary_path.write_text("".join(lines))
    return path


def _split_into_batches(model: Model, split: Split, token_count: int, parameter_name: str) -> list[Batch]:
    if len(split.tokens) < 2:
        raise ZooError(f"{parameter_name} has too little text.")
    dataset = PackedDataset(split, min(BLOCK_SIZE, model.variant["context_length"]))
    batches = dataset.iterate_batches(token_count, BATCH_SIZE)
    return [batch.map_tensors(lambda tensor: tensor.to(model.device)) for batch in batches]
