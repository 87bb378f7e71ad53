//! A count of the cells in use in a unified cache, which llama.cpp does not report.
//!
//! A step that is split into several calls must be known to fit before the first of them.

/// Which cell holds each token of each sequence. The numbers are ours, not llama.cpp's.
pub(super) struct Cells {
    sequences: Vec<Vec<u32>>,
    /// For each cell, the number of sequences that share it.
    users: Vec<u16>,
    free: Vec<u32>,
}

impl Cells {
    pub(super) fn new(n_cells: usize, n_seq_max: usize) -> Self {
        Self {
            sequences: vec![Vec::new(); n_seq_max],
            users: vec![0; n_cells],
            free: (0..n_cells as u32).collect(),
        }
    }

    pub(super) fn n_free(&self) -> usize {
        self.free.len()
    }

    /// Adds a token that llama.cpp found room for.
    pub(super) fn push(&mut self, seqs: &[usize]) {
        let cell = self.free.pop().expect("llama.cpp's cache has as many cells");
        self.users[cell as usize] = seqs.len() as u16;
        seqs.iter().for_each(|&seq| self.sequences[seq].push(cell));
    }

    pub(super) fn truncate(&mut self, seq: usize, len: usize) {
        let cells = &mut self.sequences[seq];
        for cell in cells.drain(len.min(cells.len())..) {
            self.users[cell as usize] -= 1;
            self.free.extend((self.users[cell as usize] == 0).then_some(cell));
        }
    }

    /// Lets the empty sequence `to` share the cells of `from`.
    pub(super) fn share(&mut self, from: usize, to: usize) {
        self.sequences[to] = self.sequences[from].clone();
        self.sequences[to].iter().for_each(|&cell| self.users[cell as usize] += 1);
    }
}
