//! The flags for the projector, which encodes images.

use std::path::PathBuf;

use ggml_sampler::{Device, Model, Projector, ProjectorParams};

use crate::arguments::set;
use crate::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Images")]
#[group(id = "projecting")]
pub struct Flags {
    /// The model's projector for images [default: the one in the model's Hugging Face repository]
    #[arg(long, visible_alias = "mm", value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Encode images on the CPU, even if the model is on a GPU
    #[arg(long)]
    no_mmproj_offload: bool,
    /// Shrink each image to about this many tokens, which is faster [default: the model's own limit]
    #[arg(long, value_name = "N")]
    image_max_tokens: Option<usize>,
}

impl Flags {
    /// Refuses the projector's options. It is called when no projector will be loaded.
    pub fn check_unused(&self) -> Result<()> {
        match self.no_mmproj_offload || self.image_max_tokens.is_some() {
            true => Err(Error::Input("--image-max-tokens and --no-mmproj-offload need an image".into())),
            false => Ok(()),
        }
    }

    pub fn load(&self, model: &Model, path: PathBuf, threads: Option<usize>) -> Result<Projector> {
        let params = set(ProjectorParams::default(), threads, ProjectorParams::threads);
        let params = set(params, self.no_mmproj_offload.then(Device::cpu), ProjectorParams::device);
        let params = set(params, self.image_max_tokens, ProjectorParams::image_max_tokens);
        Ok(Projector::load_with(model, path, params)?)
    }
}
