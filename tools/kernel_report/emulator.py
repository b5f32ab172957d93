"""What the doctor and the CUDA emulator tell of the kernels' launches."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "tests/cuda_emulator/build.sh"
# An RTX 4090's, since split-K depends on it.
MULTIPROCESSORS = 128


@dataclass(frozen=True)
class Launch:
    """A kernel's first launch."""

    threads: int
    shared_bytes: int
    # One block's passes through shared memory, and those that it would take with no bank conflict.
    passes: int
    ideal_passes: int


@dataclass(frozen=True)
class Step:
    launches: int
    bytes: int


@dataclass(frozen=True)
class Findings:
    launches: dict[str, Launch]
    steps: dict[str, Step]


def run_doctor(rushlight: Path, capability: int) -> Findings:
    """Has every variant of one compute capability checked, and so launched."""
    folder = rushlight.resolve().parent / "deps/cuda-emulator"
    subprocess.run([BUILD, folder], check=True)
    with tempfile.TemporaryDirectory() as cache:
        variables = {
            "LD_LIBRARY_PATH": str(folder),
            "CUDA_EMULATOR": f"report sm={capability} processors={MULTIPROCESSORS}",
            "RUSHLIGHT_CACHE": cache,
        }
        command = [str(rushlight), "doctor", "--quick", "--json", "--backend", "cuda0"]
        output = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True)
    device = json.loads(output.stdout)["devices"][0]
    if device["self_check"] != "passed":
        raise ValueError(f"compute capability {capability}: {device['self_check']}")
    rows = [line.split() for line in output.stderr.splitlines() if line.startswith("kernel ")]
    launches = {name: Launch(*map(int, numbers)) for _, name, _, *numbers in rows}
    steps = {name: Step(cost["launches"], cost["bytes"]) for name, cost in device["workloads"].items()}
    return Findings(launches, steps)
