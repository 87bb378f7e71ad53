//! From a schema's parts to its [`Shapes`].

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::TooCostly;
use super::count::Count;
use super::document::{Document, Meaning, PartId};
use super::keywords::{
    self, Clause, Demands, Fault, Items, Keywords, Kinds, Members, NOTHING, Patterns, Problem, Siblings,
};
use super::numbers::Numbers;
use super::report::{Report, refusal};
use super::shapes::{Array, Branch, BranchId, Object, Property, Shapes, Slot, SlotId};
use super::strings::Strings;
use crate::constraint::GrammarError;

type Result<T> = std::result::Result<T, GrammarError>;

/// The most classes into which `patternProperties` may split the names of one object.
const MAX_CLASSES: usize = 128;

static STRING: LazyLock<Value> = LazyLock::new(|| json!({"type": "string"}));

pub(super) fn expand<'a>(
    document: &mut Document<'a>,
    report: &mut Report,
    siblings: Siblings,
) -> Result<Shapes<'a>> {
    let (patterns, read, slot_ids, branch_ids, searched, shapes) = Default::default();
    let mut expander =
        Expander { document, report, siblings, patterns, read, slot_ids, branch_ids, searched, shapes };
    expander.slot(vec![Document::ROOT]);
    // Slots are named when they are met, and expanded in turn. That ends, since equal ones are shared.
    let mut next = 0;
    while next < expander.shapes.slots.len() {
        expander.shapes.slots[next] = expander.choose(expander.shapes.slots[next].parts.clone())?;
        next += 1;
    }
    expander.shapes.settle();
    Ok(expander.shapes)
}

struct Expander<'e, 'a> {
    document: &'e mut Document<'a>,
    report: &'e mut Report,
    siblings: Siblings,
    patterns: Patterns,
    read: HashMap<PartId, Rc<Keywords<'a>>>,
    slot_ids: HashMap<Vec<PartId>, SlotId>,
    branch_ids: HashMap<Vec<PartId>, BranchId>,
    searched: HashMap<(Strings, Purpose), Verdict>,
    shapes: Shapes<'a>,
}

/// Whether a set of strings is empty.
type Verdict = std::result::Result<bool, TooCostly>;

/// What a set of strings is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Reasoning,
    /// It goes into the grammar, so its masks must be cheap.
    Masks,
}

/// A branch in the making.
#[derive(Clone, Default)]
struct Path {
    /// The parts still to enter, last first.
    todo: Vec<PartId>,
    /// The parts being read, innermost last, each with its next clause.
    open: Vec<(PartId, usize)>,
    seen: HashSet<PartId>,
    own: Vec<PartId>,
    kinds: Kinds,
    /// The option that was taken at each `oneOf`.
    choices: Vec<(PartId, usize)>,
}

impl<'a> Expander<'_, 'a> {
    fn keywords(&mut self, part: PartId) -> Rc<Keywords<'a>> {
        let read = || Rc::new(keywords::read(self.document, &mut self.patterns, part, self.siblings));
        self.read.entry(part).or_insert_with(read).clone()
    }

    fn slot(&mut self, mut parts: Vec<PartId>) -> SlotId {
        let mut seen = HashSet::new();
        parts.retain(|&part| seen.insert(part));
        *self.slot_ids.entry(parts).or_insert_with_key(|parts| {
            self.shapes.slots.push(Slot { parts: parts.clone(), ..Slot::default() });
            SlotId(self.shapes.slots.len() - 1)
        })
    }

    /// Follows `parts` through every choice of options.
    fn choose(&mut self, parts: Vec<PartId>) -> Result<Slot> {
        let (mut branches, mut exclusive) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let mut paths = vec![Path { todo: parts.iter().rev().copied().collect(), ..Path::default() }];
        while let Some(mut path) = paths.pop() {
            let Some((part, next)) = path.open.pop() else {
                if let Some(part) = path.todo.pop() {
                    paths.push(self.enter(path, part)?);
                    continue;
                }
                let branch = self.branch(path.own)?;
                branches.push(branch);
                for (part, option) in path.choices {
                    exclusive.entry(part).or_default().push((option, branch));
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
                    self.report.spend(self.document, part, options.len() * (8 + path.seen.len()))?;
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
        Ok(Slot { parts, branches, exclusive: exclusive.into_iter().collect() })
    }

    fn enter(&mut self, mut path: Path, part: PartId) -> Result<Path> {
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

    fn branch(&mut self, parts: Vec<PartId>) -> Result<BranchId> {
        if let Some(&id) = self.branch_ids.get(&parts) {
            return Ok(id);
        }
        let keywords: Vec<_> = parts.iter().map(|&part| self.keywords(part)).collect();
        let demands: Vec<_> = keywords.iter().map(|keywords| &keywords.demands).collect();
        let kinds = demands.iter().fold(Kinds::all(), |kinds, demands| kinds & demands.kinds);
        for (&part, demands) in parts.iter().zip(&demands) {
            self.report.spend(self.document, part, weight(demands))?;
            for fault in demands.faults.iter().filter(|fault| fault.kinds.intersects(kinds)) {
                self.excuse(part, fault)?;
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
        self.report.spend(self.document, parts.first().copied().unwrap_or(Document::ROOT), work)
    }

    fn excuse(&mut self, part: PartId, &Fault { keyword, ref problem, .. }: &Fault<'_>) -> Result<()> {
        match problem {
            Problem::Unenforceable => self.report.relax(self.document, part, keyword),
            Problem::Malformed(rule) => {
                let message = match self.document.part(part).value.get(keyword) {
                    Some(value) => format!("`{keyword}` {rule}, but is {:.80}", value.to_string()),
                    None => (*rule).to_owned(),
                };
                Err(refusal(self.document, part, message))
            }
        }
    }

    fn numbers(&mut self, parts: &[PartId], mut numbers: Numbers) -> Result<Option<Numbers>> {
        let mut work = 0;
        let is_empty = match numbers.is_empty(&mut work) {
            Ok(is_empty) => is_empty,
            Err(TooCostly) => {
                self.report.relax_all(self.document, parts, "multipleOf")?;
                numbers.steps.clear();
                numbers.is_empty(&mut work) == Ok(true)
            }
        };
        self.spend(parts, work)?;
        Ok((!is_empty).then_some(numbers))
    }

    /// Gives up demands, those that say least first, until the rest can be enforced.
    fn strings(&mut self, parts: &[PartId], mut strings: Strings) -> Result<Option<Strings>> {
        let relaxations: [(_, fn(&mut Strings)); 4] = [
            ("maxLength", |strings| strings.length.max = None),
            ("minLength", |strings| strings.length.min = 0),
            ("pattern", |strings| strings.patterns.clear()),
            ("format", |strings| strings.formats.clear()),
        ];
        for (keyword, relax) in relaxations {
            if let Ok(is_empty) = self.search(parts, &strings, Purpose::Masks)? {
                return Ok((!is_empty).then_some(strings));
            }
            self.report.relax_all(self.document, parts, keyword)?;
            relax(&mut strings);
        }
        Ok(Some(strings))
    }

    /// Whether `strings` is empty.
    fn search(&mut self, parts: &[PartId], strings: &Strings, purpose: Purpose) -> Result<Verdict> {
        let key = (strings.clone(), purpose);
        if let Some(&known) = self.searched.get(&key) {
            return Ok(known);
        }
        let mut work = 0;
        let is_empty = match strings.is_empty(&mut work) {
            Ok(false) if purpose == Purpose::Masks => strings.try_out(&mut work).map(|()| false),
            is_empty => is_empty,
        };
        self.spend(parts, work)?;
        self.searched.insert(key, is_empty);
        Ok(is_empty)
    }

    fn array(&mut self, all: Vec<&Items>) -> Array {
        let n_first = all.iter().map(|items| items.first.len()).max().unwrap_or(0);
        let mut item = |i: usize| {
            self.slot(all.iter().filter_map(|items| items.first.get(i).copied().or(items.rest)).collect())
        };
        let count = all.iter().fold(Count::default(), |count, items| count.and(items.count));
        Array { first: (0..n_first).map(&mut item).collect(), rest: item(n_first), count }
    }

    fn object(&mut self, parts: &[PartId], all: Vec<&Members<'a>>) -> Result<Object<'a>> {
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
        match self.classes(parts, &all, names().collect())? {
            Some(classes) => {
                for class in classes {
                    let parts = all
                        .iter()
                        .flat_map(|members| members.parts(None, |pattern| class.patterns.contains(pattern)));
                    let slot = self.slot(parts.collect());
                    others.push((class, slot));
                }
            }
            None => {
                self.report.relax_all(self.document, parts, "patternProperties")?;
                let unpatterned = all.iter().filter(|members| members.patterned.is_empty());
                let slot = self.slot(unpatterned.filter_map(|members| members.other).collect());
                others.push((
                    Strings { other_than: names().map(str::to_owned).collect(), ..Strings::default() },
                    slot,
                ));
            }
        }
        if let Some(sets) = allowed {
            others = self.narrowed(parts, others, &sets)?;
        }
        let count = all.iter().fold(Count::default(), |count, members| count.and(members.count));
        Ok(Object { named, others, count })
    }

    /// The sets of strings that satisfy `parts`, unless there are none of those.
    fn allowed_names(&mut self, mut parts: Vec<PartId>) -> Result<Option<Vec<Strings>>> {
        if parts.is_empty() {
            return Ok(None);
        }
        parts.insert(0, self.document.child(Document::ROOT, &STRING, Meaning::Schema));
        // As a slot, they have their `oneOf`s checked.
        self.slot(parts.clone());
        let branches = self.choose(parts)?.branches;
        Ok(Some(branches.into_iter().filter_map(|branch| self.shapes[branch].strings.clone()).collect()))
    }

    /// What is left of `classes` of names within `sets`.
    fn narrowed(
        &mut self,
        parts: &[PartId],
        classes: Vec<(Strings, SlotId)>,
        sets: &[Strings],
    ) -> Result<Vec<(Strings, SlotId)>> {
        let mut kept = Vec::new();
        for ((class, slot), set) in classes.iter().flat_map(|class| sets.iter().map(move |set| (class, set)))
        {
            let both = class.clone().and(set);
            match self.search(parts, &both, Purpose::Masks)? {
                Ok(is_empty) => kept.extend((!is_empty).then_some((both, *slot))),
                Err(TooCostly) => {
                    return self.report.relax_all(self.document, parts, "propertyNames").map(|()| classes);
                }
            }
        }
        Ok(kept)
    }

    /// Splits all names but `taken` by the patterns that they match. `None` if that is too costly.
    fn classes(
        &mut self,
        parts: &[PartId],
        all: &[&Members<'a>],
        taken: Vec<&str>,
    ) -> Result<Option<Vec<Strings>>> {
        let mut classes = vec![Strings::default()];
        for (pattern, _) in all.iter().flat_map(|members| &members.patterned) {
            let mut split = Vec::new();
            for class in classes {
                let patterns = class.patterns.iter().chain([pattern]).cloned().collect();
                let (mut inside, mut outside) = (Strings { patterns, ..Strings::default() }, class.clone());
                outside.unlike.push(pattern.clone());
                // Every mask pays for an exclusion, so those that the pattern implies are left out.
                for earlier in &class.unlike {
                    let both =
                        Strings { patterns: vec![pattern.clone(), earlier.clone()], ..Strings::default() };
                    if self.search(parts, &both, Purpose::Reasoning)? != Ok(true) {
                        inside.unlike.push(earlier.clone());
                    }
                }
                match (
                    self.search(parts, &inside, Purpose::Reasoning)?,
                    self.search(parts, &outside, Purpose::Reasoning)?,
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
            class.other_than =
                taken.iter().filter(|name| class.contains(name)).map(|&name| name.to_owned()).collect();
            match self.search(parts, &class, Purpose::Masks)? {
                Ok(is_empty) => kept.extend((!is_empty).then_some(class)),
                Err(TooCostly) => return Ok(None),
            }
        }
        Ok(Some(kept))
    }
}

/// About what it takes to make a branch of `demands`.
fn weight(demands: &Demands<'_>) -> usize {
    let Demands { numbers, strings, items, members, .. } = demands;
    let of_text = |text: &str| 1 + text.len() / 8;
    let listed = strings.listed.iter().flat_map(|listed| listed.iter().map(|text| of_text(text)));
    let names = members.order.iter().chain(&members.required).map(|name| of_text(name));
    let patterns = strings.patterns.iter().chain(members.patterned.iter().map(|(pattern, _)| pattern));
    8 + numbers.listed.as_ref().map_or(0, |listed| listed.len())
        + listed.sum::<usize>()
        + items.first.len()
        + names.sum::<usize>() * (1 + members.patterned.len())
        + patterns.map(|pattern| pattern.n_bytes() / 64).sum::<usize>()
}
