//! The flags for LoRA adapters.

use std::path::PathBuf;

use ggml_sampler::{Adapter, Adapters, Model};

use crate::{Result, input};

#[derive(clap::Args)]
#[command(next_help_heading = "Adapters")]
#[group(id = "adapting")]
pub struct Flags {
    /// A LoRA adapter in GGUF; may be repeated
    #[arg(long, value_name = "FILE")]
    lora: Vec<PathBuf>,
    /// An adapter with its scale; may be repeated
    #[arg(long, value_name = "FILE:SCALE", value_parser = scaled_list)]
    lora_scaled: Vec<Vec<(PathBuf, f32)>>,
}

/// Parses `FILE:SCALE` entries with commas between them. A path may hold colons and commas too, so a comma ends an
/// entry only if it follows a colon and a number.
fn scaled_list(text: &str) -> Result<Vec<(PathBuf, f32)>, &'static str> {
    let (mut list, mut start) = (Vec::new(), 0);
    for end in text.match_indices(',').map(|(at, _)| at).chain([text.len()]) {
        let entry = text[start..end].rsplit_once(':');
        if let Some((path, Ok(scale))) = entry.map(|(path, scale)| (path, scale.parse())) {
            list.push((path.into(), scale));
            start = end + 1;
        }
    }
    if start > text.len() { Ok(list) } else { Err("expected FILE:SCALE, as in style.gguf:0.5") }
}

impl Flags {
    pub fn load(&self, model: &Model) -> Result<Adapters> {
        let plain = self.lora.iter().flat_map(|list| input::paths(list)).map(|path| (path, 1.0));
        let mut all = plain.chain(self.lora_scaled.concat());
        all.try_fold(Adapters::none(), |all, (path, scale)| Ok(all.with(&Adapter::load(model, path)?, scale)))
    }
}

#[test]
fn a_path_may_hold_colons_and_commas() {
    let list = [(r"C:\a,b.gguf".into(), -0.5), ("c.gguf".into(), 2.0)];
    assert_eq!(scaled_list(r"C:\a,b.gguf:-0.5,c.gguf:2").unwrap(), list);
    assert!(
        ["a.gguf", "a.gguf:", "a.gguf:1,b.gguf", "a.gguf:0,5"].iter().all(|text| scaled_list(text).is_err())
    );
}
