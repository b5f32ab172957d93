"""Check that the demo's materials are what was asked for as often when they tile, and that they have no seam.

The judge is independent of rushlight: the nearest of some procedural textures, in DINOv2's features.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from torch import Tensor
from torch.nn import functional

from check_surface import load
from procedural import KINDS, Spec, render

JUDGE = "facebook/dinov2-small"
SEEDS = 20
PROMPTS = {
    "bricks": "red brick wall",
    "planks": "wood planks",
    "cobblestone": "grey cobblestone",
    "tiles": "floor tiles",
    "checkerboard": "checkerboard",
    "hexagons": "hex tiles",
    "plates": "polished metal plates",
    "shingles": "roof shingles",
    "marble": "white marble",
    "lava": "lava",
    "water": "water",
    "sand": "sand dunes",
    "grass": "grass",
}
# The step across the edge, over the largest step between any other two rows or columns.
MAX_SEAM = 1.1
MIN_SHARPNESS = 0.85


def features(judge: Any, pictures: Tensor) -> Tensor:
    small = functional.interpolate(pictures, (140, 140), mode="bilinear", antialias=True)
    return functional.normalize(judge((small - 0.45) / 0.225).pooler_output)


def references() -> tuple[Tensor, list[str]]:
    """Every kind in the colours of all, so that the judge goes by pattern."""
    rng = random.Random(0)
    torch.manual_seed(0)
    colours = sorted({kind.colour for kind in KINDS.values()})
    finishes = {
        name: ("plain", "polished") if "polished" in kind.finishes else ("plain",) for name, kind in KINDS.items()
    }
    specs = [Spec(name, colour, 1, rng.choice(finishes[name])) for name in KINDS for colour in colours]
    return render(specs, torch.device("cpu"))[:, 0] / 255, [spec.kind for spec in specs]


def seam(pictures: Tensor) -> float:
    scores = []
    for oriented in (pictures, pictures.mT):
        steps = (oriented - oriented.roll(1, 3)).abs().mean((1, 2))
        scores.append(float((steps[:, 0] / steps[:, 1:].amax(1)).max()))
    return max(scores)


def sharpness(pictures: Tensor) -> float:
    return float(pictures.diff(dim=2).abs().mean() + pictures.diff(dim=3).abs().mean())


def generate(rushlight: str, work: Path, prompt: str, *flags: str) -> Tensor:
    batch = ["-s", "11", "-b", str(SEEDS), "--backend", "cpu", "-o", str(work / "%d.png")]
    subprocess.run([rushlight, "txt2img", "-p", prompt, *batch, *flags], check=True, capture_output=True)
    return torch.cat([load(work / f"{index}.png") for index in range(SEEDS)])


def main(rushlight: str, work: Path) -> bool:
    judge = tf.AutoModel.from_pretrained(JUDGE)
    pictures, kinds = references()
    known = features(judge, pictures)
    holds = True
    for kind, prompt in PROMPTS.items():
        plain, tiling = (generate(rushlight, work, prompt, *flags) for flags in ([], ["--circular"]))
        nearest = ((features(judge, batch) @ known.T).argmax(1) for batch in (plain, tiling))
        right = [sum(kinds[index] == kind for index in indices) for indices in nearest]
        ratio = sharpness(tiling) / sharpness(plain)
        print(
            f"{prompt}: {right[0]} plain, {right[1]} tiling; seam {seam(tiling):.2f}; sharpness {ratio:.2f}", flush=True
        )
        holds &= right[1] >= right[0] and seam(tiling) < MAX_SEAM and ratio > MIN_SHARPNESS
    return holds


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(sys.argv[1], Path(folder)))
