"""ResNet-20 with the layers of `extra_layers`, as a channels-last PyTorch network.

The arguments are the image size, batch size, class count and thread count. The program replies to the first
line on standard input with its parameter count, and to each later line with the loss of one training step.
"""

import sys

import torch
from torch import nn


def build_conv_norm(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, affine: bool = True
) -> nn.Module:
    """Return a convolution followed by batch normalization."""
    convolution = nn.Conv2d(inputs, outputs, size, stride=stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, eps=1e-3, affine=affine))


class Block(nn.Module):
    """The basic residual block. It has stride 2 if it increases the channel count."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        first = build_conv_norm(inputs, outputs, stride=stride)
        second = build_conv_norm(outputs, outputs)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.skip = nn.Identity() if stride == 1 else build_conv_norm(inputs, outputs, size=1, stride=stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.skip(x)).relu_()


def build_network(classes: int) -> nn.Module:
    """Return the network, with the signed block after the first block of the second stage."""
    signed = [
        build_conv_norm(32, 32),
        nn.ReLU(inplace=True),
        Block(32, 32),
        build_conv_norm(32, 32, size=1, affine=False),
    ]
    stem = [build_conv_norm(3, 16), nn.ReLU(inplace=True)]
    first_stage = [Block(16, 16), Block(16, 16), Block(16, 16)]
    second_stage = [Block(16, 32), *signed, Block(32, 32), Block(32, 32)]
    third_stage = [Block(32, 64), Block(64, 64), Block(64, 64)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)]
    return nn.Sequential(*stem, *first_stage, *second_stage, *third_stage, *head)


def main(image_size: int, batch_size: int, classes: int, threads: int) -> None:
    """Train on one preloaded batch, so that no input pipeline is timed."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = build_network(classes).to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images = torch.randn(batch_size, 3, image_size, image_size).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(classes, (batch_size,))

    sys.stdin.readline()
    print(sum(weight.numel() for weight in model.parameters()), flush=True)
    while sys.stdin.readline():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        print(loss.item(), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
