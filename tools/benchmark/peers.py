"""One peer's part in run.py: prepare its files, or make pictures from them and print one line of JSON.

The workloads are those of diffusers_bench.py and openvino_bench.py, whose folder must be on the path,
as must tools/fixtures.
Each peer is imported only when it runs, so that its time and memory are its own.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Request = Callable[[], Any]
SIZE = 512
STEPS = {"sd15": 4, "klein": 1, "wan": 4, "esrgan": 1}
# That of Wan's frames, and of the picture that ESRGAN enlarges.
SMALL_SIZE = 256
FRAMES = 9
# A picture that takes longer is not repeated, since warming up is then lost in its time.
MAX_REPEATED_SECONDS = 120
OPENVINO_INT8 = {"int8-unet": ["unet"], "int8": ["unet", "vae"]}


def wan(steps: int) -> tuple[Any, Request]:
    """Wan 2.1 1.3B. It is given the prompt's encoding, since UMT5 would take 23 GB in f32."""
    import diffusers as df
    import torch

    transformer = df.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    pipe = df.WanPipeline(None, None, df.AutoencoderKLWan(), df.FlowMatchEulerDiscreteScheduler(), transformer)
    settings = {"width": SMALL_SIZE, "height": SMALL_SIZE, "num_frames": FRAMES, "num_inference_steps": steps}
    return pipe, lambda: pipe(prompt_embeds=torch.randn(1, 512, 4096), guidance_scale=1.0, **settings)


def empty_pipeline(workload: str) -> tuple[Any, Request, dict[str, Any]]:
    import diffusers_bench
    import torch
    from accelerate import init_empty_weights

    with init_empty_weights():
        steps = STEPS[workload]
        pipe, request = wan(steps) if workload == "wan" else getattr(diffusers_bench, workload)(SIZE, steps, 1.0)
    networks = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    return pipe, torch.no_grad()(request), networks


def prepare_esrgan(work: Path) -> None:
    """Both programs run these files."""
    import torch
    from PIL import Image

    import upscalers

    folder = work / "pytorch-esrgan"
    folder.mkdir(exist_ok=True)
    torch.save({"params_ema": upscalers.full_size("real-esrgan-x4plus")}, folder / "model.pth")
    Image.effect_noise((SMALL_SIZE, SMALL_SIZE), 50).convert("RGB").save(folder / "input.png")


def load_esrgan(dtype: Any, work: Path) -> Request:
    import torch

    import upscalers

    model = upscalers.load(torch.load(work / "pytorch-esrgan/model.pth")["params_ema"]).to(dtype)
    model.model.to(memory_format=torch.channels_last)
    pixels = torch.rand(1, 3, SMALL_SIZE, SMALL_SIZE, dtype=dtype).to(memory_format=torch.channels_last)
    return lambda: model(pixels)


def prepare_pytorch(workload: str, work: Path) -> None:
    """Save random weights in bf16, which are then loaded as a user's would be."""
    import torch

    if workload == "esrgan":
        return prepare_esrgan(work)
    noise = torch.randn(1 << 20)
    for name, network in empty_pipeline(workload)[2].items():
        folder = work / f"pytorch-{workload}" / name
        if list(folder.glob("*.safetensors")):
            continue
        network.to(torch.bfloat16).to_empty(device="cpu").requires_grad_(False)
        for key, parameter in network.named_parameters():
            if parameter.ndim == 1:
                parameter.fill_(key.endswith("weight"))
                continue
            scaled = noise * parameter[0].numel() ** -0.5
            for piece in parameter.view(-1).split(len(noise)):
                piece.copy_(scaled[: len(piece)])
        network.save_pretrained(folder)


def load_pytorch(workload: str, precision: str, work: Path, threads: int) -> Request:
    import torch

    torch.set_num_threads(threads)
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[precision]
    if workload == "esrgan":
        return load_esrgan(dtype, work)
    pipe, request, networks = empty_pipeline(workload)
    for name, empty in networks.items():
        network = type(empty).from_pretrained(work / f"pytorch-{workload}" / name, torch_dtype=dtype)
        if name in ("unet", "vae") and workload != "wan":
            network.to(memory_format=torch.channels_last)
        setattr(pipe, name, network)
    pipe.set_progress_bar_config(disable=True)
    return request


def prepare_openvino(_workload: str, work: Path) -> None:
    """Convert the networks, and quantize the weights and activations of two of them with NNCF."""
    folder = work / "openvino"
    if (folder / "vae-int8.xml").exists():
        return
    import nncf
    import openvino as ov
    import openvino_bench

    if not (folder / "vae.xml").exists():
        openvino_bench.convert(SIZE, folder)
    for name in OPENVINO_INT8["int8"]:
        inputs = [tensor.numpy() for tensor in openvino_bench.examples(SIZE)[name]]
        # Calibration changes only the scales, so one sample gives the same speed.
        quantized = nncf.quantize(
            ov.Core().read_model(folder / f"{name}.xml"),
            nncf.Dataset([inputs]),
            subset_size=1,
            model_type=nncf.ModelType.TRANSFORMER,
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                disable_bias_correction=True, smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1)
            ),
        )
        ov.save_model(quantized, folder / f"{name}-int8.xml")


def load_openvino(workload: str, precision: str, work: Path, threads: int) -> Request:
    """It gets random inputs and runs no sampler, as in openvino_bench.py, but without importing PyTorch."""
    import numpy as np
    import openvino as ov

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if precision not in OPENVINO_INT8:
        settings["INFERENCE_PRECISION_HINT"] = precision
    elif "ONEDNN_MAX_CPU_ISA" in os.environ:
        # Under the mask it would still choose bf16 for the other ops, and then find no kernel.
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    networks = {}
    for name in ["text", "unet", "vae"]:
        suffix = "-int8" if name in OPENVINO_INT8.get(precision, []) else ""
        networks[name] = ov.Core().compile_model(work / "openvino" / f"{name}{suffix}.xml", "CPU", settings)
    random = np.random.default_rng(0)

    def request() -> None:
        for name in ["text", *["unet"] * STEPS[workload], "vae"]:
            ports = networks[name].inputs
            networks[name]([random.random(list(port.shape)).astype(port.element_type.to_dtype()) for port in ports])

    return request


def load_sd_cpp(workload: str, precision: str, work: Path, threads: int) -> Request:
    from stable_diffusion_cpp import StableDiffusion

    files = {"model_path": "sd15.safetensors" if precision == "f16" else f"sd15-{precision}.gguf"}
    if workload == "klein":
        files = {
            "diffusion_model_path": f"klein-{precision}.gguf",
            "llm_path": f"qwen3-{precision}.gguf",
            "vae_path": "flux2-vae.safetensors",
        }
    model = StableDiffusion(
        **{key: str(work / name) for key, name in files.items()},
        n_threads=threads,
        vae_decode_only=True,
        # This saves memory and costs no time. Flash attention and the denoiser's direct convolutions are slower.
        vae_conv_direct=True,
        verbose=False,
    )
    settings = {"width": SIZE, "height": SIZE, "sample_steps": STEPS[workload], "cfg_scale": 1.0}
    return lambda: model.generate_image("a photograph of a lighthouse at dusk", **settings)


def seconds(request: Request) -> float:
    start = time.perf_counter()
    request()
    return time.perf_counter() - start


def main() -> None:
    loaders = {"pytorch": load_pytorch, "openvino": load_openvino, "sd.cpp": load_sd_cpp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=loaders)
    parser.add_argument("workload", choices=STEPS)
    parser.add_argument("precision", help='or "prepare"')
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    if args.precision == "prepare":
        {"pytorch": prepare_pytorch, "openvino": prepare_openvino}[args.peer](args.workload, args.work)
        return
    request = loaders[args.peer](args.workload, args.precision, args.work, args.threads)
    first = seconds(request)
    runs = [seconds(request)] if first <= MAX_REPEATED_SECONDS else []
    print(json.dumps({"warm_up_s": first, "runs_s": runs}))


if __name__ == "__main__":
    main()
