//! A speech model in miniature: each frame has a token from three codebooks, drawn in one graph.

use ggml_sampler::graph::{Buffer, Weights};
use ggml_sampler::samplers::Penalties;
use ggml_sampler::{
    Batch, Chain, Context, Device, Forward, Head, HeadParams, Layout, Limits, Pass, Result, Row, Step, Token,
    decode_sample,
};
use testkit::server::Server;

use crate::support::{distance, named_device, params, random};

const SIZES: [usize; 3] = [50, 300, 17];
const N_SEQS: usize = 2;

/// Each codebook has its own values, history and noise stream.
fn chain(book: usize) -> Chain {
    let penalties = Penalties { presence: [0.0, 1.0, 9.0][book], ..Penalties::default() };
    Chain::new().penalties(penalties).top_k(12).temperature(0.5).dist(42).stream(book as u32)
}

/// Row `t` is a codebook's logits after token `t` of the one before it, or of its own last frame.
fn table(book: usize) -> Vec<f32> {
    random(SIZES[book] * SIZES[book.saturating_sub(1)], book as u64)
}

struct Speech {
    device: Device,
    tables: Vec<Weights>,
    /// For the codebooks after the first, which is the context's.
    heads: Vec<Head>,
    histories: [[Vec<Token>; 2]; N_SEQS],
    /// An input and an output of the model's own.
    gain: Buffer,
    samples: Buffer,
    audio: Vec<f32>,
}

impl Speech {
    fn new(device: &Device) -> Result<Self> {
        let head = |book| {
            Head::new(device, &Layout::from(&chain(book)), HeadParams::new(SIZES[book], N_SEQS).n_ctx(64))
        };
        Ok(Self {
            device: device.clone(),
            tables: (0..3)
                .map(|book| Weights::new(device, "table", SIZES[book], &table(book)))
                .collect::<Result<_>>()?,
            heads: (1..3).map(head).collect::<Result<_>>()?,
            histories: Default::default(),
            gain: Buffer::new(device, "gain", [1, 1])?,
            samples: Buffer::new(device, "samples", [1, N_SEQS])?,
            audio: Vec::new(),
        })
    }
}

impl Forward for Speech {
    fn device(&self) -> &Device {
        &self.device
    }

    fn n_logits(&self) -> usize {
        SIZES[0]
    }

    fn n_nodes(&self) -> usize {
        16 + self.heads.iter().map(Head::n_tensors).sum::<usize>()
    }

    fn reserve(&mut self, _: &mut Limits) -> Result<()> {
        Ok(())
    }

    fn build<'g>(&'g self, pass: &Pass<'g>) {
        let graph = pass.graph();
        let mut tokens =
            pass.sample(graph.lookup(&self.tables[0], pass.tokens()).select_rows(pass.outputs()));
        for (head, table) in self.heads.iter().zip(&self.tables[1..]) {
            tokens = head.attach(graph.lookup(table, tokens));
        }
        graph.store(&self.samples, tokens.to_tensor() * graph.load(&self.gain, [1, 1]));
    }

    fn write(&mut self, step: &Step<'_>) -> Result<usize> {
        for (i, head) in self.heads.iter_mut().enumerate() {
            head.clear();
            for token in step.tokens().filter(|token| token.output.is_some()) {
                head.stage(&chain(i + 1), Row::new(&self.histories[token.seqs[0]][i]))?;
            }
            head.upload()?;
        }
        self.gain.write(0, &[0.25])?;
        Ok(0)
    }

    fn read(&mut self, step: &Step<'_>) -> Result<()> {
        for (i, head) in self.heads.iter_mut().enumerate() {
            let outputs = step.tokens().filter(|token| token.output.is_some());
            for (token, drawn) in outputs.zip(head.read()?.tokens()?) {
                self.histories[token.seqs[0]][i].push(drawn);
            }
        }
        self.audio.resize(step.n_outputs(), 0.0);
        self.samples.read(0, &mut self.audio)
    }

    fn truncate(&mut self, seq: usize, len: usize) -> usize {
        self.histories[seq].iter_mut().for_each(|history| history.truncate(len));
        len
    }
}

fn frames_equal_the_hosts(device: &Device) {
    let mut ctx =
        Context::with_forward(Speech::new(device).unwrap(), &chain(0), params().n_seq_max(N_SEQS)).unwrap();
    let mut expected = [3, 4].map(|first| [vec![first], Vec::new(), Vec::new()]);
    for frame in 0..24 {
        let seqs = [&[0, 1][..], &[1], &[1, 0]][frame % 3];
        let mut batch = Batch::new();
        seqs.iter().for_each(|&seq| _ = batch.push(seq, *expected[seq][0].last().unwrap()));
        let outputs = decode_sample(&mut ctx, &batch, &chain(0)).unwrap();

        let model = ctx.forward::<Speech>().unwrap();
        for (row, &seq) in seqs.iter().enumerate() {
            let mut token = *expected[seq][0].last().unwrap();
            for (book, history) in expected[seq].iter_mut().enumerate() {
                let logits = &table(book)[token as usize * SIZES[book]..][..SIZES[book]];
                token = chain(book).sample_on_host(Row::new(history), logits).unwrap().token.unwrap();
                history.push(token);
            }
            assert_eq!(outputs.token(row).unwrap(), *expected[seq][0].last().unwrap());
            assert_eq!(model.histories[seq], expected[seq][1..]);
            assert_eq!(distance(&model.audio[row..=row], &[token as f32 * 0.25]), 0.0);
        }
    }
    assert_eq!((ctx.stats().forward_passes, ctx.stats().replans), (24, 0));
}

#[test]
fn on_the_named_device_or_the_cpu() {
    frames_equal_the_hosts(&named_device());
}

#[test]
fn over_rpc() {
    let server = Server::start();
    frames_equal_the_hosts(&server.devices()[0]);
}

#[test]
fn a_head_that_was_never_staged_gives_tokens_in_range() {
    struct Forgetful(Speech);

    impl Forward for Forgetful {
        fn device(&self) -> &Device {
            self.0.device()
        }

        fn n_logits(&self) -> usize {
            self.0.n_logits()
        }

        fn n_nodes(&self) -> usize {
            self.0.n_nodes()
        }

        fn reserve(&mut self, _: &mut Limits) -> Result<()> {
            self.0.gain.write(0, &[1.0])
        }

        fn build<'g>(&'g self, pass: &Pass<'g>) {
            self.0.build(pass);
        }

        fn write(&mut self, _: &Step<'_>) -> Result<usize> {
            Ok(0)
        }

        fn truncate(&mut self, _: usize, len: usize) -> usize {
            len
        }
    }

    let model = Forgetful(Speech::new(&Device::cpu()).unwrap());
    let mut ctx = Context::with_forward(model, &chain(0), params().n_seq_max(N_SEQS)).unwrap();
    decode_sample(&mut ctx, Batch::new().push(0, 1).push(1, 2), &chain(0)).unwrap();
    let mut tokens = [-1.0; N_SEQS];
    ctx.forward::<Forgetful>().unwrap().0.samples.read(0, &mut tokens).unwrap();
    assert!(tokens.iter().all(|token| (0.0..SIZES[2] as f32).contains(token)), "{tokens:?}");
}
