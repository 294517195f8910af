"""The PyTorch reference for the training, seeds and inference suites."""

import pickle
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from benchmarks.torch_models import MODELS, fold_batch_norm, load_layers
from noisy_sed.process import CPU_COUNT

_FRAME_COUNT, _BAND_COUNT = 100, 96


def _time_call(function: Callable[[], object], device: str) -> float:
    start_s = time.perf_counter()
    function()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start_s


def _create_autocast(device: str) -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False)


def _capture_cuda_graph(function: Callable[[], object], device: str) -> Callable[[], object]:
    """Returns a function that replays `function` as one CUDA graph or, on a CPU, `function` itself."""
    if device != "cuda":
        return function
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def _generate_patches(patch_count: int, device: str) -> torch.Tensor:
    torch.backends.cudnn.benchmark = True
    return torch.randn(patch_count, _FRAME_COUNT, _BAND_COUNT, 1, device=device)


def time_training(
    model: str,
    is_compiled: bool,
    class_count: int,
    step_count: int,
    validation_patch_count: int,
    device: str,
    seed_count: int = 1,
) -> dict[str, Any]:
    """Times one epoch at batch size 64, followed by validation and a checkpoint.

    Args:
      model: A key of `MODELS`.
      is_compiled: Whether to use `torch.compile`.
      class_count: The number of classes.
      step_count: The number of steps in the epoch.
      validation_patch_count: The number of validation patches.
      device: "cpu" or "cuda".
      seed_count: The number of models that train concurrently, each on a separate CUDA stream.

    Returns:
      "step_ms" and "epoch_s" as lists of one value, and "compile_s", the duration of the first step.
    """
    validation_batch_size = 512 if device == "cuda" else 16  # PyTorch's fastest
    patches = _generate_patches(step_count * 64, device)
    labels = torch.randint(class_count, (len(patches),), device=device)
    batch_indices = torch.arange(64, device=device)

    def compute_loss(network: Any, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with _create_autocast(device):
            logits = network(inputs)
        return functional.cross_entropy(logits.float(), labels) + 1e-3 * network.compute_l2_penalty()

    networks = [MODELS[model](class_count).to(device, memory_format=torch.channels_last) for _ in range(seed_count)]
    optimisers = [
        torch.optim.Adam(network.parameters(), fused=True, capturable=device == "cuda") for network in networks
    ]
    network, optimiser = networks[0], optimisers[0]
    forward = torch.compile(network, dynamic=False) if is_compiled else network
    loss_function = torch.compile(compute_loss, dynamic=False) if is_compiled else compute_loss

    def update_seed(seed: int) -> None:
        optimisers[seed].zero_grad()
        loss_function(networks[seed], patches[batch_indices].permute(0, 3, 1, 2), labels[batch_indices]).backward()
        optimisers[seed].step()

    streams = [torch.cuda.Stream() for _ in range(seed_count)] if seed_count > 1 else []

    def train_step() -> None:
        if not streams:
            update_seed(0)
        for seed, stream in enumerate(streams):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                update_seed(seed)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    def run_epoch(max_steps: int) -> None:
        for indices in torch.randperm(len(patches), device=device).view(-1, 64)[:max_steps]:
            batch_indices.copy_(indices)
            run_step()

    def validate_and_save(patch_count: int) -> None:
        network.eval()
        with torch.no_grad(), _create_autocast(device), tempfile.TemporaryFile() as file:
            batches = patches[:patch_count].split(validation_batch_size)
            predictions = [forward(batch.permute(0, 3, 1, 2)).argmax(1) for batch in batches]
            (torch.cat(predictions) == labels[:patch_count]).sum().item()
            torch.save([network.state_dict(), optimiser.state_dict()], file)
        network.train()

    compile_s = _time_call(train_step, device)
    run_step = _capture_cuda_graph(train_step, device)
    run_epoch(2)
    validate_and_save(validation_batch_size + validation_patch_count % validation_batch_size)  # both batch shapes
    train_s = _time_call(lambda: run_epoch(step_count), device)
    validation_s = _time_call(lambda: validate_and_save(validation_patch_count), device)
    return {"step_ms": [train_s / step_count * 1e3], "epoch_s": [train_s + validation_s], "compile_s": compile_s}


def time_inference(
    model: str,
    mode: str,
    export_path: str,
    patch_count: int,
    variants: list[tuple[int, bool]],
    repeat_count: int,
    device: str,
) -> dict[str, Any]:
    """Times inference with noisy_sed's weights.

    Args:
      model: A key of `MODELS`.
      mode: "eager", "compiled" or "AOTInductor".
      export_path: The file that `inference.train_and_export` wrote.
      patch_count: The number of patches per measurement.
      variants: Each batch size, with whether every core runs its own batches in one thread.
      repeat_count: The number of measurements per variant.
      device: "cpu" or "cuda".

    Returns:
      "ms", the milliseconds per 64 patches of each variant, and the "relative_error" of the logits against noisy_sed's.
    """
    layers, inputs, expected = pickle.loads(Path(export_path).read_bytes())
    network = MODELS[model](expected.shape[1])
    load_layers(network, layers)
    network = fold_batch_norm(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    patches = _generate_patches(patch_count, "cpu")
    patches = patches.bfloat16().pin_memory() if device == "cuda" else patches  # 16 bits, like the stored features
    with torch.no_grad():
        logits = network(torch.tensor(inputs, device=device).permute(0, 3, 1, 2)).cpu().numpy()
        durations_ms = [_time_batches(network, mode, patches, *variant, repeat_count, device) for variant in variants]
    return {"ms": durations_ms, "relative_error": float(abs(logits - expected).max() / abs(expected).max())}


def _time_batches(
    network: Any, mode: str, patches: torch.Tensor, batch_size: int, is_per_core: bool, repeat_count: int, device: str
) -> list[float]:
    """Every batch starts on the host, and its logits end there, as in noisy_sed."""
    torch.set_num_threads(1 if is_per_core else CPU_COUNT)
    batches = [batch.permute(0, 3, 1, 2) for batch in patches.split(batch_size)]
    inputs = batches[0].to(device, copy=True)
    if mode == "compiled":
        network = torch.compile(network, dynamic=False, options={"freezing": True})
    elif mode == "AOTInductor":
        from torch._inductor import aoti_compile_and_package, aoti_load_package

        exported = torch.export.export(network, (inputs,))
        network = aoti_load_package(aoti_compile_and_package(exported, inductor_configs={"freezing": True}))

    def compute_logits(batch: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), _create_autocast(device):
            return network(batch)

    logits = compute_logits(inputs)
    replay = _capture_cuda_graph(lambda: logits.copy_(compute_logits(inputs)), device)

    def run_on_gpu(batch: torch.Tensor) -> torch.Tensor:
        inputs.copy_(batch, non_blocking=True)
        replay()
        return logits.to("cpu", non_blocking=True)

    with ThreadPoolExecutor(CPU_COUNT, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        map_batches = pool.map if is_per_core else map
        run_batch = run_on_gpu if device == "cuda" else compute_logits
        durations_s = [
            _time_call(lambda: list(map_batches(run_batch, batches)), device) for _ in range(repeat_count + 1)
        ]
    return [duration_s / len(patches) * 64e3 for duration_s in durations_s[1:]]
