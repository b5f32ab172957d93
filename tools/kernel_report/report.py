"""Static evidence for the GPU kernels, as Markdown. It needs no GPU, and fails on a spill or a division in a main loop.

Usage: report.py RUSHLIGHT, which is the program to ask for each family's launches.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulator
import radv
import sass

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / "target"
# The emulated GPU whose kernels each architecture runs.
CAPABILITIES = {"sm_75": 75, "sm_80": 80, "sm_86": 86, "sm_89": 89, "sm_90a": 90, "sm_120": 120}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"## {title}\n")
    print("|", " | ".join(header), "|")
    print("|" + "---|" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")
    print()


def faults_of(kernel: sass.Kernel) -> list[str]:
    faults = []
    if kernel.local_bytes > 0:
        faults.append(f"has {kernel.local_bytes} bytes of local memory")
    if kernel.main_loop and kernel.main_loop.has_division:
        faults.append("divides in its main loop")
    return faults


def cuda_row(architecture: sass.Architecture, kernel: sass.Kernel, launch: emulator.Launch | None) -> list[object]:
    row: list[object] = [kernel.name, kernel.registers, kernel.local_bytes]
    loop = kernel.main_loop
    row.append(f"{loop.tensor_instructions} of {loop.instructions}, {loop.tensor_share:.0%}" if loop else "")
    if launch is None:
        return [*row, "", "", ""]
    warps = sass.resident_warps(architecture, kernel.registers, launch.threads, launch.shared_bytes)
    conflicts = f"{launch.passes / launch.ideal_passes:.2f}" if launch.ideal_passes else ""
    return [*row, f"{launch.shared_bytes / 1024:.0f}", f"{warps} of {architecture.max_warps}", conflicts]


def report_cuda(rushlight: Path) -> list[str]:
    toolkit = sass.install_toolkit(TARGET / "cuda-12.9")
    header = ["Kernel", "Registers", "Local bytes", "Tensor-core instructions", "Shared KiB", "Warps", "Bank passes"]
    faults = []
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda capability: emulator.run_doctor(rushlight, capability), CAPABILITIES.values())
        doctors = dict(zip(CAPABILITIES, runs, strict=True))
    for architecture in sass.ARCHITECTURES:
        launches = doctors[architecture.name].launches
        kernels = sass.assemble_all(toolkit, ROOT / "kernels/cuda/ptx", architecture)
        rows = [cuda_row(architecture, kernel, launches.get(kernel.name)) for kernel in kernels]
        print_table(f"CUDA for {architecture.name}", header, rows)
        for kernel in kernels:
            faults += [f"{kernel.name} for {architecture.name} {fault}" for fault in faults_of(kernel)]

    steps = doctors["sm_89"].steps
    costs = [[name, step.launches, f"{step.bytes / 1e9:.2f}"] for name, step in steps.items()]
    print_table("A step on CUDA, for sm_89", ["Workload", "Launches", "GB moved"], costs)
    return faults


def report_wgsl() -> list[str]:
    driver = radv.install(TARGET / "radv")
    header = ["Shader", "VGPRs", "Spilled", "Scratch bytes", "Shared KiB", "Waves for each SIMD"]
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        radv.write_spir_v(ROOT, Path(folder))
        compiled = {gpu.name: radv.compile_all(driver, gpu, Path(folder)) for gpu in radv.GPUS}
    for name, shaders in compiled.items():
        rows = [
            [shader.name, shader.vgprs, shader.spilled, shader.scratch_bytes, shader.shared_bytes // 1024, shader.waves]
            for shader in shaders
        ]
        print_table(f"WGSL for {name}", header, rows)
        faults += [f"{shader.name} for {name} spills" for shader in shaders if shader.spilled or shader.scratch_bytes]
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rushlight", type=Path)
    faults = report_cuda(parser.parse_args().rushlight) + report_wgsl()
    if faults:
        sys.exit("\n".join(f"error: {fault}" for fault in faults))


if __name__ == "__main__":
    main()
