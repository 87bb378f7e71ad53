//! The smallest model: logits that the host supplies.

use super::{Forward, Pass, Step};
use crate::graph::Buffer;
use crate::{Device, Error, Limits, Result, Token, Vocabulary};

/// Writes a row of logits, given the row's history.
type Script = Box<dyn FnMut(&[Token], &mut [f32]) + Send>;

/// A [`Forward`] model with no weights, which runs the chain on logits from elsewhere.
///
/// ```
/// use ggml_sampler::{Batch, Chain, Context, ContextParams, Device, Logits, decode_sample};
///
/// let chain = Chain::new().greedy();
/// let mut ctx = Context::with_forward(Logits::new(&Device::cpu(), 3), &chain, ContextParams::default())?;
/// ctx.load_logits(&[0.5, 2.0, f32::NAN])?;
/// let outputs = decode_sample(&mut ctx, Batch::new().prompt(0, &[0]), &chain)?;
/// assert_eq!(outputs.tokens()?, [1]);
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
pub struct Logits {
    device: Device,
    n_logits: usize,
    vocabulary: Option<Vocabulary>,
    /// The script of a scripted model, and the rows that it writes before they are uploaded.
    script: Option<(Script, Vec<f32>)>,
    buffer: Option<Buffer>,
    /// The number of rows that the host last loaded.
    n_loaded: usize,
}

impl Logits {
    /// A model whose logits are what [`Context::load_logits`](crate::Context::load_logits) last gave.
    pub fn new(device: &Device, n_logits: usize) -> Self {
        Self { device: device.clone(), n_logits, vocabulary: None, script: None, buffer: None, n_loaded: 0 }
    }

    /// A model whose logits `script` writes for each output row, from the row's history.
    pub fn scripted(
        device: &Device,
        n_logits: usize,
        script: impl FnMut(&[Token], &mut [f32]) + Send + 'static,
    ) -> Self {
        Self { script: Some((Box::new(script), Vec::new())), ..Self::new(device, n_logits) }
    }

    /// Gives the model a vocabulary. Logits beyond its tokens are padding.
    #[must_use]
    pub fn with_vocabulary(self, vocabulary: Vocabulary) -> Self {
        Self { vocabulary: Some(vocabulary), ..self }
    }

    pub(crate) fn load(&mut self, rows: &[f32]) -> Result<()> {
        if self.script.is_some() {
            return Err(Error::Unsupported("a scripted model computes its own logits"));
        }
        let [width, n_rows] = self.buffer().shape();
        if !rows.len().is_multiple_of(width) || rows.len() > width * n_rows {
            let rule = format_args!("must be up to {n_rows} rows of {width}");
            return Err(Error::invalid("logits", format_args!("{} values", rows.len()), rule));
        }
        self.buffer().write(0, rows)?;
        self.n_loaded = rows.len() / width;
        Ok(())
    }

    fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("a context reserves its model first")
    }
}

impl Forward for Logits {
    fn device(&self) -> &Device {
        &self.device
    }

    fn n_logits(&self) -> usize {
        self.n_logits
    }

    fn n_nodes(&self) -> usize {
        1
    }

    fn uses_drawn_tokens(&self) -> bool {
        false
    }

    fn vocabulary(&self) -> Option<&Vocabulary> {
        self.vocabulary.as_ref()
    }

    fn reserve(&mut self, limits: &mut Limits) -> Result<()> {
        self.buffer =
            Some(Buffer::new(&self.device, "logits", [self.n_logits, limits.n_sampling_outputs_max])?);
        Ok(())
    }

    fn build<'g>(&'g self, pass: &Pass<'g>) {
        pass.sample(pass.graph().load(self.buffer(), [self.n_logits, pass.n_outputs()]));
    }

    fn write(&mut self, step: &Step<'_>) -> Result<usize> {
        let n_outputs = step.n_outputs();
        if let (Some((script, rows)), Some(buffer)) = (&mut self.script, &self.buffer) {
            rows.clear();
            rows.resize(n_outputs * self.n_logits, 0.0);
            let outputs = step.tokens().filter(|token| token.output.is_some());
            outputs.zip(rows.chunks_mut(self.n_logits)).for_each(|(token, row)| script(token.history, row));
            buffer.write(0, rows)?;
        } else if n_outputs != 0 && n_outputs != self.n_loaded {
            let rule = format_args!("{} rows of logits are loaded", self.n_loaded);
            return Err(Error::invalid("batch", format_args!("{n_outputs} outputs"), rule));
        }
        Ok(0)
    }

    fn truncate(&mut self, _: usize, len: usize) -> usize {
        len
    }

    fn fork(&mut self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn fingerprint(&self) -> Option<String> {
        Some(format!("{} logits", self.n_logits))
    }

    fn save(&mut self, _: usize) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn load(&mut self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }
}
