//! Puts the head's one batched subgraph into llama.cpp's graph, through its backend sampler interface.
//!
//! llama.cpp applies a sequence's sampler once for each of its output rows, to a view of that row. Here
//! every sequence has a thin sampler, and all share one [`State`]. The first call of a graph builds
//! the subgraph on the whole logits tensor behind the view. The other calls only reveal which
//! sequence each row belongs to, so the number of nodes never depends on the batch.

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

/// The tensors that a sampler may create when llama.cpp measures it. One more aborts.
const PROBE_CAPACITY: usize = sys::GGML_DEFAULT_GRAPH_SIZE as usize - 1;

/// Makes the head, once it is known which device holds the logits.
pub(super) type MakeHead = Box<dyn FnMut(&Device) -> Result<Head>>;

/// One sampler for each sequence. llama.cpp takes a sampler only once, so a new head needs new ones.
pub(super) struct Hook {
    state: Rc<RefCell<State>>,
    samplers: Vec<NonNull<sys::llama_sampler>>,
}

impl Hook {
    /// llama.cpp will reserve `n_shares` times as many nodes as a sampler makes when it is measured.
    /// With `screens`, each graph that can have a screen gets its nodes. A `rewriter` gets each graph too.
    pub(super) fn new(
        n_seq_max: usize,
        n_shares: usize,
        screens: bool,
        rewriter: Option<Arc<Rewriter>>,
        make_head: MakeHead,
    ) -> Self {
        let screen = screens.then(|| ScreenNodes::new(rewriter.is_some()));
        let state = State { make_head: Some(make_head), n_shares, screen, rewriter, ..State::default() };
        let state = Rc::new(RefCell::new(state));
        let sampler = |seq| {
            let thin = Box::into_raw(Box::new(Thin { seq, state: state.clone() }));
            // SAFETY: llama.cpp only reads the interface. The chain owns the sampler, which owns `thin`.
            let chain = unsafe {
                let chain = sys::llama_sampler_chain_init(sys::llama_sampler_chain_default_params());
                let sampler = sys::llama_sampler_init(ptr::from_ref(&INTERFACE).cast_mut(), thin.cast());
                sys::llama_sampler_chain_add(chain, sampler);
                chain
            };
            NonNull::new(chain).expect("llama.cpp allocates with `new`")
        };
        Self { samplers: (0..n_seq_max).map(sampler).collect(), state }
    }

    /// Whether llama.cpp's graphs can be made to hold `subgraph`.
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

    /// What [`movable_caches`](super::rope::movable_caches) made of the first graph, which has been built.
    pub(super) fn movable_caches(&self) -> Result<usize, &'static str> {
        self.state.borrow().movable_caches.expect("the subgraph is attached")
    }

    /// The screen's nodes, if the hook adds them.
    pub(super) fn screen(&self) -> Option<Ref<'_, ScreenNodes>> {
        Ref::filter_map(self.state.borrow(), |state| state.screen.as_ref()).ok()
    }

    /// Forgets the outputs of a call that failed.
    pub(super) fn clear(&self) {
        self.state.borrow_mut().pending.clear();
    }

    /// Announces the next token of the coming `llama_decode`.
    pub(super) fn expect(&self, token: &StepToken<'_>) {
        let output = token.output.map(|row| Output { row: row as i32, seqs: token.seqs.into() });
        self.state.borrow_mut().pending.extend(output);
    }

    /// What went wrong inside llama.cpp's calls since this was last asked.
    pub(super) fn take_error(&self) -> Result<()> {
        self.state.borrow_mut().error.take().map_or(Ok(()), Err)
    }

    /// Whether every announced output was sampled.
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

/// The placeholders that one sampler makes, so that all shares together cover the subgraph, a screen, our
/// row indices and llama.cpp's padded logits. llama.cpp counts its view of a row by itself.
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

/// # Safety
/// The buffer type is valid.
unsafe fn device_of(buffer_type: sys::ggml_backend_buffer_type_t) -> Device {
    // SAFETY: as the caller promises. The CPU's type names no device.
    unsafe {
        let device = sys::ggml_backend_buft_get_device(buffer_type);
        if device.is_null() { Device::cpu() } else { Device::from_raw(device) }
    }
}

struct Output {
    row: i32,
    seqs: SmallVec<[usize; 2]>,
}

#[derive(Default)]
struct State {
    make_head: Option<MakeHead>,
    head: Option<(Head, Device)>,
    subgraph: Option<Subgraph>,
    screen: Option<ScreenNodes>,
    rewriter: Option<Arc<Rewriter>>,
    n_shares: usize,
    /// `None` before the first graph.
    movable_caches: Option<Result<usize, &'static str>>,
    /// Whether the current graph has had its first call.
    begun: bool,
    /// The current graph's input that gives the head row of each logits row.
    rows: Option<NonNull<sys::ggml_tensor>>,
    /// Why the current graph lacks the subgraph, or part of it. llama.cpp runs it all the same, and reuses it.
    defect: Option<String>,
    /// The sequence of each logits row. Row 0's is known only when inputs are set.
    owners: Vec<Option<usize>>,
    /// The sequences that were applied to row 0: its owner, and all that have no row.
    on_first_row: Vec<usize>,
    /// The outputs that no micro-batch has had yet.
    pending: Vec<Output>,
    indices: Vec<i32>,
    error: Option<Error>,
}

impl State {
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

    /// # Safety
    /// The arguments must be those that llama.cpp gave the sampler of `seq`.
    unsafe fn apply(
        &mut self,
        seq: usize,
        context: *mut sys::ggml_context,
        graph: *mut sys::ggml_cgraph,
        view: *mut sys::ggml_tensor,
    ) -> Result<()> {
        // llama.cpp names the device of the output layer, even if that layer's weights had to stay on the CPU
        // or were put there. The logits are then computed on the CPU, and that is the place to sample them.
        let is_local_gpu = |(_, device): &(Head, Device)| !device.is_cpu() && !device.is_remote();
        // SAFETY: the view is llama.cpp's.
        if self.head.as_ref().is_some_and(is_local_gpu) && unsafe { is_computed_on_cpu(view) } {
            self.make_head(Device::cpu())?;
        }
        let Some(subgraph) = &self.subgraph else { return Ok(()) };
        // SAFETY: the tensors are llama.cpp's, and `check_fits` saw to the room in the context. With a rewriter the model
        // is on the CPU alone, and the engine keeps the rewriter for as long as the context.
        let row = unsafe {
            let Some(padded) = (*view).view_src.as_ref() else {
                // llama.cpp is measuring the sampler.
                for _ in 0..share_of(subgraph, self.n_shares) {
                    sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_F32, 1);
                }
                return Ok(());
            };
            if !std::mem::replace(&mut self.begun, true) {
                let logits = padded.src[0];
                if padded.op != sys::GGML_OP_PAD || (*logits).type_ != sys::GGML_TYPE_F32 {
                    return Err(unexpected("a row is not a view of the padded F32 logits"));
                }
                self.movable_caches.get_or_insert_with(|| super::rope::movable_caches(all_nodes(graph)));
                let n_rows = (*logits).ne[1];
                let rows = sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_I32, n_rows);
                sys::ggml_set_input(sys::ggml_set_name(rows, c"sampling_rows".as_ptr()));
                // The nodes that a failed attempt leaves in the graph read these too, so they are always written.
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
            (*view).view_offs / padded.nb[1]
        };
        match (row, self.owners.get_mut(row)) {
            (0, _) => self.on_first_row.push(seq),
            (_, Some(owner)) => *owner = Some(seq),
            (_, None) => return Err(unexpected("a row lies outside the logits")),
        }
        Ok(())
    }

    /// Called for each sequence that has a row in the micro-batch. Row 0's owner does the work.
    fn set_input(&mut self, seq: usize) -> Result<()> {
        let Some(rows) = self.rows.filter(|_| self.on_first_row.contains(&seq)) else { return Ok(()) };
        self.indices.clear();
        let mut result = self.defect.clone().map_or(Ok(()), |defect| Err(Error::Backend(defect)));
        for (row, &owner) in self.owners.iter().enumerate() {
            // llama.cpp reorders sequences, but never the tokens of one. A token of several sequences
            // reaches any one of their samplers.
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

    fn reset(&mut self) {
        (self.begun, self.rows, self.defect) = (false, None, None);
        self.owners.clear();
        self.on_first_row.clear();
    }
}

/// One sequence's sampler.
struct Thin {
    seq: usize,
    state: Rc<RefCell<State>>,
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
unsafe fn enter(sampler: *mut sys::llama_sampler, body: impl FnOnce(usize, &mut State) -> Result<()>) {
    // SAFETY: by the caller's promise.
    let thin = unsafe { &*(*sampler).ctx.cast::<Thin>() };
    let state = &mut *thin.state.borrow_mut();
    let result = catch_unwind(AssertUnwindSafe(|| body(thin.seq, state)));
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
    drop(unsafe { Box::from_raw((*sampler).ctx.cast::<Thin>()) });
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
