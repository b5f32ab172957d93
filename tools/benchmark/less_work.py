"""Print the table of docs/less-work.md: what each shortcut costs in dB, and what it saves.

    less_work.py target/release/rushlight sd15.safetensors

The cost is the PSNR against the same request without it, on the demo model at its defaults.
The saving is in the sampling stage of the given model, at 256x256 with 20 steps and CFG: the best of
several interleaved rounds.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

PROMPTS = ["mossy cobblestone", "red brick wall", "wood planks", "lava", "blue hex tiles", "rusty metal plates"]
SHORTCUTS = ["--guidance-interval 0,0.7", "--cache-option interval=2", "--cache-mode auto", "--fast"]
ROUNDS = 3


def run(*command: str) -> bytes:
    return subprocess.run([*command, "--backend", "cpu"], check=True, capture_output=True).stdout


def pictures(binary: str, flags: str) -> list[np.ndarray]:
    made = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "picture.png"
        for seed, prompt in enumerate(2 * PROMPTS):
            run(binary, "txt2img", "-p", prompt, "-s", str(seed), "-o", str(path), *flags.split())
            made.append(np.asarray(Image.open(path)))
    return made


def sampling_seconds(binary: str, model: str, flags: str) -> float:
    request = ["-W", "256", "-H", "256", "--steps", "20", "--cfg-scale", "7", *flags.split()]
    return json.loads(run(binary, "bench", "-m", model, "--runs", "1", "--json", *request))["stages_s"]["sampling"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("model")
    args = parser.parse_args()
    plain = pictures(args.binary, "")
    variants = ["", *SHORTCUTS]
    rounds = [[sampling_seconds(args.binary, args.model, flags) for flags in variants] for _ in range(ROUNDS)]
    plain_seconds, *best_seconds = np.min(rounds, axis=0)
    print("| Flags | Median | Worst | Speed |\n|---|---|---|---|")
    for flags, seconds in zip(SHORTCUTS, best_seconds, strict=True):
        scores = list(map(peak_signal_noise_ratio, plain, pictures(args.binary, flags)))
        speed = plain_seconds / seconds
        print(f"| `{flags}` | {statistics.median(scores):.0f} dB | {min(scores):.0f} dB | {speed:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
