"""Measure the command's maps on textures from seeds and colours that the surface network has not seen."""

import argparse
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from procedural import SIDE, shade
from surface_data import Texture, held_out_texture
from surface_network import SurfaceNetwork

ROOT = Path(__file__).parents[2]
SEED = 2**20  # training has 0
MIN_CORRELATION = 0.8
MAX_INVERTED = 0.02


def save(pixels: Tensor, path: Path) -> None:
    """`pixels` is [1, channels, height, width] in [0, 1]."""
    levels = (255 * pixels[0].clamp(0, 1)).round().byte().permute(1, 2, 0).squeeze(2)
    Image.fromarray(levels.numpy()).save(path, optimize=True)


def load(path: Path) -> Tensor:
    levels = np.array(Image.open(path))
    return torch.from_numpy(np.atleast_3d(levels / np.iinfo(levels.dtype).max)).float().permute(2, 0, 1)[None]


def correlation(a: Tensor, b: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].nan_to_num())


def brightness_guess(texture: Texture, picture: Tensor) -> Tensor:
    """Darker is deeper: the lightness, through a band-pass filter."""
    lightness = (picture.clamp(0, 1) ** 2.2 * torch.tensor([0.2126, 0.7152, 0.0722]).view(3, 1, 1)).sum(1) ** (1 / 3)
    bands = ((0.003, 0.3), (0.008, 0.4), (0.02, 0.3), (0.12, -1.0))
    return torch.stack([gain * texture.canvas.blur(lightness, r * SIDE, r * SIDE) for r, gain in bands]).sum(0)


def textures_with_relief(count: int) -> list[Texture]:
    """Marble is flat, so nothing can correlate with its height."""
    rng = random.Random(SEED)
    torch.manual_seed(SEED)
    textures: list[Texture] = []
    while len(textures) < count:
        if (texture := held_out_texture(rng)).spec.kind != "marble":
            textures.append(texture)
    return textures


def measure(rushlight: str, textures: list[Texture], is_lit: bool, work: Path) -> bool:
    by_kind = defaultdict(list)
    guesses, errors = [], []
    for texture in textures:
        truth = texture.surface
        picture = shade(texture.canvas, truth) if is_lit else truth.albedo
        save(picture, work / "input.png")
        flags = ["--no-circular", "--keep-lighting", "--backend", "cpu"]
        subprocess.run(
            [rushlight, "texture", "-i", work / "input.png", *flags, "-o", work], check=True, capture_output=True
        )
        by_kind[texture.spec.kind].append(correlation(load(work / "height.png"), truth.height))
        guesses.append(correlation(brightness_guess(texture, picture), truth.height))
        maps = {"albedo": truth.albedo.clamp(0, 1), "roughness": truth.roughness, "metallic": truth.metallic}
        errors.append([float((load(work / f"{name}.png") - map_).abs().mean()) for name, map_ in maps.items()])
    ours = np.concatenate(list(by_kind.values()))
    print("from the lit picture" if is_lit else "from the albedo")
    for label, values in (("network", ours), ("brightness", np.array(guesses))):
        print(f"  {label}: correlation {values.mean():.3f}, inverted in {(values < 0).mean():.1%}")
    print("  by kind:", ", ".join(f"{kind} {np.mean(values):.2f}" for kind, values in sorted(by_kind.items())))
    print("  mean error of albedo, roughness and metallic:", np.mean(errors, 0).round(3))
    return bool(ours.mean() >= MIN_CORRELATION and (ours < 0).mean() < MAX_INVERTED)


def write_fixtures() -> None:
    """What PyTorch makes of the demo's bricks, for the tests."""
    network = SurfaceNetwork()
    network.load_state_dict(load_file(ROOT / "assets/surface/model.safetensors"))
    picture = load(ROOT / "tests/data/demo/bricks.png")[..., :128, :128]
    predicted = network(picture)
    height = predicted.height - predicted.height.min()
    save(predicted.albedo(picture), ROOT / "tests/data/demo/surface-albedo.png")
    maps = [height / height.max(), predicted.roughness, predicted.metallic_logit.sigmoid()]
    save(torch.cat(maps, 1), ROOT / "tests/data/demo/surface-maps.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rushlight", nargs="?", help="without it, the tests' fixtures are written")
    parser.add_argument("--textures", type=int, default=200)
    args = parser.parse_args()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        if args.rushlight is None:
            write_fixtures()
        else:
            held_out = textures_with_relief(args.textures)
            results = [measure(args.rushlight, held_out, is_lit, Path(folder)) for is_lit in (False, True)]
            sys.exit(not all(results))
