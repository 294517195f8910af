"""Maps a function of one seed over many seeds and devices. No other module handles meshes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

_AXIS = "seeds"
_SHARDED_SPEC, _REPLICATED_SPEC = PartitionSpec(_AXIS), PartitionSpec()


class Replicated(NamedTuple):
    """Marks an argument that all slots read, so that each device holds one copy."""

    value: Any


class SeedSharding:
    """A seed axis with `slots_per_device` slots on each device of `mesh`. A slot holds one seed at a time."""

    def __init__(self, mesh: Mesh | AbstractMesh, slots_per_device: int = 1) -> None:
        self.mesh, self.slots_per_device = mesh, slots_per_device
        self.slot_count = mesh.size * slots_per_device

    @classmethod
    def from_local_devices(cls, seed_count: int = 1, max_slots_per_device: int = 1) -> Self:
        """Returns a sharding over this host's devices, with no more devices or slots than `seed_count` needs."""
        devices = jax.local_devices()[:seed_count]
        mesh = Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))
        return cls(mesh, min(max_slots_per_device, math.ceil(seed_count / len(devices))))

    @property
    def fill_order(self) -> list[int]:
        """The slot indices, ordered so that every device gets one seed before any gets a second."""
        return sorted(range(self.slot_count), key=lambda slot_index: slot_index % self.slots_per_device)

    @property
    def replicated_sharding(self) -> NamedSharding:
        """The sharding of a `Replicated` array."""
        return NamedSharding(self.mesh, _REPLICATED_SPEC)

    def get_device_id(self, slot_index: int) -> int:
        """Returns the id of the device that has the slot `slot_index`."""
        return self.mesh.devices[slot_index // self.slots_per_device].id

    def map_over_slots(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function` over arguments and results with a leading slot axis. It adds no collectives."""

        def apply_on_device(*arguments: Any) -> Any:
            if self.slots_per_device > 1:
                axes = _map_arguments(arguments, on_replicated=lambda _: None, on_sharded=lambda _: 0)
                return jax.vmap(function, axes)(*_map_arguments(arguments, lambda value: value, lambda values: values))
            # vmap would create grouped convolutions even for one slot.
            result = function(*_map_arguments(arguments, lambda value: value, lambda values: values[0]))
            return jax.tree.map(lambda value: value[None], result)

        def apply_on_mesh(*arguments: Any) -> Any:
            specs = _map_arguments(arguments, lambda _: _REPLICATED_SPEC, lambda _: _SHARDED_SPEC)
            options: dict[str, Any] = {"in_specs": specs, "out_specs": _SHARDED_SPEC, "check_vma": False}
            return jax.shard_map(apply_on_device, mesh=self.mesh, **options)(*arguments)

        return apply_on_mesh

    def upload_slots(self, trees: Sequence[Any]) -> Any:
        """Stacks one host pytree per slot, and moves them to the devices. A slot with None repeats another."""
        filler = next(tree for tree in trees if tree is not None)
        filled_trees = (filler if tree is None else tree for tree in trees)
        return self.shard_arrays(jax.tree.map(lambda *leaves: np.stack(leaves), *filled_trees))

    def shard_arrays(self, stacked: Any) -> Any:
        """Moves the pytree `stacked`, whose arrays have a leading slot axis, to the devices."""
        return jax.device_put(stacked, NamedSharding(self.mesh, _SHARDED_SPEC))

    def download_slots(self, stacked: Any) -> list[Any]:
        """Returns one host pytree per slot of the device pytree `stacked`."""
        stacked = jax.device_get(stacked)
        return [jax.tree.map(operator.itemgetter(slot_index), stacked) for slot_index in range(self.slot_count)]


def _map_arguments(tree: Any, on_replicated: Callable[[Any], Any], on_sharded: Callable[[Any], Any]) -> Any:
    def map_leaf(leaf: Any) -> Any:
        return on_replicated(leaf.value) if isinstance(leaf, Replicated) else on_sharded(leaf)

    return jax.tree.map(map_leaf, tree, is_leaf=lambda leaf: isinstance(leaf, Replicated))
