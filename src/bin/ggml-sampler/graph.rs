//! The `graph` subcommand, which prints the nodes that a chain adds to the graph.

use std::io::{self, Write};

use ggml_sampler::graph::DumpFormat;
use indicatif::BinaryBytes;

use crate::{Result, devices, output};

#[derive(clap::Args)]
pub struct Args {
    /// How to print the nodes
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    graph: devices::GraphFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    #[value(alias = "graphviz")]
    Dot,
}

pub fn run(args: &Args) -> Result<()> {
    let (layout, params) = args.graph.layout()?;
    let device = args.graph.devices.without_model()?;
    let format = match args.format {
        Format::Text => DumpFormat::Text,
        Format::Dot => DumpFormat::Graphviz,
    };
    output::text(&layout.dump(&device, &params, format)?)?;
    let cost = layout.cost(&device, &params)?;
    let memory = BinaryBytes(cost.device_bytes as u64);
    Ok(writeln!(
        io::stderr(),
        "[{} nodes, {} launches, {} of them vocabulary-wide; {memory}; {} form]",
        cost.n_nodes,
        cost.n_launches,
        cost.n_wide_passes,
        cost.form
    )?)
}
