"""Write docs/images/materials.jpg with the command: readme_picture.py RUSHLIGHT."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

PROMPTS = ("mossy cobblestone", "red brick wall", "rusty metal plates", "roof shingles", "hex tiles")
MAPS = ("albedo", "height", "normal", "orm")
SIDE = 256
GAP = 4


def column(folder: Path) -> Image.Image:
    """A quarter of the preview, over four of the maps."""
    image = Image.new("RGB", (SIDE, 2 * SIDE + GAP), "white")
    image.paste(Image.open(folder / "preview.png").crop((0, 0, SIDE, SIDE)))
    for index, name in enumerate(MAPS):
        levels = np.asarray(Image.open(folder / f"{name}.png"))
        eight_bits = (levels >> 8 if levels.itemsize == 2 else levels).astype(np.uint8)
        corner = (index % 2 * SIDE // 2, SIDE + GAP + index // 2 * SIDE // 2)
        image.paste(Image.fromarray(eight_bits).reduce(2), corner)
    return image


if __name__ == "__main__":
    sheet = Image.new("RGB", (len(PROMPTS) * (SIDE + GAP) - GAP, 2 * SIDE + GAP), "white")
    for position, prompt in enumerate(PROMPTS):
        with tempfile.TemporaryDirectory() as work:
            subprocess.run([sys.argv[1], "texture", "-p", prompt, "-o", work], check=True, capture_output=True)
            sheet.paste(column(Path(work)), (position * (SIDE + GAP), 0))
    sheet.save(Path(__file__).parents[1] / "docs/images/materials.jpg", quality=82, optimize=True)
