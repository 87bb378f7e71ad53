//! A schema with its `allOf`, `anyOf`, `oneOf` and `$ref` multiplied out.
//!
//! A *slot* is a place for a value: the root, a property, an item. It has *branches*, one for each way
//! to choose among the options that apply there. A branch has a *shape* for each kind of value that it
//! allows, and the shapes of arrays and objects have slots again.

use std::ops::Index;

use super::count::Count;
use super::document::PartId;
use super::keywords::Kinds;
use super::numbers::Numbers;
use super::strings::Strings;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SlotId(pub usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct BranchId(pub usize);

/// A place for a value, which may take any of its branches.
#[derive(Default)]
pub(super) struct Slot {
    /// The parts that a value must satisfy here.
    pub parts: Vec<PartId>,
    pub branches: Vec<BranchId>,
    /// The `oneOf`s that apply here, whose options must be shown to exclude each other.
    pub one_ofs: Vec<OneOf>,
}

/// The branches that one `oneOf` leads to in a slot.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct OneOf {
    /// The part that has the keyword.
    pub part: PartId,
    /// Pairs of an option's index and a branch that takes that option.
    pub branches: Vec<(usize, BranchId)>,
}

/// The values that are allowed once every option has been chosen. A shape is `None` if its kind is ruled out.
#[derive(Default)]
pub(super) struct Branch<'a> {
    /// The parts whose own demands apply.
    pub parts: Vec<PartId>,
    /// Which of the *words* `null`, `true` and `false` are allowed.
    pub words: Kinds,
    pub numbers: Option<Numbers>,
    pub strings: Option<Strings>,
    pub array: Option<Array>,
    pub object: Option<Object<'a>>,
}

/// The shape of an array: a slot for each of its first items, and one for all the rest.
pub(super) struct Array {
    pub first: Vec<SlotId>,
    pub rest: SlotId,
    pub count: Count,
}

impl Array {
    pub(super) fn item(&self, index: usize) -> SlotId {
        self.first.get(index).copied().unwrap_or(self.rest)
    }

    /// The slots that even the shortest allowed array must fill.
    pub(super) fn required(&self) -> impl Iterator<Item = SlotId> {
        (0..self.count.min.min(self.first.len() + 1)).map(|index| self.item(index))
    }
}

/// The shape of an object.
pub(super) struct Object<'a> {
    pub named: Vec<Property<'a>>,
    /// The names that are not in `named`. No class is empty, and classes that overlap have the same slot.
    pub others: Vec<NameClass>,
    pub count: Count,
}

/// A set of property names that a schema does not list, whose values all fill the same slot.
pub(super) struct NameClass {
    pub names: Strings,
    pub slot: SlotId,
}

pub(super) struct Property<'a> {
    pub name: &'a str,
    pub slot: SlotId,
    pub is_required: bool,
    /// Whether the property is required only because it is a `discriminator`. A validator does not require it.
    pub is_only_tag: bool,
}

impl Object<'_> {
    pub(super) fn required(&self) -> impl Iterator<Item = &Property<'_>> {
        self.named.iter().filter(|property| property.is_required)
    }

    /// Whether `{}` is allowed.
    pub(super) fn may_be_empty(&self) -> bool {
        self.required().next().is_none() && self.count.contains(0)
    }

    /// The slot of the property `name`, or `None` if the object cannot have that property.
    pub(super) fn slot(&self, name: &str) -> Option<SlotId> {
        let named = self.named.iter().find(|property| property.name == name).map(|property| property.slot);
        named.or_else(|| self.others.iter().find(|other| other.names.contains(name)).map(|other| other.slot))
    }
}

/// All slots and branches of a schema. They refer to each other by id, and form cycles if the schema is recursive.
#[derive(Default)]
pub(super) struct Shapes<'a> {
    pub slots: Vec<Slot>,
    pub branches: Vec<Branch<'a>>,
    /// For each slot, whether some finite value fits it. Set by [`find_fillable`](Self::find_fillable).
    fillable: Vec<bool>,
}

impl<'a> Shapes<'a> {
    pub(super) const ROOT: SlotId = SlotId(0);

    /// Finds the slots that some finite value can fill. If the grammar offered any other slot, the output would reach a
    /// dead end or nest without end.
    pub(super) fn find_fillable(&mut self) {
        self.fillable = vec![false; self.slots.len()];
        loop {
            let mut changed = false;
            // The slots inside a value mostly have higher ids than the value's own, so going backwards takes few
            // rounds.
            for slot in (0..self.slots.len()).rev() {
                if !self.fillable[slot]
                    && self.slots[slot].branches.iter().any(|&branch| self.allows_any(branch))
                {
                    (self.fillable[slot], changed) = (true, true);
                }
            }
            if !changed {
                return;
            }
        }
    }

    pub(super) fn can_fill(&self, slot: SlotId) -> bool {
        self.fillable[slot.0]
    }

    /// Whether some value fits `branch`.
    pub(super) fn allows_any(&self, branch: BranchId) -> bool {
        let Branch { words, numbers, strings, .. } = &self[branch];
        !words.is_empty()
            || numbers.is_some()
            || strings.is_some()
            || self.array(branch).is_some()
            || self.object(branch).is_some()
    }

    /// The kinds of value that fit a slot.
    pub(super) fn kinds(&self, slot: SlotId) -> Kinds {
        let of_branch = |&id: &BranchId| {
            let mut kinds = self[id].words;
            kinds.set(Kinds::NUMBER, self[id].numbers.is_some());
            kinds.set(Kinds::STRING, self[id].strings.is_some());
            kinds.set(Kinds::ARRAY, self.array(id).is_some());
            kinds.set(Kinds::OBJECT, self.object(id).is_some());
            kinds
        };
        self[slot].branches.iter().map(of_branch).collect()
    }

    /// A branch's shape for arrays, or `None` if no array fits the branch.
    pub(super) fn array(&self, branch: BranchId) -> Option<&Array> {
        let array = self[branch].array.as_ref()?;
        (!array.count.is_empty() && array.required().all(|slot| self.can_fill(slot))).then_some(array)
    }

    /// A branch's shape for objects, or `None` if no object fits the branch.
    pub(super) fn object(&self, branch: BranchId) -> Option<&Object<'a>> {
        let object = self[branch].object.as_ref()?;
        let n_named = object.named.iter().filter(|property| self.can_fill(property.slot)).count();
        let has_others = object.others.iter().any(|other| self.can_fill(other.slot));
        let possible = Count { min: object.required().count(), max: (!has_others).then_some(n_named) };
        let fits = !object.count.and(possible).is_empty();
        (fits && object.required().all(|property| self.can_fill(property.slot))).then_some(object)
    }

    /// The innermost parts to blame for a slot that cannot be filled.
    pub(super) fn unsatisfiable_parts(&self, mut slot: SlotId) -> &[PartId] {
        // The loop is bounded because a value that must contain itself would lead round in a cycle.
        for _ in 0..self.slots.len() {
            let branches = self[slot].branches.iter().map(|&branch| &self[branch]);
            let mut needed = branches.flat_map(|Branch { array, object, .. }| {
                let properties = object.iter().flat_map(Object::required).map(|property| property.slot);
                array.iter().flat_map(Array::required).chain(properties)
            });
            let Some(inner) = needed.find(|&inner| !self.can_fill(inner)) else { break };
            slot = inner;
        }
        &self[slot].parts
    }
}

impl Index<SlotId> for Shapes<'_> {
    type Output = Slot;

    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id.0]
    }
}

impl<'a> Index<BranchId> for Shapes<'a> {
    type Output = Branch<'a>;

    fn index(&self, id: BranchId) -> &Branch<'a> {
        &self.branches[id.0]
    }
}
