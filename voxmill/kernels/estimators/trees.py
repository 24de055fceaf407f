"""Ensembles of decision trees as plain arrays, and their prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array, get_array_module, to_device
from voxmill.kernels.estimators.tree_loops import (
    LEFT,
    RIGHT,
    TILE_ROWS,
    descend_trees,
    sum_ensembles,
)


@dataclass(frozen=True)
class TreeEnsemble:
    """Decision trees. A row goes left if `row[feature] <= threshold`. A leaf points to itself.

    Leaf values are sparse: a leaf adds `values[starts[node] : starts[node + 1]]` to the outputs in
    the same slice of `outputs`.
    """

    roots: Array
    nodes: Array
    """The columns are FEATURE, LEFT and RIGHT."""
    thresholds: Array
    starts: Array
    outputs: Array
    values: Array
    gains: Array
    """For each feature, how much the splits on it improved the fit."""
    output_count: int

    @classmethod
    def from_nodes(
        cls, splits: Sequence[Array], is_leaf: Array, values: Array, gains: Array
    ) -> Self:
        """Build one tree from `splits`: its nodes' features, thresholds, left and right children.

        `values` has a row for each node, and counts only at the leaves.
        """
        feature, threshold, left, right = splits
        node_indices = np.arange(len(is_leaf))
        nodes = np.where(
            is_leaf,
            [0 * node_indices, node_indices, node_indices],
            np.array([feature, left, right], int),
        ).T
        # Rounded down, a float64 threshold splits float32 values exactly as before.
        rounded = np.clip(threshold, -3e38, 3e38).astype(np.float32)
        rounded = np.where(rounded > threshold, np.nextafter(rounded, -np.inf), rounded)
        leaves, outputs = np.nonzero(values * is_leaf[:, None])
        return cls(
            np.zeros(1, np.int32),
            np.ascontiguousarray(nodes, np.int32),
            rounded,
            np.searchsorted(leaves, np.arange(len(node_indices) + 1)).astype(np.int32),
            outputs.astype(np.int32),
            values[leaves, outputs].astype(np.float32),
            gains.astype(np.float32),
            values.shape[1],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        roots, nodes, starts = [], [], [np.zeros(1, np.int32)]
        first_node = 0
        for part in parts:
            roots.append(part.roots + first_node)
            nodes.append(part.nodes + np.array([0, first_node, first_node], np.int32))
            starts.append(part.starts[1:] + starts[-1][-1])
            first_node += len(part.nodes)
        return cls(
            np.concatenate(roots),
            np.concatenate(nodes),
            np.concatenate([part.thresholds for part in parts]),
            np.concatenate(starts),
            np.concatenate([part.outputs for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.stack([part.gains for part in parts]).sum(axis=0),
            parts[0].output_count,
        )

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Array], prefix: str, feature_count: int, output_count: int
    ) -> Self:
        """Load the result of `to_arrays`, validating every index that prediction dereferences."""
        stored = {field.name: arrays[f"{prefix}/{field.name}"] for field in fields(cls)[:-1]}
        trees = cls(**stored, output_count=output_count)
        count, values = len(trees.nodes), trees.values.size
        is_valid = (
            [(array.dtype.name, array.shape) for array in stored.values()]
            == [
                ("int32", (max(trees.roots.size, 1),)),
                ("int32", (count, 3)),
                ("float32", (count,)),
                ("int32", (count + 1,)),
                ("int32", (values,)),
                ("float32", (values,)),
                ("float32", (feature_count,)),
            ]
            and _is_in_range(trees.roots, count)
            and _is_in_range(trees.nodes, [feature_count, count, count])
            and _is_in_range(trees.starts, values + 1)
            and _is_in_range(trees.outputs, output_count)
            and np.isfinite(trees.values).all()
            # Children come after their parent, so that every descent ends.
            and (trees.nodes[:, [LEFT, RIGHT]] >= np.arange(count)[:, None]).all()
            and np.array_equal(
                *(trees.nodes[:, side] == np.arange(count) for side in (LEFT, RIGHT))
            )
            and (np.diff(trees.starts) >= 0).all()
            and (np.diff(trees.roots) > 0).all()
        )
        if not is_valid:
            raise ValueError(f"the trees of {prefix} are inconsistent")
        return trees

    def to_arrays(self, prefix: str) -> dict[str, Array]:
        return {f"{prefix}/{field.name}": getattr(self, field.name) for field in fields(self)[:-1]}

    def to_device(self, device: str) -> Self:
        """Copy the arrays to `device` once, so that prediction does not upload them per batch."""
        arrays = {f.name: to_device(getattr(self, f.name), device) for f in fields(self)[:-1]}
        return type(self)(**arrays, output_count=self.output_count)

    def predict_sum(self, rows: Array, trees: slice = slice(None)) -> Array:
        """Return the float32 (rows, outputs) sum of the leaves reached in the range `trees`."""
        if rows.shape[1:] != self.gains.shape:
            raise ParameterError(f"expected rows of {len(self.gains)} features, got {rows.shape}")
        by_column = rows.T.flags.c_contiguous
        table = get_array_module(rows).ascontiguousarray(rows.T if by_column else rows, np.float32)
        row_step, column_step = (1, len(rows)) if by_column else (rows.shape[1], 1)
        return self._descend(table, len(rows), (TILE_ROWS * row_step, row_step, column_step), trees)

    def sum_tiles(self, tiles: Array, trees: slice = slice(None)) -> Array:
        """`predict_sum` for float32 `tiles[tile, feature, row]`, each of `TILE_ROWS` rows."""
        strides = tiles.shape[1] * TILE_ROWS, 1, TILE_ROWS
        return self._descend(tiles, len(tiles) * TILE_ROWS, strides, trees)

    def sum_ensembles(self, tiles: Array, ranges: Array) -> Array:
        """Float32 (tile, k, row): sums over the trees from `ranges[tile, k, 0]` up to `[..., 1]`.

        It is for small trees with one output, which are on the device of `tiles`.
        """
        sums: Array = get_array_module(tiles).empty((*ranges.shape[:2], TILE_ROWS), np.float32)
        sum_ensembles.with_grid(ranges.size // 2, TILE_ROWS)(
            tiles, ranges, self.roots, self.nodes, self.thresholds, self.starts, self.values, sums
        )
        return sums

    def _descend(
        self, table: Array, row_count: int, strides: tuple[int, int, int], trees: slice
    ) -> Array:
        xp = get_array_module(table)
        sums: Array = xp.zeros((row_count, self.output_count), np.float32)
        arrays = (
            self.roots[trees],
            self.nodes,
            self.thresholds,
            self.starts,
            self.outputs,
            self.values,
        )
        descend_trees.with_grid(-(-row_count // TILE_ROWS), TILE_ROWS)(
            table.ravel(),
            *strides,
            *map(xp.asarray, arrays),
            sums,  # type: ignore[call-arg]
        )
        return sums

    def predict_mean(self, rows: Array, trees: slice = slice(None)) -> Array:
        return self.predict_sum(rows, trees) / np.float32(len(self.roots[trees]))


def _is_in_range(indices: Array, limits: int | list[int]) -> bool:
    return bool(((indices >= 0) & (indices < limits)).all())
