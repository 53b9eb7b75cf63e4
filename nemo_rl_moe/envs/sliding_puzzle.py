"""The sliding puzzle, a multi-turn game with the rules of NeMo RL's `sliding_puzzle_game`."""

import json
import random
import re
from collections.abc import Mapping
from typing import Any

Cell = tuple[int, int]
# Where the tile that moves in each direction lies, seen from the gap.
_TILE_FROM_GAP = {"up": (1, 0), "down": (-1, 0), "left": (0, 1), "right": (0, -1)}
_OPENING, _CLOSING = "<action>", "</action>"


class SlidingPuzzle:
    """One game. It gives 1 for the move that solves it, and 0 for anything else."""

    def __init__(self, size: int = 3, shuffle_moves: int = 10, max_moves: int = 30) -> None:
        """A board has 2 to `size` rows, and is shuffled by up to about `shuffle_moves` moves."""
        self.largest, self.most_shuffles, self.moves_left = size, shuffle_moves, max_moves

    def reset(self, row: Mapping[str, Any]) -> str:
        """Draw the board from the row, so that all episodes of a group get the same."""
        draw = random.Random(json.dumps(row, sort_keys=True, default=str))
        self.size = draw.randint(2, self.largest)
        cells = [(r, c) for r in range(self.size) for c in range(self.size)]
        self.gap = cells.pop()
        self.tiles = {cell: number for number, cell in enumerate(cells, start=1)}
        self.solution = dict(self.tiles)
        # After an odd number of moves the board cannot be solved already.
        for _ in range(draw.randint(1, self.most_shuffles) | 1):
            beside = map(self._tile_to_move, _TILE_FROM_GAP)
            self._slide(draw.choice([cell for cell in beside if cell in self.tiles]))
        return f"\n\n{self._board()}"

    def step(self, action: str) -> tuple[str, float, bool]:
        _, opening, rest = action.lower().rpartition(_OPENING)
        command, closing, _ = rest.partition(_CLOSING)
        if not (opening and closing):
            return f"No move was made. Write it as <action>up</action>.\n{self._board()}", 0, False
        if (command := command.strip()) == "view":
            return self._board(), 0, False
        self.moves_left -= 1
        if (cell := self._tile_to_move(command)) not in self.tiles:
            return "That move is not possible.", 0, not self.moves_left
        moved = f"Tile {self.tiles[cell]} has moved."
        self._slide(cell)
        if self.tiles == self.solution:
            return "The puzzle is solved.", 1, True
        return moved, 0, not self.moves_left

    def _tile_to_move(self, command: str) -> Cell:
        """The cell beside the gap that a command names, or else the gap itself."""
        row, column = self.gap
        if command in _TILE_FROM_GAP:
            down, across = _TILE_FROM_GAP[command]
            return row + down, column + across
        if place := re.fullmatch(r"slide\s+([0-9]{1,3})\s+([0-9]{1,3})", command):
            named = int(place[1]) - 1, int(place[2]) - 1
            if abs(named[0] - row) + abs(named[1] - column) == 1:
                return named
        return self.gap

    def _slide(self, cell: Cell) -> None:
        self.tiles[self.gap], self.gap = self.tiles.pop(cell), cell

    def _board(self) -> str:
        width, span = len(str(self.size**2 - 1)), range(self.size)
        return "\n".join(
            " ".join(f"{self.tiles.get((r, c), '_'):>{width}}" for c in span) for r in span
        )
