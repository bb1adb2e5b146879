"""nanoGPT's CPU recipe in plain PyTorch, as a baseline: python benchmarks/plain_recipe.py TEXT_FILE

It prints the validation loss.
"""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

EMB_DIM = 128
HEAD_COUNT = 4
LAYER_COUNT = 4
CONTEXT_LENGTH = 64
BATCH_SIZE = 12
STEP_COUNT = 2000
WARMUP_STEPS = 100
PEAK_LR = 1e-3


class CharacterGPT(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, EMB_DIM)
        self.positions = nn.Embedding(CONTEXT_LENGTH, EMB_DIM)
        layer = nn.TransformerEncoderLayer(
            EMB_DIM, HEAD_COUNT, 4 * EMB_DIM, 0.0, "gelu", batch_first=True, norm_first=True, bias=False
        )
        final_norm = nn.LayerNorm(EMB_DIM, bias=False)
        self.stack = nn.TransformerEncoder(layer, LAYER_COUNT, final_norm, enable_nested_tensor=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                is_residual_output = "out_proj" in name or "linear2" in name
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYER_COUNT) if is_residual_output else 0.02)

    def forward(self, windows):
        """Return the mean next-token loss of `windows`, `[batch, CONTEXT_LENGTH + 1]`."""
        hidden = self.stack(self.embedding(windows[:, :-1]) + self.positions.weight, self.mask, is_causal=True)
        logits = hidden @ self.embedding.weight.T
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def compute_learning_rate(step):
    if step < WARMUP_STEPS:
        return PEAK_LR * (step + 1) / (WARMUP_STEPS + 1)
    progress = (step - WARMUP_STEPS) / (STEP_COUNT - WARMUP_STEPS)
    return PEAK_LR * (0.55 + 0.45 * math.cos(math.pi * progress))


def main(text_path):
    text = Path(text_path).read_text()
    vocabulary = {character: index for index, character in enumerate(sorted(set(text)))}
    token_ids = torch.tensor([vocabulary[character] for character in text])
    train_ids, validation_ids = token_ids.tensor_split([len(text) * 9 // 10])

    torch.manual_seed(0)
    model = CharacterGPT(len(vocabulary))
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    groups = [{"params": vectors, "weight_decay": 0.0}, {"params": matrices, "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    train_windows = train_ids.unfold(0, CONTEXT_LENGTH + 1, 1)
    for step in range(STEP_COUNT):
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(step)
        model(train_windows[torch.randint(len(train_windows), (BATCH_SIZE,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        print(model(validation_ids.unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)).item())


if __name__ == "__main__":
    main(sys.argv[1])
