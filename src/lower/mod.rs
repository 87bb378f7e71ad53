//! Lowers a [`Program`] to one of the three forms. Each form turns the program's ops into graph nodes, the rows' inputs
//! into an upload, and the values that come back into reports.

pub(crate) mod cpu;
mod device;
mod nodes;
mod shortlist;
mod tables;

pub(crate) use device::DeviceRows;
pub(crate) use nodes::Nodes;
pub(crate) use tables::Reports;

use crate::program::inputs::Staging;
use crate::program::{HeadParams, Program};
use crate::{Device, Error, Form, Readback, Result};

/// The most buffers that a form's nodes use: the inputs, the masks, the noise table or the kernel's maxima, three
/// result tables and the row indices. The shortlist form has other buffers, but no more of them.
pub(crate) const N_LEAFS: usize = 7;

/// A program in one form, with the device memory that its nodes read and write.
pub(crate) enum Lowering {
    Kernel(cpu::KernelForm),
    Device(device::DeviceForm),
    Shortlist(Box<shortlist::ShortlistForm>),
}

impl Lowering {
    pub(crate) fn new(device: &Device, program: &Program, params: &HeadParams) -> Result<Self> {
        // A header stores where a list starts as a block index in an F32, which is exact up to 2²⁴.
        if Staging::n_blocks(program, params.n_rows_max) > 1 << 24 {
            let n_rows = format_args!("{} rows", params.n_rows_max);
            return Err(Error::invalid("layout", n_rows, "its inputs would exceed 4 GiB"));
        }
        Ok(match Form::choose(device, program, params)? {
            Form::Kernel => Self::Kernel(cpu::KernelForm::new(device, program, params)?),
            Form::Shortlist => {
                Self::Shortlist(Box::new(shortlist::ShortlistForm::new(device, program, params)?))
            }
            Form::Auto | Form::Portable | Form::Device => {
                Self::Device(device::DeviceForm::new(device, program, params)?)
            }
        })
    }

    pub(crate) fn form(&self) -> Form {
        match self {
            Self::Kernel(_) => Form::Kernel,
            Self::Device(_) => Form::Device,
            Self::Shortlist(_) => Form::Shortlist,
        }
    }

    /// The bytes of device memory that the form keeps between graphs.
    pub(crate) fn n_bytes(&self) -> usize {
        match self {
            Self::Kernel(form) => form.n_bytes(),
            Self::Device(form) => form.n_bytes(),
            Self::Shortlist(form) => form.n_bytes(),
        }
    }

    /// Sends the device what it needs of a step's inputs. Returns the bytes written.
    pub(crate) fn upload(&self, program: &Program, staging: &Staging) -> Result<usize> {
        match self {
            Self::Kernel(form) => form.upload(staging),
            Self::Device(form) => form.upload(program, staging),
            Self::Shortlist(form) => form.upload(program, staging),
        }
    }

    /// Fills `reports` with what each staged row has `asked` for.
    pub(crate) fn read(
        &self,
        program: &Program,
        staging: &Staging,
        asked: &[Readback],
        reports: &mut Reports,
    ) -> Result<()> {
        reports.distributions.clear();
        match self {
            Self::Kernel(form) => form.check().and_then(|()| form.tables.read(asked, reports)),
            Self::Device(form) => form.tables.read(asked, reports),
            Self::Shortlist(form) => form.read(program, staging, asked, reports),
        }
    }
}
