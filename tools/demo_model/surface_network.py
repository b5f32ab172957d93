"""The surface network: a small U-Net from a texture to its height, roughness, metallic and shading."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTHS = (16, 24, 32, 40, 40)
GROUPS = 4
OUTPUTS = 5


class Prediction(NamedTuple):
    """Height is in pixels. The albedo is `(picture - highlight) * exp(log_gain)`, in sRGB."""

    height: Tensor
    roughness: Tensor
    metallic_logit: Tensor
    log_gain: Tensor
    highlight: Tensor

    def albedo(self, picture: Tensor) -> Tensor:
        return (picture - self.highlight) * self.log_gain.exp()


class Norm(nn.GroupNorm):
    """Its own class, so that `Trainer` leaves it the stock kernel, which is the faster on a CPU."""


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = Norm(GROUPS, width)
        self.conv = conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(functional.silu(self.norm(x)))


class SurfaceNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_in = conv(12, WIDTHS[0])
        self.encoder = nn.ModuleList(Block(width) for width in WIDTHS)
        self.down = nn.ModuleList(conv(fine, coarse, 2) for fine, coarse in pairwise(WIDTHS))
        self.up = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(WIDTHS))
        self.decoder = nn.ModuleList(Block(width) for width in WIDTHS)
        self.refine = nn.ModuleList(Block(width) for width in WIDTHS[:2])
        self.conv_out = conv(WIDTHS[0], 4 * OUTPUTS)
        self.conv_out.weight.data *= 0.1

    def set_circular(self, is_circular: bool) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.kernel_size != (1, 1):
                module.padding_mode = "circular" if is_circular else "zeros"

    def forward(self, picture: Tensor) -> Prediction:
        """`picture` is sRGB in [0, 1], with sides that are multiples of 32."""
        centred = picture - picture.mean((2, 3), keepdim=True)
        contrast = centred.square().mean((1, 2, 3), keepdim=True).sqrt()
        x = functional.pixel_unshuffle(centred / (contrast + 0.02) + 2 * picture - 1, 2)
        x = self.encoder[0](self.conv_in(x.contiguous(memory_format=torch.channels_last)))
        skips = []
        for down, block in zip(self.down, self.encoder[1:], strict=True):
            skips.append(x)
            x = block(down(functional.silu(x)))
        x = self.decoder[-1](x)
        for level in reversed(range(len(skips))):
            x = skips[level] + functional.interpolate(self.up[level](x), scale_factor=2)
            x = self.decoder[level](x)
            if level < len(self.refine):
                x = self.refine[level](x)
        height, roughness, metallic, log_gain, highlight = functional.pixel_shuffle(self.conv_out(x), 2).split(1, 1)
        return Prediction(height, 0.7 + 0.25 * roughness, 2 * metallic - 2, 0.2 * log_gain, 0.05 * highlight)
