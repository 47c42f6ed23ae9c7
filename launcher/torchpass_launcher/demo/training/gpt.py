"""A GPT over bytes, small enough for one core."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 32

_BYTES = 256
_WIDTH = 96
_HEADS = 4
_LAYERS = 2
_DROPOUT = 0.05


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.from_heads = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Dropout(_DROPOUT))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
            nn.Dropout(_DROPOUT),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.to_heads(hidden).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.feed_forward(hidden)
        return output


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTES, _WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, _WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(_LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]]))
        return logits

    @torch.no_grad()
    def write(self, prompt: str, length: int, temperature: float = 0.5) -> str:
        text = bytearray(prompt.encode())
        while len(text) < length:
            logits = self(torch.tensor([list(text[-CONTEXT:])]))[0, -1]
            text.append(int(torch.multinomial((logits / temperature).softmax(-1), 1)))
        return text.decode(errors="ignore")
