//! A count of the cells in use in a unified cache, which llama.cpp does not report.
//!
//! A step that is split into several calls must be known to fit before the first of them.

use std::ops::Range;

/// Which cell holds each token of each sequence. The numbers are ours, not llama.cpp's.
pub(super) struct Cells {
    n_cells: usize,
    /// Each token's position and cell.
    sequences: Vec<Vec<(u32, u32)>>,
    /// For each cell that was ever used, the number of sequences that share it.
    users: Vec<u16>,
    free: Vec<u32>,
}

impl Cells {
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
        seqs.iter().for_each(|&seq| self.sequences[seq].push((position as u32, cell)));
    }

    /// Takes positions out of a sequence, and moves the later ones up.
    pub(super) fn remove(&mut self, seq: usize, positions: Range<usize>) {
        let cells = &mut self.sequences[seq];
        let [start, end] = [positions.start, positions.end]
            .map(|bound| cells.partition_point(|&(at, _)| (at as usize) < bound));
        cells[end..].iter_mut().for_each(|(at, _)| *at -= positions.len() as u32);
        for (_, cell) in cells.drain(start..end) {
            self.users[cell as usize] -= 1;
            self.free.extend((self.users[cell as usize] == 0).then_some(cell));
        }
    }

    /// Lets the empty sequence `to` share the cells of `from`.
    pub(super) fn share(&mut self, from: usize, to: usize) {
        self.sequences[to] = self.sequences[from].clone();
        self.sequences[to].iter().for_each(|&(_, cell)| self.users[cell as usize] += 1);
    }
}
