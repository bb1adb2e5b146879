"""`zoo.inspect`: an interactive page with a model's attention and logit lens for one text."""

import base64
import gzip
import html
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.filesystem import check_output_path
from zoo.inspection.tracing import Trace, format_token
from zoo.model.addresses import parse_layer_address
from zoo.pretrained.loading import ensure_model
from zoo.pretrained.model import Model
from zoo.reports.divergence import compute_divergences, describe_divergence
from zoo.reports.pages import render_page, write_page

MAX_TOKENS = 256
MAX_LABEL_CHANGES = 3

type ModelSource = Model | str | Path


@dataclass(frozen=True)
class InspectionPage:
    """A page that displays itself in a notebook."""

    html: str = field(repr=False)
    """The complete HTML document."""

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


@overload
def inspect(
    model: ModelSource, text: str, out: None = None, *, target: str = "", compare: ModelSource | None = None
) -> InspectionPage: ...


@overload
def inspect(
    model: ModelSource,
    text: str,
    out: str | Path,
    *,
    target: str = "",
    compare: ModelSource | None = None,
    overwrite: bool = False,
) -> Path: ...


def inspect(
    model: ModelSource,
    text: str,
    out: str | Path | None = None,
    *,
    target: str = "",
    compare: ModelSource | None = None,
    overwrite: bool = False,
) -> Path | InspectionPage:
    """Show what each token of `text` attends to, and what each layer would predict.

    Args:
        model: A model, or its name or directory.
        text: At most 256 tokens. For an encoder-decoder model, it is the encoder's input.
        out: The HTML file to write.
        target: For an encoder-decoder model, the decoder's text.
        compare: A second model. The page then also shows where the two diverge, by layer and token.
        overwrite: Whether to replace `out` if it exists.

    Returns:
        The path `out`, or without it, a page that displays itself in a notebook.

    Raises:
        ZooError: The text is too long, the models tokenize it differently, or `out` exists.
    """
    if out is not None:
        check_output_path(out, overwrite)
    models = [ensure_model(source) for source in (model, compare) if source is not None]
    traces = [_trace_model(traced_model, text, target) for traced_model in models]
    names = _name_models(models)
    data: dict[str, Any] = {
        "models": [_describe_trace(*arguments) for arguments in zip(names, models, traces, strict=True)],
        "divergence": [],
    }
    finding = None
    if compare is not None:
        rows = compute_divergences(models, traces)
        finding = describe_divergence(rows, traces[0].tokens)
        data["divergence"] = [{"label": row.label, "layers": row.layers, "values": row.divergences} for row in rows]

    page = render_page("inspect.html", names=names, finding=finding, data=data)
    return InspectionPage(page) if out is None else write_page(page, out, overwrite)


def _trace_model(model: Model, text: str, target: str) -> Trace:
    for sequence in [text + target] if model.encoder is None else [text, target]:
        if (token_count := len(model.tokenizer.encode(sequence))) > MAX_TOKENS:
            raise ZooError(f"the text has {token_count} tokens, and a page shows at most {MAX_TOKENS}.")
    return model.trace(text, target=target)


def _name_models(models: list[Model]) -> list[str]:
    names = [model.variant.name for model in models]
    if len(names) == 2 and names[0] == names[1]:
        differences = models[0].variant.compute_diff(models[1].variant)
        changes = [f"{key}={value}" for key, (_, value) in differences.items() if value is not None]
        names[1] += f" with {', '.join(changes[:MAX_LABEL_CHANGES])}" if changes else " (second)"
    return names


def _describe_trace(name: str, model: Model, trace: Trace) -> dict[str, Any]:
    lens = [
        [[(token, round(probability, 5) if probability >= 0 else 0) for token, probability in top] for top in layer]
        for layer in trace.predictions
    ]  # The comparison also replaces NaN, which JSON does not allow.
    return {
        "name": name,
        "sequences": {
            "text": trace.tokens,
            "source": [format_token(model.tokenizer, token_id) for token_id in trace.source_ids],
        },
        "attention": list(_describe_attention(model, trace)),
        "lens": lens,
    }


def _describe_attention(model: Model, trace: Trace) -> Iterator[dict[str, Any]]:
    parts = model.get_parts()
    for address, pattern in trace.attention.items():
        stack, layer, _ = parse_layer_address(address) or (address, "", "")
        is_cross_attention = getattr(parts[address], "reads_encoder", False)
        label = f"{layer}" if model.encoder is None else f"{stack} {layer}"
        yield {
            "label": f"{label}, cross-attention" if is_cross_attention else label,
            "address": address,
            "queries": "source" if stack == "encoder" else "text",
            "keys": "source" if stack == "encoder" or is_cross_attention else "text",
            "headCount": len(pattern),
            "weights": _encode_weights(pattern),
        }


def _encode_weights(pattern: Tensor) -> str:
    """Store each weight's square root in one byte, which keeps it within 0.004 and small weights more exactly."""
    codes = (pattern.float().nan_to_num().clamp(0, 1).sqrt() * 255).round().to(torch.uint8)
    return base64.b64encode(gzip.compress(codes.cpu().numpy().tobytes(), compresslevel=3, mtime=0)).decode()
