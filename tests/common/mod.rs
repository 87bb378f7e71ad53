//! Models for tests and benchmarks: tiny random ones, SmolLM2 and SmolVLM.

// Each test program uses its own part of this module.
#![allow(dead_code, unused_imports)]

mod tiny;

pub use tiny::{Arch, CHATML, Output, Tiny, Vocab, uniform};

#[cfg(feature = "hub")]
pub use {ggml_sampler::convert::Quant, smollm2::*};

#[cfg(feature = "hub")]
mod smollm2 {
    use std::io::Write;
    use std::path::PathBuf;

    use ggml_sampler::Error;
    use ggml_sampler::convert::Quant;
    use ggml_sampler::hub::{Hub, HubError, ModelSource};

    /// The sizes of SmolLM2-Instruct.
    #[derive(Debug, Clone, Copy)]
    pub enum Size {
        M135,
        M360,
        B1_7,
    }

    /// SmolLM2-Instruct from the Hugging Face cache, downloaded and converted on first use.
    /// `None`, with a notice, if it is not cached and the hub does not serve it.
    pub fn smollm2(size: Size, quant: Quant) -> Option<PathBuf> {
        let size = match size {
            Size::M135 => "135M",
            Size::M360 => "360M",
            Size::B1_7 => "1.7B",
        };
        let name = format!("HuggingFaceTB/SmolLM2-{size}-Instruct:{quant}");
        if_served(&name, name.parse::<ModelSource>().and_then(|source| source.resolve(|_| ())))
    }

    /// Likewise fetches SmolVLM with its projector, and returns its name. `suffix` may name a quantisation.
    pub fn smolvlm(suffix: &str) -> Option<String> {
        let name = format!("HuggingFaceTB/SmolVLM-256M-Instruct{suffix}");
        let files = Hub::from_env().and_then(|hub| hub.resolve_with_projector(&name.parse()?, |_| ()));
        if_served(&name, files).map(|_| name)
    }

    fn if_served<T>(name: &str, resolved: Result<T, Error>) -> Option<T> {
        match resolved {
            Ok(files) => Some(files),
            Err(Error::Hub(
                error @ (HubError::Offline { .. } | HubError::Network { .. } | HubError::Refused { .. }),
            )) => {
                // The test harness captures `eprintln!`, but not the stream itself.
                let test = std::thread::current();
                let _ = writeln!(std::io::stderr(), "SKIPPED {}: {error}", test.name().unwrap_or("a test"));
                None
            }
            Err(error) => panic!("{name}: {error}"),
        }
    }
}
