"""What NVIDIA's assembler makes of the committed PTX."""

import lzma
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TENSOR_OPCODES = ("HMMA", "IMMA", "QMMA", "HGMMA")


@dataclass(frozen=True)
class Architecture:
    name: str
    # The PTX that it can run, the newest first.
    ptx: tuple[str, ...]
    max_warps: int
    shared_kib: int


ARCHITECTURES = (
    Architecture("sm_75", ("75",), 32, 64),
    Architecture("sm_80", ("80", "75"), 64, 164),
    Architecture("sm_86", ("80", "75"), 48, 100),
    Architecture("sm_89", ("89", "80", "75"), 48, 100),
    Architecture("sm_90a", ("90a", "80", "75"), 64, 228),
    Architecture("sm_120", ("89", "80", "75"), 48, 100),
)


@dataclass(frozen=True)
class Instruction:
    opcode: str
    is_conditional: bool
    # A reciprocal, or a call to one of the assembler's own routines.
    is_division: bool
    # The index of the instruction that it branches to.
    target: int | None

    @property
    def is_tensor(self) -> bool:
        return self.opcode.startswith(TENSOR_OPCODES)


@dataclass(frozen=True)
class MainLoop:
    # Along its shortest path that has every tensor-core instruction.
    instructions: int
    tensor_instructions: int
    # On any path, and in any loop around it within one tile.
    has_division: bool

    @property
    def tensor_share(self) -> float:
        return self.tensor_instructions / self.instructions


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    local_bytes: int
    main_loop: MainLoop | None


def install_toolkit(folder: Path) -> Path:
    """An assembler that knows sm_120, which the compiler of the PTX does not."""
    if not (folder / "bin/nvdisasm").exists():
        channel = ["--override-channels", "--channel", "conda-forge"]
        packages = ["cuda-nvcc-tools=12.9", "cuda-nvdisasm=12.9"]
        subprocess.run(
            ["micromamba", "create", "--yes", "--quiet", "--prefix", str(folder), *channel, *packages], check=True
        )
    return folder


def split_ptx(text: str) -> tuple[str, dict[str, str]]:
    """The header and each kernel's text, as the executor cuts them."""
    header, *entries = text.split(".visible .entry ")
    return header, {entry.partition("(")[0]: ".visible .entry " + entry for entry in entries}


def parse_instructions(listing: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    rows: list[tuple[str, str, bool]] = []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(rows)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z0-9_.x]+)(.*);", line):
            rows.append((found[2], found[3], bool(found[1])))
    code = []
    for opcode, operands, is_predicated in rows:
        target = re.search(r"\.L_x_\d+", operands) if opcode.startswith(("BRA", "CALL")) else None
        is_division = opcode.startswith("MUFU.RCP") or "__internal" in operands
        is_conditional = is_predicated or "," in operands
        code.append(Instruction(opcode, is_conditional, is_division, labels[target[0]] if target else None))
    return code


def find_main_loop(code: list[Instruction]) -> MainLoop | None:
    """The smallest of the loops that have the most tensor-core instructions."""
    tensor = [index for index, instruction in enumerate(code) if instruction.is_tensor]
    if not tensor:
        return None
    # Rare paths lie past the last exit, and also branch backwards.
    last_exit = max(index for index, instruction in enumerate(code) if instruction.opcode == "EXIT")
    tensor_counts = {
        (instruction.target, index): sum(instruction.target <= other <= index for other in tensor)
        for index, instruction in enumerate(code[:last_exit])
        if instruction.target is not None
    }
    loops = [loop for loop, count in tensor_counts.items() if count == max(tensor_counts.values())]
    start, end = min(loops, key=lambda loop: loop[1] - loop[0])

    # For each instruction, the best path to it: the most tensor-core instructions, and then the fewest in all.
    best = {start: (0, 0)}
    for index in range(start, end):
        if index not in best:
            continue
        instruction = code[index]
        path = (best[index][0] + instruction.is_tensor, best[index][1] - 1)
        following = [] if instruction.target is None else [instruction.target]
        if instruction.target is None or instruction.is_conditional:
            following.append(index + 1)
        for successor in following:
            if successor > index:
                best[successor] = max(best.get(successor, path), path)
    # Hopper's GEMM is persistent. The loop around its main loop is over tiles, and has their epilogues.
    if code[tensor[0]].opcode.startswith("HGMMA"):
        loops = [(start, end)]
    outermost = code[min(first for first, _ in loops) : max(last for _, last in loops)]
    has_division = any(instruction.is_division for instruction in outermost)
    return MainLoop(1 - best[end][1], best[end][0], has_division)


def assemble(toolkit: Path, architecture: Architecture, name: str, ptx: str) -> Kernel:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        cubin = source.with_suffix(".cubin")
        command: list[str | Path] = [toolkit / "bin/ptxas", f"-arch={architecture.name}", "-v", "-o", cubin, source]
        log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        listing = subprocess.check_output([toolkit / "bin/nvdisasm", "-c", cubin], text=True)
    if "Performance Loss" in log:
        raise ValueError(f"{name} for {architecture.name}: {log}")
    registers = int(re.findall(r"Used (\d+) registers", log)[0])
    local_bytes = int(re.findall(r"(\d+) bytes stack frame", log)[0])
    return Kernel(name, registers, local_bytes, find_main_loop(parse_instructions(listing)))


def retargeted(ptx: str, architecture: Architecture) -> str:
    """As the executor changes it, since only sm_90 and later have dependent launches."""
    if int(architecture.name.removeprefix("sm_").removesuffix("a")) < 90:
        return ptx.replace("griddepcontrol.wait;", "")
    return re.sub(r"\.target sm_[78]\d", ".target sm_90", ptx)


def sources(ptx_folder: Path, architecture: Architecture) -> dict[str, str]:
    """The PTX of each kernel that an architecture would load."""
    found: dict[str, str] = {}
    for version in architecture.ptx:
        header, entries = split_ptx(lzma.decompress((ptx_folder / f"sm_{version}.ptx.lzma").read_bytes()).decode())
        for name, entry in entries.items():
            found.setdefault(name, retargeted(header + entry, architecture))
    return found


def assemble_all(toolkit: Path, ptx_folder: Path, architecture: Architecture) -> list[Kernel]:
    kernels = sorted(sources(ptx_folder, architecture).items())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda kernel: assemble(toolkit, architecture, *kernel), kernels))


def resident_warps(architecture: Architecture, registers: int, threads: int, shared_bytes: int) -> int:
    """How many of a kernel's warps one multiprocessor holds."""
    warps = threads // 32
    # Each of four schedulers has 512 registers for each lane, which it gives out in eights.
    warps_by_registers = 4 * (512 // (-(-registers // 8) * 8))
    reserved_bytes = 0 if architecture.name == "sm_75" else 1024
    blocks_by_memory = architecture.shared_kib * 1024 // max(shared_bytes + reserved_bytes, 1)
    return warps * min(min(warps_by_registers, architecture.max_warps) // warps, blocks_by_memory)
