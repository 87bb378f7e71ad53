//! Imports go one way: each place in `src/` uses only those before it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The layers, from the bottom up. A module belongs to the longest place that its path starts with.
const LAYERS: &[&[&str]] = &[
    &["error"],
    &["files"],
    &["dumps"],
    &["vocabulary"],
    &["prompt"],
    &["models::gguf"],
    &["graph"],
    &["program"],
    &["lower::tables"],
    &["lower::cpu"],
    &["lower::device"],
    &["lower"],
    &["candidates"],
    &["samplers"],
    &["chain"],
    &["layout"],
    &["params"],
    &["head"],
    &["constraint"],
    &["batch"],
    // llama.cpp is an engine, and an engine's parameters hold the adapters that llama.cpp has loaded.
    &["engine", "models::llama"],
    &["context"],
    &["generate"],
    &["check"],
    &["models::convert"],
    &["models::hub"],
    &["models::chat"],
    &["models"],
];

fn rank(path: &[String]) -> usize {
    let path = path.join("::") + "::";
    let places =
        LAYERS.iter().enumerate().flat_map(|(rank, layer)| layer.iter().map(move |place| (rank, place)));
    let within = places.filter(|(_, place)| path.starts_with(&format!("{place}::")));
    within.max_by_key(|(_, place)| place.len()).unwrap_or_else(|| panic!("{path} has no place")).0
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The paths of the `use` tree or plain path that `code` starts with, and the code after it.
fn parse(code: &str) -> (Vec<Vec<String>>, &str) {
    let code = code.trim_start();
    if let Some(mut rest) = code.strip_prefix('{') {
        let mut paths = Vec::new();
        while !rest.trim_start().starts_with('}') {
            let (more, after) = parse(rest);
            paths.extend(more);
            let end = after.find([',', '}']).unwrap();
            rest = after[end..].strip_prefix(',').unwrap_or(&after[end..]);
        }
        return (paths, &rest.trim_start()[1..]);
    }
    let (name, rest) = code.split_at(code.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap());
    let (tails, rest) = rest.strip_prefix("::").map_or((vec![Vec::new()], rest), parse);
    (tails.into_iter().map(|tail| [vec![name.to_owned()], tail].concat()).collect(), rest)
}

/// What the code of `module` names by `crate::` or `super::`, as paths from the crate's root.
fn imports(module: &[String], source: &str) -> Vec<Vec<String>> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: Vec<_> = source.lines().map(|line| line.split("//").next().unwrap()).collect();
    let code = code.join("\n");
    let starts = code.match_indices("crate::").chain(code.match_indices("super::"));
    let paths =
        starts.filter(|&(at, _)| !code[..at].ends_with("::")).flat_map(|(at, _)| parse(&code[at..]).0);
    let absolute = |path: Vec<String>| match path.iter().take_while(|name| *name == "super").count() {
        0 => path[1..].to_vec(),
        n_up => [&module[..module.len() - n_up], &path[n_up..]].concat(),
    };
    paths.map(absolute).collect()
}

/// The paths that `module` uses and may not.
fn upward_imports(module: &[String], source: &str) -> Vec<String> {
    let root = include_str!("../src/lib.rs");
    let exports =
        root.match_indices("pub use ").flat_map(|(at, keyword)| parse(&root[at + keyword.len()..]).0);
    let homes: HashMap<_, _> = exports.map(|path| (path[path.len() - 1].clone(), path)).collect();
    let paths = imports(module, source).into_iter().map(|path| homes.get(&path[0]).cloned().unwrap_or(path));
    paths.filter(|path| rank(path) > rank(module)).map(|path| path.join("::")).collect()
}

#[test]
fn each_place_uses_only_those_before_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in files(&src) {
        let path = file.strip_prefix(&src).unwrap().with_extension("");
        let names = path.iter().map(|name| name.to_str().unwrap().to_owned());
        let module: Vec<_> = names.filter(|name| name != "mod").collect();
        // The one error type wraps those of the features.
        if !["lib", "bin", "error"].contains(&module[0].as_str()) {
            let upward = upward_imports(&module, &fs::read_to_string(&file).unwrap());
            assert!(upward.is_empty(), "{} uses {upward:?}", file.display());
        }
    }
}

#[test]
fn an_upward_import_is_found_however_it_is_spelled() {
    let module = ["lower", "cpu", "row"].map(String::from);
    let source = "use crate::{\n    Device, Head,\n    graph::{Tensor as T, Index},\n};\n\
                  use super::super::device::DeviceRows; // crate::engine\n\
                  fn f() { crate::samplers::Dist; super::scan(); }";
    assert_eq!(
        upward_imports(&module, source),
        ["head::Head", "samplers::Dist", "lower::device::DeviceRows"]
    );
}
