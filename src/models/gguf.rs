//! A streaming writer of GGUF files, version 3.
//!
//! A file names every tensor before any data, so a [`Header`] is filled first, and the [`Writer`]
//! that it returns then takes the tensors' bytes in the same order, in pieces of any size.

use std::io::{self, Write};

/// GGUF's default alignment, in bytes, of each tensor's data.
const ALIGNMENT: u64 = 32;

/// A metadata value, or an element of an array.
pub trait Value {
    /// GGUF's number for the type.
    const TYPE: u32;

    /// Appends the value's encoding.
    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty = $type:literal),*) => {$(
        impl Value for $number {
            const TYPE: u32 = $type;

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u16 = 2, u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl Value for bool {
    const TYPE: u32 = 7;

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Value for &str {
    const TYPE: u32 = 8;

    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend(self.bytes());
    }
}

impl Value for String {
    const TYPE: u32 = 8;

    fn encode(&self, out: &mut Vec<u8>) {
        self.as_str().encode(out);
    }
}

impl<T: Value> Value for Vec<T> {
    const TYPE: u32 = 9;

    fn encode(&self, out: &mut Vec<u8>) {
        T::TYPE.encode(out);
        (self.len() as u64).encode(out);
        self.iter().for_each(|element| element.encode(out));
    }
}

/// How a tensor's elements are stored. The discriminants are ggml's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum TensorType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q8_0 = 8,
}

impl TensorType {
    /// The number of elements in a block, and the block's size in bytes.
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 => (1, 2),
            Self::Q4_0 => (32, 18),
            Self::Q8_0 => (32, 34),
        }
    }
}

/// A file's metadata and its list of tensors.
#[derive(Debug, Default)]
pub struct Header {
    /// Each key, with its encoded type and value.
    metadata: Vec<(String, Vec<u8>)>,
    /// The encoded list of tensors.
    tensors: Vec<u8>,
    /// Each tensor's size in bytes, without padding.
    sizes: Vec<u64>,
    /// The padded size of all tensors so far, which is the next tensor's offset.
    data_len: u64,
}

impl Header {
    /// Sets a key, replacing any earlier value.
    pub fn set<V: Value>(&mut self, key: &str, value: V) {
        let mut encoded = V::TYPE.to_le_bytes().to_vec();
        value.encode(&mut encoded);
        self.metadata.retain(|(other, _)| other != key);
        self.metadata.push((key.to_owned(), encoded));
    }

    /// Declares the next tensor. `shape` is in ggml's order, the row's length first.
    ///
    /// # Panics
    /// If a row is not a whole number of blocks.
    pub fn tensor(&mut self, name: &str, shape: &[usize], kind: TensorType) {
        let (block_len, block_bytes) = kind.block();
        assert!(shape[0].is_multiple_of(block_len), "{name}: rows of {} can't be {kind:?}", shape[0]);
        name.encode(&mut self.tensors);
        (shape.len() as u32).encode(&mut self.tensors);
        shape.iter().for_each(|&n| (n as u64).encode(&mut self.tensors));
        (kind as u32).encode(&mut self.tensors);
        self.data_len.encode(&mut self.tensors);

        let size = shape.iter().map(|&n| n as u64).product::<u64>() / block_len as u64 * block_bytes as u64;
        self.sizes.push(size);
        self.data_len += size.next_multiple_of(ALIGNMENT);
    }

    /// Writes the header, and returns the writer of the tensors' data.
    ///
    /// # Errors
    /// If writing to `out` fails.
    pub fn write<W: Write>(self, mut out: W) -> io::Result<Writer<W>> {
        let mut bytes = b"GGUF".to_vec();
        3u32.encode(&mut bytes);
        (self.sizes.len() as u64).encode(&mut bytes);
        (self.metadata.len() as u64).encode(&mut bytes);
        for (key, value) in self.metadata {
            key.encode(&mut bytes);
            bytes.extend(value);
        }
        bytes.extend(self.tensors);
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT as usize), 0);
        out.write_all(&bytes)?;
        Ok(Writer { out, sizes: self.sizes.into_iter(), written: 0 })
    }
}

/// Takes the declared tensors' bytes, and pads between them.
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    /// The sizes of the current tensor and of those after it.
    sizes: std::vec::IntoIter<u64>,
    /// How many bytes of the current tensor have been written.
    written: u64,
}

impl<W: Write> Writer<W> {
    /// Appends bytes to the current tensor. Once that tensor is complete, the next one becomes current.
    ///
    /// # Errors
    /// If writing fails.
    ///
    /// # Panics
    /// If `bytes` goes past the tensor's end.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let size = *self.sizes.as_slice().first().expect("data after the last tensor");
        self.written += bytes.len() as u64;
        assert!(self.written <= size, "{} bytes for a tensor of {size}", self.written);
        self.out.write_all(bytes)?;
        if self.written == size {
            let padding = size.next_multiple_of(ALIGNMENT) - size;
            self.out.write_all(&[0; ALIGNMENT as usize][..padding as usize])?;
            self.sizes.next();
            self.written = 0;
        }
        Ok(())
    }

    /// Flushes the file.
    ///
    /// # Errors
    /// If flushing fails.
    ///
    /// # Panics
    /// If a declared tensor was not written whole.
    pub fn finish(mut self) -> io::Result<()> {
        assert!(self.sizes.len() == 0, "{} tensors have no data", self.sizes.len());
        self.out.flush()
    }
}

/// The values of `tokenizer.ggml.token_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl Value for TokenType {
    const TYPE: u32 = i32::TYPE;

    fn encode(&self, out: &mut Vec<u8>) {
        (*self as i32).encode(out);
    }
}
