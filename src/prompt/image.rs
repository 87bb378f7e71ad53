//! Images for prompts: reading their files, checking them against limits, and decoding their pixels.

use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use image::codecs::png::PngEncoder;
use image::metadata::Orientation;
use image::{
    DynamicImage, ExtendedColorType, ImageDecoder, ImageEncoder, ImageFormat, ImageReader, RgbImage,
};

use crate::files::at;
use crate::{Error, ImageError, Result};

/// A PNG, JPEG, WebP, GIF or BMP image. Cheap to clone, and equal to another if their files are.
///
/// Only the header is read at first, so damage further on shows when a `Projector` is given the image. Before the model
/// sees it, the image is turned upright by its EXIF tag, and transparent parts are put on white. Of an animation, only
/// the first frame is used.
#[derive(Clone)]
pub struct Image(Arc<Encoded>);

/// An image's file, not yet decoded.
struct Encoded {
    bytes: Vec<u8>,
    format: ImageFormat,
    digest: blake3::Hash,
    /// Where the file was read from, for messages.
    path: Option<PathBuf>,
}

impl Image {
    /// The most pixels in an image, as in 8,192 by 8,192.
    pub const MAX_PIXELS: u64 = 1 << 26;
    /// The largest ratio of an image's longer side to its shorter one.
    pub const MAX_ASPECT: u64 = 200;
    /// The largest size of a file, in bytes.
    pub const MAX_BYTES: usize = 256 << 20;

    /// Reads a file. Its contents decide the format, and its name does not.
    ///
    /// # Errors
    /// [`Error::Io`], and as [`from_bytes`](Self::from_bytes).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let file = File::open(path).map_err(at(path))?;
        if file.metadata().map_err(at(path))?.len() > Self::MAX_BYTES as u64 {
            return Err(Error::Image { path: Some(path.into()), source: ImageError::FileSize });
        }
        // A pipe has no length, and may have no end.
        file.take(Self::MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(at(path))?;
        Self::new(bytes, Some(path.into()))
    }

    /// An image from the contents of a file.
    ///
    /// # Errors
    /// [`Error::Image`] if they are not an image of a known format, or it is over a limit.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::new(bytes.into(), None)
    }

    /// An image from its pixels, row by row from the top, with a byte each for red, green and blue.
    ///
    /// # Errors
    /// If the size is over a limit, or is not that of `pixels`.
    pub fn from_rgb(width: u32, height: u32, pixels: &[u8]) -> Result<Self> {
        let failed = |source| Error::Image { path: None, source };
        check_size(width, height).map_err(failed)?;
        let (len, mut bytes) = (3 * width as usize * height as usize, Vec::new());
        if pixels.len() != len {
            let rule = format_args!("{width} by {height} pixels take {len}");
            return Err(Error::invalid("pixels", format_args!("{} bytes", pixels.len()), rule));
        }
        let written = PngEncoder::new(&mut bytes).write_image(pixels, width, height, ExtendedColorType::Rgb8);
        written.map_err(|error| failed(damaged(error)))?;
        Self::new(bytes, None)
    }

    /// An image from a `data:` URL in Base64, or from the Base64 alone. Nothing is ever fetched.
    ///
    /// # Errors
    /// [`Error::Image`] for any other URL, and as [`from_bytes`](Self::from_bytes).
    pub fn from_data_url(url: &str) -> Result<Self> {
        let header = url.split_once(";base64,").filter(|(header, _)| header.starts_with("data:"));
        let digits: Vec<_> =
            header.map_or(url, |(_, data)| data).bytes().filter(|b| !b.is_ascii_whitespace()).collect();
        let bytes = STANDARD_PAD_INDIFFERENT.decode(digits);
        Self::new(bytes.map_err(|_| Error::Image { path: None, source: ImageError::Url })?, None)
    }

    /// The file, as a `data:` URL.
    pub fn to_data_url(&self) -> String {
        format!("data:{};base64,{}", self.0.format.to_mime_type(), STANDARD.encode(&self.0.bytes))
    }

    fn new(bytes: Vec<u8>, path: Option<PathBuf>) -> Result<Self> {
        match check(&bytes) {
            Ok(format) => Ok(Self(Arc::new(Encoded { digest: blake3::hash(&bytes), bytes, format, path }))),
            Err(source) => Err(Error::Image { path, source }),
        }
    }

    pub(crate) fn digest(&self) -> blake3::Hash {
        self.0.digest
    }

    /// The pixels that the model is to see.
    pub(crate) fn decode(&self) -> Result<RgbImage> {
        let decode = || {
            let mut decoder = decoder(&self.0.bytes, self.0.format)?;
            let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
            let mut image =
                DynamicImage::from(on_white(DynamicImage::from_decoder(decoder).map_err(damaged)?));
            image.apply_orientation(orientation);
            Ok(image.into_rgb8())
        };
        decode().map_err(|source| self.error(source))
    }

    pub(crate) fn error(&self, source: ImageError) -> Error {
        Error::Image { path: self.0.path.clone(), source }
    }
}

/// Checks a file's header and its limits, and returns its format.
fn check(bytes: &[u8]) -> Result<ImageFormat, ImageError> {
    match bytes.len() {
        0 => return Err(ImageError::Empty),
        len if len > Image::MAX_BYTES => return Err(ImageError::FileSize),
        _ => {}
    }
    let format =
        image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled).ok_or(ImageError::Format)?;
    let (width, height) = decoder(bytes, format)?.dimensions();
    check_size(width, height)?;
    // The decoder would accept a truncated JPEG, and fill in the rest with grey.
    if format == ImageFormat::Jpeg && !has_jpeg_ending(bytes) {
        return Err(ImageError::Damaged("the file is cut short".into()));
    }
    Ok(format)
}

/// Whether a JPEG has its end marker after the start of its pixel data. The segments before that are skipped, since an
/// embedded thumbnail has an end marker of its own.
fn has_jpeg_ending(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: u8 = 0xd9;
    let mut rest = &bytes[2..];
    while let [0xff, kind, high, low, ..] = *rest
        && kind != START_OF_SCAN
    {
        // A marker may be preceded by any number of 0xff bytes as padding.
        let len = if kind == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(len..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == [0xff, END_OF_IMAGE])
}

fn check_size(width: u32, height: u32) -> Result<(), ImageError> {
    let (short, long) = (u64::from(width.min(height)), u64::from(width.max(height)));
    let fits = (1..=Image::MAX_PIXELS).contains(&(short * long)) && long <= Image::MAX_ASPECT * short;
    if fits { Ok(()) } else { Err(ImageError::Size { width, height }) }
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, ImageError> {
    ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(damaged)
}

fn damaged(error: image::ImageError) -> ImageError {
    ImageError::Damaged(error.to_string())
}

/// Blends an image onto a white background.
fn on_white(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0.map(u32::from);
        [red, green, blue].map(|value| (255 - ((255 - value) * alpha + 127) / 255) as u8).into()
    })
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.0.digest == other.0.digest
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("format", &self.0.format).field("bytes", &self.0.bytes.len()).finish()
    }
}
