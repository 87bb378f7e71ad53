//! The generator, on scripted models and on tiny llama.cpp ones.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/derived.rs"]
mod derived;
mod healing;
mod jump;
mod memories;
mod mtp;
#[path = "../common/predictor.rs"]
mod predictor;
mod prefixes;
mod scoring;
mod scripted;
mod serving;
mod speculation;
mod streaming;
