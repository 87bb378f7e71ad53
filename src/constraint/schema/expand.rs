//! Expands a schema's parts into its [`Shapes`].
//!
//! For each slot, a depth-first search follows the clauses of its parts, and forks at every `anyOf`, `oneOf` and
//! `enum`. Each path ends with a list of parts whose demands all apply, and their intersection is one branch. The items
//! and properties of that branch are new slots, which are expanded later. Slots with the same parts are shared, so this
//! ends even for a recursive schema.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::TooCostly;
use super::count::Count;
use super::document::{Document, Meaning, PartId, first_or_root};
use super::keywords::{
    self, Clause, Demands, ItemDemands, Keywords, Kinds, MemberDemands, NOTHING, PatternCache, Problem,
    RefSiblings, SkippedKeyword,
};
use super::numbers::Numbers;
use super::report::{Report, refusal};
use super::shapes::{Array, Branch, BranchId, NameClass, Object, OneOf, Property, Shapes, Slot, SlotId};
use super::strings::Strings;
use crate::constraint::GrammarError;

type Result<T> = std::result::Result<T, GrammarError>;

/// The most classes into which `patternProperties` may split the names of one object.
const MAX_CLASSES: usize = 128;

// Estimates of work, in the units of `Report::spend`.
const WORK_PER_OPTION: usize = 8;
const WORK_PER_PART: usize = 8;
const TEXT_BYTES_PER_WORK: usize = 8;
const PATTERN_BYTES_PER_WORK: usize = 64;

/// The schema that every property name satisfies.
static STRING: LazyLock<Value> = LazyLock::new(|| json!({"type": "string"}));

/// Expands the whole document from its root, and finds which slots can be filled.
pub(super) fn expand<'a>(
    document: &mut Document<'a>,
    report: &mut Report,
    siblings: RefSiblings,
) -> Result<Shapes<'a>> {
    let (patterns, read, slot_ids, branch_ids, searched, shapes) = Default::default();
    let mut expander =
        Expander { document, report, siblings, patterns, read, slot_ids, branch_ids, searched, shapes };
    expander.slot(vec![Document::ROOT]);
    // Expanding a slot may append more slots, which this loop then reaches.
    let mut next = 0;
    while next < expander.shapes.slots.len() {
        expander.shapes.slots[next] = expander.expand_slot(expander.shapes.slots[next].parts.clone())?;
        next += 1;
    }
    expander.shapes.find_fillable();
    Ok(expander.shapes)
}

struct Expander<'e, 'a> {
    document: &'e mut Document<'a>,
    report: &'e mut Report,
    siblings: RefSiblings,
    patterns: PatternCache,
    /// The keywords of each part that has been read.
    read: HashMap<PartId, Rc<Keywords<'a>>>,
    slot_ids: HashMap<Vec<PartId>, SlotId>,
    branch_ids: HashMap<Vec<PartId>, BranchId>,
    searched: HashMap<(Strings, SearchPurpose), Emptiness>,
    shapes: Shapes<'a>,
}

/// Whether a set of strings is empty, unless it is too costly to find out or to enforce.
type Emptiness = std::result::Result<bool, TooCostly>;

/// Why a set of strings is tested for emptiness.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SearchPurpose {
    /// Only the answer is needed.
    Analysis,
    /// The set goes into the grammar, so its masks must also be cheap.
    Masks,
}

/// One path of the search through a slot's options, which ends as a branch.
#[derive(Clone, Default)]
struct PartialBranch {
    /// The slot's parts that have not been entered yet, with the next one last.
    todo: Vec<PartId>,
    /// The parts being read, innermost last, each with the index of its next clause.
    open: Vec<(PartId, usize)>,
    /// The parts that have been entered.
    seen: HashSet<PartId>,
    /// The parts whose own demands apply.
    own: Vec<PartId>,
    /// The kinds of value that those demands still allow. The path is dropped if none is left.
    kinds: Kinds,
    /// For each `oneOf` on the path, its part and the index of the option that was taken.
    choices: Vec<(PartId, usize)>,
}

impl<'a> Expander<'_, 'a> {
    fn keywords(&mut self, part: PartId) -> Rc<Keywords<'a>> {
        let read = || Rc::new(keywords::read(self.document, &mut self.patterns, part, self.siblings));
        self.read.entry(part).or_insert_with(read).clone()
    }

    /// The slot for values that satisfy all of `parts`. A new slot has no branches until it is expanded.
    fn slot(&mut self, mut parts: Vec<PartId>) -> SlotId {
        let mut seen = HashSet::new();
        parts.retain(|&part| seen.insert(part));
        *self.slot_ids.entry(parts).or_insert_with_key(|parts| {
            self.shapes.slots.push(Slot { parts: parts.clone(), ..Slot::default() });
            SlotId(self.shapes.slots.len() - 1)
        })
    }

    /// Makes the slot for `parts`, with one branch for each way to choose among their options.
    fn expand_slot(&mut self, parts: Vec<PartId>) -> Result<Slot> {
        let (mut branches, mut one_ofs) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let mut paths =
            vec![PartialBranch { todo: parts.iter().rev().copied().collect(), ..PartialBranch::default() }];
        while let Some(mut path) = paths.pop() {
            let Some((part, next)) = path.open.pop() else {
                if let Some(part) = path.todo.pop() {
                    paths.push(self.enter(path, part)?);
                    continue;
                }
                let branch = self.branch(path.own)?;
                branches.push(branch);
                for (part, option) in path.choices {
                    one_ofs.entry(part).or_default().push((option, branch));
                }
                continue;
            };
            let keywords = self.keywords(part);
            let Some(clause) = keywords.clauses.get(next) else {
                paths.push(path);
                continue;
            };
            path.open.push((part, next + 1));
            match clause {
                Clause::Own => {
                    path.own.push(part);
                    path.kinds &= keywords.demands.kinds;
                    paths.extend((!path.kinds.is_empty()).then_some(path));
                }
                Clause::Also(other) => paths.push(self.enter(path, *other)?),
                Clause::AnyOf(options) | Clause::OneOf(options) => {
                    // Each option gets a copy of the path.
                    let work = options.len() * (WORK_PER_OPTION + path.seen.len());
                    self.report.spend(self.document, part, work)?;
                    for (i, &option) in options.iter().enumerate().rev() {
                        let mut path = path.clone();
                        path.choices.extend(matches!(clause, Clause::OneOf(_)).then_some((part, i)));
                        paths.push(self.enter(path, option)?);
                    }
                }
            }
        }
        branches.sort_unstable();
        branches.dedup();
        let one_ofs = one_ofs.into_iter().map(|(part, branches)| OneOf { part, branches }).collect();
        Ok(Slot { parts, branches, one_ofs })
    }

    /// Starts reading `part` on `path`, unless the path has read it already.
    fn enter(&mut self, mut path: PartialBranch, part: PartId) -> Result<PartialBranch> {
        self.report.spend(self.document, part, 1)?;
        if path.seen.insert(part) {
            path.open.push((part, 0));
        } else if path.open.iter().any(|open| open.0 == part) {
            return Err(refusal(
                self.document,
                part,
                "it refers to itself with no array or object in between",
            ));
        }
        Ok(path)
    }

    /// The branch for values that meet the own demands of all `parts`.
    fn branch(&mut self, parts: Vec<PartId>) -> Result<BranchId> {
        if let Some(&id) = self.branch_ids.get(&parts) {
            return Ok(id);
        }
        let keywords: Vec<_> = parts.iter().map(|&part| self.keywords(part)).collect();
        let demands: Vec<_> = keywords.iter().map(|keywords| &keywords.demands).collect();
        let kinds = demands.iter().fold(Kinds::all(), |kinds, demands| kinds & demands.kinds);
        for (&part, demands) in parts.iter().zip(&demands) {
            self.report.spend(self.document, part, work_for(demands))?;
            for skipped in demands.skipped.iter().filter(|skipped| skipped.kinds.intersects(kinds)) {
                self.report_skipped(part, skipped)?;
            }
        }

        let mut branch =
            Branch { words: kinds & (Kinds::NULL | Kinds::TRUE | Kinds::FALSE), ..Branch::default() };
        if kinds.contains(Kinds::NUMBER) {
            let numbers = demands.iter().fold(Numbers::default(), |all, demands| all.and(&demands.numbers));
            branch.numbers = self.numbers(&parts, numbers)?;
        }
        if kinds.contains(Kinds::STRING) {
            let strings = demands.iter().fold(Strings::default(), |all, demands| all.and(&demands.strings));
            branch.strings = self.strings(&parts, strings)?;
        }
        if kinds.contains(Kinds::ARRAY) {
            branch.array = Some(self.array(demands.iter().map(|demands| &demands.items).collect()));
        }
        if kinds.contains(Kinds::OBJECT) {
            branch.object =
                Some(self.object(&parts, demands.iter().map(|demands| &demands.members).collect())?);
        }
        let id = BranchId(self.shapes.branches.len());
        self.shapes.branches.push(Branch { parts: parts.clone(), ..branch });
        self.branch_ids.insert(parts, id);
        Ok(id)
    }

    fn spend(&mut self, parts: &[PartId], work: usize) -> Result<()> {
        self.report.spend(self.document, first_or_root(parts), work)
    }

    /// Relaxes a keyword that cannot be enforced, or refuses the schema for one that is malformed.
    fn report_skipped(&mut self, part: PartId, skipped: &SkippedKeyword<'_>) -> Result<()> {
        let keyword = skipped.keyword;
        match skipped.problem {
            Problem::Unenforceable => self.report.relax(self.document, part, keyword),
            Problem::Malformed(rule) => {
                let message = match self.document.part(part).value.get(keyword) {
                    Some(value) => format!("`{keyword}` {rule}, but is {:.80}", value.to_string()),
                    None => rule.to_owned(),
                };
                Err(refusal(self.document, part, message))
            }
        }
    }

    /// Returns `numbers`, or `None` if the set is empty. `multipleOf` is relaxed if it is too costly.
    fn numbers(&mut self, parts: &[PartId], mut numbers: Numbers) -> Result<Option<Numbers>> {
        let mut work = 0;
        let is_empty = match numbers.is_empty(&mut work) {
            Ok(is_empty) => is_empty,
            Err(TooCostly) => {
                self.report.relax_all(self.document, parts, "multipleOf")?;
                numbers.divisors.clear();
                numbers.is_empty(&mut work) == Ok(true)
            }
        };
        self.spend(parts, work)?;
        Ok((!is_empty).then_some(numbers))
    }

    /// Returns `strings`, or `None` if the set is empty. While the set is too costly, its keywords are relaxed one by
    /// one, starting with those that restrict it least.
    fn strings(&mut self, parts: &[PartId], mut strings: Strings) -> Result<Option<Strings>> {
        let relaxations: [(_, fn(&mut Strings)); 4] = [
            ("maxLength", |strings| strings.length.max = None),
            ("minLength", |strings| strings.length.min = 0),
            ("pattern", |strings| strings.patterns.clear()),
            ("format", |strings| strings.formats.clear()),
        ];
        for (keyword, relax) in relaxations {
            if let Ok(is_empty) = self.is_empty(parts, &strings, SearchPurpose::Masks)? {
                return Ok((!is_empty).then_some(strings));
            }
            self.report.relax_all(self.document, parts, keyword)?;
            relax(&mut strings);
        }
        Ok(Some(strings))
    }

    /// Whether `strings` is empty. Answers are cached, and the work for a new one is charged to `parts`.
    fn is_empty(&mut self, parts: &[PartId], strings: &Strings, purpose: SearchPurpose) -> Result<Emptiness> {
        let key = (strings.clone(), purpose);
        if let Some(&known) = self.searched.get(&key) {
            return Ok(known);
        }
        let mut work = 0;
        let is_empty = match strings.is_empty(&mut work) {
            Ok(false) if purpose == SearchPurpose::Masks => {
                strings.check_mask_cost(&mut work).map(|()| false)
            }
            is_empty => is_empty,
        };
        self.spend(parts, work)?;
        self.searched.insert(key, is_empty);
        Ok(is_empty)
    }

    /// The shape of arrays that meet `all` demands.
    fn array(&mut self, all: Vec<&ItemDemands>) -> Array {
        let n_first = all.iter().map(|items| items.first.len()).max().unwrap_or(0);
        let mut item = |i: usize| {
            self.slot(all.iter().filter_map(|items| items.first.get(i).copied().or(items.rest)).collect())
        };
        let count = all.iter().fold(Count::default(), |count, items| count.and(items.count));
        Array { first: (0..n_first).map(&mut item).collect(), rest: item(n_first), count }
    }

    /// The shape of objects that meet `all` demands, which come from `parts`.
    fn object(&mut self, parts: &[PartId], all: Vec<&MemberDemands<'a>>) -> Result<Object<'a>> {
        let required: HashSet<_> = all.iter().flat_map(|members| &members.required).collect();
        let listed = all
            .iter()
            .flat_map(|members| &members.order)
            .chain(all.iter().flat_map(|members| &members.required));
        let allowed = self.allowed_names(all.iter().filter_map(|members| members.names).collect())?;
        let mut seen = HashSet::new();
        let mut named = Vec::new();
        for &name in listed.filter(|name| seen.insert(*name)) {
            let parts =
                all.iter().flat_map(|members| members.parts(Some(name), |pattern| pattern.matches(name)));
            let is_only_tag =
                !required.contains(&name) && all.iter().any(|members| members.tag == Some(name));
            // A listed name that `propertyNames` rules out gets a slot that nothing can fill.
            let is_banned = allowed.as_ref().is_some_and(|sets| !sets.iter().any(|set| set.contains(name)));
            let ban = is_banned.then(|| self.document.child(Document::ROOT, &NOTHING, Meaning::Schema));
            named.push(Property {
                name,
                slot: self.slot(parts.chain(ban).collect()),
                is_required: required.contains(&name) || is_only_tag,
                is_only_tag,
            });
        }

        let names = || named.iter().map(|property| property.name);
        let mut others = Vec::new();
        match self.name_classes(parts, &all, names().collect())? {
            Some(classes) => {
                for class in classes {
                    let parts = all
                        .iter()
                        .flat_map(|members| members.parts(None, |pattern| class.patterns.contains(pattern)));
                    let slot = self.slot(parts.collect());
                    others.push(NameClass { names: class, slot });
                }
            }
            None => {
                self.report.relax_all(self.document, parts, "patternProperties")?;
                let unpatterned = all.iter().filter(|members| members.patterned.is_empty());
                let slot = self.slot(unpatterned.filter_map(|members| members.other).collect());
                let names = Strings { excluded: names().map(str::to_owned).collect(), ..Strings::default() };
                others.push(NameClass { names, slot });
            }
        }
        if let Some(sets) = allowed {
            others = self.restrict_names(parts, others, &sets)?;
        }
        let count = all.iter().fold(Count::default(), |count, members| count.and(members.count));
        Ok(Object { named, others, count })
    }

    /// The names that the `propertyNames` schemas `parts` allow, as a union of sets. `None` if `parts` is empty, so
    /// that any name is allowed.
    fn allowed_names(&mut self, mut parts: Vec<PartId>) -> Result<Option<Vec<Strings>>> {
        if parts.is_empty() {
            return Ok(None);
        }
        parts.insert(0, self.document.child(Document::ROOT, &STRING, Meaning::Schema));
        // The slot is never filled. It is registered so that `overlap` checks its `oneOf`s.
        self.slot(parts.clone());
        let branches = self.expand_slot(parts)?.branches;
        Ok(Some(branches.into_iter().filter_map(|branch| self.shapes[branch].strings.clone()).collect()))
    }

    /// Restricts `classes` to the names that are in one of `sets`. If that is too costly, `propertyNames` is relaxed
    /// and `classes` stay as they are.
    fn restrict_names(
        &mut self,
        parts: &[PartId],
        classes: Vec<NameClass>,
        sets: &[Strings],
    ) -> Result<Vec<NameClass>> {
        let mut kept = Vec::new();
        for (class, set) in classes.iter().flat_map(|class| sets.iter().map(move |set| (class, set))) {
            let names = class.names.clone().and(set);
            match self.is_empty(parts, &names, SearchPurpose::Masks)? {
                Ok(is_empty) => kept.extend((!is_empty).then_some(NameClass { names, slot: class.slot })),
                Err(TooCostly) => {
                    return self.report.relax_all(self.document, parts, "propertyNames").map(|()| classes);
                }
            }
        }
        Ok(kept)
    }

    /// Splits the names that are not `listed` into classes, by which of the `patternProperties` they match. `None` if
    /// that is too costly.
    fn name_classes(
        &mut self,
        parts: &[PartId],
        all: &[&MemberDemands<'a>],
        listed: Vec<&str>,
    ) -> Result<Option<Vec<Strings>>> {
        let mut classes = vec![Strings::default()];
        for (pattern, _) in all.iter().flat_map(|members| &members.patterned) {
            let mut split = Vec::new();
            for class in classes {
                let patterns = class.patterns.iter().chain([pattern]).cloned().collect();
                let (mut inside, mut outside) = (Strings { patterns, ..Strings::default() }, class.clone());
                outside.excluded_patterns.push(pattern.clone());
                // Each excluded pattern slows every mask, so it is dropped if no match of `pattern` can match it
                // anyway.
                for earlier in &class.excluded_patterns {
                    let both =
                        Strings { patterns: vec![pattern.clone(), earlier.clone()], ..Strings::default() };
                    if self.is_empty(parts, &both, SearchPurpose::Analysis)? != Ok(true) {
                        inside.excluded_patterns.push(earlier.clone());
                    }
                }
                match (
                    self.is_empty(parts, &inside, SearchPurpose::Analysis)?,
                    self.is_empty(parts, &outside, SearchPurpose::Analysis)?,
                ) {
                    (Ok(true), _) => split.push(class),
                    (Ok(false), Ok(true)) => split.push(inside),
                    (Ok(false), Ok(false)) => split.extend([inside, outside]),
                    _ => return Ok(None),
                }
            }
            classes = split;
            if classes.len() > MAX_CLASSES {
                return Ok(None);
            }
        }
        let mut kept = Vec::new();
        for mut class in classes {
            class.excluded =
                listed.iter().filter(|name| class.contains(name)).map(|&name| name.to_owned()).collect();
            match self.is_empty(parts, &class, SearchPurpose::Masks)? {
                Ok(is_empty) => kept.extend((!is_empty).then_some(class)),
                Err(TooCostly) => return Ok(None),
            }
        }
        Ok(Some(kept))
    }
}

/// Estimates the work of merging `demands` into a branch.
fn work_for(demands: &Demands<'_>) -> usize {
    let Demands { numbers, strings, items, members, .. } = demands;
    let of_text = |text: &str| 1 + text.len() / TEXT_BYTES_PER_WORK;
    let listed = strings.listed.iter().flat_map(|listed| listed.iter().map(|text| of_text(text)));
    let names = members.order.iter().chain(&members.required).map(|name| of_text(name));
    let patterns = strings.patterns.iter().chain(members.patterned.iter().map(|(pattern, _)| pattern));
    WORK_PER_PART
        + numbers.listed.as_ref().map_or(0, |listed| listed.len())
        + listed.sum::<usize>()
        + items.first.len()
        + names.sum::<usize>() * (1 + members.patterned.len())
        + patterns.map(|pattern| pattern.n_bytes() / PATTERN_BYTES_PER_WORK).sum::<usize>()
}
