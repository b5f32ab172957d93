"""Check that `rushlight run` adds at most a tenth to the warm times of 100 jobs.

    jobs.py target/release/rushlight

Each job has its own prompt and seed, and another size than the one before it. Its warm time is that of `bench`,
which repeats it in a process of its own and writes nothing. The time of `run` is the whole process's, with the load
and the files: the mean of one pass before the warm times and one after them.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time

LIMIT = 1.1
PROMPTS = ["mossy cobblestone", "red brick wall", "wood planks", "lava", "blue hex tiles", "rusty metal plates"]
SIZES = [(width, height) for width in range(128, 321, 64) for height in range(128, 321, 64)]

Job = dict[str, str | int]


def job(index: int) -> Job:
    width, height = SIZES[7 * index % len(SIZES)]
    return {"prompt": f"{PROMPTS[index % len(PROMPTS)]} {index}", "seed": index, "width": width, "height": height}


def warm_seconds(binary: str, options: Job) -> float:
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [binary, "bench", "--backend", "cpu", "--runs", "1", "--json", *flags]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["median_s"]


def run_seconds(binary: str, jobs: list[Job]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        lines = [json.dumps({**options, "output": f"{folder}/{index}.png"}) for index, options in enumerate(jobs)]
        command = [binary, "run", "-", "--backend", "cpu"]
        started = time.perf_counter()
        done = subprocess.run(command, input="\n".join(lines), text=True, check=True, capture_output=True)
        seconds = time.perf_counter() - started
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    for options, answer in zip(jobs, answers, strict=True):
        assert all(answer[key] == options[key] for key in ["seed", "width", "height"]), answer
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--jobs", type=int, default=100)
    args = parser.parse_args()
    jobs = [job(index) for index in range(args.jobs)]
    before = run_seconds(args.binary, jobs)
    warm = sum(warm_seconds(args.binary, options) for options in jobs)
    after = run_seconds(args.binary, jobs)
    ratio = statistics.mean([before, after]) / warm
    print(f"{len(jobs)} jobs: {before:.1f} s and {after:.1f} s through run, {warm:.1f} s warm: {ratio:.3f} times")
    sys.exit(ratio > LIMIT)


if __name__ == "__main__":
    main()
