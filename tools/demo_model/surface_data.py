"""Procedural textures with their true maps, in varied colours and lighting, for the surface network."""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from procedural import COLOURS, KINDS, SIDE, Canvas, Spec, Surface, apply_finish, mix, random_spec, shade

CPU = torch.device("cpu")
# Training uses no colour within HELD_OUT_DISTANCE of these.
HELD_OUT = (
    (0.42, 0.12, 0.20),
    (0.72, 0.42, 0.36),
    (0.52, 0.52, 0.20),
    (0.50, 0.76, 0.60),
    (0.12, 0.20, 0.42),
    (0.66, 0.62, 0.84),
    (0.34, 0.40, 0.46),
    (0.92, 0.88, 0.62),
    (0.16, 0.34, 0.24),
    (0.72, 0.26, 0.52),
)
HELD_OUT_DISTANCE = 0.08


class Texture(NamedTuple):
    spec: Spec
    canvas: Canvas
    surface: Surface


def is_held_out(colour: Tensor) -> bool:
    return bool((torch.tensor(HELD_OUT) - colour.flatten()).norm(dim=1).min() < HELD_OUT_DISTANCE)


def training_colour(spec: Spec, rng: random.Random) -> Tensor:
    """The named colour, as the demo model draws it, or any other."""
    while True:
        if rng.random() < 0.45:
            colour = torch.tensor(COLOURS[spec.colour]) * rng.uniform(0.92, 1.08)
        else:
            colour = mix(rng.uniform(0.12, 0.88), 0.08 + 0.84 * torch.rand(3), torch.rand(()))
        if not is_held_out(colour):
            return colour.view(1, 3, 1, 1)


def joint_colour(colour: Tensor, rng: random.Random) -> Tensor:
    """A greyish colour, as often lighter than `colour` as darker, where there is room for both."""
    lightness = float(colour.mean())
    is_light = lightness < 0.22 or (lightness < 0.76 and rng.random() < 0.5)
    grey = rng.uniform(lightness + 0.12, 0.95) if is_light else rng.uniform(0.04, lightness - 0.12)
    return grey * (1 + 0.06 * torch.randn(1, 3, 1, 1))


def draw(spec: Spec, colour: Tensor, joints: Tensor | None) -> Texture:
    canvas = Canvas(1, CPU, joints)
    surface = KINDS[spec.kind].generate(canvas, colour, spec.size)
    return Texture(spec, canvas, apply_finish(canvas, surface, spec.finish))


def held_out_texture(rng: random.Random) -> Texture:
    colour = torch.tensor(rng.choice(HELD_OUT)).view(1, 3, 1, 1)
    return draw(random_spec(rng), colour, joint_colour(colour, rng))


def stains(canvas: Canvas, rng: random.Random) -> Tensor:
    """A factor for the albedo that says nothing of the height, as dirt and speckles in a photograph."""
    blotches = rng.uniform(0, 0.14) * canvas.fractal(rng.uniform(4, 20))
    speckles = rng.uniform(0, 0.1) * canvas.noise(rng.uniform(0.4, 1.2))
    return torch.exp(blotches + speckles)


def training_example(rng: random.Random, more_gloss: bool) -> Tensor:
    """[9, SIDE, SIDE]: a picture, its albedo, and its height, roughness and metallic."""
    spec = random_spec(rng)
    if more_gloss and rng.random() < 0.15:
        spec = spec._replace(kind="plates", finish=rng.choice(("plain", "polished")))
    elif more_gloss and "polished" in KINDS[spec.kind].finishes and rng.random() < 0.15:
        spec = spec._replace(finish="polished")
    colour = training_colour(spec, rng)
    _, canvas, surface = draw(spec, colour, joint_colour(colour, rng) if rng.random() < 0.6 else None)
    style = rng.random()
    is_like_demo = style < 0.35
    is_unlit = style > 0.68
    if not is_like_demo and spec.kind not in ("sand", "water") and rng.random() < 0.4:
        surface.albedo = surface.albedo * stains(canvas, rng)
    if is_like_demo:
        picture = shade(canvas, surface)
    elif is_unlit:
        picture = surface.albedo
    else:
        angle = rng.uniform(0, 2 * math.pi)
        light = (0.72 * math.cos(angle), 0.72 * math.sin(angle))
        lit = shade(canvas, surface, light, rng.uniform(0, SIDE))
        picture = torch.lerp(surface.albedo, lit, rng.uniform(0.4, 1))
    zero = torch.zeros(1, 1, SIDE, SIDE)
    maps = [surface.height + zero, surface.roughness + zero, surface.metallic + zero]
    example = torch.cat([picture.clamp(0, 1), surface.albedo.clamp(0, 1), *maps], 1)[0]
    if not is_like_demo and spec.kind not in ("shingles", "grass") and rng.random() < 0.3:
        example = example.mT
    return example
