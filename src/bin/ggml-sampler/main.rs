//! The `ggml-sampler` command. It parses flags and prints results, and the library does the work.
//!
//! Each subcommand has a module with its `Args` and a `run` function. The other modules hold groups of `Flags` that
//! several subcommands share, and helpers for input and output.

mod adapters;
mod arguments;
mod convert;
mod devices;
mod generate;
mod graph;
mod input;
mod model;
mod output;
mod progress;
mod projector;
mod prompt;
mod rope;
mod rpc_server;
mod sample;
mod sampling;
mod score;
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing::Level;

/// Why the command stopped early.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Library(#[from] ggml_sampler::Error),
    #[error("could not write the output: {0}")]
    Output(#[from] io::Error),
    /// A flag or an input file is wrong. The text is the whole message.
    #[error("{0}")]
    Input(String),
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// Samples LLM tokens inside the model's ggml compute graph
#[derive(Parser)]
#[command(name = "ggml-sampler", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Show llama.cpp's log; -vv also logs every step
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Generate text from a model
    #[command(allow_negative_numbers = true, after_help = arguments::HELP)]
    Generate(Box<generate::Args>),
    /// Give the probability of a text, or of each choice after a prompt
    #[command(allow_negative_numbers = true, after_help = score::HELP)]
    Score(Box<score::Args>),
    /// Sample from given logits, without a model: one JSON object per line in, and one out
    #[command(after_help = sample::HELP)]
    Sample(sample::Args),
    /// Print the nodes that a chain adds to the graph
    #[command(allow_negative_numbers = true)]
    Graph(Box<graph::Args>),
    /// List the devices, and whether each runs a chain
    #[command(allow_negative_numbers = true)]
    Devices(Box<devices::GraphFlags>),
    /// Convert a model of Llama's or SmolVLM's architecture from safetensors to GGUF
    Convert(convert::Args),
    /// Serve this machine's devices to `--rpc` clients
    RpcServer(rpc_server::Args),
}

fn main() -> ExitCode {
    let args = arguments::with_double_dashes(Cli::command(), std::env::args_os());
    let cli = Cli::parse_from(args.unwrap_or_else(|error| error.exit()));
    start_logging(cli.verbose);
    let result = match cli.command {
        Command::Generate(args) => generate::run(*args),
        Command::Score(args) => score::run(*args),
        Command::Sample(args) => sample::run(&args),
        Command::Graph(args) => graph::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Convert(args) => convert::run(&args),
        Command::RpcServer(args) => rpc_server::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The program that reads our output has closed the pipe, as `| head` does. That is not a failure.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", output::printable(&error.to_string()));
            if let Error::Library(error) = &error {
                arguments::tips_for(error).for_each(|tip| output::aside(&format!("tip: {tip}\n")));
            }
            ExitCode::FAILURE
        }
    }
}

/// Sends the log to standard error. `verbosity` is the number of `-v` flags.
fn start_logging(verbosity: u8) {
    use tracing_subscriber::filter::{LevelFilter, Targets};
    use tracing_subscriber::prelude::*;

    let levels = match verbosity {
        // llama.cpp's log is left out, since the library's errors repeat whatever matters in it.
        0 => Targets::new().with_target("ggml_sampler", Level::WARN).with_default(LevelFilter::OFF),
        1 => Targets::new().with_default(Level::INFO),
        _ => Targets::new().with_default(Level::DEBUG),
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).without_time();
    tracing_subscriber::registry().with(lines).with(levels).init();
}

#[test]
fn the_flags_are_consistent() {
    Cli::command().debug_assert();
}
