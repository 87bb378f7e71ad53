//! Checking sampling parameters: that each value is in range, and that it can have an effect beside the others.

use std::fmt::{Debug, Display};
use std::ops::RangeBounds;

use super::{MAX_SAMPLES, Order, SamplerName, SamplingParams};
use crate::error::TextLimit;
use crate::samplers::Breakers;
use crate::{Error, Readback, Result};

// The defaults of the samplers' secondary settings, which are llama.cpp's.
pub(super) const LAST_N: i64 = 64;
pub(super) const XTC_THRESHOLD: f32 = 0.1;
pub(super) const DYNATEMP_EXPONENT: f32 = 1.0;
pub(super) const DRY_BASE: f32 = 1.75;
pub(super) const DRY_ALLOWED_LENGTH: usize = 2;
pub(super) const MIROSTAT_TAU: f32 = 5.0;
pub(super) const MIROSTAT_ETA: f32 = 0.1;
pub(super) const ADAPTIVE_DECAY: f32 = 0.9;

/// The most names in `samplers`. This is more than there are samplers, since a name may be repeated.
const MAX_LISTED: usize = 32;

/// Refuses a value outside `range`. `rule` describes the range, and follows "must be" in the error.
fn check_range<T: PartialOrd + Display>(
    name: &str,
    value: Option<T>,
    range: impl RangeBounds<T>,
    rule: &str,
) -> Result<()> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(Error::invalid(name, value, format_args!("must be {rule}")))
        }
        _ => Ok(()),
    }
}

/// A field that was set, with its value as an error shows it.
struct Setting {
    field: &'static str,
    value: String,
}

/// The field's setting, if the field is present and has none of the `usual` values.
fn changed<T: PartialEq + Debug>(field: &'static str, value: Option<T>, usual: &[T]) -> Option<Setting> {
    value.filter(|value| !usual.contains(value)).map(|value| Setting { field, value: format!("{value:?}") })
}

/// Fails with `rule` on the first of `settings` that is present.
fn refuse<const N: usize>(settings: [Option<Setting>; N], rule: &str) -> Result<()> {
    match settings.into_iter().flatten().next() {
        Some(Setting { field, value }) => Err(Error::invalid(field, value, rule)),
        None => Ok(()),
    }
}

impl SamplingParams {
    /// Checks whatever does not depend on a model.
    ///
    /// # Errors
    /// [`Error::Invalid`], which names the field, if a value is out of range or could have no effect,
    /// such as `top_k` under mirostat or `dry_base` without `dry_multiplier`.
    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        self.check_effects()
    }

    pub(super) fn check_ranges(&self) -> Result<()> {
        const MAX: f32 = f32::MAX;
        for (name, value) in [
            ("top_p", self.top_p),
            ("min_p", self.min_p),
            ("typical_p", self.typical_p),
            ("xtc_probability", self.xtc_probability),
            ("xtc_threshold", self.xtc_threshold),
        ] {
            check_range(name, value, 0.0..=1.0, "from 0 to 1")?;
        }
        for (name, value) in [
            ("temperature", self.temperature),
            ("dynatemp_range", self.dynatemp_range),
            ("dynatemp_exponent", self.dynatemp_exponent),
            ("dry_multiplier", self.dry_multiplier),
            ("mirostat_tau", self.mirostat_tau),
            ("mirostat_eta", self.mirostat_eta),
        ] {
            check_range(name, value, 0.0..=MAX, "finite, and 0 or more")?;
        }
        check_range("presence_penalty", self.presence_penalty, -MAX..=MAX, "finite")?;
        check_range("frequency_penalty", self.frequency_penalty, -MAX..=MAX, "finite")?;
        check_range(
            "repetition_penalty",
            self.repetition_penalty,
            f32::MIN_POSITIVE..=MAX,
            "finite, and above 0",
        )?;
        check_range("dry_base", self.dry_base, 1.0..=MAX, "finite, and 1 or more")?;
        check_range("adaptive_decay", self.adaptive_decay, 0.0..=0.99, "from 0 to 0.99")?;

        let on = |value: Option<f32>| value.filter(|&value| value != -1.0);
        check_range("top_n_sigma", on(self.top_n_sigma), 0.0..=MAX, "finite and 0 or more, or -1 for off")?;
        check_range("adaptive_target", on(self.adaptive_target), 0.0..=1.0, "from 0 to 1, or -1 for off")?;
        check_range("top_k", self.top_k, -1.., "0 or more, or -1 for off")?;
        check_range("repeat_last_n", self.repeat_last_n, -1.., "0 or more, or -1 for all")?;
        check_range("dry_penalty_last_n", self.dry_penalty_last_n, -1.., "0 or more, or -1 for all")?;
        check_range("mirostat", self.mirostat, 0..=2, "0, 1 or 2")?;
        check_range(
            "samplers",
            self.samplers.as_ref().map(Vec::len),
            ..=MAX_LISTED,
            &format!("at most {MAX_LISTED} names"),
        )?;
        check_range("max_top_k", self.max_top_k, 1.., "1 or more")?;
        check_range(
            "logprobs",
            self.logprobs,
            ..=Readback::MAX_TOP,
            &format!("at most {}", Readback::MAX_TOP),
        )?;
        check_range("n", self.n, 1..=MAX_SAMPLES, &format!("from 1 to {MAX_SAMPLES}"))?;

        for &bias in self.logit_bias.iter().flat_map(|biases| biases.values()) {
            check_range("logit_bias", Some(bias), ..=MAX, "finite, or -inf to ban a token")?;
        }
        if self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("allowed_token_ids", "[]", "must allow a token"));
        }
        if self.bad_words_ids.iter().flatten().any(Vec::is_empty) {
            return Err(Error::invalid("bad_words_ids", "[]", "each sequence must have a token"));
        }
        let limits = [Breakers::LIMIT, TextLimit::WORDS, TextLimit::WORDS];
        self.texts()
            .into_iter()
            .zip(limits)
            .try_for_each(|((name, strings), limit)| limit.check(name, strings))
    }

    /// The fields that hold strings, each with its name.
    fn texts(&self) -> [(&'static str, &[String]); 3] {
        [
            ("dry_sequence_breakers", &self.dry_sequence_breakers),
            ("bad_words", &self.bad_words),
            ("stop", &self.stop),
        ]
        .map(|(name, strings)| (name, strings.as_deref().unwrap_or_default()))
    }

    /// Refuses a value that could have no effect.
    ///
    /// Many clients send every field with every request. So a default value is accepted, and so is any setting of a
    /// sampler that the request explicitly switches off, such as `dry_base` beside `"dry_multiplier": 0`.
    fn check_effects(&self) -> Result<()> {
        let last_n = |name, value| changed(name, value, &[LAST_N, -1]);
        if self.order.unwrap_or_default() != Order::LlamaCpp {
            refuse(
                [changed("repeat_last_n", self.repeat_last_n, &[-1])],
                "only the llama.cpp order has a window",
            )?;
        }
        if self.repetition_penalty.or(self.presence_penalty).or(self.frequency_penalty).is_none() {
            refuse([last_n("repeat_last_n", self.repeat_last_n)], "has no effect without a penalty")?;
        }
        if self.top_p.or(self.min_p).or(self.typical_p).or(self.xtc_probability).is_none() {
            let rule = "has no effect without top_p, min_p, typical_p or xtc_probability";
            refuse([changed("min_keep", self.min_keep, &[0, 1])], rule)?;
        }
        if self.xtc_probability.is_none() {
            let threshold = changed("xtc_threshold", self.xtc_threshold, &[XTC_THRESHOLD]);
            refuse([threshold], "has no effect without xtc_probability")?;
        }
        if self.dynatemp_range.is_none() {
            let exponent = changed("dynatemp_exponent", self.dynatemp_exponent, &[DYNATEMP_EXPONENT]);
            refuse([exponent], "has no effect without dynatemp_range")?;
        }
        if self.dry_multiplier.is_none() {
            let settings = [
                changed("dry_base", self.dry_base, &[DRY_BASE]),
                changed("dry_allowed_length", self.dry_allowed_length, &[DRY_ALLOWED_LENGTH]),
                last_n("dry_penalty_last_n", self.dry_penalty_last_n),
                changed("dry_sequence_breakers", self.dry_sequence_breakers.as_deref(), &[&[]]),
            ];
            refuse(settings, "has no effect without dry_multiplier")?;
        }
        if self.mirostat.is_none() {
            let tau = changed("mirostat_tau", self.mirostat_tau, &[MIROSTAT_TAU]);
            let eta = changed("mirostat_eta", self.mirostat_eta, &[MIROSTAT_ETA]);
            refuse([tau, eta], "has no effect without mirostat")?;
        }
        if self.adaptive_target.is_none() {
            let decay = changed("adaptive_decay", self.adaptive_decay, &[ADAPTIVE_DECAY]);
            refuse([decay], "has no effect without adaptive_target")?;
        }
        if self.logprobs.is_none() {
            let after = changed("post_sampling_probs", self.post_sampling_probs, &[false]);
            refuse([after], "has no effect without logprobs")?;
        }
        if let Some(max) = self.max_tokens {
            check_range("min_tokens", self.min_tokens, ..=max, &format!("at most max_tokens, {max}"))?;
        }
        if let Some(max) = self.max_top_k {
            let rule = format!("from 1 to max_top_k, {max}");
            check_range(
                "top_k",
                Some(self.top_k.unwrap_or(0)),
                1..=i64::try_from(max).unwrap_or(i64::MAX),
                &rule,
            )?;
        }
        if let Some((name, setting)) = self.left_out_by(self.samplers.as_deref()) {
            refuse([Some(setting)], &format!("has no effect unless samplers lists {name}"))?;
        }
        if self.mirostat.is_some_and(|version| version > 0) {
            refuse(
                self.skipped_by_mirostat(),
                "has no effect under mirostat, which follows the temperature alone",
            )?;
        }
        Ok(())
    }

    /// Fills absent fields from `defaults`, as [`or`](Self::or) does, but skips the defaults that would have no effect.
    ///
    /// Those are the defaults of samplers that mirostat or a list of `samplers` switches off. A list in `defaults` is
    /// itself skipped if it leaves out a sampler that `self` turns on.
    #[must_use]
    pub fn with_defaults(self, mut defaults: Self) -> Self {
        let has_mirostat = self.mirostat.or(defaults.mirostat).is_some_and(|version| version > 0);
        if self.left_out_by(defaults.samplers.as_deref()).is_some() {
            defaults.samplers = None;
        }
        let listed = self.samplers.clone().or(defaults.samplers.clone());
        let is_off = |name: &SamplerName| {
            has_mirostat && *name != SamplerName::Temperature
                || listed.as_ref().is_some_and(|listed| !listed.contains(name))
        };
        SamplerName::ALL
            .into_iter()
            .filter(is_off)
            .flat_map(SamplerName::fields)
            .for_each(|field| defaults.clear(field));
        self.or(defaults)
    }

    /// Finds a sampler that these parameters turn on and that `listed` leaves out, with the setting that turns it on.
    fn left_out_by(&self, listed: Option<&[SamplerName]>) -> Option<(SamplerName, Setting)> {
        let listed = listed?;
        let temperature = changed("temperature", self.temperature, &[1.0]);
        self.skipped_by_mirostat().into_iter().chain([temperature]).flatten().find_map(|setting| {
            let is_left_out =
                |name: &SamplerName| name.fields().contains(&setting.field) && !listed.contains(name);
            let name = SamplerName::ALL.into_iter().find(is_left_out)?;
            Some((name, setting))
        })
    }

    /// The settings that turn on a sampler which mirostat skips. That is every sampler but the plain temperature.
    fn skipped_by_mirostat(&self) -> [Option<Setting>; 12] {
        [
            changed("top_k", self.top_k, &[0, -1]),
            changed("top_p", self.top_p, &[1.0]),
            changed("min_p", self.min_p, &[0.0]),
            changed("typical_p", self.typical_p, &[1.0]),
            changed("top_n_sigma", self.top_n_sigma, &[0.0, -1.0]),
            changed("xtc_probability", self.xtc_probability, &[0.0]),
            changed("dynatemp_range", self.dynatemp_range, &[0.0]),
            changed("repetition_penalty", self.repetition_penalty, &[1.0]),
            changed("presence_penalty", self.presence_penalty, &[0.0]),
            changed("frequency_penalty", self.frequency_penalty, &[0.0]),
            changed("dry_multiplier", self.dry_multiplier, &[0.0]),
            changed("adaptive_target", self.adaptive_target, &[-1.0]),
        ]
    }

    /// Refuses the fields that hold text, which cannot be tokenized without a vocabulary.
    pub(super) fn check_without_vocabulary(&self) -> Result<()> {
        let texts = self.texts().map(|(name, strings)| changed(name, Some(strings), &[&[]]));
        refuse(texts, "text needs a vocabulary")
    }

    /// Refuses a token id that is outside the vocabulary.
    pub(super) fn check_ids(&self, n_vocab: usize) -> Result<()> {
        let highest = [
            ("logit_bias", self.logit_bias.iter().flat_map(|biases| biases.keys()).max()),
            ("allowed_token_ids", self.allowed_token_ids.iter().flatten().max()),
            ("bad_words_ids", self.bad_words_ids.iter().flatten().flatten().max()),
            ("stop_token_ids", self.stop_token_ids.iter().flatten().max()),
        ];
        let rule = format!("a token id below {n_vocab}");
        highest
            .into_iter()
            .try_for_each(|(name, id)| check_range(name, id.map(|&id| id as usize), ..n_vocab, &rule))
    }
}
