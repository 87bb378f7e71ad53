//! Turns a stream of bytes into text, holding back an incomplete character and anything that may become a stop string.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::stops::{Prefix, Stops};

/// The bytes of one token.
#[derive(Clone, Copy)]
pub(super) enum Piece<'a> {
    Text(&'a [u8]),
    /// The name of a control token that the text leaves out.
    Hidden(&'a [u8]),
}

/// The text of one sample.
///
/// Stop strings are sought in two versions of it: the text as it is *shown*, and the text with the names of its hidden
/// control tokens *written out*.
#[derive(Clone)]
pub(super) struct TextStream {
    stops: Arc<Stops>,
    /// The automaton's state on the shown text.
    shown: Prefix,
    /// The automaton's state on the written-out text.
    written_out: Prefix,
    /// The length of the written-out text, in bytes.
    len: usize,
    /// Where hidden names lie in the written-out text. Only those that a stop string could still include are kept.
    names: VecDeque<Range<usize>>,
    /// The bytes of shown text that have not been released yet.
    held: Vec<u8>,
}

impl TextStream {
    pub(super) fn new(stops: Arc<Stops>) -> Self {
        let (shown, written_out, len, names, held) = Default::default();
        Self { stops, shown, written_out, len, names, held }
    }

    /// Appends to `text` whatever `piece` makes certain. If `may_stop`, returns a stop string that it completes,
    /// after which only [`flush`](Self::flush) may be called.
    pub(super) fn push(&mut self, piece: Piece<'_>, may_stop: bool, text: &mut String) -> Option<String> {
        let (Piece::Text(bytes) | Piece::Hidden(bytes)) = piece;
        if let Piece::Hidden(name) = piece {
            self.names.push_back(self.len..self.len + name.len());
        }
        for &byte in bytes {
            (self.written_out, self.len) = (self.stops.next(self.written_out, byte), self.len + 1);
            let mut stop = None;
            if let Piece::Text(_) = piece {
                self.held.push(byte);
                self.shown = self.stops.next(self.shown, byte);
                stop = self.stops.completed(self.shown).map(|stop| (stop.len(), stop));
            }
            if let Some((len, stop)) = stop.max(self.stop_with_names()).filter(|_| may_stop) {
                let stop = stop.to_owned();
                self.held.truncate(self.held.len() - len);
                return Some(stop);
            }
        }
        let pending = self.stops.len(self.written_out);
        while self.names.pop_front_if(|name| name.end <= self.len - pending).is_some() {}
        let certain = self.held.len() - self.stops.len(self.shown).max(self.shown_of_last(pending));
        self.release(certain - incomplete_tail(&self.held[..certain]), text);
        None
    }

    /// The stop string that the written-out text ends in, with the number of its bytes that are shown. A match that
    /// starts or ends inside a hidden name does not count.
    fn stop_with_names(&self) -> Option<(usize, &str)> {
        let stop = self.stops.completed(self.written_out)?;
        let splits = |at| self.names.iter().any(|name| name.start < at && at < name.end);
        (!splits(self.len - stop.len()) && !splits(self.len)).then(|| (self.shown_of_last(stop.len()), stop))
    }

    /// How many of the last `len` bytes written out are shown.
    fn shown_of_last(&self, len: usize) -> usize {
        let n_hidden = |name: &Range<usize>| name.end.saturating_sub(name.start.max(self.len - len));
        len - self.names.iter().map(n_hidden).sum::<usize>()
    }

    /// Appends everything that is held back. An incomplete character becomes U+FFFD.
    pub(super) fn flush(&mut self, text: &mut String) {
        self.release(self.held.len(), text);
        (self.shown, self.written_out) = Default::default();
    }

    fn release(&mut self, len: usize, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&self.held[..len]));
        self.held.drain(..len);
    }
}

/// Drains `bytes` into a string, but leaves a last character that more bytes could complete.
#[cfg(feature = "chat")]
pub(crate) fn take_whole_characters(bytes: &mut Vec<u8>) -> String {
    let len = bytes.len() - incomplete_tail(bytes);
    String::from_utf8_lossy(bytes.drain(..len).as_slice()).into_owned()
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

    /// The text released by each piece, and last by the flush. A piece such as `<x>` is a hidden name.
    fn stream(stops: &[String], pieces: &[impl AsRef<[u8]>]) -> Vec<String> {
        let mut stream = TextStream::new(Arc::new(Stops::new(stops)));
        let mut released = vec![String::new()];
        for piece in pieces {
            let piece = match piece.as_ref() {
                name @ [b'<', ..] => Piece::Hidden(name),
                text => Piece::Text(text),
            };
            if stream.push(piece, true, released.last_mut().unwrap()).is_some() {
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

    #[test]
    fn a_hidden_name_stops_only_as_a_whole() {
        let stream = |stop: &str| stream(&[stop.to_string()], &["a", "b", "<x>", "c", "d"]);
        assert_eq!(stream("<x>"), ["a", "b", ""]);
        assert_eq!(stream("b<x>c"), ["a", "", "", ""]);
        assert_eq!(stream("bc"), ["a", "", "", ""]);
        for stop in ["x", "b<", ">c", "<x>d"] {
            assert_eq!(stream(stop).concat(), "abcd", "{stop}");
        }
    }

    proptest! {
        #[test]
        fn the_text_does_not_depend_on_the_pieces(
            pieces in vec(vec(select(&b"ab\xe2\x82\xac\xff"[..]), 0..4), 0..20),
            stops in vec("[ab€]{1,4}", 0..6),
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
