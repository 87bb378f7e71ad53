//! Weights and metadata from a GGUF file.

use std::ffi::{CStr, CString};
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use ggml_sys as sys;
use parking_lot::Mutex;

use super::log::{capture_errors, reason};
use super::{Device, Weights};
use crate::files::{at, c_path};
use crate::{Error, Result};
use sealed::{FromValue, Value};

/// The types whose rows the CPU can both look up and multiply. It aborts on the others.
const WEIGHT_TYPES: [sys::ggml_type; 27] = {
    use sys::*;
    [
        GGML_TYPE_F32,
        GGML_TYPE_F16,
        GGML_TYPE_BF16,
        GGML_TYPE_Q1_0,
        GGML_TYPE_Q2_0,
        GGML_TYPE_Q4_0,
        GGML_TYPE_Q4_1,
        GGML_TYPE_Q5_0,
        GGML_TYPE_Q5_1,
        GGML_TYPE_Q8_0,
        GGML_TYPE_Q2_K,
        GGML_TYPE_Q3_K,
        GGML_TYPE_Q4_K,
        GGML_TYPE_Q5_K,
        GGML_TYPE_Q6_K,
        GGML_TYPE_IQ1_S,
        GGML_TYPE_IQ1_M,
        GGML_TYPE_IQ2_XXS,
        GGML_TYPE_IQ2_XS,
        GGML_TYPE_IQ2_S,
        GGML_TYPE_IQ3_XXS,
        GGML_TYPE_IQ3_S,
        GGML_TYPE_IQ4_NL,
        GGML_TYPE_IQ4_XS,
        GGML_TYPE_TQ1_0,
        GGML_TYPE_TQ2_0,
        GGML_TYPE_MXFP4,
    ]
};

/// A tensor's lengths, that of a row first.
pub(crate) type Shape = [i64; 4];

/// What a header says about one tensor.
pub(crate) struct TensorEntry {
    #[cfg_attr(not(feature = "llama"), allow(dead_code))]
    pub name: String,
    pub kind: sys::ggml_type,
    pub shape: Shape,
    /// Where its data is in the file.
    pub place: Range<usize>,
}

/// An open GGUF file. Its header is read at once, and its tensors on request.
pub struct Gguf {
    header: NonNull<sys::gguf_context>,
    path: PathBuf,
    file: Mutex<File>,
    n_bytes: u64,
}

// SAFETY: the header is plain memory, and is never changed after `open`.
unsafe impl Send for Gguf {}
// SAFETY: as above.
unsafe impl Sync for Gguf {}

impl Gguf {
    /// Reads a file's header.
    ///
    /// # Errors
    /// [`Error::Io`] if the file cannot be opened, and [`Error::Model`] if it is not a whole GGUF.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let fail = |reason| Error::Model { path: path.into(), reason };
        // Opening a pipe would wait for its writer, so this is checked first.
        if !path.metadata().map_err(at(path))?.is_file() {
            return Err(fail("it is not a file".into()));
        }
        let file = File::open(path).map_err(at(path))?;
        let (name, n_bytes) = (c_path(path), file.metadata().map_err(at(path))?.len());
        let params = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: `name` is a C string.
        let read = || sys::catch(|| unsafe { sys::gguf_init_from_file(name.as_ptr(), params) });
        let (header, errors) = capture_errors(read);
        let header = NonNull::new(header.map_err(|exception| fail(exception.0))?)
            .ok_or_else(|| fail(format!("not a whole GGUF file: {}", reason(&errors))))?;
        Ok(Self { header, path: path.into(), file: Mutex::new(file), n_bytes })
    }

    /// A key's value, if the file has the key.
    ///
    /// # Errors
    /// [`Error::Model`] if the value is not a `T`.
    pub fn get<T: GgufValue>(&self, key: &str) -> Result<Option<T>> {
        let Some(index) = self.find(sys::gguf_find_key, key) else { return Ok(None) };
        let wrong = || self.error(format_args!("{key} is not {}", T::describe()));
        self.value(index).and_then(T::from_value).map(Some).ok_or_else(wrong)
    }

    /// A key's value.
    ///
    /// # Errors
    /// [`Error::Model`] if the key is missing, or its value is not a `T`.
    pub fn require<T: GgufValue>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(format_args!("it has no key {key}")))
    }

    /// Whether the file has a tensor.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.find(sys::gguf_find_tensor, name).is_some()
    }

    /// Copies a tensor to a device, in the type that it has in the file. Its dimensions after the
    /// first all count as rows.
    ///
    /// # Errors
    /// [`Error::Model`] if the tensor is missing, empty or cut short, or has a type that cannot be
    /// multiplied, such as an integer. Also if the file cannot be read, or the device has no room.
    pub fn weights(&self, device: &Device, name: &str) -> Result<Weights> {
        let (kind, ne, place) = self.tensor(name)?;
        if !WEIGHT_TYPES.contains(&kind) {
            // SAFETY: ggml has checked that the type exists, and its name is a static string.
            let kind = unsafe { CStr::from_ptr(sys::ggml_type_name(kind)) }.to_string_lossy();
            return Err(self.error(format_args!("{name} has the type {kind}, which cannot be multiplied")));
        }
        if ne.contains(&0) {
            return Err(self.error(format_args!("{name} is empty")));
        }
        let bytes = self.read(place)?;
        // ggml has checked that the product does not overflow.
        let shape = [ne[0], ne[1] * ne[2] * ne[3]].map(|n| n as usize);
        Weights::from_bytes(device, name, kind, shape, &bytes)
    }

    /// A tensor's type, its shape, and the place of its data in the file, which is checked to hold it.
    pub(crate) fn tensor(&self, name: &str) -> Result<(sys::ggml_type, Shape, Range<usize>)> {
        let index = self.find(sys::gguf_find_tensor, name);
        let index = index.ok_or_else(|| self.error(format_args!("it has no tensor {name}")))?;
        let TensorEntry { kind, shape, place, .. } = self.entry(index);
        if place.end as u64 > self.n_bytes {
            return Err(self.error(format_args!("the file ends before {name} does")));
        }
        Ok((kind, shape, place))
    }

    /// The tensor at an index that is in range.
    fn entry(&self, index: i64) -> TensorEntry {
        let header = self.header.as_ptr();
        // SAFETY: the index is in range, and a tensor has a name and four dimensions.
        unsafe {
            let start =
                sys::gguf_get_data_offset(header).saturating_add(sys::gguf_get_tensor_offset(header, index));
            TensorEntry {
                name: CStr::from_ptr(sys::gguf_get_tensor_name(header, index)).to_string_lossy().into_owned(),
                kind: sys::gguf_get_tensor_type(header, index),
                shape: *sys::gguf_get_tensor_ne(header, index).cast(),
                place: start..start.saturating_add(sys::gguf_get_tensor_size(header, index)),
            }
        }
    }

    /// Some bytes of the file.
    pub(crate) fn read(&self, place: Range<usize>) -> Result<Vec<u8>> {
        let read = || -> io::Result<_> {
            let (mut file, mut bytes) = (self.file.lock(), Vec::new());
            bytes.try_reserve_exact(place.len())?;
            bytes.resize(place.len(), 0);
            file.seek(SeekFrom::Start(place.start as u64))?;
            file.read_exact(&mut bytes)?;
            Ok(bytes)
        };
        read().map_err(at(&self.path))
    }

    fn find(
        &self,
        find: unsafe extern "C-unwind" fn(*const sys::gguf_context, *const std::ffi::c_char) -> i64,
        name: &str,
    ) -> Option<i64> {
        let name = CString::new(name).ok()?;
        // SAFETY: both of ggml's searches take any C string.
        Some(unsafe { find(self.header.as_ptr(), name.as_ptr()) }).filter(|&index| index >= 0)
    }

    /// The value at an index that `find` returned. ggml aborts on reading it as another type.
    fn value(&self, index: i64) -> Option<Value> {
        let header = self.header.as_ptr();
        // SAFETY: each accessor is called for its own type only, and within the array's length.
        unsafe {
            let text = |text| Some(Value::Text(CStr::from_ptr(text).to_owned()));
            match sys::gguf_get_kv_type(header, index) {
                sys::GGUF_TYPE_STRING => text(sys::gguf_get_val_str(header, index)),
                sys::GGUF_TYPE_ARRAY => {
                    let kind = sys::gguf_get_arr_type(header, index);
                    let items = (0..sys::gguf_get_arr_n(header, index)).map(|i| match kind {
                        sys::GGUF_TYPE_STRING => text(sys::gguf_get_arr_str(header, index, i)),
                        _ => scalar(kind, sys::gguf_get_arr_data(header, index), i),
                    });
                    items.collect::<Option<_>>().map(Value::List)
                }
                kind => scalar(kind, sys::gguf_get_val_data(header, index), 0),
            }
        }
    }

    fn error(&self, reason: impl Display) -> Error {
        Error::Model { path: self.path.clone(), reason: reason.to_string() }
    }
}

/// What the checks before llama.cpp loads a file need.
#[cfg(feature = "llama")]
impl Gguf {
    /// A key's value, if it is a `T`. A value of another type is left for llama.cpp to refuse.
    pub(crate) fn lookup<T: GgufValue>(&self, key: &str) -> Option<T> {
        self.get(key).ok().flatten()
    }

    pub(crate) fn has_key(&self, key: &str) -> bool {
        self.find(sys::gguf_find_key, key).is_some()
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = TensorEntry> {
        // SAFETY: the header is valid.
        (0..unsafe { sys::gguf_get_n_tensors(self.header.as_ptr()) }).map(|index| self.entry(index))
    }

    /// As [`open`](Self::open), and refuses a file that ends before its tensors do.
    pub(crate) fn open_whole(path: &Path) -> Result<Self> {
        let gguf = Self::open(path)?;
        let needed = gguf.tensors().map(|tensor| tensor.place.end as u64).max().unwrap_or(0);
        if gguf.n_bytes < needed {
            return Err(gguf.error(format_args!("it is cut short, at {} of {needed} bytes", gguf.n_bytes)));
        }
        Ok(gguf)
    }

    /// Identifies the file's contents.
    pub(crate) fn fingerprint(&self) -> Result<blake3::Hash> {
        crate::files::fingerprint(std::slice::from_mut(&mut *self.file.lock())).map_err(at(&self.path))
    }
}

/// # Safety
/// `data` holds more than `i` values of the type `kind`.
unsafe fn scalar(kind: sys::gguf_type, data: *const std::ffi::c_void, i: usize) -> Option<Value> {
    macro_rules! read {
        ($type:ty) => {
            // SAFETY: as the caller promises.
            unsafe { data.cast::<$type>().add(i).read_unaligned() }
        };
    }
    Some(match kind {
        sys::GGUF_TYPE_UINT8 => Value::Integer(read!(u8).into()),
        sys::GGUF_TYPE_INT8 => Value::Integer(read!(i8).into()),
        sys::GGUF_TYPE_UINT16 => Value::Integer(read!(u16).into()),
        sys::GGUF_TYPE_INT16 => Value::Integer(read!(i16).into()),
        sys::GGUF_TYPE_UINT32 => Value::Integer(read!(u32).into()),
        sys::GGUF_TYPE_INT32 => Value::Integer(read!(i32).into()),
        sys::GGUF_TYPE_UINT64 => Value::Integer(read!(u64).into()),
        sys::GGUF_TYPE_INT64 => Value::Integer(read!(i64).into()),
        sys::GGUF_TYPE_FLOAT32 => Value::Float(read!(f32).into()),
        sys::GGUF_TYPE_FLOAT64 => Value::Float(read!(f64)),
        sys::GGUF_TYPE_BOOL => Value::Flag(read!(u8) != 0),
        _ => return None,
    })
}

impl Drop for Gguf {
    fn drop(&mut self) {
        // SAFETY: the header is ours, and nothing borrows from it.
        unsafe { sys::gguf_free(self.header.as_ptr()) }
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gguf").field("path", &self.path).finish_non_exhaustive()
    }
}

/// A type that [`Gguf::get`] reads: an integer of any width that the value fits, `f32`, `f64`,
/// `bool`, `String` or `CString` (up to its first NUL), or a `Vec` of one of those.
pub trait GgufValue: FromValue {}

impl<T: FromValue> GgufValue for T {}

mod sealed {
    use std::ffi::CString;

    pub enum Value {
        Integer(i128),
        Float(f64),
        Flag(bool),
        Text(CString),
        List(Vec<Value>),
    }

    pub trait FromValue: Sized {
        fn describe() -> String;
        fn from_value(value: Value) -> Option<Self>;
    }

    macro_rules! from_value {
        ($($type:ty),*: $what:expr, $variant:ident($value:ident) => $convert:expr) => {$(
            impl FromValue for $type {
                fn describe() -> String {
                    $what.into()
                }

                fn from_value(value: Value) -> Option<Self> {
                    if let Value::$variant($value) = value { $convert } else { None }
                }
            }
        )*};
    }

    from_value!(u8, i8, u16, i16, u32, i32, u64, i64, usize:
        format!("an integer from {} to {}", Self::MIN, Self::MAX), Integer(n) => n.try_into().ok());
    from_value!(f32: "a float", Float(x) => Some(x as f32));
    from_value!(f64: "a float", Float(x) => Some(x));
    from_value!(bool: "a boolean", Flag(flag) => Some(flag));
    from_value!(String: "a UTF-8 string", Text(text) => text.into_string().ok());
    from_value!(CString: "a string", Text(text) => Some(text));

    impl<T: FromValue> FromValue for Vec<T> {
        fn describe() -> String {
            format!("an array, each of whose values is {}", T::describe())
        }

        fn from_value(value: Value) -> Option<Self> {
            if let Value::List(items) = value { items.into_iter().map(T::from_value).collect() } else { None }
        }
    }
}
