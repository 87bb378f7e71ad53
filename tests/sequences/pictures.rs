//! Image files, as people really have them.

use std::io::Cursor;

use ggml_sampler::{Context, Error, Image, ImageError, Result};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use testkit::companions::Sight;

use crate::{after, distance, load, params, telling};

/// Smooth, so that JPEG keeps it well, and different under any turn.
fn gradient() -> RgbImage {
    RgbImage::from_fn(64, 32, |x, y| Rgb([4 * x as u8, 8 * y as u8, 128]))
}

fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn jpeg(image: &RgbImage, exif: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut bytes, 100);
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    encoder.encode_image(image).unwrap();
    bytes
}

/// What a model makes of each file.
fn reader() -> impl FnMut(Vec<u8>) -> Result<Vec<f32>> {
    let model = load(&Sight::Tiles.tiny().path());
    let (projector, mut ctx) =
        (Sight::Tiles.load(&model), Context::new(&model, &telling(), params()).unwrap());
    move |bytes| {
        let prompt = projector.prompt(&Image::from_bytes(bytes)?)?.then([400]);
        ctx.prefill(0, &prompt).map(|_| after(&mut ctx, 0, 400))
    }
}

#[test]
fn every_way_to_save_a_picture_gives_what_the_plain_one_does() {
    use ImageFormat::*;
    let (mut read, whole) = (reader(), DynamicImage::from(gradient()));
    let plain = read(file(gradient(), Png)).unwrap();
    for bytes in [
        file(gradient(), Bmp),
        file(gradient(), WebP),
        file(whole.to_rgba8(), Png),
        file(whole.to_rgb16(), Png),
    ] {
        assert!(read(bytes).unwrap() == plain);
    }
    // A camera that was held upright stores its picture on its side, with a tag. It may append a film.
    let turn = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let sideways = whole.rotate270().into_rgb8();
    for bytes in [
        jpeg(&gradient(), &[]),
        jpeg(&sideways, turn),
        [&jpeg(&gradient(), &[])[..], b"\xff\xda film"].concat(),
    ] {
        assert!(distance(&read(bytes).unwrap(), &plain) < 0.1);
    }
    assert!(distance(&read(jpeg(&sideways, &[])).unwrap(), &plain) > 0.5);

    let white = read(file(RgbImage::from_pixel(9, 9, Rgb([255; 3])), Png)).unwrap();
    assert!(read(file(RgbaImage::from_pixel(9, 9, Rgba([0; 4])), Png)).unwrap() == white);
    assert!(read(file(RgbaImage::from_pixel(9, 9, Rgba([255; 4])), Gif)).unwrap() == white);
    assert!(read(file(image::GrayImage::from_pixel(1, 1, [255].into()), Png)).unwrap() == white);
}

#[test]
fn a_file_that_is_no_whole_picture_is_a_typed_error() {
    let mut read = reader();
    let mut refusal = |bytes: Vec<u8>| match read(bytes.clone()) {
        Err(Error::Image { source, .. }) => source,
        other => panic!("{:?} for {} bytes: {}", other.map(drop), bytes.len(), bytes[..12].escape_ascii()),
    };
    assert_eq!(refusal(Vec::new()), ImageError::Empty);
    assert_eq!(refusal(b"<svg xmlns=''/>".into()), ImageError::Format);
    assert_eq!(refusal(b"II*\0 a TIFF".into()), ImageError::Format);
    assert!(matches!(
        refusal(file(RgbImage::new(402, 2), ImageFormat::Png)),
        ImageError::Size { width: 402, .. }
    ));
    // It is within the limits, but this projector would shrink it to no rows at all.
    assert!(matches!(refusal(file(RgbImage::new(200, 1), ImageFormat::Png)), ImageError::Refused(_)));
    let noise = RgbImage::from_raw(80, 48, testkit::companions::pixels(1)).unwrap();
    for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif, ImageFormat::Bmp]
    {
        let whole = file(noise.clone(), format);
        for len in [20, whole.len() / 2, whole.len() * 9 / 10] {
            assert!(
                matches!(refusal(whole[..len].to_vec()), ImageError::Damaged(_)),
                "{format:?}, {len} bytes"
            );
        }
    }
    assert!(matches!(Image::from_rgb(2, 2, &[0; 11]), Err(Error::Invalid { .. })));
    assert!(matches!(Image::from_rgb(0, 2, &[]), Err(Error::Image { .. })));
}
