//! The generator, on scripted models and on tiny llama.cpp ones.

mod healing;
mod jump;
mod memories;
mod mtp;
mod prefixes;
mod scoring;
mod scripted;
mod serving;
mod speculation;
mod streaming;
