use std::path::PathBuf;

use ggml_sampler::graph::{Buffer, Graph, Tensor};
use ggml_sampler::{
    Batch, Chain, Context, ContextParams, Device, Forward, Layout, Limits, Pass, Result, Step, Token,
    decode_sample,
};
use testkit::llama::Llama;
use testkit::{Arch, Tiny, uniform};

pub fn params() -> ContextParams {
    ContextParams::default().n_ctx(512).n_batch(64).threads(1)
}

pub fn tiny_path() -> PathBuf {
    Tiny::new(Arch::Dense).path()
}

/// The example's decoder, on tiny random weights.
pub fn tiny(device: &Device, layout: impl Into<Layout>, params: ContextParams) -> Context {
    Context::with_forward(Llama::load(&tiny_path(), device, None).unwrap(), layout, params).unwrap()
}

/// Up to `n` tokens after each of the batch's outputs, by single steps.
pub fn single_steps(
    ctx: &mut Context,
    batch: &Batch,
    chain: &Chain,
    n: usize,
    ends: &[Token],
) -> Vec<Vec<Token>> {
    let (mut batch, mut tokens) = (batch.clone(), vec![Vec::new(); batch.n_outputs()]);
    let mut live: Vec<_> = (0..tokens.len()).collect();
    while !live.is_empty() {
        let mut samples = decode_sample(ctx, &batch, chain).unwrap().to_vec().into_iter();
        batch.clear();
        live.retain(|&row| {
            let sample = samples.next().unwrap().unwrap();
            tokens[row].push(sample.token);
            let goes_on = tokens[row].len() < n && !ends.contains(&sample.token);
            goes_on.then(|| batch.push(sample.seq, sample.token)).is_some()
        });
    }
    tokens
}

/// Values from -1 to 1.
pub fn random(len: usize, mut seed: u64) -> Vec<f32> {
    (0..len).map(|_| 2.0 * uniform(&mut seed) - 1.0).collect()
}

pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

/// The device that `GGML_SAMPLER_TEST_DEVICE` names, which must exist, or else the CPU.
pub fn named_device() -> Device {
    std::env::var("GGML_SAMPLER_TEST_DEVICE")
        .map_or_else(|_| Device::cpu(), |name| Device::by_name(&name).unwrap())
}

type Build = dyn for<'g> Fn(&Pass<'g>, Tensor<'g>) + Send;

/// A model without memory whose graph is a closure, which is given zeros in the shape of logits.
pub struct Sketch {
    device: Device,
    zeros: Buffer,
    build: Box<Build>,
    pub n_nodes: usize,
    pub can_queue: bool,
    pub on_write: fn(&Step<'_>) -> Result<usize>,
}

impl Sketch {
    pub const N_VOCAB: usize = 4;

    pub fn new(device: &Device, build: impl for<'g> Fn(&Pass<'g>, Tensor<'g>) + Send + 'static) -> Self {
        let zeros = Buffer::new(device, "zeros", [Self::N_VOCAB, 8]).unwrap();
        let (device, build) = (device.clone(), Box::new(build));
        Self { device, zeros, build, n_nodes: 64, can_queue: false, on_write: |_| Ok(0) }
    }

    pub fn start(self) -> Result<Context> {
        Context::with_forward(self, &Chain::new().greedy(), params().n_seq_max(2))
    }
}

impl Forward for Sketch {
    fn device(&self) -> &Device {
        &self.device
    }

    fn n_logits(&self) -> usize {
        Self::N_VOCAB
    }

    fn n_nodes(&self) -> usize {
        self.n_nodes
    }

    fn reserve(&mut self, _: &mut Limits) -> Result<()> {
        Ok(())
    }

    fn build<'g>(&'g self, pass: &Pass<'g>) {
        (self.build)(pass, pass.graph().load(&self.zeros, [Self::N_VOCAB, pass.n_outputs()]));
    }

    fn write(&mut self, step: &Step<'_>) -> Result<usize> {
        (self.on_write)(step)
    }

    fn truncate(&mut self, _: usize, len: usize) -> usize {
        len
    }

    fn can_queue(&self) -> bool {
        self.can_queue
    }
}

/// The first `len` values of the tensor that `build` returns.
pub fn evaluate(
    device: &Device,
    len: usize,
    build: impl for<'g> Fn(&'g Graph) -> Tensor<'g> + Send + 'static,
) -> Result<Vec<f32>> {
    let result = std::sync::Arc::new(Buffer::new(device, "result", [len, 1])?);
    let target = result.clone();
    let model = Sketch::new(device, move |pass, zeros| {
        pass.graph().store(&target, build(pass.graph()));
        pass.sample(zeros);
    });
    decode_sample(&mut model.start()?, Batch::new().prompt(0, &[0]), &Chain::new().greedy())?;
    let mut values = vec![0.0; len];
    result.read(0, &mut values)?;
    Ok(values)
}
