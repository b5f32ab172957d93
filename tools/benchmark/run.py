"""Time rushlight beside its peers on the CPU, and print the table of docs/performance.md.

    .ci/full speed

In each round every program starts anew, with its files in the page cache, and makes a first picture and a second.
The rounds interleave the programs, and the table has each one's best round.
A program that takes over 120 s for a picture makes only that one.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peers import FRAMES, SIZE, SMALL_SIZE, STEPS

# stable-diffusion.cpp and candle cannot be masked at run time.
AVX2_MASKS = {
    "RUSHLIGHT_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# With this set, OpenVINO and NNCF send no telemetry.
NO_TELEMETRY = {"CI": "true"}
PEERS = {"pytorch": "PyTorch", "openvino": "OpenVINO", "sd.cpp": "stable-diffusion.cpp"}


@dataclass
class Measurement:
    seconds: float
    first_picture_seconds: float
    peak_bytes: int
    report: dict[str, Any]


@dataclass
class Row:
    program: str
    precision: str
    command: list[str]
    files: list[Path]
    measurements: list[Measurement] = field(default_factory=list)

    def measure(self) -> None:
        if self.measurements and not self.measurements[0].report["runs_s"]:
            return
        for path in self.files:
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
        start = time.perf_counter()
        process = subprocess.Popen(self.command, stdout=subprocess.PIPE, text=True)
        assert process.stdout
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            sys.exit(f"{self.command} failed")
        report = json.loads(lines[-1])
        seconds = min(report["runs_s"] or [report["warm_up_s"]])
        first = wall - sum(report["runs_s"]) - report.get("setup_s", 0)
        self.measurements.append(Measurement(seconds, first, 1024 * usage.ru_maxrss, report))
        print(f"{self.program} {self.precision}: {seconds:.1f} s", file=sys.stderr, flush=True)

    def best(self) -> Measurement:
        return min(self.measurements, key=lambda measurement: measurement.seconds)


@dataclass
class Benchmark:
    args: argparse.Namespace
    workload: str

    def files(self, precision: str) -> dict[str, Path]:
        names = {"-m": "sd15.safetensors" if precision in ("f16", "f32") else f"sd15-{precision}.gguf"}
        if self.workload == "klein":
            names = {"-m": f"klein-{precision}.gguf", "--llm": f"qwen3-{precision}.gguf"}
            names["--vae"] = "flux2-vae.safetensors"
        elif self.workload == "wan":
            names = {"-m": f"wan-{precision}.gguf", "--t5xxl": "umt5-q4_0.gguf", "--vae": "wan-vae.safetensors"}
            names["--tokenizer"] = "umt5-tokenizer.json"
        elif self.workload == "esrgan":
            names = {"-m": "pytorch-esrgan/model.pth", "-i": "pytorch-esrgan/input.png"}
        return {flag: self.args.work / name for flag, name in names.items()}

    def rushlight(self, precision: str, threads: int) -> Row:
        files = self.files(precision)
        flags = {"-W": SIZE, "-H": SIZE, "--steps": STEPS[self.workload], "--cfg-scale": 1, "--threads": threads}
        if self.workload == "wan":
            flags |= {"-W": SMALL_SIZE, "-H": SMALL_SIZE, "--video-frames": FRAMES}
        elif self.workload == "esrgan":
            flags = {"--threads": threads}
        command = [self.args.binary, "bench", "--backend", "cpu", "--runs", "1", "--json"]
        command += [str(word) for pair in (files | flags).items() for word in pair]
        if precision == "f32":
            command += ["--type", "f32"]
        program = "rushlight" if threads == self.args.threads else f"rushlight on {threads} of the threads"
        return Row(program, precision, command, list(files.values()))

    def peer_command(self, peer: str, precision: str) -> list[str]:
        script = str(Path(__file__).with_name("peers.py"))
        flags = ["--work", str(self.args.work), "--threads", str(self.args.threads)]
        return [sys.executable, "-W", "ignore", script, peer, self.workload, precision, *flags]

    def peer_files(self, peer: str, precision: str) -> list[Path]:
        if peer == "sd.cpp":
            return list(self.files(precision).values())
        folder = self.args.work / (f"pytorch-{self.workload}" if peer == "pytorch" else peer)
        return [path for path in folder.rglob("*") if path.is_file()]

    def peer(self, peer: str, precisions: list[str]) -> list[Row]:
        if peer != "sd.cpp":
            subprocess.run(self.peer_command(peer, "prepare"), check=True, stdout=sys.stderr)
        return [
            Row(PEERS[peer], precision, self.peer_command(peer, precision), self.peer_files(peer, precision))
            for precision in precisions
        ]

    def rows(self) -> list[Row]:
        threads = self.args.threads
        has_bf16 = not self.args.avx2 and "bf16" in Path("/proc/cpuinfo").read_text()
        floats = ["bf16", "f32"] if has_bf16 else ["f32"]
        if self.workload == "klein":
            # In f32 PyTorch would need 32 GB.
            types = ["q8_0", "q4_0"]
            rows = [self.rushlight(name, threads) for name in types]
            rows += self.peer("pytorch", ["bf16"] if has_bf16 else [])
            return rows + ([] if self.args.avx2 else self.peer("sd.cpp", types))
        if self.workload == "esrgan":
            return [self.rushlight(name, threads) for name in ["default", "f32"]] + self.peer("pytorch", floats)
        rows = [self.rushlight(name, threads) for name in ["f16", "q8_0"]]
        if self.workload == "wan":
            return rows + self.peer("pytorch", floats)
        rows += self.peer("openvino", [*floats, "int8-unet", "int8"])
        rows += self.peer("pytorch", floats)
        if self.args.avx2:
            return rows
        rows.append(self.rushlight("f32", threads))
        rows += [self.rushlight("f16", 1 << power) for power in range((threads - 1).bit_length())]
        rows += self.peer("sd.cpp", ["q8_0"])
        return [*rows, Row("candle", "f32", [self.args.candle], [])]

    def run(self) -> None:
        rows = self.rows()
        for _ in range(self.args.rounds):
            for row in rows:
                row.measure()
        ours = rows[:2]
        hardware = ours[0].best().report["hardware"]
        print(f"\n{self.workload} on {hardware}, {self.args.threads} threads\n")
        ratios = " | ".join(f"Against {row.precision}" for row in ours)
        print(f"| Program | Type | Picture | {ratios} | First picture | Peak memory |\n{'|---' * 7}|")
        for row in rows:
            best = row.best()
            first = min(measurement.first_picture_seconds for measurement in row.measurements)
            cells = [row.program, row.precision, f"{best.seconds:.1f} s"]
            cells += [f"{best.seconds / own.best().seconds:.2f}x" for own in ours]
            cells += [f"{first:.0f} s", f"{best.peak_bytes / 2**30:.1f} GiB"]
            print(f"| {' | '.join(cells)} |", flush=True)
        for row in ours:
            print_share_of_peak(row)


def print_share_of_peak(row: Row) -> None:
    report = json.loads(subprocess.run([*row.command, "--profile"], check=True, stdout=subprocess.PIPE).stdout)
    peaks = ", ".join(f"{name} {rate:.0f}" for name, rate in report["peak_gflops"].items())
    print(f"\n{row.precision}: GFLOP/s at the peak: {peaks}; stages: {report['stages_s']}")
    for kind in ["linear", "conv", "attention", ""]:
        ops = [op for op in report["profile"] if op["op"].startswith(kind)]
        if ops:
            rate = sum(op["gflops"] * op["seconds"] for op in ops) / sum(op["seconds"] for op in ops)
            print(f"  {kind or 'all ops'}: {rate:.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--candle", help="the executable of benches/stock_candle.rs, for sd15")
    parser.add_argument("--work", type=Path, required=True, help="the folder with the checkpoints")
    parser.add_argument("--workloads", nargs="+", choices=STEPS, required=True)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="mask the wider instruction sets")
    args = parser.parse_args()
    os.environ.update(NO_TELEMETRY | (AVX2_MASKS if args.avx2 else {}), RAYON_NUM_THREADS=str(args.threads))
    for workload in args.workloads:
        Benchmark(args, workload).run()


if __name__ == "__main__":
    main()
