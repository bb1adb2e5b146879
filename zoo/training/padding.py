"""Pads batches to a few fixed widths, so that compiled code and captured graphs can be reused."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from zoo.interfaces.training import IGNORE_INDEX, Batch

MIN_BUCKET_WIDTH = 64


def pad_to_bucket(batch: Batch, block_size: int) -> Batch:
    """Return `batch` padded to the next power of two, or to `block_size` if that is smaller."""
    width = _get_bucket_width(batch.ids.shape[1], block_size)
    batch = pad_batch(batch, width)
    if batch.source is None or batch.source_mask is None:
        return batch
    padding = (0, _get_bucket_width(batch.source.shape[1], block_size) - batch.source.shape[1])
    return replace(batch, source=F.pad(batch.source, padding), source_mask=F.pad(batch.source_mask, padding))


def pad_batch(batch: Batch, width: int) -> Batch:
    """Return `batch` with unscored positions appended up to `width`. They belong to each row's last document."""
    padding = width - batch.ids.shape[1]
    if padding <= 0:
        return batch
    documents = batch.documents
    if documents is not None:
        documents = torch.cat([documents, documents[:, -1:].expand(-1, padding)], dim=1)
    ids = F.pad(batch.ids, (0, padding))
    targets = F.pad(batch.targets, (0, padding), value=IGNORE_INDEX)
    return replace(batch, ids=ids, targets=targets, documents=documents)


def _get_bucket_width(width: int, block_size: int) -> int:
    power_of_two = max(1 << (width - 1).bit_length(), MIN_BUCKET_WIDTH)
    return max(min(power_of_two, block_size), width)
