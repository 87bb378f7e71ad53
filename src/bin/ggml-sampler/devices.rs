//! The `devices` subcommand, and the flags that choose where a graph runs.

use ggml_sampler::{ContextParams, Device, Form, HeadParams, Layout};
use indicatif::BinaryBytes;

use crate::arguments::{one_of, set};
use crate::{Error, Result, output, sampling};

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
#[group(id = "devices")]
pub struct Flags {
    /// The devices to use, as `devices` lists them [default: those of --rpc, and the GPUs for a model; else the CPU]
    #[arg(long, visible_alias = "dev", value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,
    /// RPC servers to connect to
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    rpc: Vec<String>,
    /// CPU threads [default: one for each processor, up to 8]
    #[arg(short, long, value_name = "N", value_parser = threads)]
    threads: Option<std::option::Option<usize>>,
    /// How to sample: `device` uses only stock ggml ops, and `shortlist` reads back the best tokens and finishes on the
    /// CPU. `auto` picks one of the two for a GPU, and the SIMD kernel for the CPU [default: auto]
    #[arg(long, value_parser = one_of(FORMS))]
    form: Option<Form>,
    /// The same as --form device
    #[arg(long, conflicts_with = "form")]
    portable: bool,
    /// Run a node on the CPU if the device does not support it
    #[arg(long)]
    allow_cpu_fallback: bool,
}

const FORMS: &[(&str, Form)] =
    &[("auto", Form::Auto), ("device", Form::Device), ("shortlist", Form::Shortlist)];

/// Parses a number of threads. As in llama.cpp, -1 asks for the default, and gives `None`.
fn threads(text: &str) -> Result<Option<usize>, std::num::ParseIntError> {
    if text == "-1" { Ok(None) } else { text.parse().map(Some) }
}

impl Flags {
    pub fn threads(&self) -> Option<usize> {
        self.threads.flatten()
    }

    /// The devices that `--device` names. Without that flag, the devices of the RPC servers, and then the local ones
    /// for which `local` is true.
    fn chosen(&self, local: impl Fn(&Device) -> bool) -> Result<Vec<Device>> {
        let remote =
            self.rpc.iter().map(|endpoint| Device::rpc(endpoint)).collect::<Result<Vec<_>, _>>()?.concat();
        if self.device.is_empty() {
            let local = Device::all().into_iter().filter(|device| !device.is_remote() && local(device));
            return Ok(remote.into_iter().chain(local).collect());
        }
        let by_name = |name: &String| if name == "none" { Ok(Device::cpu()) } else { Device::by_name(name) };
        Ok(self.device.iter().map(by_name).collect::<Result<_, _>>()?)
    }

    /// The devices for a model's layers, or `None` to let the library choose.
    pub fn for_model(&self) -> Result<Option<Vec<Device>>> {
        let is_given = !(self.device.is_empty() && self.rpc.is_empty());
        is_given.then(|| self.chosen(|device| !device.is_cpu())).transpose()
    }

    /// The device for a graph without a model.
    pub fn without_model(&self) -> Result<Device> {
        if self.device.len() > 1 {
            return Err(Error::Input("--device: without a model, a graph runs on one device".into()));
        }
        Ok(self.chosen(|_| false)?.into_iter().next().unwrap_or_else(Device::cpu))
    }

    pub fn form(&self) -> Form {
        if self.portable { Form::Device } else { self.form.unwrap_or_default() }
    }

    /// The default options of a context, changed by these flags.
    pub fn context(&self) -> ContextParams {
        let params = ContextParams::default().form(self.form()).allow_cpu_fallback(self.allow_cpu_fallback);
        set(params, self.threads(), ContextParams::threads)
    }
}

/// The flags of `graph` and `devices`, which describe a graph without a model.
#[derive(clap::Args)]
#[group(id = "shape")]
pub struct GraphFlags {
    /// The number of logits in a row
    #[arg(long, visible_alias = "vocab", value_name = "N", default_value_t = 151_936)]
    n_vocab: usize,
    /// The most rows in a batch
    #[arg(long, visible_alias = "rows", value_name = "N", default_value_t = 1)]
    n_sampling_outputs_max: usize,
    /// Add the bitmask that a grammar needs
    #[arg(long)]
    constrained: bool,
    #[command(flatten)]
    pub devices: Flags,
    #[command(flatten)]
    sampling: sampling::Flags,
}

impl GraphFlags {
    /// The layout of the chain that the flags describe, and the options for building its graph.
    pub fn layout(&self) -> Result<(Layout, HeadParams)> {
        let params = self.sampling.params_without_model()?;
        let unused =
            [("threads", self.devices.threads()), ("max_tokens", params.max_tokens), ("n", params.n)];
        if let Some((name, value)) = unused.into_iter().find_map(|(name, value)| Some((name, value?))) {
            return Err(ggml_sampler::Error::invalid(name, value, "has no effect where no graph runs").into());
        }
        let chain = params.chain(None)?;
        let chain = if self.constrained { chain.constrained() } else { chain };
        chain.check(self.n_vocab)?;
        let params = HeadParams::new(self.n_vocab, self.n_sampling_outputs_max).form(self.devices.form());
        Ok((
            Layout::from(&chain),
            params.uses_drawn_tokens(false).allow_cpu_fallback(self.devices.allow_cpu_fallback),
        ))
    }
}

pub fn run(flags: &GraphFlags) -> Result<()> {
    let (layout, params) = flags.layout()?;
    for device in flags.devices.chosen(|_| true)? {
        let verdict = match layout.n_nodes(&device, &params) {
            Ok(n_nodes) => format!("runs the chain in {n_nodes} nodes"),
            Err(error @ ggml_sampler::Error::Invalid { .. }) => return Err(error.into()),
            Err(error) => format!("does not run the chain: {error}"),
        };
        let memory = BinaryBytes(device.memory().total as u64);
        output::text(&format!("{}: {} ({memory}), {verdict}\n", device.name(), device.description()))?;
    }
    Ok(())
}
