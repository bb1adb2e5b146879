"""GPT-2 training in plain PyTorch with the usual fast recipe, as a baseline.

It has bfloat16 autocast, fused attention, a vocabulary padded to 50,304, the loss inside `torch.compile`, CUDA graphs
and fused AdamW.
"""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB_SIZE = 50304
EMB_DIM = 768
HEAD_COUNT = 12
LAYER_COUNT = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(EMB_DIM)
        self.qkv = nn.Linear(EMB_DIM, 3 * EMB_DIM)
        self.attention_output = nn.Linear(EMB_DIM, EMB_DIM)
        self.mlp = nn.Sequential(
            nn.LayerNorm(EMB_DIM), nn.Linear(EMB_DIM, 4 * EMB_DIM), nn.GELU("tanh"), nn.Linear(4 * EMB_DIM, EMB_DIM)
        )

    def forward(self, x):
        projections = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (projection.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2) for projection in projections)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PlainGPT(nn.Module):
    def __init__(self, context_length):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, EMB_DIM)
        self.positions = nn.Parameter(torch.empty(context_length, EMB_DIM))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYER_COUNT)), nn.LayerNorm(EMB_DIM))
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids, targets):
        logits = F.linear(self.blocks(self.embedding(ids) + self.positions), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train_plain_gpt(token_ids, batch_size, block_size, step_count, on_step):
    """Train on random windows of `token_ids`, and call `on_step` with each step's metrics."""
    model = PlainGPT(block_size).cuda()
    compiled_model = torch.compile(model, mode="reduce-overhead")
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), weight_decay=0.01, fused=True)
    windows = token_ids.cuda().unfold(0, block_size + 1, 1)
    for step in range(1, step_count + 1):
        rows = windows[torch.randint(len(windows), (batch_size,), device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled_model(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        on_step({"step": step, "loss": loss.item()})
