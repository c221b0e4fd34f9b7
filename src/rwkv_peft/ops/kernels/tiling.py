"""How kernels cut a `[rows, width]` tensor among programs."""

from typing import Any, NamedTuple

import torch
import triton


class Tiling(NamedTuple):
    """A kernel's tile and launch options. `programs` is how many would fill the card."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 1
    programs: int = 0

    @property
    def options(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, **self.launch}

    @property
    def launch(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        """One program for each tile."""
        return triton.cdiv(rows, self.rows), triton.cdiv(width, self.columns)

    def row_runs(self, rows: int, width: int) -> tuple[tuple[int, int], int]:
        """The grid (column tiles, runs) and the rows in a run, for programs that walk down."""
        row_tiles, column_tiles = self.grid(rows, width)
        run = self._tiles_in_a_run(row_tiles, column_tiles) * self.rows
        return (column_tiles, triton.cdiv(rows, run)), run

    def column_turns(self, rows: int, width: int) -> tuple[int, int]:
        """The grid (turns, row tiles) for programs that walk across, taking tiles in turn.

        Neighbouring tiles are then read at the same time, which is what memory is quick at.
        """
        row_tiles, column_tiles = self.grid(rows, width)
        return triton.cdiv(column_tiles, self._tiles_in_a_run(column_tiles, row_tiles)), row_tiles

    def _tiles_in_a_run(self, along: int, across: int) -> int:
        return int(triton.cdiv(along, max(self.programs // across, 1)))


def padded(size: int) -> int:
    """The side of a tile that holds `size` and that tensor cores accept."""
    return max(int(triton.next_power_of_2(size)), 16)


def whole_row(width: int) -> dict[str, int]:
    """Options for a program that holds a whole row, 16 elements to a thread."""
    block = padded(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def is_hopper(device: torch.device) -> bool:
    """Hopper multiplies tiles straight from shared memory, which leaves room for larger ones."""
    return device.type != "cpu" and torch.cuda.get_device_capability(device)[0] == 9


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
