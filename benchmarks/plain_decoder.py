"""The GPU baseline: a plain decoder with gpt-fast's recipe of a static KV cache, torch.compile and CUDA graphs.

It shares the layers of a gpt-zoo model with GPT-2's or Llama's parts, and has a forward pass of its own.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def apply_linear(layer, x):
    return F.linear(x, layer.weight, layer.bias)


class PlainDecoder(nn.Module):
    def __init__(self, model, batch_size, max_length):
        super().__init__()
        self.embedding = model.embedding
        self.backbone = model.decoder
        self.is_llama = hasattr(self.backbone.blocks[0].feedforward, "gate")
        attention = self.backbone.blocks[0].attention
        self.head_counts = [attention.n_heads, attention.n_kv_heads, attention.n_kv_heads]
        self.head_dim = attention.head_dim
        for index in range(2 * len(self.backbone.blocks)):
            cache = model.embedding.weight.new_zeros(batch_size, attention.n_kv_heads, max_length, self.head_dim)
            self.register_buffer(f"cache_{index}", cache)
        self.register_buffer("mask", torch.ones(max_length, max_length, dtype=torch.bool, device=model.device).tril())
        if self.is_llama:
            positions = torch.arange(max_length, device=model.device)
            angles = positions[:, None] * self.backbone.position.compute_frequencies(self.head_dim, positions)
            self.register_buffer("rotations", torch.stack([angles.cos(), angles.sin()], 1))
        # gpt-fast lets Inductor generate the attention of one sequence. A batch is faster in torch's fused kernel.
        self.uses_math_attention = batch_size == 1
        options = {"triton.cudagraphs": True, "coordinate_descent_tuning": True}
        self.select_compiled = torch.compile(self.select_next_tokens, fullgraph=True, dynamic=False, options=options)

    def forward(self, ids, positions):
        """Return the logits of each row's last token."""
        x = F.embedding(ids, self.embedding.weight)
        if not self.is_llama:
            x = x + F.embedding(positions, self.backbone.position.weight)
        for index, block in enumerate(self.backbone.blocks):
            x = x + self.compute_attention(index, block.attention, self.apply_norm(block.attention_norm, x), positions)
            x = x + self.compute_feedforward(block.feedforward, self.apply_norm(block.feedforward_norm, x))
        return F.linear(self.apply_norm(self.backbone.final_norm, x[:, -1]), self.embedding.weight)

    def apply_norm(self, norm, x):
        if self.is_llama:
            return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)

    def compute_attention(self, index, attention, x, positions):
        heads = apply_linear(attention.qkv, x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        q, k, v = heads.split(self.head_counts, dim=1)
        if self.is_llama:
            q, k = self.apply_rope(q, positions), self.apply_rope(k, positions)
        keys, values = getattr(self, f"cache_{2 * index}"), getattr(self, f"cache_{2 * index + 1}")
        keys[:, :, positions] = k
        values[:, :, positions] = v
        mask = self.mask[None, None, positions]
        output = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=self.is_llama)
        return apply_linear(attention.out, output.transpose(1, 2).flatten(2))

    def apply_rope(self, x, positions):
        cos, sin = self.rotations[positions].unbind(1)
        real, imaginary = x.chunk(2, -1)
        return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).to(x.dtype)

    def compute_feedforward(self, mlp, x):
        if self.is_llama:
            return apply_linear(mlp.down, F.silu(apply_linear(mlp.gate, x)) * apply_linear(mlp.up, x))
        return apply_linear(mlp.down, F.gelu(apply_linear(mlp.up, x), approximate="tanh"))

    def select_next_tokens(self, ids, positions):
        return self(ids, positions).argmax(-1, keepdim=True)

    @torch.no_grad()
    def generate_greedily(self, prompt_ids, token_count):
        """Return `token_count` new tokens for each row. The host waits for the device only at the end."""
        positions = torch.arange(prompt_ids.shape[1], device=prompt_ids.device)
        token_ids = [self.select_next_tokens(prompt_ids, positions)]
        position = positions[-1:] + 1
        with sdpa_kernel(SDPBackend.MATH) if self.uses_math_attention else nullcontext():
            for _ in range(token_count - 1):
                token_ids.append(self.select_compiled(token_ids[-1], position).clone())
                position += 1
        return torch.cat(token_ids, 1).tolist()
