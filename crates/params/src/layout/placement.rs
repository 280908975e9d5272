//! Where the elements of one tensor lie.
//!
//! A node stores its elements of a tensor in the order that they have in the whole. An element's
//! number in that order is its offset. A table's node stores rows in the order of their first use.

use serde::{Deserialize, Serialize};

use crate::TensorSpec;

/// A grid of rectangles, which are dealt to the nodes row by row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Blocking {
    pub rows: usize,
    pub columns: usize,
    pub first_node: usize,
}

impl Blocking {
    pub fn fits(self, tensor: &TensorSpec) -> bool {
        (1..=tensor.rows().max(1)).contains(&self.rows)
            && (1..=tensor.columns().max(1)).contains(&self.columns)
    }

    pub fn count(self, tensor: &TensorSpec) -> usize {
        tensor.rows().div_ceil(self.rows) * tensor.columns().div_ceil(self.columns)
    }
}

/// Where a block starts on its node, and how many elements that node has of each of its rows.
#[derive(Clone, Copy, Debug)]
struct Block {
    offset: usize,
    stride: usize,
}

#[derive(Debug)]
pub(crate) struct Placement {
    nodes: usize,
    rows: usize,
    columns: usize,
    /// `None` for a table.
    blocking: Option<Blocking>,
    /// The number of blocks side by side.
    across: usize,
    blocks: Vec<Block>,
}

impl Placement {
    pub fn new(tensor: &TensorSpec, blocking: Option<Blocking>, nodes: usize) -> Self {
        let (rows, columns) = (tensor.rows(), tensor.columns());
        let across = blocking.map_or(1, |it| columns.div_ceil(it.columns));
        let mut placement = Self { nodes, rows, columns, blocking, across, blocks: Vec::new() };
        let Some(blocking) = blocking.filter(|it| it.count(tensor) > 0) else { return placement };
        let mut ends = vec![0; nodes];
        for band in 0..rows.div_ceil(blocking.rows) {
            let height = blocking.rows.min(rows - band * blocking.rows);
            placement.blocks.resize((band + 1) * across, Block { offset: 0, stride: 0 });
            for first in 0..across.min(nodes) {
                let own = (first..across).step_by(nodes);
                let width = |at: usize| blocking.columns.min(columns - at * blocking.columns);
                let stride = own.clone().map(width).sum();
                let end = &mut ends[placement.node_of_block(band * across + first)];
                for (turn, at) in own.enumerate() {
                    let offset = *end + turn * blocking.columns;
                    placement.blocks[band * across + at] = Block { offset, stride };
                }
                *end += height * stride;
            }
        }
        placement
    }

    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// Cuts `len` elements, from `row` and `column` on, at the borders of the partitions. Calls
    /// `piece` with the node, the offset and the length of each. A table's offset is the column.
    #[inline]
    pub fn cut(
        &self,
        row: u64,
        mut column: usize,
        mut len: usize,
        mut piece: impl FnMut(usize, usize, usize),
    ) {
        let Some(blocking) = self.blocking else { return piece(self.node_of_id(row), column, len) };
        let mut row = row as usize;
        if self.nodes == 1 || self.blocks.len() == 1 {
            return piece(blocking.first_node, row * self.columns + column, len);
        }
        while len > 0 {
            let (band, down) = (row / blocking.rows, row % blocking.rows);
            let (at, within) = (column / blocking.columns, column % blocking.columns);
            let taken = len.min(match self.across {
                1 => (blocking.rows - down) * self.columns - column,
                _ => (blocking.columns - within).min(self.columns - column),
            });
            let number = band * self.across + at;
            let Block { offset, stride } = self.blocks[number];
            piece(self.node_of_block(number), offset + down * stride + within, taken);
            (len, column) = (len - taken, column + taken);
            if len > 0 {
                (row, column) = (row + column / self.columns, column % self.columns);
            }
        }
    }

    /// Whether each column of two rows lies on the same node.
    pub fn has_together(&self, first: u64, second: u64) -> bool {
        let node = |row: u64| match self.blocking {
            Some(blocking) => self.node_of_block(row as usize / blocking.rows * self.across),
            None => self.node_of_id(row),
        };
        node(first) == node(second)
    }

    /// The partitions that `node` holds.
    pub fn share(&self, node: usize) -> Share {
        let mut share =
            Share { partitions: usize::from(self.blocking.is_none()), ..Share::default() };
        let Some(blocking) = self.blocking else { return share };
        let first = (node + self.nodes - blocking.first_node) % self.nodes;
        for number in (first..self.blocks.len()).step_by(self.nodes).filter(|_| node < self.nodes) {
            let (row, at) = (number / self.across * blocking.rows, number % self.across);
            share.partitions += 1;
            if at < self.nodes {
                let Block { offset, stride } = self.blocks[number];
                share.bands.push(Band { offset, stride, row, column: at * blocking.columns });
                share.len = offset + stride * blocking.rows.min(self.rows - row);
            }
        }
        (share.width, share.period) =
            (blocking.columns, blocking.columns.saturating_mul(self.nodes));
        share
    }

    #[inline]
    fn node_of_block(&self, number: usize) -> usize {
        (self.blocking.map_or(0, |it| it.first_node) + number) % self.nodes
    }

    #[inline]
    fn node_of_id(&self, id: u64) -> usize {
        ((u128::from(mix(id)) * self.nodes as u128) >> 64) as usize
    }
}

/// One node's blocks in one row of the grid.
#[derive(Clone, Copy, Debug)]
struct Band {
    offset: usize,
    stride: usize,
    row: usize,
    column: usize,
}

/// The partitions of a tensor on one node.
#[derive(Debug, Default)]
pub(crate) struct Share {
    /// The number of elements, which is 0 for a table.
    pub len: usize,
    pub partitions: usize,
    bands: Vec<Band>,
    /// The width of a block, and the columns from one of the node's blocks to its next.
    width: usize,
    period: usize,
}

impl Share {
    /// The row and column of the element at `offset`, and how many of that row follow it at once.
    #[inline]
    pub fn locate(&self, offset: usize) -> (u64, usize, usize) {
        let band = self.bands[self.bands.partition_point(|band| band.offset <= offset) - 1];
        let (down, along) =
            ((offset - band.offset) / band.stride, (offset - band.offset) % band.stride);
        let (turn, within) = (along / self.width, along % self.width);
        let len = (self.width - within).min(band.stride - along);
        ((band.row + down) as u64, band.column + turn * self.period + within, len)
    }
}

/// SplitMix64's finaliser. It places rows and seeds initial values, so it must never change.
#[inline]
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}
