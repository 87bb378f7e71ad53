use super::{Row, Sampler, Traits, require_not_negative, temperature};
use crate::Result;
use crate::candidates::{Candidates, HostCandidates, Inputs, Values};
use crate::program::{Op, neutral};

/// A temperature that rises with the row's entropy: from `temperature - range` (at least 0) for a
/// certain row to `temperature + range` for a flat one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DynamicTemperature {
    /// The middle of the range.
    pub temperature: f32,
    /// How far the temperature may move from the middle. 0 makes this a plain temperature.
    pub range: f32,
    /// The power to which the normalised entropy, from 0 to 1, is raised before it picks a temperature in the range.
    pub exponent: f32,
}

impl DynamicTemperature {
    /// The lowest temperature, the highest, and the exponent.
    fn values(&self) -> [f32; 3] {
        let high = (self.temperature + self.range).min(f32::MAX);
        // The lowest temperature stays above 0 if the highest does. The entropy of several tokens is never truly 0, but
        // each form rounds it to 0 at a different point, and a temperature of 0 would drop tokens that a later sampler
        // might favour.
        let least = high.min(f32::MIN_POSITIVE);
        [(self.temperature - self.range).max(least), high, self.exponent]
    }
}

impl Sampler for DynamicTemperature {
    fn name(&self) -> &'static str {
        "dynamic_temperature"
    }

    fn traits(&self) -> Traits {
        if self.temperature <= self.range {
            Traits::TRUNCATES | Traits::TOKEN_BLIND
        } else {
            Traits::TOKEN_BLIND
        }
    }

    fn check(&self, _: usize) -> Result<()> {
        require_not_negative("temperature", self.temperature)?;
        require_not_negative("dynatemp_range", self.range)?;
        require_not_negative("dynatemp_exponent", self.exponent)
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, candidates: Candidates<'g>) -> Candidates<'g> {
        let [low, high, exponent] =
            ["low", "high", "exponent"].map(|name| inputs.per_row(name, neutral::TEMPERATURE).column);
        candidates.then(Op::DynamicTemperature { low, high, exponent })
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        self.values().into_iter().for_each(|value| values.per_row(value));
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        let [low, high, exponent] = self.values().map(f64::from);
        let flatness = candidates.entropy() / (candidates.len().max(2) as f64).ln();
        temperature::divide(candidates, low + (high - low) * flatness.powf(exponent));
    }
}
