//! Where llama.cpp's log goes. It is process-wide, so each case runs in a process of its own.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::process::Command;

use ggml_sampler::{Batch, Chain, Context, ContextParams, Model, decode_sample, graph, sys};
use testkit::{Arch, Tiny};

/// Runs the ignored test `name`, and returns what it wrote to standard error.
fn log_of(name: &str) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--ignored", "--nocapture", "--exact", name]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_log_goes_to_a_subscriber_or_to_the_hosts_callback_and_else_nowhere() {
    assert_eq!(log_of("log::alone"), "");
    assert!(log_of("log::with_a_subscriber").contains("ggml: llama_model_loader"));
    assert!(log_of("log::with_a_callback").contains("the host's callback"));
    assert_eq!(log_of("log::with_a_callback_overruled"), "");
}

#[test]
#[ignore = "another test runs this in a process of its own"]
fn alone() {
    let (model, chain) = (Model::load(Tiny::new(Arch::Dense).path()).unwrap(), Chain::new().greedy());
    let mut ctx = Context::new(&model, &chain, ContextParams::default().threads(1)).unwrap();
    decode_sample(&mut ctx, Batch::new().prompt(0, &[5, 6]), &chain).unwrap().token(0).unwrap();
}

#[test]
#[ignore = "another test runs this in a process of its own"]
fn with_a_subscriber() {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    alone();
}

fn set_callback() {
    extern "C-unwind" fn callback(_: sys::ggml_log_level, _: *const c_char, _: *mut c_void) {
        eprintln!("the host's callback");
    }
    // SAFETY: the callback uses no data, and no other thread uses ggml.
    unsafe { sys::llama_log_set(Some(callback), std::ptr::null_mut()) };
}

#[test]
#[ignore = "another test runs this in a process of its own"]
fn with_a_callback() {
    set_callback();
    alone();
}

#[test]
#[ignore = "another test runs this in a process of its own"]
fn with_a_callback_overruled() {
    set_callback();
    graph::log_to_tracing();
    alone();
}
