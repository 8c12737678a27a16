"""ResNet-18 and GPT-2 in PyTorch, with the published keys: the references for the two examples."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        out += x if self.downsample is None else self.downsample(x)
        return out.relu_()


class ResNet18(nn.Module):
    def __init__(self, classes: int = 1000, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        for stage in range(4):
            outputs = width << stage
            blocks = BasicBlock(max(outputs // 2, width), outputs), BasicBlock(outputs, outputs)
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Projection(nn.Module):
    """A linear layer whose weight has shape (inputs, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).view(*x.shape[:2], -1)


class GPT2Block(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, self.config = config["n_embd"], config
        self.ln_1 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.attn = nn.ModuleDict(
            {"c_attn": Projection(width, 3 * width), "c_proj": Projection(width, width)}
        )
        self.ln_2 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.mlp = nn.ModuleDict(
            {"c_fc": Projection(width, 4 * width), "c_proj": Projection(4 * width, width)}
        )
        self.dropout = nn.Dropout(config["resid_pdrop"])

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn.c_attn(self.ln_1(x)).chunk(3, dim=2)
        heads = [part.unflatten(2, (self.config["n_head"], -1)).transpose(1, 2) for part in parts]
        dropout = self.config["attn_pdrop"] * self.training
        gathered = F.scaled_dot_product_attention(*heads, dropout_p=dropout, is_causal=True)
        x = x + self.dropout(self.attn.c_proj(gathered.transpose(1, 2).flatten(2)))
        hidden = F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh")
        return x + self.dropout(self.mlp.c_proj(hidden))


class GPT2(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.transformer = nn.ModuleDict({
            "wte": nn.Embedding(config["vocab_size"], config["n_embd"]),
            "wpe": nn.Embedding(config["n_positions"], config["n_embd"]),
            "drop": nn.Dropout(config["embd_pdrop"]),
            "h": nn.Sequential(*(GPT2Block(config) for _ in range(config["n_layer"]))),
            "ln_f": nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"]),
        })  # fmt: skip

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.transformer
        x = parts.drop(parts.wte(tokens) + parts.wpe(torch.arange(tokens.size(1))))
        return F.linear(parts.ln_f(parts.h(x)), parts.wte.weight)


def loaded(model: nn.Module, path: Any) -> nn.Module:
    """The model with the weights of a safetensors file, less GPT-2's stored causal masks."""
    from safetensors.torch import load_file

    state = load_file(path)
    model.load_state_dict({k: v for k, v in state.items() if not k.endswith(".attn.bias")})
    return model.eval()
