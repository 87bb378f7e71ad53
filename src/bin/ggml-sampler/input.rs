//! Reading text from files and standard input.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// No prompt, grammar or parameter file is this large. The limit stops an endless input, such as `/dev/zero`.
const MAX_BYTES: u64 = 64 << 20;

/// Opens a file, or standard input for `-`.
pub fn open(path: &Path) -> Result<Box<dyn BufRead>> {
    if path == "-" {
        return Ok(Box::new(io::stdin().lock()));
    }
    Ok(Box::new(BufReader::new(File::open(path).map_err(at(path))?)))
}

/// Splits a flag's value at commas into paths, as llama.cpp does. A value that names an existing file is not split.
pub fn paths(list: &Path) -> Vec<PathBuf> {
    match list.to_str().filter(|_| !list.exists()) {
        Some(text) => text.split_terminator(',').map(PathBuf::from).collect(),
        None => vec![list.to_owned()],
    }
}

/// Reads a text file, or standard input for `-`, and drops any byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(at(path))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(at(path)("the file is larger than 64 MiB"));
    }
    utf8(&bytes).map(str::to_owned).map_err(at(path))
}

/// Decodes UTF-8, and drops any byte-order mark. UTF-16 gets an error of its own.
pub fn utf8(bytes: &[u8]) -> Result<&str, String> {
    // UTF-16 without a byte-order mark can pass for UTF-8. In most alphabets, every other byte of it is a control code.
    let controls = || bytes.iter().filter(|&&byte| byte < b' ');
    let is_unmarked = 3 * controls().count() > bytes.len() && !controls().all(u8::is_ascii_whitespace);
    if is_unmarked || bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err("the text is UTF-16; save it as UTF-8".into());
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        format!(
            "byte {} is not UTF-8; if the text is in UTF-16 or a code page, save it as UTF-8",
            error.valid_up_to()
        )
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// Returns a function that puts the file's name before an error, for `map_err`.
pub fn at<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> Error {
    let name = if path == "-" { Path::new("standard input") } else { path };
    move |error| Error::Input(format!("{}: {error}", name.display()))
}
