//! Whole generations on SmolLM2: `cargo bench --bench generate [-- SECTION...]`.
//!
//! docs/benchmarks-generation.md describes the sections and the method.

mod acceptance;
mod equality;
mod grammar;
mod healing;
mod peer;
mod plain;
mod prefix;
mod race;
mod reproducible;
mod required_calls;
mod scoring;
mod screen;
mod screen_equality;
mod sequences;
mod speculation;
mod tool_calls;
mod workload;

use std::process::ExitCode;

use testkit::Quant;

type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// A name, whether it runs by default, and the work.
type Section = (&'static str, bool, fn() -> Result);

const SECTIONS: [Section; 17] = [
    ("plain", true, plain::run),
    ("grammar", true, grammar::run),
    ("required-calls", true, required_calls::run),
    ("screen", true, screen::run),
    ("speculation-q8", true, || speculation::run(Quant::Q8_0)),
    ("speculation-q4", true, || speculation::run(Quant::Q4_0)),
    ("reproducible", true, reproducible::speed),
    ("scoring", true, scoring::run),
    ("prefix", true, prefix::run),
    ("sequences", true, sequences::run),
    ("scoring-memory", false, scoring::footprint),
    ("healing", false, healing::run),
    ("acceptance", false, acceptance::run),
    ("equality", false, equality::run),
    ("tool-calls", false, tool_calls::run),
    ("screen-equality", false, screen_equality::run),
    ("reproducible-equality", false, reproducible::equality),
];

fn main() -> ExitCode {
    let (flags, names): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|arg| arg.starts_with('-'));
    // `cargo test --all-targets` runs this program too, without the flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return ExitCode::SUCCESS;
    }
    if let Some(name) = names.iter().find(|&name| SECTIONS.iter().all(|section| section.0 != name)) {
        eprintln!("no section `{name}`: there are {}", SECTIONS.map(|section| section.0).join(", "));
        return ExitCode::FAILURE;
    }
    for (name, by_default, run) in SECTIONS {
        if names.iter().any(|wanted| wanted == name) || (names.is_empty() && by_default) {
            println!("\n## {name} ({} threads)\n", workload::threads());
            if let Err(error) = run() {
                eprintln!("{name}: {error}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
