//! The sampling that a model's file recommends.

use serde_json::{Map, Value};

use super::Model;
use crate::params::Fields;
use crate::{Error, Result, SamplingParams};

impl Model {
    /// The sampling that the model's file recommends, in its `general.sampling.*` keys. Most files have none.
    ///
    /// These values are never applied automatically. To use them as the defaults of a request, call
    /// [`SamplingParams::with_defaults`].
    ///
    /// # Errors
    /// [`Error::Model`] if a value is malformed or out of range.
    pub fn recommended_sampling(&self) -> Result<SamplingParams> {
        let fields = self.metadata_keys().filter_map(|key| {
            let (name, text) = (key.strip_prefix("general.sampling.")?, self.metadata(key)?);
            let name = match name {
                "sequence" => "samplers",
                "temp" => "temperature",
                "penalty_last_n" => "repeat_last_n",
                "penalty_repeat" => "repetition_penalty",
                name => name,
            };
            Some((name.to_owned(), text.parse().map_or(text.into(), Value::Number)))
        });
        let mut params = SamplingParams::take_from(&mut Fields::new(String::new(), fields), &mut Map::new())
            .map_err(|error| Error::Model {
                path: self.path().into(),
                reason: format!("its recommended sampling: {error}"),
            })?;
        // A file may set a sampler's options without switching it on. The sampler then gets its neutral value.
        params.repetition_penalty = params.repetition_penalty.or(params.repeat_last_n.map(|_| 1.0));
        params.xtc_probability = params.xtc_probability.or(params.xtc_threshold.map(|_| 0.0));
        params.mirostat = params.mirostat.or(params.mirostat_tau.or(params.mirostat_eta).map(|_| 0));
        Ok(params)
    }
}
