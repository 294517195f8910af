"""Compiles a JAX function for an H100 on a machine without a GPU, and lists its kernels and their memory traffic.

Nothing is executed or autotuned, so the result is a cost model and not a timing. It needs `pip install '.[cuda]'`.
"""

import importlib.util
import math
import mmap
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

_SHAPE_PATTERN = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_COMPUTATION_PATTERN = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION_PATTERN = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, |$)")
_LOOP_PATTERN = re.compile(r'body=(%[\w.-]+).*"known_trip_count":\{"n":"(\d+)"')
_NO_LAUNCH_OPCODES = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Kernel(NamedTuple):
    """One launch. `byte_count` is the size of its operands and results."""

    name: str
    source_operation: str
    byte_count: int


def is_available() -> bool:
    """Returns whether JAX's CUDA plugin is installed."""
    return bool(importlib.util.find_spec("jax_cuda13_plugin"))


def create_h100_device() -> jax.Device:
    """Returns a device that can only be compiled for, from the description that the CUDA plugin embeds."""
    (plugin_directory,) = importlib.util.find_spec("jax_plugins.xla_cuda13").submodule_search_locations
    with next(Path(plugin_directory).glob("*.so")).open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    index = content.find(b'device_description_str: "NVIDIA H100 80GB HBM3"')
    description = content[content.rfind(b"\0", 0, index) + 1 : content.find(b"\0", index)].decode()
    return topologies.get_topology_desc("h100", "cuda", target_config=description, topology="1x1x1").devices[0]


def compile_for_device(device: jax.Device, function: Callable[..., Any], *arguments: Any, **options: Any) -> str:
    """Returns the optimised HLO of `jax.jit(function, **options)` for the shapes of `arguments`."""
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda *x: x, *arguments),
    )
    return jax.jit(function, **options).lower(*shapes).compile().as_text()


def list_kernels(hlo: str, in_loop: bool = False, resident_bytes: int = 0) -> list[Kernel]:
    """Returns the launches of a call of `hlo` or, with `in_loop`, of one iteration of its main loop.

    An operand of `resident_bytes` is a table that kernels only gather from, and is charged as their result.
    """
    bodies = {match[2]: match[3] for match in _COMPUTATION_PATTERN.finditer(hlo)}
    entry = next(match[3] for match in _COMPUTATION_PATTERN.finditer(hlo) if match[1])

    def iterate_kernels(body: str) -> Iterator[Kernel]:
        result_bytes = {}
        for match in filter(None, map(_INSTRUCTION_PATTERN.match, body.splitlines())):
            name, shape_text, opcode, operands = match.groups()
            result_bytes[name] = _count_bytes(shape_text)
            if opcode == "while" and (loop := _LOOP_PATTERN.search(match.string)):
                yield from int(loop[2]) * list(iterate_kernels(bodies[loop[1]]))
            elif opcode not in _NO_LAUNCH_OPCODES:
                sizes = [result_bytes[operand] for operand in re.findall(r"%[^\s,]+", operands)]
                operand_bytes = sum(result_bytes[name] if size == resident_bytes else size for size in sizes)
                operation = (re.search(r'op_name="([^"]*)"', match.string) or [0, opcode])[1]
                yield Kernel(name, operation, result_bytes[name] + operand_bytes)

    loop_bodies = (bodies[name] for name in re.findall(r"body=(%[\w.-]+)", entry))
    return list(iterate_kernels(max(loop_bodies, key=len) if in_loop else entry))


def summarise_kernels(kernels: list[Kernel]) -> dict[str, float]:
    """Returns the number of "kernels" and of "small_kernels", which move under 1 MB, and the "mb" that all move."""
    sizes_mb = [kernel.byte_count / 1e6 for kernel in kernels]
    return {"kernels": len(kernels), "small_kernels": sum(size < 1 for size in sizes_mb), "mb": sum(sizes_mb)}


def _count_bytes(shape_text: str) -> int:
    return sum(
        math.prod(map(int, filter(None, dimensions.split(",")))) * int(bits or 8) // 8
        for bits, dimensions in _SHAPE_PATTERN.findall(shape_text)
    )
