"""What Mesa's compiler for AMD makes of the WGSL. Its driver can stand in for any Radeon, and then only compiles."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# The Mesa of Debian 12 itself has no cooperative matrices.
SUITE = "bookworm-backports"


@dataclass(frozen=True)
class Radeon:
    name: str
    family: str
    # The folders of the shaders that it would run.
    groups: tuple[str, ...]


GPUS = (
    Radeon("RDNA 2", "navi21", ("f32", "f16")),
    Radeon("RDNA 3", "navi31", ("f32", "f16", "16x16 by 64")),
)


@dataclass(frozen=True)
class Shader:
    name: str
    vgprs: int
    spilled: int
    scratch_bytes: int
    shared_bytes: int
    waves: int


def install(folder: Path) -> Path:
    """Unpacks the driver, which leaves the system's own as it is. Gives its manifest."""
    manifest = folder / "radeon.json"
    if manifest.exists():
        return manifest
    (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
    (folder / "sources.list").write_text(f"deb http://deb.debian.org/debian {SUITE} main\n")
    apt = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "-o", "Dir::Etc::sourceparts=-"]
    for setting, path in [("Etc::sourcelist", "sources.list"), ("State::lists", "lists"), ("Cache", "cache")]:
        apt += ["-o", f"Dir::{setting}={folder / path}"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", f"mesa-vulkan-drivers/{SUITE}"], check=True, cwd=folder)
    subprocess.run(["dpkg", "--extract", next(folder.glob("*.deb")), folder], check=True)
    library = next(folder.glob("usr/lib/*/libvulkan_radeon.so"))
    icd = {"library_path": str(library), "api_version": "1.3.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": icd}))
    return manifest


def parse_shader(name: str, text: str) -> Shader:
    def number(label: str) -> int:
        return int(re.findall(rf"^{label}: (\d+)", text, re.MULTILINE)[0])

    return Shader(
        name=name,
        vgprs=number("VGPRs"),
        spilled=number("Spilled VGPRs"),
        scratch_bytes=number("Scratch size"),
        shared_bytes=number("LDS size"),
        waves=number("Subgroups per SIMD"),
    )


def write_spir_v(root: Path, folder: Path) -> None:
    command = ["cargo", "test", "--locked", "--quiet", "--lib", "translates_to_spir_v"]
    variables = {"RUSHLIGHT_TEST_SPIR_V": str(folder)}
    subprocess.run(command, cwd=root, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)


def compile_all(manifest: Path, gpu: Radeon, spir_v: Path) -> list[Shader]:
    program = spir_v / "create_pipeline"
    subprocess.run(["cc", Path(__file__).with_name("create_pipeline.c"), "-lvulkan", "-o", program], check=True)
    variables = {
        "VK_ICD_FILENAMES": str(manifest),
        "RADV_FORCE_FAMILY": gpu.family,
        "RADV_DEBUG": "shaderstats,nocache",
    }

    def compile_one(file: Path) -> Shader:
        name, entry_point = file.stem.split(".")
        command = [str(program), str(file), entry_point]
        output = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True)
        return parse_shader(f"{name}, {file.parent.name}", output.stderr)

    files = [file for group in gpu.groups for file in sorted((spir_v / group).iterdir())]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, files))
