//! A count of the cells in use in a unified cache, which llama.cpp does not report.
//!
//! When a step is split into several passes, we must know before the first pass that all of them will fit.

use std::ops::Range;

/// Which cell holds each token of each sequence. The cells' numbers are our own, and differ from llama.cpp's.
pub(super) struct CellUsage {
    n_cells: usize,
    /// The tokens of each sequence, in the order of their positions.
    sequences: Vec<Vec<CachedToken>>,
    /// For each cell that was ever used, the number of sequences that share it.
    users: Vec<u16>,
    /// The cells that were used once and are free again.
    free: Vec<u32>,
}

#[derive(Clone, Copy)]
struct CachedToken {
    position: u32,
    cell: u32,
}

impl CellUsage {
    pub(super) fn new(n_cells: usize, n_seq_max: usize) -> Self {
        Self { n_cells, sequences: vec![Vec::new(); n_seq_max], users: Vec::new(), free: Vec::new() }
    }

    pub(super) fn n_free(&self) -> usize {
        self.n_cells.saturating_sub(self.users.len() - self.free.len())
    }

    /// Adds a token that llama.cpp found room for.
    pub(super) fn push(&mut self, seqs: &[usize], position: usize) {
        let cell = self.free.pop().unwrap_or_else(|| {
            self.users.push(0);
            self.users.len() as u32 - 1
        });
        self.users[cell as usize] = seqs.len() as u16;
        seqs.iter()
            .for_each(|&seq| self.sequences[seq].push(CachedToken { position: position as u32, cell }));
    }

    /// Removes a range of positions from a sequence, and lowers the later positions to close the gap.
    pub(super) fn remove(&mut self, seq: usize, positions: Range<usize>) {
        let tokens = &mut self.sequences[seq];
        let [start, end] = [positions.start, positions.end]
            .map(|bound| tokens.partition_point(|token| (token.position as usize) < bound));
        tokens[end..].iter_mut().for_each(|token| token.position -= positions.len() as u32);
        for CachedToken { cell, .. } in tokens.drain(start..end) {
            self.users[cell as usize] -= 1;
            if self.users[cell as usize] == 0 {
                self.free.push(cell);
            }
        }
    }

    /// Lets the empty sequence `to` share the cells of `from`.
    pub(super) fn share(&mut self, from: usize, to: usize) {
        self.sequences[to] = self.sequences[from].clone();
        self.sequences[to].iter().for_each(|token| self.users[token.cell as usize] += 1);
    }
}
