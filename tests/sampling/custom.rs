//! Samplers from other crates, right and wrong.

use ggml_sampler::candidates::{Candidates, HostCandidates, Inputs, Values};
use ggml_sampler::*;

/// Doubles the logits, unless `FAULT` makes it go wrong.
#[derive(Debug, Clone)]
struct Double<const FAULT: u8>;

const NONE: u8 = 0;
const WRONG_FORMULA: u8 = 1;
const WRONG_SHAPE: u8 = 2;
const WRONG_INPUTS: u8 = 3;
const FOLLOWS_ROWS: u8 = 4;
const WILD_INDEX: u8 = 5;
const OWN_WEIGHTS: u8 = 6;

impl<const FAULT: u8> Sampler for Double<FAULT> {
    fn name(&self) -> &'static str {
        "double"
    }

    fn build<'g>(&self, inputs: &mut Inputs<'g>, mut candidates: Candidates<'g>) -> Candidates<'g> {
        let logits = candidates.logits() * *inputs.per_row("factor", 1.0);
        candidates.with_logits(match FAULT {
            WRONG_FORMULA => logits * 1.01,
            WRONG_SHAPE => logits + inputs.graph().arange(7),
            FOLLOWS_ROWS if logits.n_rows() > 1 => logits + 0.0,
            WILD_INDEX => {
                logits
                    + logits.gather(
                        ((-logits.abs()).ln().row_max() * 1e30 / logits.sum()).to_index(logits.width()),
                    )
            }
            OWN_WEIGHTS => {
                let graph = inputs.graph();
                logits + graph.constant(&graph::Weights::new(graph.device(), "freed", 1, &[0.0]).unwrap())
            }
            _ => logits,
        })
    }

    fn write(&self, _: &Row<'_>, values: &mut Values<'_>) {
        if FAULT == WRONG_INPUTS { values.mask(None) } else { values.per_row(2.0) }
    }

    fn apply(&self, _: &Row<'_>, candidates: &mut HostCandidates) {
        candidates.map_logits(|candidate| 2.0 * candidate.logit);
    }
}

#[test]
fn a_custom_sampler_works_between_kernels() {
    let chain =
        Chain::new().logit_bias([(1, 2.0)]).top_k(50).then(Double::<NONE>).top_p(0.9).then(Double::<NONE>);
    check_sampler(chain, &Device::cpu()).unwrap();
}

#[test]
fn faults_are_errors_and_not_aborts() {
    let cpu = Device::cpu();
    assert!(matches!(check_sampler(Double::<WRONG_FORMULA>, &cpu), Err(Error::Mismatch(_))));
    let error = check_sampler(Double::<WRONG_SHAPE>, &cpu).unwrap_err().to_string();
    assert!(error.contains("add: [1000, 1, 1, 1] and [7, 1, 1, 1]"), "{error}");
    assert!(
        matches!(check_sampler(Double::<WRONG_INPUTS>, &cpu), Err(Error::Invalid { name, .. }) if name == "double")
    );
    assert!(matches!(check_sampler(Double::<FOLLOWS_ROWS>, &cpu), Err(Error::Graph(_))));
    let error = check_sampler(Double::<OWN_WEIGHTS>, &cpu).unwrap_err().to_string();
    assert!(error.contains("not from buffers or weights"), "{error}");
    let wild = Chain::new().then(Double::<WILD_INDEX>).greedy();
    let mut ctx = crate::scripted(&wild, 10, ContextParams::default());
    assert!(decode_sample(&mut ctx, Batch::new().push(0, 1), &wild).unwrap().token(0).unwrap() < 10);
}
