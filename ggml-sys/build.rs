//! Finds ggml, generates its bindings and builds the exception shim.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The release whose struct layouts, operators and backend behaviour the crate is written against.
const GGML_VERSION: &str = "0.26";

fn main() {
    let with_llama = env::var_os("CARGO_FEATURE_LLAMA").is_some();
    let includes = if with_llama { from_llama() } else { installed() };

    let mut headers = vec!["ggml.h", "ggml-alloc.h", "ggml-backend.h", "ggml-cpu.h", "gguf.h"];
    headers.extend(with_llama.then_some("llama.h"));
    headers.extend(env::var_os("CARGO_FEATURE_MTMD").map(|_| "mtmd.h"));
    let wrapper: String = headers.iter().map(|name| format!("#include <{name}>\n")).collect();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header_contents("wrapper.h", &wrapper)
        .clang_args(includes.iter().map(|dir| format!("-I{}", dir.display())))
        .allowlist_item("(ggml|gguf|llama|mtmd|GGML|GGUF|LLAMA|MTMD)_.*")
        .opaque_type("_IO_FILE|__sFILE")
        .override_abi(bindgen::Abi::CUnwind, ".*")
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .expect("could not generate ggml's bindings; is libclang installed?")
        .write_to_file(out.join("bindings.rs"))
        .expect("could not write ggml's bindings");

    println!("cargo:rerun-if-changed=src/shim.cpp");
    let mut shim = cc::Build::new();
    if with_llama {
        shim.define("GGML_SYS_LLAMA", None);
    }
    shim.cpp(true).std("c++17").includes(&includes).file("src/shim.cpp");
    // The usual /EHsc assumes that `extern "C"` functions never throw, and would drop the shim's handler.
    if shim.get_compiler().is_like_msvc() {
        shim.flag("/EHs");
    }
    shim.compile("ggml_sys_shim");
}

/// The headers of the libraries that `llama-cpp-sys-2` built or found.
fn from_llama() -> Vec<PathBuf> {
    let root = PathBuf::from(env::var_os("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 reports its root"));
    let is_system_ggml = env::var_os("CARGO_FEATURE_SYSTEM_GGML").is_some();
    // A system's ggml has its backends in a place of its own.
    if !is_system_ggml && let Ok(dir) = env::var("DEP_LLAMA_BACKENDS_DIR") {
        println!("cargo:rustc-env=GGML_SYS_BACKENDS_DIR={dir}");
    }
    if env::var("TARGET").is_ok_and(|target| target.ends_with("windows-gnu")) {
        link_for_mingw(&root.join("lib"));
    }
    let mut includes = vec![root.join("include")];
    if is_system_ggml {
        // CMake found ggml's package in <prefix>/lib/cmake/ggml, or in a multiarch folder below.
        let cache = fs::read_to_string(root.join("build/CMakeCache.txt")).unwrap_or_default();
        let package = cache.lines().find_map(|line| line.strip_prefix("ggml_DIR:PATH="));
        let prefixes = package.into_iter().flat_map(|dir| Path::new(dir).ancestors());
        includes.extend(prefixes.map(|dir| dir.join("include")).find(|dir| dir.join("ggml.h").exists()));
    }
    includes
}

/// Under MinGW, ggml's archives have no `lib` prefix, so `llama-cpp-sys-2` does not find them.
fn link_for_mingw(dir: &Path) {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    let names = files.map(|file| file.file_name().to_string_lossy().into_owned());
    let mut archives: Vec<_> =
        names.filter(|name| name.starts_with("ggml") && name.ends_with(".a")).collect();
    // An archive must come before those that it uses: first the registry, then the backends, then their base.
    archives.sort_by_key(|name| (name != "ggml.a", name == "ggml-base.a"));
    // With the C++ library as a DLL, `std::call_once` jumps to null, since Rust links GCC's thread-locals statically.
    archives.push("libstdc++.a".into());
    for name in archives {
        // As `static`, they would be put before llama.cpp's archives, which use them.
        println!("cargo:rustc-link-lib=dylib:+verbatim={name}");
    }
    for name in ["advapi32", "ws2_32"] {
        println!("cargo:rustc-link-lib={name}");
    }
}

/// Links a ggml that the host already has, and returns its headers.
fn installed() -> Vec<PathBuf> {
    println!("cargo:rerun-if-env-changed=GGML_PREFIX");
    let (includes, libs, version) = if let Some(prefix) = env::var_os("GGML_PREFIX").map(PathBuf::from) {
        let libs: Vec<_> = ["lib", "lib64"].iter().map(|dir| prefix.join(dir)).collect();
        let version = libs.iter().find_map(|dir| package_version(dir)).unwrap_or_else(|| {
            panic!("GGML_PREFIX is {}, which holds no lib/cmake/ggml package", prefix.display())
        });
        (vec![prefix.join("include")], libs, version)
    } else {
        let library = pkg_config::Config::new().cargo_metadata(false).probe("ggml").unwrap_or_else(|error| {
            panic!("no ggml found: enable the `llama` feature, or set GGML_PREFIX to its prefix\n{error}")
        });
        (library.include_paths, library.link_paths, library.version)
    };
    assert!(
        version == GGML_VERSION || version.starts_with(&format!("{GGML_VERSION}.")),
        "the installed ggml is version {version}; this crate needs {GGML_VERSION}"
    );
    link(&libs);
    includes
}

/// The version in ggml's CMake package.
fn package_version(lib: &Path) -> Option<String> {
    let files = ["ggml-config-version.cmake", "ggml-version.cmake"];
    let text = files.iter().find_map(|name| fs::read_to_string(lib.join("cmake/ggml").join(name)).ok())?;
    let (_, rest) = text.split_once("set(PACKAGE_VERSION \"")?;
    Some(rest.split_once('"')?.0.to_owned())
}

/// Links a shared ggml by its two entry libraries, or a static one with every backend beside it.
fn link(dirs: &[PathBuf]) {
    let mut backends = Vec::new();
    for dir in dirs {
        println!("cargo:rustc-link-search=native={}", dir.display());
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let file = entry.file_name().to_string_lossy().into_owned();
            let name = file.strip_prefix("libggml-").and_then(|rest| rest.strip_suffix(".a"));
            backends.extend(name.filter(|&name| name != "base").map(|name| format!("ggml-{name}")));
        }
    }
    for name in ["ggml"].into_iter().chain(backends.iter().map(String::as_str)).chain(["ggml-base"]) {
        println!("cargo:rustc-link-lib={name}");
    }
    // An archive does not record what it needs, and ggml's default build uses OpenMP.
    if !backends.is_empty() && dirs.iter().any(|dir| uses_openmp(dir)) {
        let apple = env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple");
        println!("cargo:rustc-link-lib={}", if apple { "omp" } else { "gomp" });
    }
}

fn uses_openmp(lib: &Path) -> bool {
    let package = fs::read_to_string(lib.join("cmake/ggml/ggml-config.cmake"));
    package.is_ok_and(|text| text.contains("set(GGML_OPENMP_ENABLED \"ON\")"))
}
