"""Draws a model's architecture as nested HTML boxes, for notebooks."""

from html import escape
from itertools import groupby

from torch import nn

from zoo.inspection.costs import count_parameters
from zoo.model.addresses import get_part_metadata
from zoo.model.backbone import Backbone
from zoo.model.transformer import Transformer

HUES_BY_KIND = {"embedding": 40, "position": 80, "norm": 130, "attention": 210, "feedforward": 280, "head": 10}


def render_diagram(model: Transformer) -> str:
    """Return an HTML fragment in which data flows from top to bottom. Identical adjacent layers are drawn once."""
    backbones = [_render_backbone(name, getattr(model, name)) for name in model.variant.stacks]
    contents = _join_with_arrows([_render_module(model.embedding), *backbones, _render_module(model.head)])
    box = _render_box(f"{model.variant.name}: {count_parameters(model):,} parameters", contents)
    return f'<div style="font: 13px sans-serif; text-align: center; max-width: 36em">{box}</div>'


def _render_backbone(name: str, backbone: Backbone) -> str:
    block_groups = groupby(_render_module(block) for block in backbone.blocks)
    blocks = _join_with_arrows([_render_box(f"{len(list(group))} ×", html) for html, group in block_groups])
    if not backbone.stack.is_sequential:
        blocks = _render_box(f"stack: {backbone.stack.choice}", blocks)
    inputs = [backbone.layer_inputs, backbone.position, backbone.embedding_norm]
    boxes = [_render_module(module) for module in inputs if module is not None]
    return _render_box(name, _join_with_arrows([*boxes, blocks, _render_module(backbone.final_norm)]))


def _render_module(module: nn.Module) -> str:
    """Return a box for a part. Any other module contributes only the parts inside it."""
    contents = "".join(html for html, _ in groupby(_render_module(child) for child in module.children()))
    metadata = get_part_metadata(module)
    if metadata is None:
        return contents
    label = f"{metadata.choice.kind}: {metadata.choice}"
    if parameter_count := count_parameters(module):
        label += f" · {parameter_count:,}"
    return _render_box(label, contents, HUES_BY_KIND.get(metadata.choice.kind))


def _join_with_arrows(boxes: list[str]) -> str:
    return "<div>↓</div>".join(box for box in boxes if box)


def _render_box(label: str, contents: str, hue: int | None = None) -> str:
    background = "none" if hue is None else f"hsla({hue}, 70%, 55%, 0.2)"
    style = f"border: 1px solid #8888; border-radius: 6px; margin: 3px; padding: 4px 8px; background: {background}"
    return f'<div style="{style}">{escape(label)}{contents}</div>'
