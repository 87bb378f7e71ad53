//! A host with a ggml context, graph, allocator and backend of its own.

#![allow(unsafe_code)]

use std::ptr;

use ggml_sampler::{Chain, Device, Error, Form, Head, HeadParams, Layout, Result, Row, Token, sys};

use crate::support::random;

const N_VOCAB: usize = 100;

type Raw = *mut sys::ggml_tensor;

struct Host {
    context: *mut sys::ggml_context,
    graph: *mut sys::ggml_cgraph,
    backend: sys::ggml_backend_t,
    allocator: sys::ggml_gallocr_t,
}

impl Host {
    fn new(n_tensors: usize, graph_size: usize) -> Self {
        // SAFETY: the context has room for the graph, and `Device::cpu` has loaded the backend.
        unsafe {
            let mem_size =
                n_tensors * sys::ggml_tensor_overhead() + sys::ggml_graph_overhead_custom(graph_size, false);
            let context = sys::ggml_init(sys::ggml_init_params {
                mem_size,
                mem_buffer: ptr::null_mut(),
                no_alloc: true,
            });
            let backend = sys::ggml_backend_init_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU, ptr::null());
            let allocator = sys::ggml_gallocr_new(sys::ggml_backend_get_default_buffer_type(backend));
            Self {
                context,
                graph: sys::ggml_new_graph_custom(context, graph_size, false),
                backend,
                allocator,
            }
        }
    }

    /// An input that keeps its values.
    fn input(&self, kind: sys::ggml_type, [width, n_rows]: [usize; 2]) -> Raw {
        // SAFETY: each test leaves room for its inputs.
        unsafe {
            let tensor = sys::ggml_new_tensor_2d(self.context, kind, width as i64, n_rows as i64);
            sys::ggml_set_input(tensor);
            sys::ggml_set_output(tensor);
            tensor
        }
    }

    fn attach(&self, head: &Head, logits: Raw, rows: Raw) -> Result<Raw> {
        // SAFETY: the tensors are this context's, and each test keeps its head until the host is gone.
        unsafe { head.subgraph().attach_raw(self.context, self.graph, logits, rows) }
    }

    fn allocate(&self) {
        // SAFETY: both are ours.
        assert!(unsafe { sys::ggml_gallocr_alloc_graph(self.allocator, self.graph) });
    }

    fn write<T: Copy>(&self, tensor: Raw, values: &[T]) {
        // SAFETY: the tensor is allocated, and ggml checks the size.
        unsafe { sys::ggml_backend_tensor_set(tensor, values.as_ptr().cast(), 0, size_of_val(values)) }
    }

    fn read(&self, tensor: Raw, len: usize) -> Vec<f32> {
        let mut values = vec![0.0; len];
        // SAFETY: as in `write`.
        unsafe { sys::ggml_backend_tensor_get(tensor, values.as_mut_ptr().cast(), 0, 4 * len) };
        values
    }

    fn run(&self) {
        // SAFETY: the graph is allocated, and this call waits for it.
        let status = unsafe { sys::ggml_backend_graph_compute(self.backend, self.graph) };
        assert_eq!(status, sys::GGML_STATUS_SUCCESS);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: all three are ours, and idle.
        unsafe {
            sys::ggml_gallocr_free(self.allocator);
            sys::ggml_backend_free(self.backend);
            sys::ggml_free(self.context);
        }
    }
}

fn chain(seed: u64) -> Chain {
    Chain::new().logit_bias([(3, 1.0)]).top_k(20).top_p(0.9).temperature(0.3).dist(seed)
}

fn new_head(params: HeadParams) -> Head {
    Head::new(&Device::cpu(), &Layout::from(&chain(0)), params).unwrap()
}

fn on_host(seed: u64, logits: &[f32], history: &[Token]) -> Token {
    chain(seed).sample_on_host(Row::new(history), logits).unwrap().token.unwrap()
}

#[test]
fn a_raw_graph_with_a_shortlist_has_no_tensor_of_tokens() {
    let mut head = new_head(HeadParams::new(N_VOCAB, 4).form(Form::Shortlist));
    let host = Host::new(head.n_tensors() + 4, head.n_tensors() + 4);
    let logits = host.input(sys::GGML_TYPE_F32, [N_VOCAB, 1]);
    assert!(host.attach(&head, logits, ptr::null_mut()).unwrap().is_null());
    host.allocate();
    let values = random(N_VOCAB, 0);
    host.write(logits, &values);
    head.stage(&chain(1), Row::new(&[7])).unwrap();
    head.upload().unwrap();
    host.run();
    assert_eq!(head.read().unwrap().tokens().unwrap(), [on_host(1, &values, &[7])]);
}

#[test]
fn a_raw_graph_draws_the_hosts_tokens_and_can_use_them() {
    for form in [Form::Auto, Form::Portable] {
        let mut head = new_head(HeadParams::new(N_VOCAB, 4).form(form));
        let host = Host::new(head.n_tensors() + 4, head.n_tensors() + 4);
        let (logits, table) =
            (host.input(sys::GGML_TYPE_F32, [N_VOCAB, 3]), host.input(sys::GGML_TYPE_F32, [1, N_VOCAB]));
        let tokens = host.attach(&head, logits, ptr::null_mut()).unwrap();
        // SAFETY: the three tokens are rows of the table, and there is room for two more nodes.
        let embedded = unsafe {
            let embedded =
                sys::ggml_get_rows(host.context, table, sys::ggml_reshape_1d(host.context, tokens, 3));
            sys::ggml_set_output(embedded);
            sys::ggml_build_forward_expand(host.graph, embedded);
            embedded
        };
        host.allocate();
        let embeddings = random(N_VOCAB, 0);
        host.write(table, &embeddings);

        for step in 0..20 {
            let (values, history) = (random(3 * N_VOCAB, step as u64), vec![0; step]);
            host.write(logits, &values);
            head.clear();
            (0..3).for_each(|seed| head.stage(&chain(seed), Row::new(&history)).unwrap());
            head.upload().unwrap();
            host.run();

            let expected: Vec<_> =
                values.chunks(N_VOCAB).zip(0..).map(|(row, seed)| on_host(seed, row, &history)).collect();
            assert_eq!(head.read().unwrap().tokens().unwrap(), expected);
            assert_eq!(
                host.read(embedded, 3),
                Vec::from_iter(expected.iter().map(|&token| embeddings[token as usize]))
            );
            assert_eq!(host.read(logits, values.len()), values);
        }
    }
}

#[test]
fn one_upload_serves_several_runs() {
    for form in [Form::Auto, Form::Portable] {
        let mut head = new_head(HeadParams::new(N_VOCAB, 4).form(form).indexed());
        let host = Host::new(head.n_tensors() + 2, head.n_tensors() + 2);
        let (logits, rows) =
            (host.input(sys::GGML_TYPE_F32, [N_VOCAB, 2]), host.input(sys::GGML_TYPE_I32, [2, 1]));
        host.attach(&head, logits, rows).unwrap();
        host.allocate();
        (0..4).for_each(|seed| head.stage(&chain(seed), Row::new(&[])).unwrap());
        head.upload().unwrap();

        let values = |row: i32| random(N_VOCAB, row as u64);
        for part in [[3, 0], [1, 2]] {
            host.write(rows, &part);
            host.write(logits, &part.map(values).concat());
            host.run();
        }
        let expected: Vec<_> = (0..4).map(|row| on_host(row as u64, &values(row), &[])).collect();
        assert_eq!(head.read().unwrap().tokens().unwrap(), expected);
    }
}

#[test]
fn wrong_tensors_and_too_little_room_are_errors() {
    let head = new_head(HeadParams::new(N_VOCAB, 2));
    let (room, none, f32) = (head.n_tensors() + 16, ptr::null_mut(), sys::GGML_TYPE_F32);
    let host = Host::new(room, room);
    for (logits, rows) in [
        (host.input(sys::GGML_TYPE_F16, [N_VOCAB, 2]), none),
        (host.input(f32, [N_VOCAB + 1, 2]), none),
        (host.input(f32, [N_VOCAB, 3]), none),
        (host.input(f32, [N_VOCAB, 2]), host.input(f32, [2, 1])),
        (host.input(f32, [N_VOCAB, 2]), host.input(sys::GGML_TYPE_I32, [1, 1])),
    ] {
        assert!(matches!(host.attach(&head, logits, rows), Err(Error::Invalid { .. } | Error::Graph(_))));
    }
    // SAFETY: the graph is live.
    assert_eq!(unsafe { sys::ggml_graph_n_nodes(host.graph) }, 0);

    for (n_tensors, graph_size, what) in
        [(2, room, "tensors in the ggml context"), (room, 2, "nodes in the ggml graph")]
    {
        let host = Host::new(n_tensors, graph_size);
        let error = host.attach(&head, host.input(f32, [N_VOCAB, 2]), none).unwrap_err();
        assert!(error.to_string().contains(what), "{error}");
    }

    // Nodes of two leafs each fill the graph's leafs first.
    let host = Host::new(8 * room, 2 * room + 1);
    for _ in 0..room {
        let [a, b] = [(); 2].map(|()| host.input(f32, [1, 1]));
        // SAFETY: there is room for them.
        unsafe { sys::ggml_build_forward_expand(host.graph, sys::ggml_add(host.context, a, b)) };
    }
    let error = host.attach(&head, host.input(f32, [N_VOCAB, 2]), none).unwrap_err();
    assert!(error.to_string().contains("leafs in the ggml graph"), "{error}");
}
