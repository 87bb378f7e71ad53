//! Proves that no value matches two options of a `oneOf`, which is then the same as an `anyOf`.

use std::collections::{HashMap, HashSet};

use super::document::Document;
use super::report::Report;
use super::shapes::{Array, BranchId, Object, OneOf, Property, Shapes, SlotId};
use super::strings::Strings;
use crate::constraint::GrammarError;

/// How many levels of arrays and objects are searched for a difference between two options.
const MAX_DEPTH: usize = 16;
/// The most work for all of a schema's proofs, in pairs of branches. Options that are left unproved count as
/// overlapping.
const MAX_WORK: usize = 4_000_000;

/// Reports each `oneOf` whose options cannot be proved to exclude each other.
pub(super) fn check(
    document: &Document<'_>,
    shapes: &Shapes<'_>,
    report: &mut Report,
) -> Result<(), GrammarError> {
    let mut prover = DisjointnessProver { shapes, known: HashMap::new(), work: 0 };
    let mut verdicts = HashMap::new();
    for one_of @ OneOf { part, branches } in shapes.slots.iter().flat_map(|slot| &slot.one_ofs) {
        let mut pairs =
            branches.iter().enumerate().flat_map(|(i, a)| branches[..i].iter().map(move |b| (a, b)));
        let prove = || {
            pairs.all(|(&(option_a, a), &(option_b, b))| {
                option_a == option_b || prover.branches_disjoint(a, b, 0)
            })
        };
        if !*verdicts.entry(one_of).or_insert_with(prove) {
            report.relax(document, *part, "oneOf")?;
        }
    }
    Ok(())
}

/// Proves that two sets of values have none in common. An answer of `false` only means that no proof was found.
struct DisjointnessProver<'p, 'a> {
    shapes: &'p Shapes<'a>,
    known: HashMap<(SlotId, SlotId), bool>,
    work: usize,
}

impl DisjointnessProver<'_, '_> {
    /// Counts `work`, and says whether the total is still within the limit.
    fn affords(&mut self, work: usize) -> bool {
        self.work += work;
        self.work <= MAX_WORK
    }

    fn slots_disjoint(&mut self, a: SlotId, b: SlotId, depth: usize) -> bool {
        if let Some(&known) = self.known.get(&(a, b)) {
            return known;
        }
        // A recursive schema may lead back to this pair, which must not count as its own proof.
        self.known.insert((a, b), false);
        let (ours, theirs) = (&self.shapes[a].branches, &self.shapes[b].branches);
        let disjoint = depth < MAX_DEPTH
            && ours.iter().all(|&a| theirs.iter().all(|&b| self.branches_disjoint(a, b, depth + 1)));
        self.known.insert((a, b), disjoint);
        disjoint
    }

    fn branches_disjoint(&mut self, a: BranchId, b: BranchId, depth: usize) -> bool {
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
                // Formats prove nothing, since a validator is free to ignore them.
                Strings { formats: Vec::new(), ..a.clone().and(b) }.is_empty(&mut self.work) == Ok(true)
            })
            && shapes.array(a).zip(shapes.array(b)).is_none_or(|(a, b)| self.arrays_disjoint(a, b, depth))
            && shapes.object(a).zip(shapes.object(b)).is_none_or(|(a, b)| self.objects_disjoint(a, b, depth))
    }

    fn arrays_disjoint(&mut self, a: &Array, b: &Array, depth: usize) -> bool {
        let count = a.count.and(b.count);
        let mut required = 0..count.min.min(a.first.len().max(b.first.len()) + 1);
        count.is_empty() || required.any(|i| self.slots_disjoint(a.item(i), b.item(i), depth))
    }

    /// Two shapes of object are disjoint if no number of properties suits both, or if one requires a property whose
    /// values the other does not allow.
    fn objects_disjoint(&mut self, a: &Object<'_>, b: &Object<'_>, depth: usize) -> bool {
        // A validator does not require a discriminator. So a discriminator tells the two sides apart only if the other
        // side always generates it too.
        let is_evidence = |(property, other): &(&Property<'_>, &Object<'_>)| {
            !property.is_only_tag || other.required().any(|theirs| theirs.name == property.name)
        };
        let required = || {
            a.required()
                .map(|property| (property, b))
                .chain(b.required().map(|property| (property, a)))
                .filter(is_evidence)
        };
        let count = a.count.and(b.count);
        let n_names = || required().map(|(property, _)| property.name).collect::<HashSet<_>>().len();
        count.is_empty()
            || count.max.is_some_and(|max| self.affords(a.named.len() + b.named.len()) && n_names() > max)
            || required().any(|(property, other)| {
                self.affords(other.named.len() / 16)
                    && other
                        .slot(property.name)
                        .is_none_or(|slot| self.slots_disjoint(property.slot, slot, depth))
            })
    }
}
