"""Synthesis of sparse codes, one atom at a time."""

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd_memory import load_scalar
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import (
    Atoms,
    ResidualBuffer,
    add_atom,
    compute_register_offsets,
    find_interior,
    locate_atom,
)
from fastsep.backends.cpu.working_set.code_lists import CodeLists, unpack_key
from fastsep.backends.cpu.working_set.tile_order import TileOrder, claim_sweep, create_tile_order, finish_sweep
from fastsep.backends.protocol import MAX_SWEEP_COUNT

ATOM_COST = 3  # of adding an atom, for each tap, in the time of a scan's multiply-adds


@compile_kernel
def _add_codes(
    queue: TaskQueue,
    float_scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    atoms: Atoms,
    lists: CodeLists,
    sign: float,
    order: TileOrder,
) -> None:
    for claimed_tile_index in claim_tasks(queue):
        sweep_id = claim_sweep(residual, order, claimed_tile_index)
        while sweep_id >= 0:
            tile_index = sweep_id // MAX_SWEEP_COUNT
            tile = residual.tiles[tile_index]
            register_offsets = int_scratch[: len(atoms.register_corners)]
            compute_register_offsets(tile, atoms, register_offsets)
            interior = find_interior(residual, tile, atoms.size)
            start = lists.starts[tile_index]
            for slot in range(start, start + lists.lengths[tile_index]):
                key = load_scalar(lists.keys, slot)
                _, z, y, x = unpack_key(key)
                scale = lists.values.dtype.type(sign) * load_scalar(lists.values, slot)
                add_atom(residual, tile, atoms, register_offsets, key, locate_atom(interior, z, y, x), scale)
            finish_sweep(order, sweep_id)
            sweep_id = claim_sweep(residual, order, claimed_tile_index)


def add_codes(residual: ResidualBuffer, atoms: Atoms, lists: CodeLists, sign: float, is_selected: Array) -> None:
    """Add `sign` times the weighted synthesis of the selected tiles' codes to the residual."""
    cost = ATOM_COST * atoms.taps.shape[1] * int(lists.lengths.dot(is_selected))
    scratch = ScratchSize(atoms.taps.dtype, 0, len(atoms.register_corners))
    run_kernel(
        _add_codes, len(is_selected), cost, scratch, residual, atoms, lists, sign, create_tile_order(is_selected)
    )
