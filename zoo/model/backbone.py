"""A decoder or an encoder: everything between the token embedding and the head."""

from collections.abc import Container

from torch import Tensor, nn

from zoo.interfaces.modules import Block, LayerInputs, Norm, Position, Stack
from zoo.model.context import Context


class Backbone(nn.Module):
    """Adds position information, lets the `stack` part run the blocks, and applies the final norm."""

    def __init__(
        self,
        *,
        layer_inputs: LayerInputs | None,
        position: Position,
        embedding_norm: Norm | None,
        drop_rate: float,
        blocks: list[Block],
        stack: Stack,
        final_norm: Norm | None,
    ) -> None:
        super().__init__()
        self.layer_inputs = layer_inputs
        self.position = position
        self.embedding_norm = nn.Identity() if embedding_norm is None else embedding_norm
        self.dropout = nn.Dropout(drop_rate)
        self.blocks = nn.ModuleList(blocks)
        self.stack = stack
        self.final_norm = nn.Identity() if final_norm is None else final_norm
        self.kv_source_layers: Container[int] | None = None  # the layers that `kv_layer` reads, if they are known

    def forward(self, x: Tensor, ctx: Context, layers: range | None = None) -> Tensor:
        """Map the embedding's output to hidden states, both `[batch, time, emb_dim]`.

        A pipeline stage passes its own `layers`. Only the first stage embeds positions, and only the last one applies
        the final norm.
        """
        blocks = list(self.blocks)
        start, stop = (0, len(blocks)) if layers is None else (layers.start, layers.stop)
        ctx.enter_stack(self.position, self.kv_source_layers)
        if start == 0:
            if self.layer_inputs is not None:
                self.layer_inputs(x, ctx)
            x = self.position.embed(x, ctx.positions)
            x = self.dropout(self.embedding_norm(x))
        x = self.stack(x, ctx, blocks[start:stop])
        ctx.exit_stack()
        return self.final_norm(x) if stop == len(blocks) else x
