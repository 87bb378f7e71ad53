//! Bytes in, text out: whole characters only, and nothing that may turn out to be a stop string.

use std::sync::Arc;

/// A stop string, with its Knuth-Morris-Pratt table.
struct Stop {
    bytes: Vec<u8>,
    /// For each prefix, the length of the longest shorter prefix that it ends with.
    borders: Vec<usize>,
}

impl Stop {
    fn new(string: &str) -> Self {
        let mut stop = Self { bytes: string.into(), borders: vec![0] };
        for (i, &byte) in string.as_bytes()[1..].iter().enumerate() {
            stop.borders.push(stop.advance(stop.borders[i], byte));
        }
        stop
    }

    /// How many bytes match after `byte`, when `matched` did before it.
    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes[matched] != byte {
            matched = self.borders[matched - 1];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

/// The text of one sample.
#[derive(Clone)]
pub(super) struct TextStream {
    stops: Arc<[Stop]>,
    matched: Vec<usize>,
    held: Vec<u8>,
}

impl TextStream {
    /// No stop string may be empty.
    pub(super) fn new(stops: &[String]) -> Self {
        let stops: Arc<[Stop]> = stops.iter().map(|stop| Stop::new(stop)).collect();
        Self { matched: vec![0; stops.len()], stops, held: Vec::new() }
    }

    /// Appends to `text` whatever `bytes` make certain. True if they complete a stop string, after
    /// which only [`flush`](Self::flush) may be called.
    pub(super) fn push(&mut self, bytes: &[u8], text: &mut String) -> bool {
        for &byte in bytes {
            self.held.push(byte);
            let mut complete = 0;
            for (stop, matched) in self.stops.iter().zip(&mut self.matched) {
                *matched = stop.advance(*matched, byte);
                if *matched == stop.bytes.len() {
                    complete = complete.max(*matched);
                }
            }
            if complete > 0 {
                self.held.truncate(self.held.len() - complete);
                return true;
            }
        }
        let certain = self.held.len() - self.matched.iter().max().unwrap_or(&0);
        self.release(certain - incomplete_tail(&self.held[..certain]), text);
        false
    }

    /// Appends everything that is held back. An incomplete character becomes U+FFFD.
    pub(super) fn flush(&mut self, text: &mut String) {
        self.release(self.held.len(), text);
    }

    fn release(&mut self, len: usize, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&self.held[..len]));
        self.held.drain(..len);
    }
}

/// The length of a character that starts at the end of `bytes` and that more bytes could complete.
fn incomplete_tail(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let incomplete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if incomplete { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    /// The text released by each piece, and last by the flush.
    fn stream(stops: &[String], pieces: &[impl AsRef<[u8]>]) -> Vec<String> {
        let mut stream = TextStream::new(stops);
        let mut released = vec![String::new()];
        for piece in pieces {
            if stream.push(piece.as_ref(), released.last_mut().unwrap()) {
                break;
            }
            released.push(String::new());
        }
        stream.flush(released.last_mut().unwrap());
        released
    }

    #[test]
    fn a_character_waits_for_its_last_byte() {
        assert_eq!(stream(&[], &[&b"a\xe2"[..], b"\x82", b"\xacb\xe2"]), ["a", "", "€b", "\u{fffd}"]);
    }

    #[test]
    fn a_possible_stop_is_held_until_it_is_decided() {
        let stops = ["aab".to_string()];
        assert_eq!(stream(&stops, &["xa", "a", "a", "c", "a"]), ["x", "", "a", "aac", "", "a"]);
        assert_eq!(stream(&stops, &["xa", "aa", "by"]), ["x", "a", ""]);
    }

    proptest! {
        #[test]
        fn the_text_does_not_depend_on_the_pieces(
            pieces in vec(vec(select(&b"ab\xe2\x82\xac\xff"[..]), 0..4), 0..20),
            stops in vec("[ab€]{1,4}", 0..3),
        ) {
            let bytes = pieces.concat();
            let cut = (0..=bytes.len()).find_map(|end| {
                let hits = stops.iter().filter(|stop| bytes[..end].ends_with(stop.as_bytes()));
                hits.map(|stop| end - stop.len()).min()
            });
            let expected = String::from_utf8_lossy(&bytes[..cut.unwrap_or(bytes.len())]);
            prop_assert_eq!(stream(&stops, &pieces).concat(), expected);
        }
    }
}
