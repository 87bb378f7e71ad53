//! `--image`, on SmolVLM and on a tiny random model.

use ggml_sampler::Image;
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::companions::{Sight, WIDTH};
use testkit::smolvlm;

use crate::generate::{MODEL, file};
use crate::{Run, run};

const QUESTION: &str = "What is the colour and the shape in this picture?";

/// A white picture with a shape in the middle. `is_inside` gets a pixel's offset from there, and the shape's radius.
fn draw(
    directory: &TempDir,
    name: &str,
    [width, height]: [u32; 2],
    colour: [u8; 3],
    is_inside: fn(i32, i32, i32) -> bool,
) -> String {
    let radius = (width.min(height) * 2 / 5) as i32;
    let pixel = |x, y| {
        if is_inside(x as i32 - width as i32 / 2, y as i32 - height as i32 / 2, radius) {
            colour
        } else {
            [255; 3]
        }
    };
    let path = directory.path().join(name);
    image::RgbImage::from_fn(width, height, |x, y| pixel(x, y).into()).save(&path).unwrap();
    path.display().to_string()
}

fn circle(x: i32, y: i32, radius: i32) -> bool {
    x * x + y * y <= radius * radius
}

fn ask_about(model: &str, image: &str, question: &str, more: &[&str]) -> Run {
    let base =
        ["generate", "-m", model, "--image", image, "-p", question, "--json", "--temp", "0", "-n", "40"];
    run(&[&base, more].concat(), "").ok()
}

#[test]
fn smolvlm_agrees_with_transformers_and_answers_again_from_its_cache() {
    let (model, directory) = (smolvlm(":F16"), TempDir::new().unwrap());
    let image = draw(&directory, "circle.png", [800, 200], [255, 0, 0], circle);
    let cache = directory.path().join("cache").display().to_string();
    let ask = |question| {
        let run = ask_about(&model, &image, question, &["--logprobs", "4", "-vv", "--prompt-cache", &cache]);
        (run.lines().remove(0), run.err.matches("encoded a span").count())
    };
    let (first, n_encoded) = ask(QUESTION);
    let text = first["text"].as_str().unwrap().to_lowercase();
    assert!(text.contains("red") && text.contains("circle"), "{text}");

    // transformers' in F32, as scripts/check-images.py prints them.
    let expected = [(378, -0.0136), (216, -5.9761), (1903, -6.4761), (330, -6.9291)];
    assert_eq!((&first["stats"]["prompt_tokens"], n_encoded), (&json!(351), 5));
    for ((token, logprob), ours) in expected.into_iter().zip(first["logprobs"][0]["top"].as_array().unwrap())
    {
        assert!(ours[0] == token && (ours[1].as_f64().unwrap() - logprob).abs() < 0.1, "{ours}");
    }

    let (second, n_encoded) = ask("Which colour is it?");
    assert!(second["text"].as_str().unwrap().to_lowercase().contains("red"), "{second}");
    assert!(second["stats"]["cached_tokens"].as_u64() > Some(330) && n_encoded == 0);
}

#[test]
fn smolvlm_names_colours_and_shapes_under_a_schema() {
    let (model, directory) = (smolvlm(""), TempDir::new().unwrap());
    let properties = json!({"colour": {"enum": ["red", "green", "blue"]}, "shape": {"enum": ["circle", "square", "triangle"]}});
    let schema = json!({"type": "object", "properties": properties, "required": ["colour", "shape"], "additionalProperties": false});
    let square = draw(&directory, "square.jpg", [400, 400], [0, 0, 255], |x, y, radius| {
        x.abs().max(y.abs()) <= radius
    });
    let triangle = draw(&directory, "triangle.webp", [400, 400], [0, 160, 0], |x, y, radius| {
        y <= radius && 2 * x.abs() <= y + radius
    });
    for (image, colour, shape) in [(square, "blue", "square"), (triangle, "green", "triangle")] {
        let answer = ask_about(
            &model,
            &image,
            QUESTION,
            &["--image-max-tokens", "64", "--json-schema", &schema.to_string()],
        )
        .lines()
        .remove(0);
        let answer: Value = serde_json::from_str(answer["text"].as_str().unwrap()).unwrap();
        assert_eq!(answer, json!({"colour": colour, "shape": shape}));
    }
}

/// A tiny model with its projector, and two pictures.
struct Setup {
    directory: TempDir,
    flags: Vec<String>,
    images: [String; 2],
    _projector: tempfile::TempPath,
}

impl Setup {
    fn new() -> Self {
        let (directory, projector) = (TempDir::new().unwrap(), Sight::Tiles.write(0, WIDTH));
        let images = [[255, 0, 0], [0, 0, 255]]
            .map(|colour| draw(&directory, &format!("{}.png", colour[0]), [50, 40], colour, circle));
        let flags = format!(
            "-t 1 --json --reproducible -m {} --mmproj {}",
            Sight::Tiles.tiny().path().display(),
            projector.display()
        );
        Self {
            directory,
            flags: flags.split(' ').map(str::to_owned).collect(),
            images,
            _projector: projector,
        }
    }

    fn run(&self, command: &str, more: &[&str]) -> Run {
        run(
            &Vec::from_iter(
                command.split(' ').chain(self.flags.iter().map(String::as_str)).chain(more.iter().copied()),
            ),
            "",
        )
    }

    fn logprobs(&self, more: &[&str]) -> Value {
        self.run("generate -s 1 -n 3 --logprobs 1", more).ok().lines()[0]["logprobs"].clone()
    }
}

#[test]
fn images_come_by_flag_by_marker_or_in_a_request() {
    let setup = Setup::new();
    let [red, blue] = &setup.images;
    let both = setup.logprobs(&["--image", red, "--image", blue, "-p", "Which?"]);
    assert_eq!(
        setup.logprobs(&["--image", &format!("{red},{blue}"), "-p", "<__media__><__media__>Which?"]),
        both
    );
    assert_ne!(setup.logprobs(&["--image", blue, "--image", red, "-p", "Which?"]), both);

    let part = json!({"type": "image_url", "image_url": {"url": Image::open(blue).unwrap().to_data_url()}});
    let body = json!({"messages": [{"role": "user", "content": [part, {"type": "text", "text": "Which?"}]}]});
    assert_eq!(
        setup.logprobs(&[
            "--image",
            red,
            "--request",
            &file(&setup.directory, "body.json", &body.to_string())
        ]),
        both
    );

    let raw = "<|im_start|>user\n<__media__><__media__>Which?<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(
        setup.run("generate --print-prompt", &["--image", red, "--image", blue, "-p", "Which?"]).ok().out,
        raw
    );
    assert_eq!(setup.logprobs(&["--image", red, "--image", blue, "--raw", "-p", raw]), both);
    let score = |image: &str| {
        setup.run("score -p Which? --choice a", &["--image", image]).ok().lines()[0]["logprob"].clone()
    };
    assert_ne!(score(red), score(blue));

    setup
        .run("generate", &["--image", red, "-p", "<__media__><__media__>"])
        .fails_with("2 of <__media__>, for 1 of --image");
    run(&["generate", "-m", &MODEL, "--image", red, "-p", "Hi"], "").fails_with("--mmproj");
}

#[cfg(target_os = "linux")]
#[test]
fn bad_files_are_errors_within_a_gigabyte() {
    let setup = Setup::new();
    let path = |name: &str, bytes: &[u8]| {
        let path = setup.directory.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path.display().to_string()
    };
    let png = std::fs::read(&setup.images[0]).unwrap();
    // A header for 60,000 by 60,000 pixels, and one for as many as there may be, neither with any pixels after it.
    let gif = |side: u16| {
        [
            &b"GIF89a"[..],
            &side.to_le_bytes(),
            &side.to_le_bytes(),
            b"\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0",
            &side.to_le_bytes(),
            &side.to_le_bytes(),
            b"\0\x02",
        ]
        .concat()
    };
    let sparse = path("sparse.png", &png);
    std::fs::File::options().write(true).open(&sparse).unwrap().set_len(8 << 30).unwrap();
    let wide_projector = Sight::Tiles.write(0, 2 * WIDTH);
    let foreign_adapter =
        testkit::companions::Lora::new(1, 4).on("blk.9.attn_q.weight", [WIDTH, WIDTH]).write();
    for (flag, file, reason) in [
        ("--image", path("empty.png", b""), "empty.png: the image is empty"),
        ("--image", path("text.png", b"Not found"), "not a PNG"),
        ("--image", path("cut.png", &png[..png.len() / 2]), "cut.png: the image is damaged"),
        ("--image", path("huge.gif", &gif(60_000)), "60000 by 60000"),
        ("--image", path("hollow.gif", &gif(8192)), "damaged"),
        ("--image", sparse, "over the limit"),
        ("--image", "/dev/zero".into(), "over the limit"),
        ("--mmproj", wide_projector.display().to_string(), "mismatch between text model"),
        ("--lora", foreign_adapter.display().to_string(), "for another model"),
    ] {
        let mut command = std::process::Command::new("sh");
        command.args([
            "-c",
            "ulimit -v 1048576; exec \"$@\"",
            "sh",
            env!("CARGO_BIN_EXE_ggml-sampler"),
            "generate",
            "-p",
            "Hi",
        ]);
        Run::from(command.args(&setup.flags).args([flag, &file]).output().unwrap()).fails_with(reason);
    }
}
