//! The encoder that turns images into embeddings, through llama.cpp's mtmd.

mod mtmd;

use std::collections::VecDeque;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use blake3::Hash;
use parking_lot::Mutex;

use self::mtmd::{Chunk, Encoder};
use super::Model;
use super::header;
use crate::error::within;
use crate::graph::Gguf;
use crate::prompt::{Placeholder, Span, SpanShape};
use crate::{ContextParams, Device, Error, Image, ImageError, Prompt, Result, Token};

/// These types of projector are refused, because their spans depend on what comes before them in the prompt.
const UNSUPPORTED_TYPES: [&str; 2] = ["deepseek4v", "hunyuanvl"];
const LACKS_MARKERS: &str = "it is for another model: this one lacks the tokens that mark an image";
/// The side, in pixels, of a square image that is large enough to reach any projector's limit on tokens.
const LARGE_IMAGE_SIDE: u32 = 4096;

/// Options for [`Projector::load_with`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ProjectorParams {
    device: Option<Device>,
    threads: Option<usize>,
    image_max_tokens: Option<usize>,
    n_remembered: usize,
}

impl Default for ProjectorParams {
    fn default() -> Self {
        Self { device: None, threads: None, image_max_tokens: None, n_remembered: 16 }
    }
}

impl ProjectorParams {
    /// Where images are encoded, which must be on this machine. Default: the model's first local device, or the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The most CPU threads. Default: as for a context.
    pub fn threads(self, n: usize) -> Self {
        Self { threads: Some(n), ..self }
    }

    /// Shrinks images to about this many embeddings, which trades detail for time: llama.cpp's `--image-max-tokens`.
    /// A model that cuts an image into tiles adds an overview to those. Default: the model's own limit.
    pub fn image_max_tokens(self, n: usize) -> Self {
        Self { image_max_tokens: Some(n), ..self }
    }

    /// How many of the latest images keep their embeddings, so that they are not encoded again. Default: 16.
    pub fn remember(self, n_images: usize) -> Self {
        Self { n_remembered: n_images, ..self }
    }
}

/// A model's encoder for images, which llama.cpp calls its `mmproj`. Cheap to clone, and shared freely among threads.
///
/// ```no_run
/// use ggml_sampler::generate::Request;
/// use ggml_sampler::{Chain, Image, Model, Projector};
///
/// let model = Model::load("model.gguf")?;
/// let projector = Projector::load(&model, "mmproj-model.gguf")?;
/// let prompt = projector.prompt(&Image::open("cat.jpg")?)?.then(model.tokenize("This is a picture of")?);
/// let request = Request::new(prompt, Chain::new().greedy());
/// # Ok::<(), ggml_sampler::Error>(())
/// ```
#[derive(Clone)]
pub struct Projector {
    encoder: Arc<Encoder>,
    /// A digest of the file and the options, which together with an image decide its embeddings.
    digest: Hash,
    /// The prompts of the latest images, each with the image's digest. The most recent is last.
    remembered: Arc<Mutex<VecDeque<(Hash, Prompt)>>>,
    n_remembered: usize,
}

impl Projector {
    /// Loads a projector's GGUF file.
    ///
    /// # Errors
    /// As [`load_with`](Self::load_with).
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, path, ProjectorParams::default())
    }

    /// Loads a projector's GGUF file, and reserves its memory.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a bad option, and [`Error::Io`] if the file cannot be read. [`Error::Projector`], with
    /// the reason, if it is damaged, is for another model, or encodes no images.
    pub fn load_with(model: &Model, path: impl AsRef<Path>, params: ProjectorParams) -> Result<Self> {
        let path = path.as_ref();
        let _span = tracing::info_span!("load_projector", path = %path.display()).entered();
        let fail = |reason| Error::Projector { path: path.into(), reason };
        let file = header::open_companion(path, fail)?;
        let kind = kind_of(&file).map_err(fail)?;
        let max_tokens =
            params.image_max_tokens.map(|n| within("image_max_tokens", n, 1 << 16)).transpose()?;
        let digest = digest_of(file.fingerprint()?, max_tokens.unwrap_or(0));

        let local = || model.devices().iter().find(|device| !device.is_remote()).cloned();
        let device = params.device.or_else(local).filter(|device| !device.is_cpu());
        if let Some(device) = device.as_ref().filter(|device| device.is_remote()) {
            return Err(Error::invalid("device of the projector", device, "must be on this machine"));
        }
        device.iter().try_for_each(Device::start)?;
        let threads = match params.threads {
            Some(n) => ContextParams::default().threads(n),
            None => ContextParams::default(),
        };
        let encoder = Encoder::load(model, path, device.as_ref(), threads.n_threads()?, max_tokens);
        let encoder = Arc::new(encoder.map_err(fail)?);
        let projector =
            Self { encoder, digest, remembered: Arc::default(), n_remembered: params.n_remembered };

        let largest = projector.encoder.split([LARGE_IMAGE_SIDE; 2], None).map_err(fail)?;
        let n_tokens: usize = largest
            .iter()
            .filter_map(|chunk| chunk.shape(&projector.encoder))
            .map(|shape| shape.n_tokens)
            .sum();
        let n_markers = largest.iter().map(|chunk| chunk.markers().len()).sum();
        projector.check_pairing(&kind, n_markers).map_err(|reason| fail(reason.into()))?;
        match max_tokens.filter(|&n| n_tokens > 2 * n) {
            Some(n) => {
                let rule = format_args!(
                    "this projector cannot go so low; with an overview, a large image still takes {n_tokens}"
                );
                Err(Error::invalid("image_max_tokens", n, rule))
            }
            None => Ok(projector),
        }
    }

    /// The tokens of an image: its spans, with the markers that the model expects around and between them.
    ///
    /// Unless the image is [remembered](ProjectorParams::remember), this decodes it to check it. The embeddings are
    /// computed later: see [`Prompt::encode`].
    ///
    /// # Errors
    /// [`Error::Image`] if the image is damaged. An image whose size this projector cannot take may fail only when it
    /// is encoded.
    pub fn prompt(&self, image: &Image) -> Result<Prompt> {
        let known = self.remembered.lock().iter().find(|(digest, _)| *digest == image.digest()).cloned();
        let prompt = match known {
            Some((_, prompt)) => prompt,
            None => {
                let prompt = self.lay_out(image, image.decode()?.dimensions().into());
                prompt.map_err(|reason| image.error(ImageError::Refused(reason)))?
            }
        };
        // An image that was left half encoded holds on to the pixels of its other spans. So an image is forgotten if it
        // has a span that is neither encoded nor in use.
        let is_worth_keeping = |span: &Arc<Span>| span.is_encoded() || Arc::strong_count(span) > 1;
        let mut remembered = self.remembered.lock();
        remembered
            .retain(|(digest, other)| *digest != image.digest() && other.spans.iter().all(is_worth_keeping));
        remembered.push_back((image.digest(), prompt.clone()));
        if remembered.len() > self.n_remembered {
            remembered.pop_front();
        }
        Ok(prompt)
    }

    /// How many spans the projector has encoded so far. An image has one span, or one for each tile.
    pub fn n_encoded(&self) -> usize {
        self.encoder.n_encoded.load(Ordering::Relaxed)
    }

    #[cfg(feature = "chat")]
    pub(crate) fn is_for(&self, model: &Model) -> bool {
        self.encoder.model.id() == model.id()
    }

    /// Refuses a Gemma or Qwen projector that is for another model.
    ///
    /// mtmd checks only that the projector's width is the model's, and these models share their widths with many
    /// others. Their projectors put one marker token on either side of an image, which another model's tokenizer would
    /// split into several.
    fn check_pairing(&self, kind: &str, n_markers: usize) -> Result<(), &'static str> {
        if (kind.starts_with("gemma") || kind.starts_with("qwen")) && n_markers != 2 {
            Err(LACKS_MARKERS)
        } else if kind.starts_with("qwen") && !self.encoder.has_m_rope() {
            Err("it is for another model: this one has no M-RoPE")
        } else {
            Ok(())
        }
    }

    /// The prompt of an image of this size. Its pixels are decoded again when its first span is encoded, since mtmd's
    /// copy of them can take tens of megabytes however small the image is.
    fn lay_out(&self, image: &Image, size: [u32; 2]) -> Result<Prompt, String> {
        let digest = blake3::keyed_hash(self.digest.as_bytes(), image.digest().as_bytes());
        let tiles = Arc::new(Tiles {
            encoder: self.encoder.clone(),
            image: image.clone(),
            pending: Mutex::default(),
        });
        let mut prompt = Prompt::default();
        for chunk in self.encoder.split(size, None)? {
            let (Some(shape), index) = (chunk.shape(&self.encoder), prompt.spans.len()) else {
                prompt.tokens.extend(chunk.markers().iter().map(|&marker| marker as Token));
                continue;
            };
            let (placeholder, tiles) = (Placeholder::of(digest_of(digest, index), shape), tiles.clone());
            prompt.tokens.extend(std::iter::repeat_n(placeholder.token, shape.n_tokens));
            let encode = Box::new(move || tiles.encode(index, shape));
            prompt.spans.push(Arc::new(Span::new(placeholder, self.encoder.model.id(), encode)));
        }
        Ok(prompt)
    }
}

/// The pixels of an image's spans, until each is encoded.
struct Tiles {
    encoder: Arc<Encoder>,
    image: Image,
    /// The pixels of each span, or `None` once it is encoded. The list is empty until the first span is needed.
    pending: Mutex<Vec<Option<Chunk>>>,
}

impl Tiles {
    /// The embeddings of span `index`, which was laid out with `shape`.
    fn encode(&self, index: usize, shape: SpanShape) -> Result<Vec<f32>> {
        let refused = |reason| self.image.error(ImageError::Refused(reason));
        let mut pending = self.pending.lock();
        if pending.is_empty() {
            let pixels = self.image.decode()?;
            let chunks = self.encoder.split(pixels.dimensions().into(), Some(&pixels)).map_err(refused)?;
            pending.extend(chunks.into_iter().filter(|chunk| chunk.shape(&self.encoder).is_some()).map(Some));
        }
        let chunk = pending
            .get(index)
            .and_then(Option::as_ref)
            .filter(|chunk| chunk.shape(&self.encoder) == Some(shape));
        let chunk = chunk.ok_or_else(|| refused("it has miscounted its spans".into()))?;
        let embeddings = self.encoder.encode(chunk, shape.n_tokens)?;
        pending[index] = None;
        Ok(embeddings)
    }
}

impl fmt::Debug for Projector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Projector").field("n_encoded", &self.n_encoded()).finish_non_exhaustive()
    }
}

/// Mixes `number` into a digest. Saved sequences hold the result, so this function must never change.
fn digest_of(digest: Hash, number: usize) -> Hash {
    blake3::keyed_hash(digest.as_bytes(), &(number as u64).to_le_bytes())
}

/// The projector's type. Fails if the file holds no encoder for images, or the type is not supported.
fn kind_of(header: &Gguf) -> Result<String, String> {
    if header.lookup("clip.has_vision_encoder") != Some(true) {
        return Err(
            "it holds no encoder for images; a projector's file is usually named mmproj-….gguf".into()
        );
    }
    let kind = header.lookup::<String>("clip.projector_type").or(header.lookup("clip.vision.projector_type"));
    let kind = kind.unwrap_or_default();
    if UNSUPPORTED_TYPES.contains(&&*kind) {
        Err(format!("projectors of the type {kind} are not supported"))
    } else {
        Ok(kind)
    }
}
