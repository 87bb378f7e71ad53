//! A `llama_context` with the head in its graph.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use ggml_sys as sys;

use super::batch::RawBatch;
use super::hook::Hook;
use super::memory::Memory;
use super::options::Options;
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

// Fields drop in order: the context goes before all that it points to.
pub(crate) struct LlamaEngine {
    memory: Memory,
    batch: RawBatch,
    context: Handle,
    adapters: Adapters,
    hook: Hook,
    head: Head,
    rewriter: Option<Arc<Rewriter>>,
    /// The screen, or why the model has none. A layout can rule it out too.
    policy: Result<ScreenPolicy, Unscreened>,
    threads: Threads,
    device: Device,
    options: Options,
    params: ContextParams,
    /// See [`movable_caches`](super::rope::movable_caches).
    movable_caches: Result<usize, &'static str>,
    layers: Layers,
    states: Option<HiddenStates>,
    /// Whether the next pass will reserve again, and so free buffers.
    will_reserve: bool,
}

// SAFETY: a llama.cpp context belongs to no thread. Every other pointer here, and every reference to
// the hook's state, leads to something that the engine alone owns.
unsafe impl Send for LlamaEngine {}

impl LlamaEngine {
    pub(crate) fn new(model: &Model, layers: Layers, layout: &Layout, params: ContextParams) -> Result<Self> {
        let _span = tracing::info_span!("new_context").entered();
        let options = Options::new(model, layers, &params)?;
        let n_seq_max = options.limits.n_seq_max;
        let mut threads = params.start_threads(usize::MAX)?;
        let _lock = model.lock();

        let refusal = match params.screen {
            Screen::Off => Some(Unscreened::Off),
            Screen::Auto | Screen::On => (!model.devices().is_empty()).then_some(Unscreened::Device),
        };
        if let (Screen::On, Some(reason)) = (params.screen, &refusal) {
            return Err(Error::Unscreened(reason.clone()));
        }
        let make_head = Box::new(head_maker(model, layout, &options, &params));
        let rewriter =
            params.reproducible.then(|| Rewriter::new(threads.count()).map(Arc::new)).transpose()?;
        let hook = Hook::new(n_seq_max, options.n_shares(), refusal.is_none(), rewriter.clone(), make_head);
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
        let context = raw.map(|raw| Handle { raw, model: model.clone() });
        rpc::forget_graphs(model.devices());
        hook.take_error()?;
        let context = context.map_err(Error::Backend)?;

        // SAFETY: the context is valid, and the engine drops it after `memory` and before `threads`.
        let (memory, n_rs_seq) = unsafe {
            sys::llama_attach_threadpool(context.raw(), threads.raw(), threads.raw());
            (Memory::new(context.raw(), options.kind, n_seq_max), sys::llama_n_rs_seq(context.raw()))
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
        let layer = layer.unwrap_or(Err(refusal.unwrap_or(Unscreened::Off)));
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

    /// Keeps the hidden states of each batch from now on. That changes the graph, so it reserves again for `layout`,
    /// which is the one that it has.
    pub(crate) fn keep_states(&mut self, layout: &Layout) -> Result<()> {
        if self.states.is_none() {
            self.set_layout(layout)?;
            // SAFETY: the context is valid, and was made for these layers.
            self.states =
                Some(unsafe { mtp::keep_states(self.context.raw(), &self.context.model, self.layers) });
        }
        Ok(())
    }

    /// Refuses to be the target of the MTP layers in `model` unless it is a model of their kind.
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

    /// The screen, unless the model, the layout or the newest graph rules it out.
    fn check_screen(&self) -> Result<&ScreenPolicy, Unscreened> {
        let policy = self.policy.as_ref().map_err(Clone::clone)?;
        kernel_of(&self.head.subgraph())?;
        self.hook.screen().and_then(|nodes| nodes.layer.clone()).transpose()?;
        Ok(policy)
    }

    /// Starts computing `tokens`, of which there is at least one.
    fn run<'a>(&mut self, tokens: impl Iterator<Item = StepToken<'a>> + Clone) -> Result<()> {
        let width =
            self.states.as_ref().filter(|_| self.layers == Layers::Mtp).map_or(0, HiddenStates::width);
        if tokens.clone().any(|token| token.state.len() != width) {
            return Err(Error::Unsupported(
                "an MTP layer reads a token only with the hidden state before it",
            ));
        }
        self.start(tokens.clone())?;
        self.memory.count(tokens.clone());
        let context = self.context.raw();
        // SAFETY: the states are this context's, and it has just decoded the tokens.
        self.states
            .as_mut()
            .map_or(Ok(()), |states| unsafe { mtp::read_states(context, self.layers, tokens, states) })
    }

    /// Hands llama.cpp one batch. Returns the errors that it logged even so.
    fn start<'a>(&mut self, tokens: impl Iterator<Item = StepToken<'a>> + Clone) -> Result<Vec<String>> {
        self.hook.clear();
        let is_causal =
            tokens.clone().next().and_then(|token| token.span).is_none_or(|span| span.shape().is_causal);
        let batch = self.batch.fill(tokens.inspect(|token| self.hook.expect(token)))?;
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
            0 => self.hook.check_done().map(|()| errors),
            1 => Err(Error::CacheFull),
            _ => Err(Error::Backend(reason(&errors))),
        }
    }

    /// Waits for what was started, and tells whether it failed since.
    fn wait(&mut self) -> Result<()> {
        // SAFETY: the context is valid.
        let finished = sys::catch(|| unsafe { sys::llama_synchronize(self.context.raw()) });
        let computed = self.rewriter.as_ref().map_or(Ok(()), |rewriter| rewriter.take_error());
        finished.map_err(thrown).and(computed)
    }

    fn run_split(&mut self, step: &Step<'_>) -> Result<()> {
        self.memory.begin_step(step.n_tokens())?;
        let Options { kind, limits, raw } = self.options;
        for (index, pass) in
            passes::split(step.tokens(), kind, limits.n_seq_max, raw.n_ubatch as usize).iter().enumerate()
        {
            if let Err(error) = self.run(pass.iter().copied()) {
                self.memory.forget_snapshots();
                // A full cache promises that nothing has changed.
                let late = index > 0 && matches!(error, Error::CacheFull);
                return Err(if late {
                    Error::Backend("llama.cpp ran out of room within a batch".into())
                } else {
                    error
                });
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
        let made = move |_: &Device| Ok(head.take().expect("the head is taken before any graph is built"));
        let hook = Hook::new(
            self.options.limits.n_seq_max,
            self.options.n_shares(),
            self.policy.is_ok(),
            self.rewriter.clone(),
            Box::new(made),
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
        let screens = self.check_screen().is_ok();
        if let (true, Ok(policy), Some(nodes)) = (screens, &mut self.policy, self.hook.screen()) {
            policy.open(&nodes.screener, &self.head, &mut self.threads);
        }
        let result = if self.options.kind.needs_splitting() || !step.batch.spans.is_empty() {
            self.run_split(step)
        } else {
            self.run(step.tokens())
        };
        let finished = self.wait();
        if let (true, Ok(policy), Some(nodes)) = (screens, &mut self.policy, self.hook.screen()) {
            policy.close(&nodes.screener.finish(), step.n_outputs(), &mut self.head.reports);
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
        // Nothing but a pass makes llama.cpp rotate the keys, so a token is decoded and taken back. It rotates them
        // before it looks for room, and only logs a failure.
        let (position, seqs) = (self.memory.len(seq), &[seq]);
        let place = Place { index: position, position, row: 0 };
        let token =
            StepToken { token: 0, position, seqs, output: None, history: &[], state: &[], place, span: None };
        self.will_reserve = true;
        let started = self.start([token].into_iter());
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
        if self.adapters.is(adapters) {
            return false;
        }
        // SAFETY: they were checked, and the engine keeps them. No older graph runs again, as llama.cpp will reserve.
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

fn head_maker(
    model: &Model,
    layout: &Layout,
    options: &Options,
    params: &ContextParams,
) -> impl Fn(&Device) -> Result<Head> + use<> {
    let head = HeadParams::new(options.limits.n_vocab, options.n_rows_max())
        .n_ctx(options.limits.n_ctx)
        .allow_cpu_fallback(params.allow_cpu_fallback)
        .suppressed(model.suppressed_tokens())
        .uses_drawn_tokens(false)
        .indexed();
    // A remote device claims every operation, so the scheduler could hand it a CPU kernel's address.
    let (is_remote, form, layout) =
        (model.devices().iter().any(Device::is_remote), params.form, layout.clone());
    move |device| match form {
        Form::Kernel if is_remote => {
            Err(Error::invalid("form", form, "a model with a remote device cannot have it"))
        }
        Form::Auto if is_remote => Head::new(device, &layout, head.clone().form(Form::Device)),
        form => Head::new(device, &layout, head.clone().form(form)),
    }
}

/// Owns a `llama_context`, and keeps its model alive.
struct Handle {
    raw: NonNull<sys::llama_context>,
    model: Model,
}

impl Handle {
    fn raw(&self) -> *mut sys::llama_context {
        self.raw.as_ptr()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _lock = self.model.lock();
        // SAFETY: the context is ours.
        unsafe { sys::llama_free(self.raw()) };
        rpc::forget_graphs(self.model.devices());
    }
}
