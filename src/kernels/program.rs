//! A chain as the CPU runs it: a list of steps, each of which reads its values from the row.
//!
//! All rows' inputs are one array. It starts with a header of equal width for each row, and lists
//! follow in blocks. Here a list's two header columns are its first block and its length.

use super::Survivors;
use crate::noise::Key;

/// Values in one block of a list.
pub(crate) const LIST_BLOCK: usize = 64;

/// The header columns that every row has.
pub(crate) mod column {
    /// The row of the result tables that this row fills.
    pub const SLOT: usize = 0;
    /// The fewest tokens that a cut may leave.
    pub const MIN_KEEP: usize = 1;
    /// A bit for each ranking that the row wants, and for its distribution and its feedback.
    pub const WANTS: usize = 2;
    pub const COUNT: usize = 3;
}

pub(crate) const WANTS_DISTRIBUTION: u32 = 1 << 8;
pub(crate) const WANTS_FEEDBACK: u32 = 1 << 9;

/// The neutral value of an input that has no natural one: a gap or a surprise that nothing exceeds.
pub(crate) const UNLIMITED: f32 = 1e30;

/// One call on [`Survivors`], with the header columns of its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Edit(usize),
    Mask(usize),
    KeepBest(usize),
    KeepMass(usize),
    KeepWithin(usize),
    Temperature(usize),
    Typical(usize),
    TopNSigma(usize),
    Xtc(usize),
    DynamicTemperature([usize; 3]),
    Mirostat(usize),
    MirostatV2(usize),
    Adaptive(usize),
    Noise(usize),
}

/// One row's view of the inputs.
#[derive(Clone, Copy)]
pub(super) struct RowInputs<'a> {
    pub header: &'a [f32],
    pub all: &'a [f32],
}

impl<'a> RowInputs<'a> {
    fn list(&self, column: usize) -> &'a [f32] {
        &self.all[self.header[column] as usize * LIST_BLOCK..][..self.header[column + 1] as usize]
    }
}

/// What the draw needs to know about the steps before it.
#[derive(Default)]
pub(super) struct Draw {
    pub key: Option<Key>,
    pub adaptive: bool,
}

/// Applies the steps whose values are not neutral in this row.
pub(super) fn run(steps: &[Step], inputs: RowInputs<'_>, row: &mut Survivors<'_>, n_tokens: usize) -> Draw {
    let (value, min_keep) = (inputs.header, inputs.header[column::MIN_KEEP] as usize);
    let mut draw = Draw::default();
    for &step in steps {
        match step {
            Step::Edit(list) if value[list + 1] > 0.0 => row.edit(inputs.list(list).as_chunks().0),
            Step::Mask(list) if value[list + 1] > 0.0 => row.mask(bytemuck::cast_slice(inputs.list(list))),
            Step::KeepBest(k) if (value[k] as usize) < n_tokens => row.keep_best((value[k] as usize).max(1)),
            Step::KeepMass(p) if value[p] < 1.0 => row.keep_mass(value[p], min_keep),
            Step::KeepWithin(gap) if value[gap] < UNLIMITED => row.keep_within(value[gap].max(0.0), min_keep),
            Step::Temperature(t) if value[t] != 1.0 => row.temperature(value[t].max(0.0)),
            Step::Typical(p) if value[p] < 1.0 => row.typical(value[p], min_keep),
            Step::TopNSigma(n) if value[n] > 0.0 => row.top_n_sigma(value[n]),
            Step::Xtc(threshold) if value[threshold] <= 1.0 => row.xtc(value[threshold], min_keep),
            Step::DynamicTemperature([low, high, exponent]) if value[low] < value[high] => {
                row.dynamic_temperature(value[low], value[high], value[exponent]);
            }
            Step::DynamicTemperature([t, ..]) if value[t] != 1.0 => row.temperature(value[t]),
            Step::Mirostat(mu) if value[mu] < UNLIMITED => row.mirostat(value[mu]),
            Step::MirostatV2(mu) if value[mu] < UNLIMITED => row.mirostat_v2(value[mu]),
            Step::Adaptive(target) if value[target] >= 0.0 => {
                row.adaptive(value[target]);
                draw.adaptive = true;
            }
            Step::Noise(list) => {
                draw.key =
                    bytemuck::try_pod_read_unaligned(bytemuck::cast_slice(inputs.list(list))).ok().map(Key);
            }
            _ => {}
        }
    }
    draw
}
