//! The `rpc-server` subcommand, which serves this machine's devices to clients that use `--rpc`.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use ggml_sampler::graph::{Device, serve};

use crate::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on. There is no authentication, and a client can run code on this machine
    #[arg(short = 'H', long, default_value_t = Ipv4Addr::LOCALHOST)]
    host: Ipv4Addr,

    /// The port to listen on
    #[arg(short, long, default_value_t = 50052)]
    port: u16,

    /// The devices to serve [default: the GPUs, or else the CPU]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,

    /// CPU threads [default: one for each processor]
    #[arg(short, long, value_name = "N")]
    threads: Option<usize>,

    /// Keep large weights here, so that clients need not send them again
    #[arg(short, long, value_name = "DIR")]
    cache: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut devices = args.device.iter().map(|name| Device::by_name(name)).collect::<Result<Vec<_>, _>>()?;
    if devices.is_empty() {
        devices.extend(Device::all().into_iter().filter(|device| !device.is_cpu()));
    }
    if devices.is_empty() {
        devices.push(Device::cpu());
    }
    let threads = args.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    // `serve` returns only with an error, so there is no value to match.
    match serve(SocketAddrV4::new(args.host, args.port), &devices, threads, args.cache.as_deref())? {}
}
