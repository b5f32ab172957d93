"""Train the surface network on a CPU, and write its weights in bf16."""

import argparse
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from fit import Trainer
from procedural import SIDE
from surface_data import training_example
from surface_network import SurfaceNetwork

CROP = 128


def crops(pool: list[Tensor], rng: random.Random, count: int) -> Tensor:
    """Crops at one random zoom."""
    side = CROP if rng.random() < 0.5 else rng.randint(88, 176)

    def crop(example: Tensor) -> Tensor:
        return example.roll((rng.randrange(SIDE), rng.randrange(SIDE)), (1, 2))[:, :side, :side]

    batch = torch.stack([crop(example) for example in rng.choices(pool, k=count)]).float()
    if side != CROP:
        batch = functional.interpolate(batch, (CROP, CROP), mode="bilinear")
        batch[:, 6] *= CROP / side
    return batch


def whole(pool: list[Tensor], rng: random.Random, count: int) -> Tensor:
    chosen = rng.choices(pool, k=count)
    return torch.stack([x.roll((rng.randrange(SIDE), rng.randrange(SIDE)), (1, 2)) for x in chosen]).float()


def degrade(pictures: Tensor) -> Tensor:
    """A picture and its albedo, softened alike, as by a VAE or a lens."""
    amount = (2 * torch.rand(len(pictures), 1, 1, 1) - 0.9).clamp(0, 1)
    padded = functional.pad(pictures, (1, 1, 1, 1), "replicate")
    rows = padded[:, :, :-2] + 2 * padded[:, :, 1:-1] + padded[:, :, 2:]
    return pictures.lerp((rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16, amount)


def losses(network: SurfaceNetwork, batch: Tensor) -> Tensor:
    picture, albedo = degrade(batch[:, :6]).split(3, 1)
    height, roughness, metallic = batch[:, 6:].split(1, 1)
    noise = 0.012 * torch.rand(len(batch), 1, 1, 1) ** 2 * torch.randn_like(height)
    predicted = network(picture + noise)
    error = predicted.height - height
    # Each texture counts alike, however deep its relief. Its mean height does not count.
    relief = height.var((1, 2, 3)) + 0.25
    slopes = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    terms = [
        (error.var((1, 2, 3)) / relief + 0.01).sqrt().mean(),
        1.5 * slopes,
        1.5 * functional.l1_loss(predicted.roughness, roughness),
        0.7 * functional.binary_cross_entropy_with_logits(predicted.metallic_logit, metallic),
        6 * functional.l1_loss(predicted.albedo(picture), albedo),
    ]
    return torch.stack(terms)


def train(out: Path, init: Path | None, textures: int, seconds: float) -> None:
    """A second run, from `init`, dwells on gloss, which shows only in a whole texture."""
    is_second = init is not None
    rng = random.Random(int(is_second))
    torch.manual_seed(int(is_second))
    pool = [training_example(rng, is_second).half().contiguous() for _ in range(textures)]
    network = SurfaceNetwork()
    if init is not None:
        network.load_state_dict(load_file(init))
    trainer = Trainer(network)
    emphasis = torch.tensor([1, 1, 2.5, 1, 2] if is_second else [1] * 5)

    def step() -> Tensor:
        is_whole = rng.random() < (0.75 if is_second else 0.3)
        network.set_circular(is_whole and rng.random() < 0.7)
        terms = losses(network, whole(pool, rng, 4) if is_whole else crops(pool, rng, 10))
        trainer.optimize((emphasis * terms).sum())
        return terms.detach()

    trainer.prepare(step)
    trainer.run("surface", seconds, 3e-3 if is_second else 5e-3)
    save_file({name: weight.bfloat16().contiguous() for name, weight in trainer.weights().items()}, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--init", type=Path, help="the weights of a first run")
    parser.add_argument("--textures", type=int, default=4000, help="how many to draw; each takes 1.2 MB")
    parser.add_argument("--seconds", type=float, default=2400)
    args = parser.parse_args()
    train(args.out, args.init, args.textures, args.seconds)
