//! The [`Engine`] that runs a model through llama.cpp: a `llama_context` whose graph ends in our sampling [`Head`].

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use ggml_sys as sys;

use super::batch::RawBatch;
use super::hook::Hook;
use super::memory::SequenceMemory;
use super::options::ContextOptions;
use super::reproducible::Rewriter;
use super::screen::{ScreenPolicy, kernel_of};
use super::{Layers, Model, header, mtp, passes, reason, thrown};
use crate::engine::{Engine, HiddenStates, Identity, Place};
use crate::graph::log::capture_errors;
use crate::graph::{Threads, rpc};
use crate::head::Head;
use crate::prompt::Span;
use crate::{
    Adapters, ContextParams, Device, Error, Form, HeadParams, Layout, Limits, Result, Screen, Screening,
    Step, StepToken, Unscreened, Vocabulary,
};

/// The statuses of `llama_process` for success and for a full cache. Any other is a failure.
const DECODE_OK: i32 = 0;
const DECODE_NO_ROOM: i32 = 1;

// Fields are dropped in the order of their declaration. `memory` and `batch` point into the context, so they come
// before it, and the context comes before everything that it points to.
pub(crate) struct LlamaEngine {
    memory: SequenceMemory,
    batch: RawBatch,
    context: OwnedContext,
    adapters: Adapters,
    hook: Hook,
    head: Head,
    /// Rewrites the graphs in reproducible mode.
    rewriter: Option<Arc<Rewriter>>,
    /// The screen's policy, or the reason that the model cannot be screened. The layout may still rule screening out.
    policy: Result<ScreenPolicy, Unscreened>,
    threads: Threads,
    device: Device,
    options: ContextOptions,
    params: ContextParams,
    /// See [`movable_caches`](super::rope::movable_caches).
    movable_caches: Result<usize, &'static str>,
    layers: Layers,
    /// The hidden states of the last batch, once [`keep_states`](Self::keep_states) has asked for them.
    states: Option<HiddenStates>,
    /// Whether llama.cpp will reserve memory again in the next pass. That frees buffers, after which the RPC client
    /// must forget its graphs.
    will_reserve: bool,
}

// SAFETY: a llama.cpp context belongs to no thread. Every other pointer here, and every reference to
// the hook's state, leads to something that the engine alone owns.
unsafe impl Send for LlamaEngine {}

impl LlamaEngine {
    pub(crate) fn new(model: &Model, layers: Layers, layout: &Layout, params: ContextParams) -> Result<Self> {
        let _span = tracing::info_span!("new_context").entered();
        let options = ContextOptions::new(model, layers, &params)?;
        let n_seq_max = options.limits.n_seq_max;
        let mut threads = params.start_threads(usize::MAX)?;
        let _lock = model.lock();

        let why_unscreened = match params.screen {
            Screen::Off => Some(Unscreened::Off),
            Screen::Auto | Screen::On => (!model.devices().is_empty()).then_some(Unscreened::Device),
        };
        if let (Screen::On, Some(reason)) = (params.screen, &why_unscreened) {
            return Err(Error::Unscreened(reason.clone()));
        }
        let make_head = Box::new(head_maker(model, layout, &options, &params));
        let rewriter =
            params.reproducible.then(|| Rewriter::new(threads.count()).map(Arc::new)).transpose()?;
        let hook =
            Hook::new(n_seq_max, options.n_shares(), why_unscreened.is_none(), rewriter.clone(), make_head);
        let mut samplers = hook.configs();
        let raw = sys::llama_context_params {
            samplers: samplers.as_mut_ptr(),
            n_samplers: n_seq_max,
            ..options.raw
        };
        // SAFETY: the model and the options are valid, and only the context is made. The samplers and threads
        // outlive it.
        let raw = unsafe {
            let _adapter_list = model.adapter_list().read();
            super::create(|| sys::llama_init_from_model(model.raw(), raw))
        };
        let context = raw.map(|raw| OwnedContext { raw, model: model.clone() });
        rpc::forget_graphs(model.devices());
        hook.take_error()?;
        let context = context.map_err(Error::Backend)?;

        // SAFETY: the context is valid, and the engine drops it after `memory` and before `threads`.
        let (memory, n_rs_seq) = unsafe {
            sys::llama_attach_threadpool(context.raw(), threads.raw(), threads.raw());
            (SequenceMemory::new(context.raw(), options.kind, n_seq_max), sys::llama_n_rs_seq(context.raw()))
        };
        let (Some(memory), Some((head, device)), true) = (memory, hook.take_head(), hook.is_attached())
        else {
            return Err(Error::Model { path: model.path().into(), reason: "it generates no tokens".into() });
        };
        if n_rs_seq != options.raw.n_rs_seq {
            let rule = "must be 0, since llama.cpp cannot rewind this architecture's state";
            return Err(Error::invalid("n_rs_seq", options.raw.n_rs_seq, rule));
        }
        check_screenable(&head, params.screen)?;
        let layer = hook.screen().and_then(|screen| screen.layer.clone());
        let layer = layer.unwrap_or(Err(why_unscreened.unwrap_or(Unscreened::Off)));
        let policy = layer.and_then(|layer| ScreenPolicy::new(params.screen, model, layer, &mut threads));
        if let (Screen::On, Err(reason)) = (params.screen, &policy) {
            return Err(Error::Unscreened(reason.clone()));
        }
        // SAFETY: the context is valid, and the engine drops it after the batch.
        let batch = unsafe { RawBatch::new(context.raw()) };
        Ok(Self {
            adapters: Adapters::none(),
            movable_caches: hook.movable_caches(),
            memory,
            context,
            hook,
            head,
            rewriter,
            policy,
            threads,
            device,
            options,
            params,
            batch,
            layers,
            states: None,
            will_reserve: false,
        })
    }

    pub(crate) fn raw(&self) -> *mut sys::llama_context {
        self.context.raw()
    }

    /// Keeps the hidden states of each later batch. That changes the graph, so the layout is set again to make
    /// llama.cpp reserve for it. `layout` must be the current one.
    pub(crate) fn keep_states(&mut self, layout: &Layout) -> Result<()> {
        if self.states.is_none() {
            self.set_layout(layout)?;
            // SAFETY: the context is valid, and was made for these layers.
            self.states =
                Some(unsafe { mtp::keep_states(self.context.raw(), &self.context.model, self.layers) });
        }
        Ok(())
    }

    /// Checks that the MTP layers in `model` can draft from this engine's hidden states. The two models must have the
    /// same architecture, width and number of tokens.
    pub(crate) fn check_feeds(&self, model: &Model) -> Result<()> {
        let describe = |model: &Model| {
            let architecture = model.metadata("general.architecture").unwrap_or_default();
            let (width, n_tokens) = (mtp::state_width(model), model.vocabulary().n_tokens());
            format!("{architecture}, of width {width} with {n_tokens} tokens")
        };
        let (theirs, ours) = (describe(model), describe(&self.context.model));
        if theirs == ours {
            Ok(())
        } else {
            Err(Error::invalid("MTP layer", theirs, format!("the target is {ours}")))
        }
    }

    /// The screen's policy, or the reason that the model, the layout or the newest graph rules screening out.
    fn check_screen(&self) -> Result<&ScreenPolicy, Unscreened> {
        let policy = self.policy.as_ref().map_err(Clone::clone)?;
        kernel_of(&self.head.subgraph())?;
        self.hook.screen().and_then(|nodes| nodes.layer.clone()).transpose()?;
        Ok(policy)
    }

    /// Starts computing `tokens`, of which there is at least one. Also records their cells, and their hidden states if
    /// those are kept.
    fn run<'a>(&mut self, tokens: impl Iterator<Item = StepToken<'a>> + Clone) -> Result<()> {
        let width =
            self.states.as_ref().filter(|_| self.layers == Layers::Mtp).map_or(0, HiddenStates::width);
        if tokens.clone().any(|token| token.state.len() != width) {
            return Err(Error::Unsupported(
                "an MTP layer reads a token only with the hidden state before it",
            ));
        }
        self.submit(tokens.clone())?;
        self.memory.count_cells(tokens.clone());
        let Some(states) = &mut self.states else { return Ok(()) };
        // SAFETY: the states are this context's, and it has just decoded the tokens.
        unsafe { mtp::read_states(self.context.raw(), self.layers, tokens, states) }
    }

    /// Hands llama.cpp one batch. On success, returns any errors that llama.cpp logged without failing.
    fn submit<'a>(&mut self, tokens: impl Iterator<Item = StepToken<'a>> + Clone) -> Result<Vec<String>> {
        self.hook.clear();
        let is_causal =
            tokens.clone().next().and_then(|token| token.span).is_none_or(|span| span.shape().is_causal);
        let batch = self.batch.fill(tokens.inspect(|token| self.hook.announce(token)))?;
        let (context, _adapter_list) = (self.context.raw(), self.context.model.adapter_list().read());
        let (status, errors) = capture_errors(|| {
            // SAFETY: the batch was checked against the limits, and one that is not causal fits a pass.
            sys::catch(|| unsafe {
                if sys::llama_get_causal_attn(context) != is_causal {
                    sys::llama_set_causal_attn(context, is_causal);
                }
                sys::llama_process(context, sys::LLAMA_PROCESS_TYPE_DECODE, batch)
            })
        });
        if std::mem::take(&mut self.will_reserve) {
            rpc::forget_graphs(self.context.model.devices());
        }
        self.hook.take_error()?;
        match status.map_err(thrown)? {
            DECODE_OK => self.hook.check_done().map(|()| errors),
            DECODE_NO_ROOM => Err(Error::CacheFull),
            _ => Err(Error::Backend(reason(&errors))),
        }
    }

    /// Waits for the submitted passes, and reports any failure while they ran.
    fn wait(&mut self) -> Result<()> {
        // SAFETY: the context is valid.
        let finished = sys::catch(|| unsafe { sys::llama_synchronize(self.context.raw()) });
        let computed = self.rewriter.as_ref().map_or(Ok(()), |rewriter| rewriter.take_error());
        finished.map_err(thrown).and(computed)
    }

    /// Runs a step as the passes that [`passes::split`] cuts it into.
    fn run_split(&mut self, step: &Step<'_>) -> Result<()> {
        self.memory.begin_step(step.n_tokens())?;
        let ContextOptions { kind, limits, raw } = self.options;
        let passes = passes::split(step.tokens(), kind, limits.n_seq_max, raw.n_ubatch as usize);
        for (index, pass) in passes.iter().enumerate() {
            if let Err(error) = self.run(pass.iter().copied()) {
                self.memory.forget_snapshots();
                // `CacheFull` promises the caller that nothing has changed, which is untrue after the first pass.
                if index > 0 && matches!(error, Error::CacheFull) {
                    return Err(Error::Backend("llama.cpp ran out of room within a batch".into()));
                }
                return Err(error);
            }
            self.memory.record_pass(pass);
        }
        Ok(())
    }
}

impl Engine for LlamaEngine {
    fn limits(&self) -> Limits {
        self.options.limits
    }

    fn vocabulary(&self) -> Option<&Vocabulary> {
        Some(self.context.model.vocabulary())
    }

    fn head(&mut self) -> &mut Head {
        &mut self.head
    }

    fn set_layout(&mut self, layout: &Layout) -> Result<()> {
        let model = &self.context.model;
        let _lock = model.lock();
        let head = head_maker(model, layout, &self.options, &self.params)(&self.device)?;
        Hook::check_fits(&head.subgraph(), self.options.n_shares())?;
        check_screenable(&head, self.params.screen)?;

        let mut head = Some(head);
        let make_head =
            move |_: &Device| Ok(head.take().expect("the head is taken before any graph is built"));
        let hook = Hook::new(
            self.options.limits.n_seq_max,
            self.options.n_shares(),
            self.policy.is_ok(),
            self.rewriter.clone(),
            Box::new(make_head),
        );
        for config in hook.configs() {
            // SAFETY: the sampler is a fresh chain, which the engine keeps until it is replaced.
            unsafe { sys::llama_set_sampler(self.context.raw(), config.seq_id, config.sampler) };
        }
        let head = hook.take_head().expect("llama.cpp initialises a sampler when it is set").0;
        (self.hook, self.head, self.will_reserve) = (hook, head, true);
        rpc::forget_graphs(model.devices());
        Ok(())
    }

    fn decode(&mut self, step: &Step<'_>) -> Result<()> {
        let _lock = self.context.model.lock();
        self.states.iter_mut().for_each(HiddenStates::clear);
        self.head.upload()?;
        let may_screen = self.check_screen().is_ok();
        if let (true, Ok(policy), Some(nodes)) = (may_screen, &mut self.policy, self.hook.screen()) {
            policy.begin_batch(&nodes.screener, &self.head, &mut self.threads);
        }
        let result = if self.options.kind.needs_splitting() || !step.batch.spans.is_empty() {
            self.run_split(step)
        } else {
            self.run(step.tokens())
        };
        let finished = self.wait();
        if let (true, Ok(policy), Some(nodes)) = (may_screen, &mut self.policy, self.hook.screen()) {
            policy.end_batch(&nodes.screener.finish(), step.n_outputs(), &mut self.head.reports);
        }
        result.and(finished)
    }

    fn screening(&self) -> Result<Screening, Unscreened> {
        self.check_screen()?.screening()
    }

    fn hidden_states(&self) -> Option<&HiddenStates> {
        self.states.as_ref()
    }

    fn truncate(&mut self, seq: usize, len: usize) -> usize {
        let _lock = self.context.model.lock();
        self.memory.truncate(seq, len)
    }

    fn is_recurrent(&self) -> bool {
        self.options.kind.recurrent
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        let _lock = self.context.model.lock();
        self.memory.fork(from, to)
    }

    fn save(&mut self, seq: usize) -> Result<Vec<u8>> {
        let _lock = self.context.model.lock();
        self.memory.save(seq)
    }

    fn load(&mut self, seq: usize, state: &[u8], positions: &[usize]) -> Result<()> {
        let _lock = self.context.model.lock();
        self.memory.load(seq, state, positions)
    }

    fn identity(&self) -> Result<Identity> {
        let model = &self.context.model;
        let (name, fingerprint) = (header::file_name(model.path()), model.fingerprint()?.to_string());
        Ok(Identity { name, fingerprint, settings: self.options.describe(model, &self.params) })
    }

    fn check_discard(&self, n_following: usize) -> Result<()> {
        self.memory.check_discard(n_following, self.movable_caches).map_err(Error::Unmovable)
    }

    fn discard(&mut self, seq: usize, range: Range<usize>, is_shared: bool) -> Result<()> {
        let _lock = self.context.model.lock();
        self.memory.discard(seq, range, is_shared)?;
        // llama.cpp rotates the moved keys only at the start of a pass, so a dummy token is decoded and then removed. A
        // full cache does no harm, as the keys are rotated before it looks for room. If the rotation fails, llama.cpp
        // only logs that.
        let (position, seqs) = (self.memory.len(seq), &[seq]);
        let place = Place { index: position, position, row: 0 };
        let token =
            StepToken { token: 0, position, seqs, output: None, history: &[], state: &[], place, span: None };
        self.will_reserve = true;
        let started = self.submit([token].into_iter());
        self.wait()?;
        self.memory.remove_from(seq, position);
        match started {
            Ok(errors) if !errors.is_empty() => Err(Error::Backend(reason(&errors))),
            Ok(_) | Err(Error::CacheFull) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn check_span(&self, span: &Span) -> Result<()> {
        let (shape, n_ubatch) = (span.shape(), self.options.raw.n_ubatch);
        if span.model_id != self.context.model.id() {
            Err(Error::invalid("image", "another model's", "its projector was loaded for another `Model`"))
        } else if !shape.is_causal && shape.n_tokens > n_ubatch as usize {
            let rule = format_args!("this model must read an image's {} tokens in one pass", shape.n_tokens);
            Err(Error::invalid("n_ubatch", n_ubatch, rule))
        } else {
            Ok(())
        }
    }

    fn check_adapters(&self, adapters: &Adapters) -> Result<()> {
        adapters.check(&self.context.model)
    }

    fn set_adapters(&mut self, adapters: &Adapters) -> bool {
        if self.adapters.is_same_as(adapters) {
            return false;
        }
        // SAFETY: the adapters were checked, and the engine keeps them. llama.cpp will reserve again, so no graph with
        // the old adapters runs any more.
        unsafe { adapters.apply(self.context.raw()) };
        (self.adapters, self.will_reserve) = (adapters.clone(), true);
        self.rewriter.iter().for_each(|rewriter| rewriter.expect_another_graph());
        true
    }

    fn save_state(&mut self, seq: usize) -> Result<Vec<u8>> {
        let _lock = self.context.model.lock();
        self.memory.save_state(seq)
    }

    fn rewind(&mut self, seq: usize, len: usize, state: &[u8]) -> Result<()> {
        let _lock = self.context.model.lock();
        self.memory.rewind(seq, len, state)
    }
}

/// Fails if the screen must be used, and the head does not allow it.
fn check_screenable(head: &Head, screen: Screen) -> Result<()> {
    match kernel_of(&head.subgraph()) {
        Err(reason) if screen == Screen::On => Err(Error::Unscreened(reason)),
        _ => Ok(()),
    }
}

/// A function that makes the head for `layout`, given the device that turns out to hold the logits.
fn head_maker(
    model: &Model,
    layout: &Layout,
    options: &ContextOptions,
    params: &ContextParams,
) -> impl Fn(&Device) -> Result<Head> + use<> {
    let head = HeadParams::new(options.limits.n_vocab, options.n_rows_max())
        .n_ctx(options.limits.n_ctx)
        .allow_cpu_fallback(params.allow_cpu_fallback)
        .suppressed(model.suppressed_tokens())
        .uses_drawn_tokens(false)
        .indexed();
    // A remote device claims to support every operation, so the scheduler could send it the kernel's custom node, whose
    // function pointer means nothing on the server.
    let is_remote = model.devices().iter().any(Device::is_remote);
    let (form, layout) = (params.form, layout.clone());
    move |device| match form {
        Form::Kernel if is_remote => {
            Err(Error::invalid("form", form, "a model with a remote device cannot have it"))
        }
        Form::Auto if is_remote => Head::new(device, &layout, head.clone().form(Form::Device)),
        form => Head::new(device, &layout, head.clone().form(form)),
    }
}

/// Owns a `llama_context`, and keeps its model alive.
struct OwnedContext {
    raw: NonNull<sys::llama_context>,
    model: Model,
}

impl OwnedContext {
    fn raw(&self) -> *mut sys::llama_context {
        self.raw.as_ptr()
    }
}

impl Drop for OwnedContext {
    fn drop(&mut self) {
        let _lock = self.model.lock();
        // SAFETY: the context is ours.
        unsafe { sys::llama_free(self.raw()) };
        rpc::forget_graphs(self.model.devices());
    }
}
