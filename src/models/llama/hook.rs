//! Puts the head's one batched subgraph into llama.cpp's graph, through its backend sampler interface.
//!
//! llama.cpp applies a sequence's sampler once for each of its output rows, to a view of that row. Here every sequence
//! has a [`SeqSampler`], which only forwards the calls to one shared [`HookState`]. The calls come in this order:
//!
//! 1. When llama.cpp is given a sampler, it calls `init` with the device of the logits, and the head is made.
//! 2. It applies the sampler to a dummy tensor, to measure how many nodes to allow for.
//! 3. For each graph it calls `reset` and then `apply`. The first `apply` builds the subgraph on the whole logits
//!    tensor behind the view. The others only reveal which sequence each row belongs to, so the number of nodes
//!    never depends on the batch.
//! 4. Before each micro-batch it calls `set_input`, which uploads the index of the head's row for each row of logits.

use std::cell::{Ref, RefCell};
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;

use ggml_sys as sys;
use smallvec::SmallVec;

use super::reproducible::Rewriter;
use super::screen::ScreenNodes;
use crate::error::panic_message;
use crate::graph::nodes::all_nodes;
use crate::head::{Head, Subgraph};
use crate::lower::cpu::Screener;
use crate::{Device, Error, Result, StepToken};

/// The most tensors that a sampler may create while llama.cpp measures it. One more would make ggml abort.
const PROBE_CAPACITY: usize = sys::GGML_DEFAULT_GRAPH_SIZE as usize - 1;

/// Makes the head, once it is known which device holds the logits.
pub(super) type MakeHead = Box<dyn FnMut(&Device) -> Result<Head>>;

/// One sampler for each sequence. llama.cpp takes a sampler only once, so a new head needs new ones.
pub(super) struct Hook {
    state: Rc<RefCell<HookState>>,
    samplers: Vec<NonNull<sys::llama_sampler>>,
}

impl Hook {
    /// Makes the samplers. llama.cpp will allow for `n_shares` times as many nodes as one sampler makes when it is
    /// measured.
    ///
    /// With `has_screen`, the screen's nodes are added to each graph that allows them. A `rewriter` rewrites each
    /// graph.
    pub(super) fn new(
        n_seq_max: usize,
        n_shares: usize,
        has_screen: bool,
        rewriter: Option<Arc<Rewriter>>,
        make_head: MakeHead,
    ) -> Self {
        let screen = has_screen.then(|| ScreenNodes::new(rewriter.is_some()));
        let state =
            HookState { make_head: Some(make_head), n_shares, screen, rewriter, ..HookState::default() };
        let state = Rc::new(RefCell::new(state));
        let sampler = |seq| {
            let data = Box::into_raw(Box::new(SeqSampler { seq, state: state.clone() }));
            // SAFETY: llama.cpp only reads the interface. The chain owns the sampler, which owns `data`.
            let chain = unsafe {
                let chain = sys::llama_sampler_chain_init(sys::llama_sampler_chain_default_params());
                let sampler = sys::llama_sampler_init(ptr::from_ref(&INTERFACE).cast_mut(), data.cast());
                sys::llama_sampler_chain_add(chain, sampler);
                chain
            };
            NonNull::new(chain).expect("llama.cpp allocates with `new`")
        };
        Self { samplers: (0..n_seq_max).map(sampler).collect(), state }
    }

    /// Fails unless llama.cpp's graphs can be made large enough to hold `subgraph`.
    pub(super) fn check_fits(subgraph: &Subgraph, n_shares: usize) -> Result<()> {
        if share_of(subgraph, n_shares) > PROBE_CAPACITY {
            let rule = "must fit in llama.cpp's graph, which grows with n_sampling_outputs_max and n_seq_max";
            return Err(Error::invalid("layout", format!("{} tensors", subgraph.n_tensors()), rule));
        }
        Ok(())
    }

    /// The samplers, which must outlive their use by a context.
    pub(super) fn configs(&self) -> Vec<sys::llama_sampler_seq_config> {
        let config = |(seq_id, sampler): (_, &NonNull<_>)| sys::llama_sampler_seq_config {
            seq_id,
            sampler: sampler.as_ptr(),
        };
        (0..).zip(&self.samplers).map(config).collect()
    }

    /// The head and its device, once llama.cpp has taken the samplers.
    pub(super) fn take_head(&self) -> Option<(Head, Device)> {
        self.state.borrow_mut().head.take()
    }

    /// Whether a graph has been built with the subgraph in it.
    pub(super) fn is_attached(&self) -> bool {
        self.state.borrow().rows.is_some()
    }

    /// The result of [`movable_caches`](super::rope::movable_caches) for the first graph. Panics if none has been
    /// built.
    pub(super) fn movable_caches(&self) -> Result<usize, &'static str> {
        self.state.borrow().movable_caches.expect("the subgraph is attached")
    }

    /// The screen's nodes, if the hook adds them.
    pub(super) fn screen(&self) -> Option<Ref<'_, ScreenNodes>> {
        Ref::filter_map(self.state.borrow(), |state| state.screen.as_ref()).ok()
    }

    /// Forgets any announced outputs that a failed call to llama.cpp has left behind.
    pub(super) fn clear(&self) {
        self.state.borrow_mut().pending.clear();
    }

    /// Announces the next token of the batch that is about to be decoded, so that its output can be matched to a row.
    pub(super) fn announce(&self, token: &StepToken<'_>) {
        let output = token.output.map(|row| PendingOutput { row: row as i32, seqs: token.seqs.into() });
        self.state.borrow_mut().pending.extend(output);
    }

    /// Returns the first error in the samplers' callbacks since this was last called.
    pub(super) fn take_error(&self) -> Result<()> {
        self.state.borrow_mut().error.take().map_or(Ok(()), Err)
    }

    /// Fails if a callback has failed, or if an announced output was not sampled.
    pub(super) fn check_done(&self) -> Result<()> {
        self.take_error()?;
        if self.state.borrow().pending.is_empty() { Ok(()) } else { Err(unexpected("it skipped an output")) }
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        for sampler in &self.samplers {
            // SAFETY: the chain is ours, and no context uses it any more.
            unsafe { sys::llama_sampler_free(sampler.as_ptr()) };
        }
    }
}

/// How many dummy tensors a sampler makes when it is measured. All `n_shares` shares together must cover the subgraph,
/// a screen, and two more tensors: our row indices and llama.cpp's padded logits. llama.cpp already counts its own view
/// of a row.
fn share_of(subgraph: &Subgraph, n_shares: usize) -> usize {
    (subgraph.n_tensors() + Screener::N_TENSORS + 2).div_ceil(n_shares)
}

fn unexpected(what: &str) -> Error {
    Error::Backend(format!("llama.cpp does not call samplers as this crate expects: {what}"))
}

/// Whether the matrix product that a row of logits comes from has its weights in the CPU's memory.
///
/// # Safety
/// The tensor is live, and so are its sources.
unsafe fn is_computed_on_cpu(row: *const sys::ggml_tensor) -> bool {
    // SAFETY: as the caller promises.
    unsafe {
        let mut sources = std::iter::successors(row.as_ref(), |tensor| tensor.src[0].as_ref());
        let weights = sources.find(|tensor| tensor.op == sys::GGML_OP_MUL_MAT).and_then(|_| sources.next());
        weights.map(|weights| weights.buffer).filter(|buffer| !buffer.is_null()).is_some_and(|buffer| {
            sys::ggml_backend_buffer_is_host(buffer)
                || device_of(sys::ggml_backend_buffer_get_type(buffer)).is_cpu()
        })
    }
}

/// The device that a buffer type belongs to.
///
/// # Safety
/// The buffer type is valid.
unsafe fn device_of(buffer_type: sys::ggml_backend_buffer_type_t) -> Device {
    // SAFETY: as the caller promises. The CPU's buffer type has a null device.
    unsafe {
        let device = sys::ggml_backend_buft_get_device(buffer_type);
        if device.is_null() { Device::cpu() } else { Device::from_raw(device) }
    }
}

/// An output of the batch that has not been matched to a row of logits yet.
struct PendingOutput {
    /// The output's row in the head.
    row: i32,
    seqs: SmallVec<[usize; 2]>,
}

/// What all samplers of a [`Hook`] share.
#[derive(Default)]
struct HookState {
    make_head: Option<MakeHead>,
    /// The head and its device, from when it is made until the engine takes it.
    head: Option<(Head, Device)>,
    /// The graph side of the head, which stays here when the head is taken.
    subgraph: Option<Subgraph>,
    screen: Option<ScreenNodes>,
    rewriter: Option<Arc<Rewriter>>,
    n_shares: usize,
    /// What the first graph showed about moving cached keys. `None` until that graph is built.
    movable_caches: Option<Result<usize, &'static str>>,
    /// Whether a sampler has been applied to the current graph yet.
    has_had_first_call: bool,
    /// An input of the current graph: for each row of logits, the index of its row in the head.
    rows: Option<NonNull<sys::ggml_tensor>>,
    /// Why the current graph lacks the subgraph, or part of it. llama.cpp still runs and reuses such a graph, so the
    /// error is reported again for each micro-batch.
    defect: Option<String>,
    /// The sequence that each row of logits belongs to. The owner of row 0 is not known until `set_input`.
    owners: Vec<Option<usize>>,
    /// The sequences whose samplers were applied to row 0. llama.cpp does that for the row's owner, and for every
    /// sequence that has no output.
    on_first_row: Vec<usize>,
    /// The announced outputs that have not been in a micro-batch yet, in the batch's order.
    pending: Vec<PendingOutput>,
    /// Scratch memory for the values that are uploaded to `rows`.
    indices: Vec<i32>,
    /// The first error in a callback, which cannot be returned through llama.cpp.
    error: Option<Error>,
}

impl HookState {
    /// Makes the head for the first sampler that llama.cpp initialises.
    fn init(&mut self, device: Device) -> Result<()> {
        if self.subgraph.is_none() && self.error.is_none() { self.make_head(device) } else { Ok(()) }
    }

    fn make_head(&mut self, device: Device) -> Result<()> {
        let Some(make_head) = &mut self.make_head else { return Ok(()) };
        let head = make_head(&device)?;
        Hook::check_fits(&head.subgraph(), self.n_shares)?;
        self.subgraph = Some(head.subgraph());
        self.head = Some((head, device));
        Ok(())
    }

    /// Handles one application of a sampler to `view`, which is a row of logits or, when llama.cpp is measuring, a
    /// dummy tensor.
    ///
    /// # Safety
    /// The arguments must be those that llama.cpp gave the sampler of `seq`.
    unsafe fn apply(
        &mut self,
        seq: usize,
        context: *mut sys::ggml_context,
        graph: *mut sys::ggml_cgraph,
        view: *mut sys::ggml_tensor,
    ) -> Result<()> {
        // `init` was given the device of the output layer, even if that layer's weights had to stay on the CPU or were
        // put there by an override. The logits are then computed on the CPU, so the head is made again for it.
        let is_local_gpu = |(_, device): &(Head, Device)| !device.is_cpu() && !device.is_remote();
        // SAFETY: the view is llama.cpp's.
        if self.head.as_ref().is_some_and(is_local_gpu) && unsafe { is_computed_on_cpu(view) } {
            self.make_head(Device::cpu())?;
        }
        let Some(subgraph) = &self.subgraph else { return Ok(()) };
        // SAFETY: the context, the graph and the tensors are llama.cpp's, and `check_fits` has checked the room.
        let row = unsafe {
            let Some(padded) = (*view).view_src.as_ref() else {
                // llama.cpp is measuring the sampler.
                for _ in 0..share_of(subgraph, self.n_shares) {
                    sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_F32, 1);
                }
                return Ok(());
            };
            if !std::mem::replace(&mut self.has_had_first_call, true) {
                self.attach(&subgraph.clone(), context, graph, padded)?;
            }
            (*view).view_offs / padded.nb[1]
        };
        match (row, self.owners.get_mut(row)) {
            (0, _) => self.on_first_row.push(seq),
            (_, Some(owner)) => *owner = Some(seq),
            (_, None) => return Err(unexpected("a row lies outside the logits")),
        }
        Ok(())
    }

    /// Adds the subgraph and any screen to a new graph, and has the rewriter rewrite the model's nodes.
    ///
    /// # Safety
    /// llama.cpp is building `graph` in `context`, and `padded` is the tensor that it gives samplers views of.
    unsafe fn attach(
        &mut self,
        subgraph: &Subgraph,
        context: *mut sys::ggml_context,
        graph: *mut sys::ggml_cgraph,
        padded: &sys::ggml_tensor,
    ) -> Result<()> {
        // SAFETY: as the caller promises, and `check_fits` has checked the room in the context. With a rewriter the
        // model is on the CPU alone, and the engine keeps the rewriter for as long as the context.
        unsafe {
            let logits = padded.src[0];
            if padded.op != sys::GGML_OP_PAD || (*logits).type_ != sys::GGML_TYPE_F32 {
                return Err(unexpected("a row is not a view of the padded F32 logits"));
            }
            self.movable_caches.get_or_insert_with(|| super::rope::movable_caches(all_nodes(graph)));
            let n_rows = (*logits).ne[1];
            let rows = sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_I32, n_rows);
            sys::ggml_set_input(sys::ggml_set_name(rows, c"sampling_rows".as_ptr()));
            // The indices join the graph at once, so that they are allocated and written even if attaching fails
            // halfway. The nodes that such a failure leaves in the graph read them too.
            sys::ggml_build_forward_expand(graph, rows);
            self.rows = NonNull::new(rows);
            self.owners.resize(n_rows as usize, None);
            let rewriting = self.rewriter.as_ref().map(|rewriter| (rewriter, all_nodes(graph).to_vec()));
            let attached = match &mut self.screen {
                Some(screen) => screen.attach_with(subgraph, context, graph, logits, rows),
                None => subgraph.attach_raw(context, graph, logits, rows).map(drop),
            };
            // This comes last, since the screen must find the output layer as llama.cpp has built it.
            let rewritten =
                rewriting.map_or(Ok(()), |(rewriter, model_nodes)| rewriter.rewrite(&model_nodes));
            if let Err(error) = attached.and(rewritten) {
                self.defect = Some(error.to_string());
                self.error.get_or_insert(error);
            }
        }
        Ok(())
    }

    /// Uploads the index of the head's row for each row of logits. llama.cpp calls this for each sequence that has an
    /// output in the micro-batch, and only the call for the owner of row 0 does the work.
    fn set_input(&mut self, seq: usize) -> Result<()> {
        let Some(rows) = self.rows.filter(|_| self.on_first_row.contains(&seq)) else { return Ok(()) };
        self.indices.clear();
        let mut result = self.defect.clone().map_or(Ok(()), |defect| Err(Error::Backend(defect)));
        for (row, &owner) in self.owners.iter().enumerate() {
            // llama.cpp reorders sequences, but never the tokens within one, so a row is its owner's first pending
            // output. A token that belongs to several sequences may have any of them as its owner.
            let owner = if row == 0 { Some(seq) } else { owner };
            match owner.and_then(|seq| self.pending.iter().position(|output| output.seqs.contains(&seq))) {
                Some(index) => self.indices.push(self.pending.remove(index).row),
                None => {
                    // The graph runs all the same, so the index must be in range.
                    self.indices.push(0);
                    result = Err(unexpected("a row belongs to no output"));
                }
            }
        }
        let (data, size) = (self.indices.as_ptr().cast(), size_of_val(self.indices.as_slice()));
        // SAFETY: the graph is allocated by now, and `rows` has one element for each owner.
        sys::catch(|| unsafe { sys::ggml_backend_tensor_set(rows.as_ptr(), data, 0, size) })
            .map_err(super::thrown)?;
        result
    }

    /// Forgets the current graph, as llama.cpp is about to build another.
    fn reset(&mut self) {
        (self.has_had_first_call, self.rows, self.defect) = (false, None, None);
        self.owners.clear();
        self.on_first_row.clear();
    }
}

/// The data behind one sequence's `llama_sampler`.
struct SeqSampler {
    seq: usize,
    state: Rc<RefCell<HookState>>,
}

static INTERFACE: sys::llama_sampler_i = sys::llama_sampler_i {
    name: Some(name),
    accept: None,
    apply: None,
    reset: None,
    clone: None,
    free: Some(free),
    backend_init: Some(init),
    backend_accept: None,
    backend_apply: Some(apply),
    backend_set_input: Some(set_input),
    backend_reset: Some(reset),
    copy_state: None,
};

/// Runs `body` on a sampler's sequence and state. An error or a panic is kept until llama.cpp returns.
///
/// # Safety
/// `sampler` must have been made by [`Hook::new`].
unsafe fn enter(sampler: *mut sys::llama_sampler, body: impl FnOnce(usize, &mut HookState) -> Result<()>) {
    // SAFETY: by the caller's promise.
    let data = unsafe { &*(*sampler).ctx.cast::<SeqSampler>() };
    let state = &mut *data.state.borrow_mut();
    let result = catch_unwind(AssertUnwindSafe(|| body(data.seq, state)));
    let panicked =
        |payload: Box<_>| Error::Backend(format!("a sampler panicked: {}", panic_message(&*payload)));
    if let Err(error) = result.map_err(panicked).flatten() {
        state.error.get_or_insert(error);
    }
}

unsafe extern "C-unwind" fn name(_: *const sys::llama_sampler) -> *const c_char {
    c"ggml-sampler".as_ptr()
}

unsafe extern "C-unwind" fn free(sampler: *mut sys::llama_sampler) {
    // SAFETY: llama.cpp frees a sampler once, and `Hook::new` boxed its context.
    drop(unsafe { Box::from_raw((*sampler).ctx.cast::<SeqSampler>()) });
}

unsafe extern "C-unwind" fn init(
    sampler: *mut sys::llama_sampler,
    buffer_type: sys::ggml_backend_buffer_type_t,
    _: u32,
) -> bool {
    // SAFETY: llama.cpp passes our sampler and a valid buffer type.
    unsafe { enter(sampler, |_, state| state.init(device_of(buffer_type))) };
    true
}

unsafe extern "C-unwind" fn apply(
    sampler: *mut sys::llama_sampler,
    context: *mut sys::ggml_context,
    graph: *mut sys::ggml_cgraph,
    data: *mut sys::llama_sampler_data,
) {
    // SAFETY: llama.cpp passes our sampler and the graph that it is building.
    unsafe {
        // With no logits left in `data`, llama.cpp neither pads them nor copies them to the host.
        let view = std::mem::take(&mut (*data).logits);
        enter(sampler, |seq, state| state.apply(seq, context, graph, view));
    }
}

unsafe extern "C-unwind" fn set_input(sampler: *mut sys::llama_sampler) {
    // SAFETY: llama.cpp passes our sampler.
    unsafe { enter(sampler, |seq, state| state.set_input(seq)) }
}

unsafe extern "C-unwind" fn reset(sampler: *mut sys::llama_sampler) {
    // SAFETY: llama.cpp passes our sampler.
    unsafe {
        enter(sampler, |_, state| {
            state.reset();
            Ok(())
        });
    }
}
