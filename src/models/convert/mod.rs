//! Converting safetensors to GGUF, for the architectures of Llama and SmolVLM.
//!
//! A conversion first plans every tensor from `config.json`, and checks the plan against the checkpoint. It then writes
//! the GGUF's header, and streams the weights through ggml's quantiser a chunk at a time.

mod checkpoint;
mod config;
mod quant;
mod tokenizer;
mod vision;
mod weights;

use std::fmt::Display;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use self::checkpoint::Checkpoint;
#[cfg(feature = "hub")]
pub(crate) use self::checkpoint::{INDEX, SINGLE, shards};
use self::config::Config;
pub use self::quant::Quant;
use crate::files::{at, partial_file};
use crate::models::gguf::{Header, TensorType};
use crate::{Error, Result};

/// The files beside the weights that a conversion reads, if they exist.
#[cfg(feature = "hub")]
pub(crate) const SIDE_FILES: [&str; 6] = [
    "config.json",
    "preprocessor_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
];

/// Why a model can't be converted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConvertError {
    /// A file is truncated or malformed, or disagrees with the model's other files.
    #[error("{} is corrupt: {reason}", path.display())]
    #[non_exhaustive]
    Corrupt {
        /// The file, or the model's directory.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// The model is sound, but is not one that this converter knows.
    #[error(
        "can't convert a model with {feature}; use a repository that has a GGUF of it (often named \
         MODEL-GGUF), or make one with llama.cpp's convert_hf_to_gguf.py"
    )]
    #[non_exhaustive]
    Unsupported {
        /// The architecture, tokenizer or option.
        feature: String,
    },
}

/// Converts the Hugging Face model in the directory `model` to the GGUF file `output`.
///
/// Weights are streamed, so memory stays small. `output` appears whole or not at all, though a killed process leaves
/// `OUTPUT.*.incomplete` behind. `progress` gets the number of weights done, and their total. For a model that [has a
/// projector](has_projector), this converts only the language model.
///
/// # Errors
/// [`Error::Convert`] for another architecture or a corrupt file, and [`Error::Io`].
pub fn convert(
    model: impl AsRef<Path>,
    output: impl AsRef<Path>,
    quant: Quant,
    progress: impl FnMut(u64, u64),
) -> Result<()> {
    let (model, output) = (model.as_ref(), output.as_ref());
    let config = Config::read(model)?;
    let checkpoint = Checkpoint::open(model)?;
    let weights = weights::plan(&config, &checkpoint, quant)?;

    let mut header = Header::default();
    config.describe(&mut header);
    quant.describe(&mut header);
    tokenizer::describe(model, &config, &mut header)?;
    write(output, header, &weights, config.rope_factors(), progress)
}

/// Whether the model in the directory `model` reads images, and so has a projector to convert too.
///
/// # Errors
/// As [`convert`].
pub fn has_projector(model: impl AsRef<Path>) -> Result<bool> {
    Ok(Config::read(model.as_ref())?.has_vision)
}

/// As [`convert`], for the model's projector. Its matrices are always F16.
///
/// # Errors
/// As [`convert`], and if the model has no projector.
pub fn convert_projector(
    model: impl AsRef<Path>,
    output: impl AsRef<Path>,
    progress: impl FnMut(u64, u64),
) -> Result<()> {
    let model = model.as_ref();
    let config = Config::read(model)?;
    if !config.has_vision {
        return Err(Error::invalid("model", model.display(), "it reads no images, and so has no projector"));
    }
    let vision = vision::Vision::read(model, config.hidden_size.get())?;
    let checkpoint = Checkpoint::open(model)?;
    let mut header = Header::default();
    vision.describe(&mut header);
    Quant::F16.describe(&mut header);
    write(output.as_ref(), header, &vision.plan(&checkpoint)?, None, progress)
}

/// Writes the GGUF to a temporary file, and renames that to `output` once it is complete. `rope_factors` become one
/// more tensor, after the weights.
fn write(
    output: &Path,
    mut header: Header,
    weights: &[weights::PlannedTensor<'_>],
    rope_factors: Option<Vec<f32>>,
    mut progress: impl FnMut(u64, u64),
) -> Result<()> {
    weights.iter().for_each(|weight| weight.declare(&mut header));
    if let Some(factors) = &rope_factors {
        header.tensor("rope_freqs.weight", &[factors.len()], TensorType::F32);
    }

    let partial = partial_file(output).map_err(at(output))?;
    let mut writer =
        header.write(BufWriter::with_capacity(1 << 20, partial.as_file())).map_err(at(output))?;
    let (mut done, total) = (0, weights.iter().map(weights::PlannedTensor::len).sum());
    for weight in weights {
        weight.encode(|bytes, n_weights| {
            writer.append(bytes).map_err(at(output))?;
            done += n_weights as u64;
            progress(done, total);
            Ok(())
        })?;
    }
    if let Some(factors) = &rope_factors {
        let bytes: Vec<u8> = factors.iter().flat_map(|factor| factor.to_le_bytes()).collect();
        writer.append(&bytes).map_err(at(output))?;
    }
    writer.finish().and_then(|()| partial.as_file().sync_all()).map_err(at(output))?;
    partial.persist(output).map_err(|failure| at(output)(failure.error))?;
    Ok(())
}

fn corrupt(path: &Path, reason: impl Display) -> Error {
    ConvertError::Corrupt { path: path.to_owned(), reason: reason.to_string() }.into()
}

fn unsupported(feature: impl Display) -> Error {
    ConvertError::Unsupported { feature: feature.to_string() }.into()
}

/// Reads a text file, and drops the byte-order mark that some editors put first.
fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(at(path))?;
    let text =
        str::from_utf8(&bytes).map_err(|error| corrupt(path, format_args!("{error}; it must be UTF-8")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| corrupt(path, error))
}

/// Reads a JSON file, or gives the default value if there is no such file.
fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}
