"""The model: an embedding, a decoder with an optional encoder, and a head."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import chain
from typing import Any, Self, TypedDict, Unpack

import torch
from torch import Tensor, nn

from zoo.config.variant import Variant
from zoo.errors import ZooError
from zoo.interfaces.modules import Embedding, Head, Part
from zoo.interfaces.tokenizer import Tokenizer
from zoo.model.addresses import (
    collect_parts,
    collect_tensors,
    is_weight_module,
    iterate_addressed_modules,
    parse_layer_address,
)
from zoo.model.backbone import Backbone
from zoo.model.context import ActivationTrace, Context, MaskedAttentionBackend
from zoo.model.masks import compute_positions
from zoo.registry.registry import Registry


class ForwardArguments(TypedDict, total=False):
    """The keyword arguments of a forward pass. `Transformer.compute_hidden_states` describes them."""

    input_ids: Tensor | None
    inputs_embeds: Tensor | None
    documents: Tensor | None
    source: Tensor | None
    source_mask: Tensor | None
    losses: list[Tensor] | None


class Transformer(nn.Module):
    """A model assembled from parts. `zoo.load` and `zoo.build` create it."""

    attention_dropout_enabled: bool = True
    """Whether `ctx.attend` applies dropout in training mode."""

    attention_backend: MaskedAttentionBackend | None = None
    """Replaces masked attention in passes without a cache."""

    def __init__(
        self,
        variant: Variant,
        registry: Registry,
        embedding: Embedding,
        encoder: Backbone | None,
        decoder: Backbone,
        head: Head,
    ) -> None:
        super().__init__()
        self.variant = variant
        self.registry = registry
        self.transforms: list[dict[str, Any]] = []  # what was applied to the weights, such as quantization
        self.embedding = embedding
        self.encoder = encoder
        self.decoder = decoder
        self.head = head
        self.tie_weights()
        self.register_load_state_dict_post_hook(_retie_weights)

    def forward(
        self, ids: Tensor | None = None, attention_mask: Tensor | None = None, **arguments: Unpack[ForwardArguments]
    ) -> Tensor:
        """Return logits, `[batch, time, vocab_size]`. The parameters are those of `compute_hidden_states`."""
        return self.head(self.compute_hidden_states(ids, attention_mask, **arguments))

    def compute_hidden_states(
        self,
        ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        documents: Tensor | None = None,
        source: Tensor | None = None,
        source_mask: Tensor | None = None,
        losses: list[Tensor] | None = None,
    ) -> Tensor:
        """Return the head's input, `[batch, time, emb_dim]`.

        Args:
            ids: The decoder's token ids, `[batch, time]`.
            attention_mask: 0 at padding and 1 elsewhere, `[batch, time]`.
            input_ids: The same as `ids`, under the key that Hugging Face tokenizers and collators produce.
            inputs_embeds: Replaces the embedding's output, `[batch, time, emb_dim]`. Token ids are then needed only
                by parts that read `ctx.input_ids`.
            documents: Each token's document id, `[batch, time]`. Documents in one row do not attend to each other.
            source: The encoder's token ids, `[batch, source]`.
            source_mask: The attention mask of `source`.
            losses: A list to which parts append their auxiliary losses.

        Raises:
            ZooError: If the inputs are missing, conflict, or have the wrong shapes.
        """
        if input_ids is not None:
            if ids is not None:
                raise ZooError("the model got both ids and input_ids. Pass only one of them.")
            ids = input_ids
        ctx = self.context(ids, attention_mask, documents, inputs_embeds=inputs_embeds, losses=losses)
        if self.encoder is not None or source is not None:
            self.encode(ctx, source, source_mask)
        return self.decoder(self.embedding(ids) if inputs_embeds is None else inputs_embeds, ctx)

    def run_decoder(self, ctx: Context) -> Tensor:
        """Return the decoder's hidden states for `ctx.input_ids`, in a context that the caller has prepared."""
        return self.decoder(self.embedding(ctx.input_ids), ctx)

    def context(
        self,
        ids: Tensor | None,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        causal: bool = True,
        recording: ActivationTrace | None = None,
        losses: list[Tensor] | None = None,
    ) -> Context:
        """Return the context of a forward pass without a cache. `mask` is the attention mask."""
        inputs = self._validate_inputs(ids, inputs_embeds)
        for name, tensor in (("attention_mask", mask), ("documents", documents), ("ids", ids)):
            if tensor is not None and tensor.shape != inputs.shape[:2]:
                raise ZooError(f"{name} must be [batch, time] = {list(inputs.shape[:2])}, got {list(tensor.shape)}.")
        real = None if mask is None else mask.bool()
        return Context(
            compute_positions(inputs, real, documents),
            position=self.decoder.position,
            causal=causal,
            real=real,
            documents=documents,
            recording=recording,
            losses=losses,
            input_ids=ids,
            attention_dropout_enabled=self.attention_dropout_enabled,
            attention_backend=self.attention_backend,
        )

    def encode(self, ctx: Context, source: Tensor | None, mask: Tensor | None = None) -> None:
        """Run the encoder on the token ids `source`, and store its output in the decoder's `ctx`."""
        if self.encoder is None:
            raise ZooError(f"{self.variant.name} has no encoder, so it takes no `source` ids.")
        if source is None:
            raise ZooError(f"{self.variant.name} has an encoder, so it requires `source` ids.")
        encoder_ctx = self.context(source, mask, causal=False, losses=ctx.losses, recording=ctx.recording)
        ctx.encoded = self.encoder(self.embedding(source), encoder_ctx)
        ctx.encoded_real = torch.ones_like(source, dtype=torch.bool) if mask is None else mask.bool()

    def tie_weights(self) -> None:
        """Make a tied head share the embedding's weight."""
        if not self.head.tied:
            return
        weight: Any = getattr(self.embedding, "weight", None)
        is_weight = isinstance(weight, nn.Parameter) or is_weight_module(weight)
        if not is_weight or weight.shape != self.head.out.weight.shape:
            raise ZooError("a tied head requires an embedding whose `weight` is [vocab_size, emb_dim].")
        self.head.out.weight = weight

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The variant's tokenizer. It is loaded on first use, so a model that gets only ids downloads none."""
        tokenizer = self.variant["tokenizer"].create_part(self.variant.stacks["decoder"].settings)
        if self.variant.chat_template:
            tokenizer.chat_template = self.variant.chat_template
        return tokenizer

    def get_parts(self) -> dict[str, Part]:
        """Return every part, by address."""
        return collect_parts(self)

    def tensors(self) -> dict[str, Tensor]:
        """Return the state dict by address: every parameter and persistent buffer, and a tied tensor once."""
        return collect_tensors(self)

    def get_backbones(self) -> list[Backbone]:
        """Return the encoder, if there is one, and the decoder."""
        return [self.decoder] if self.encoder is None else [self.encoder, self.decoder]

    def get_blocks(self) -> list[nn.Module]:
        """Return the encoder's blocks, then the decoder's."""
        return [block for backbone in self.get_backbones() for block in backbone.blocks]

    def linear_layers(self) -> dict[str, nn.Linear]:
        """Return the linear layers inside the blocks, by address."""
        return {
            address: module
            for address, module in iterate_addressed_modules(self)
            if isinstance(module, nn.Linear) and parse_layer_address(address)
        }

    def set_weight(self, address: str, weight: nn.Parameter | nn.Module) -> None:
        """Replace the weight at `address`, and wherever it is tied, with a parameter or a `zoo.Packed`."""
        self.set_weights({address: weight})

    def set_weights(self, weights: Mapping[str, nn.Parameter | nn.Module]) -> None:
        """Call `set_weight` for each address in `weights`, in one traversal of the model."""
        if not weights:
            return
        modules = dict(iterate_addressed_modules(self))
        replacements = {id(modules[address.removesuffix(".weight")].weight): new for address, new in weights.items()}
        owners = [
            (module, replacements[id(module.weight)])
            for module in self.modules()
            if id(getattr(module, "weight", None)) in replacements
        ]
        for module, weight in owners:
            del module.weight
            module.weight = weight

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self._get_first_float_tensor().device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of the weights and activations."""
        return self._get_first_float_tensor().dtype

    def evaluation_mode(self) -> AbstractContextManager[None]:
        """Disable dropout and gradients inside the context, and restore each module's mode afterwards."""
        return use_evaluation_mode(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Restore the tie after `.to()`, which can replace parameters."""
        super()._apply(fn, recurse)
        self.tie_weights()
        return self

    def _get_first_float_tensor(self) -> Tensor:
        return next(tensor for tensor in chain(self.parameters(), self.buffers()) if tensor.is_floating_point())

    def _validate_inputs(self, ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        """Return the input that determines the batch size and the length."""
        if inputs_embeds is not None:
            emb_dim = self.variant["emb_dim"]
            if inputs_embeds.ndim != 3 or inputs_embeds.shape[2] != emb_dim or inputs_embeds.numel() == 0:
                shape = list(inputs_embeds.shape)
                raise ZooError(f"inputs_embeds must be [batch, time, {emb_dim}] with at least one token, got {shape}.")
            return inputs_embeds
        if ids is None:
            raise ZooError("the model requires input_ids or inputs_embeds.")
        if ids.ndim != 2 or ids.numel() == 0:
            raise ZooError(f"ids must be [batch, time] with at least one token, got {list(ids.shape)}.")
        return ids


def _retie_weights(model: Transformer, _incompatible_keys: object) -> None:
    model.tie_weights()


@contextmanager
def use_evaluation_mode(root: nn.Module) -> Iterator[None]:
    """Disable gradients and training mode, and restore the mode of each submodule of `root` on exit."""
    training_modules = [module for module in root.modules() if module.training]
    try:
        for module in training_modules:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True
