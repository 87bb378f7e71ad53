//! Proves that no value matches two options of a `oneOf`, which is then the same as an `anyOf`.

use std::collections::{HashMap, HashSet};

use super::document::{Document, PartId};
use super::report::Report;
use super::shapes::{Array, BranchId, Object, Property, Shapes, SlotId};
use super::strings::Strings;
use crate::constraint::GrammarError;

/// How deep into two values a difference is looked for.
const MAX_DEPTH: usize = 16;
/// The effort for all of a schema's proofs, in pairs of branches. What is left unproved may overlap.
const MAX_WORK: usize = 4_000_000;

pub(super) fn check(
    document: &Document<'_>,
    shapes: &Shapes<'_>,
    report: &mut Report,
) -> Result<(), GrammarError> {
    let mut prover = Prover { shapes, known: HashMap::new(), work: 0 };
    let mut verdicts = HashMap::<&(PartId, Vec<_>), bool>::new();
    for choice @ (part, options) in shapes.slots.iter().flat_map(|slot| &slot.exclusive) {
        let mut pairs =
            options.iter().enumerate().flat_map(|(i, a)| options[..i].iter().map(move |b| (a, b)));
        let prove = || pairs.all(|(a, b)| a.0 == b.0 || prover.branches_differ(a.1, b.1, 0));
        if !*verdicts.entry(choice).or_insert_with(prove) {
            report.relax(document, *part, "oneOf")?;
        }
    }
    Ok(())
}

/// Each answer is true only if no value can be in both.
struct Prover<'p, 'a> {
    shapes: &'p Shapes<'a>,
    known: HashMap<(SlotId, SlotId), bool>,
    work: usize,
}

impl Prover<'_, '_> {
    fn affords(&mut self, work: usize) -> bool {
        self.work += work;
        self.work <= MAX_WORK
    }

    fn slots_differ(&mut self, a: SlotId, b: SlotId, depth: usize) -> bool {
        if let Some(&known) = self.known.get(&(a, b)) {
            return known;
        }
        // A pair that is met again on the way down proves nothing.
        self.known.insert((a, b), false);
        let (ours, theirs) = (&self.shapes[a].branches, &self.shapes[b].branches);
        let differ = depth < MAX_DEPTH
            && ours.iter().all(|&a| theirs.iter().all(|&b| self.branches_differ(a, b, depth + 1)));
        self.known.insert((a, b), differ);
        differ
    }

    fn branches_differ(&mut self, a: BranchId, b: BranchId, depth: usize) -> bool {
        let shapes = self.shapes;
        let (ours, theirs) = (&shapes[a], &shapes[b]);
        self.affords(1)
            && !ours.words.intersects(theirs.words)
            && ours
                .numbers
                .as_ref()
                .zip(theirs.numbers.as_ref())
                .is_none_or(|(a, b)| a.clone().and(b).is_empty(&mut self.work) == Ok(true))
            && ours.strings.as_ref().zip(theirs.strings.as_ref()).is_none_or(|(a, b)| {
                Strings { formats: Vec::new(), ..a.clone().and(b) }.is_empty(&mut self.work) == Ok(true)
            })
            && shapes.array(a).zip(shapes.array(b)).is_none_or(|(a, b)| self.arrays_differ(a, b, depth))
            && shapes.object(a).zip(shapes.object(b)).is_none_or(|(a, b)| self.objects_differ(a, b, depth))
    }

    fn arrays_differ(&mut self, a: &Array, b: &Array, depth: usize) -> bool {
        let count = a.count.and(b.count);
        let mut required = 0..count.min.min(a.first.len().max(b.first.len()) + 1);
        count.is_empty() || required.any(|i| self.slots_differ(a.item(i), b.item(i), depth))
    }

    fn objects_differ(&mut self, a: &Object<'_>, b: &Object<'_>, depth: usize) -> bool {
        // A tag that only one side generates does not keep a validator from matching the other's values to it.
        let counts = |(property, other): &(&Property<'_>, &Object<'_>)| {
            !property.is_only_tag || other.required().any(|theirs| theirs.name == property.name)
        };
        let required = || {
            a.required()
                .map(|property| (property, b))
                .chain(b.required().map(|property| (property, a)))
                .filter(counts)
        };
        let count = a.count.and(b.count);
        let n_names = || required().map(|(property, _)| property.name).collect::<HashSet<_>>().len();
        count.is_empty()
            || count.max.is_some_and(|max| self.affords(a.named.len() + b.named.len()) && n_names() > max)
            || required().any(|(property, other)| {
                self.affords(other.named.len() / 16)
                    && other
                        .slot(property.name)
                        .is_none_or(|slot| self.slots_differ(property.slot, slot, depth))
            })
    }
}
