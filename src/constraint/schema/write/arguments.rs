//! The grammar of a tool's arguments, where it differs from that of a JSON answer.
//!
//! Members come in any order, since models do not keep to the schema's, and an object that lists its properties
//! has no others unless it says so.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::Value;

use super::{Result, Writer};
use crate::Vocabulary;
use crate::constraint::schema::document::{Document, Meaning};
use crate::constraint::schema::keywords::Kinds;
use crate::constraint::schema::lark::{Rule, Terminal};
use crate::constraint::schema::literals::as_text;
use crate::constraint::schema::notation::{ArgumentKinds, NAME_ENDS, Quotes, Syntax, Tags, Unit};
use crate::constraint::schema::report::refusal;
use crate::constraint::schema::shapes::{BranchId, Object, Shapes, SlotId};
use crate::constraint::schema::strings::Strings;

/// llguidance gives a rule a parameter of this many bits, in which we note the members so far.
const MAX_UNORDERED: usize = 64;

const JSON_NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?";

/// What arguments are written in.
#[derive(Clone, Copy)]
pub(crate) struct Dialect<'d> {
    pub syntax: &'d Syntax,
    pub vocabulary: &'d Vocabulary,
}

/// An object's members, each with its name, and what stands around them.
pub(super) struct Members {
    /// Each with whether it is required.
    pub named: Vec<(String, bool)>,
    pub other: Option<Rule>,
    pub comma: Rule,
    pub close: Rule,
}

impl<'w> Writer<'w, '_> {
    /// The root, which must be an object.
    pub(super) fn arguments(&mut self, dialect: Dialect<'w>) -> Result<(Rule, ArgumentKinds)> {
        let shapes = self.shapes;
        let objects = shapes[Shapes::ROOT].branches.iter().filter_map(|&id| Some((id, shapes.object(id)?)));
        let objects: Vec<_> = objects.collect();
        let root = self.document.part(Document::ROOT).value.as_object();
        let allows_anything = shapes[Shapes::ROOT].branches.iter().all(|&id| shapes[id].parts.is_empty());
        if allows_anything
            && root.is_some_and(|root| {
                root.values().any(|value| value.get("type").is_some_and(Value::is_string))
            })
        {
            return Err(refusal(
                self.document,
                Document::ROOT,
                "it allows anything; put the parameters under `properties`",
            ));
        }
        let kinds = self.argument_kinds(&objects);
        let options = objects.iter().map(|&(id, object)| match &dialect.syntax.tags {
            Some(tags) => self.tagged_object(id, object, tags, &kinds, dialect),
            None => self.object(id, object),
        });
        let options = options.collect::<Result<Vec<_>>>()?;
        let no_object = || refusal(self.document, Document::ROOT, "a tool's parameters must allow an object");
        Ok((self.lark.any_rule(&options).ok_or_else(no_object)?, kinds))
    }

    fn argument_kinds(&self, objects: &[(BranchId, &Object<'_>)]) -> ArgumentKinds {
        let mut kinds = ArgumentKinds { other: Kinds::empty(), ..ArgumentKinds::default() };
        for &(id, object) in objects {
            for property in &object.named {
                let named = kinds.named.entry(property.name.to_owned()).or_insert(Kinds::empty());
                *named |= self.shapes.kinds(property.slot);
            }
            kinds.other |= self.others(id, object).iter().map(|other| self.shapes.kinds(other.1)).collect();
        }
        // A name that one option lists may be among the other names of the next.
        if objects.len() > 1 && !kinds.other.is_empty() {
            kinds.other |= kinds.named.drain().map(|(_, kinds)| kinds).collect();
        }
        kinds
    }

    /// The names that an object may have besides those that it lists.
    pub(super) fn others<'o>(&self, id: BranchId, object: &'o Object<'_>) -> &'o [(Strings, SlotId)] {
        const OPENERS: [&str; 4] =
            ["additionalProperties", "patternProperties", "propertyNames", "minProperties"];
        let parts = || self.shapes[id].parts.iter().map(|&part| self.document.part(part));
        let has = |keyword| {
            parts().any(|part| part.meaning == Meaning::Schema && part.value.get(keyword).is_some())
        };
        let is_closed = self.dialect.is_some() && has("properties") && !OPENERS.into_iter().any(has);
        if is_closed { &[] } else { &object.others }
    }

    /// One or more members in any order and the closing, unless they are too many or must be counted.
    pub(super) fn unordered(&mut self, object: &Object<'_>, members: &Members) -> Option<String> {
        let Members { named, other, comma, close } = members;
        let n_required = object.required().count();
        let is_counted = object.count.max.is_some() || object.count.min > n_required.max(1);
        if self.dialect.is_none() || is_counted || !(1..=MAX_UNORDERED).contains(&named.len()) {
            return None;
        }
        let mut named: Vec<_> = named.iter().collect();
        named.sort_by_key(|(_, is_required)| !is_required);

        let (member, after) = (self.lark.declare(), self.lark.declare());
        let options = named.iter().enumerate();
        let options =
            options.map(|(bit, (text, _))| format!("{text} {after}::set_bit({bit}) %if bit_clear({bit})"));
        let options: Vec<_> = options.chain(other.map(|other| format!("{other} {after}::_"))).collect();
        self.lark.define(format_args!("{member}::_ "), &options.join(" | "));

        let may_close = if n_required > 0 { format!("%if is_ones([0:{n_required}])") } else { String::new() };
        let has_more =
            if other.is_none() { format!("%if not(is_ones([0:{}]))", named.len()) } else { String::new() };
        self.lark.define(
            format_args!("{after}::_ "),
            &format!("{close} {may_close} | {comma} {member}::_ {has_more}"),
        );
        Some(format!("{member}::0x0"))
    }

    /// Any of `strings` as a value, or as a name that has quotes.
    pub(super) fn quoted(&mut self, id: BranchId, strings: &Strings) -> Result<Rule> {
        let Some(dialect) = self.dialect else { return Ok(self.json_string(strings)) };
        let options = match &dialect.syntax.notation.quotes {
            Quotes::Json => return Ok(self.json_string(strings)),
            Quotes::Python => {
                let content = self.single_quoted.content(self.lark, strings);
                let single = self.lark.terminal(format!(r#""'" {content} "'""#));
                format!("{} | {}", self.json_string(strings), self.lexeme(single))
            }
            Quotes::Verbatim(quote) => {
                let content = self.verbatim(id, strings, quote, dialect)?;
                let (open, unfinished) = (self.lark.literal(quote), self.unfinished(strings));
                format!("{open} {}", self.lark.closed_by(content, unfinished, quote, dialect.vocabulary))
            }
        };
        Ok(self.lark.rule(options))
    }

    /// Any of `strings` without escapes, where `close` will end it.
    fn verbatim(
        &mut self,
        id: BranchId,
        strings: &Strings,
        close: &[Unit],
        dialect: Dialect<'_>,
    ) -> Result<Terminal> {
        if let Some(close) = as_text(close, dialect.vocabulary) {
            self.refuse_if_lost(id, "string", strings, &regex_syntax::escape(&close))?;
        }
        Ok(self.verbatim.content(self.lark, strings))
    }

    /// At least the texts that start one of `strings` but are none themselves, unless there are no such texts.
    fn unfinished(&mut self, strings: &Strings) -> Option<Terminal> {
        if *strings != (Strings { length: strings.length, ..Strings::default() }) {
            return Some(self.lark.any_text());
        }
        strings.length.min.checked_sub(1).map(|most| self.lark.regex(&format!("(?s:.{{0,{most}}})")))
    }

    /// Refuses `strings` if one that they list, or all of them, hold a match for `unwritable`.
    fn refuse_if_lost(
        &mut self,
        id: BranchId,
        what: &str,
        strings: &Strings,
        unwritable: &str,
    ) -> Result<()> {
        let left = self.without(strings, unwritable);
        let mut listed = strings.listed.iter().flat_map(|listed| listed.iter());
        let lost = match listed.find(|text| strings.contains(text) && !left.contains(text)) {
            Some(text) => format!("the {what} {text:?}"),
            None if self.is_empty(id, &left)? => format!("any such {what}"),
            None => return Ok(()),
        };
        Err(self.refusal(id, format!("the model's calls have no way to write {lost}")))
    }

    /// Those of `strings` that hold no match for `pattern`.
    fn without(&mut self, strings: &Strings, pattern: &str) -> Strings {
        strings
            .clone()
            .and(&Strings { unlike: Vec::from_iter(self.patterns.get(pattern)), ..Strings::default() })
    }

    fn is_empty(&mut self, id: BranchId, strings: &Strings) -> Result<bool> {
        let mut work = 0;
        let is_narrow =
            strings.listed.is_some() || !strings.patterns.is_empty() || !strings.formats.is_empty();
        let is_empty = is_narrow && strings.is_empty(&mut work) == Ok(true);
        let part = self.shapes[id].parts.first().copied().unwrap_or(Document::ROOT);
        self.report.spend(self.document, part, work).map(|()| is_empty)
    }

    /// Any of `names`, without quotes.
    pub(super) fn bare_name(&mut self, id: BranchId, names: &Strings) -> Result<Rule> {
        let ends: String = NAME_ENDS.chars().map(|c| format!(r"\x{:02x}", u32::from(c))).collect();
        self.refuse_if_lost(id, "name", names, &format!(r"[\p{{Cc}}{ends}]|^$|^[ ()\[\]]| $"))?;
        let bare =
            self.lark.regex(&format!(r"[^\p{{Cc}}{ends} ()\[\]][^\p{{Cc}}{ends} ]*( +[^\p{{Cc}}{ends} ]+)*"));
        let content = self.verbatim.content(self.lark, names);
        let name =
            if names.listed.is_some() { content } else { self.lark.terminal(format!("{content} & {bare}")) };
        Ok(self.lexeme(name))
    }

    fn tagged_object(
        &mut self,
        id: BranchId,
        object: &Object<'_>,
        tags: &Tags,
        kinds: &ArgumentKinds,
        dialect: Dialect<'_>,
    ) -> Result<String> {
        let (shapes, others) = (self.shapes, self.others(id, object));
        let mut member = |names: &Strings, slot, kinds| {
            let (name, value) = (self.bare_name(id, names)?, self.tagged_value(slot, tags, kinds, dialect)?);
            Ok(format!("{name} {value}"))
        };
        let named = object.named.iter().filter(|property| shapes.can_fill(property.slot)).map(|property| {
            Ok((member(&only(property.name), property.slot, kinds.of(property.name))?, property.is_required))
        });
        let named = named.collect::<Result<_>>()?;
        let others = others.iter().filter(|other| shapes.can_fill(other.1));
        let others =
            others.map(|(names, slot)| member(names, *slot, kinds.other)).collect::<Result<Vec<_>>>()?;

        let [first, comma, close, none] =
            [&tags.first, &tags.more, &tags.last, &tags.none].map(|literal| self.lark.literal(literal));
        let other = self.lark.any_rule(&others);
        let (may_be_empty, members) = self.members(id, object, &Members { named, other, comma, close })?;
        let options = may_be_empty.then(|| none.to_string()).into_iter();
        let options: Vec<_> = options.chain(members.map(|members| format!("{first} {members}"))).collect();
        Ok(self.lark.any_rule(&options).expect("some object has this shape").to_string())
    }

    /// A value of `slot` in its frame. The reader will take it for any of `kinds` that it looks like.
    fn tagged_value(
        &mut self,
        slot: SlotId,
        tags: &Tags,
        kinds: Kinds,
        dialect: Dialect<'_>,
    ) -> Result<Rule> {
        let opens: Vec<_> = tags.value_opens().map(|open| self.lark.literal(open).to_string()).collect();
        let (open, close) = (self.lark.rule(opens.join(" | ")), self.lark.literal(&tags.value.close));
        let Some(frame) = &tags.string else {
            let value = self.slot(slot).expect("it can be filled");
            return Ok(self.lark.rule(format!("{open} {value} {close}")));
        };
        let shapes = self.shapes;
        let lookalikes = (tags.is_ambiguous() && kinds != Kinds::STRING).then(|| lookalikes(kinds, dialect));
        let (mut strings, mut unfinished, mut scalars, mut values) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for &id in shapes[slot].branches.iter().filter(|&&id| shapes.allows_any(id)) {
            if let Some(allowed) = &shapes[id].strings {
                if let Some(others) = lookalikes.as_ref().filter(|_| shapes.kinds(slot) == Kinds::STRING) {
                    self.refuse_if_lost(id, "string", allowed, &format!("^({others})$"))?;
                }
                strings.push(self.verbatim(id, allowed, &frame.close, dialect)?);
                unfinished.extend(self.unfinished(allowed).map(|texts| texts.to_string()));
            }
            scalars.extend(self.scalars(id));
            values.extend(self.compounds(id)?);
        }
        let mut text = match strings[..] {
            [only] => Some(only),
            _ => self.lark.any_terminal(&strings.iter().map(Terminal::to_string).collect::<Vec<_>>()),
        };
        if let (Some(strings), Some(others)) = (text, lookalikes) {
            // Numbers and words share the strings' lexeme, which would otherwise swallow what follows them.
            let others = self.lark.regex(&others);
            unfinished.push(others.to_string());
            scalars.push(format!("({strings} & ~{others})"));
            text = self.lark.any_terminal(&std::mem::take(&mut scalars));
        }
        values.extend(scalars.into_iter().map(|scalar| self.lexeme(scalar).to_string()));

        let mut options =
            Vec::from_iter(self.lark.any_rule(&values).map(|value| format!("{open} {value} {close}")));
        if let Some(text) = text {
            let (open, unfinished) = (self.lark.literal(&frame.open), self.lark.any_terminal(&unfinished));
            options.push(format!(
                "{open} {}",
                self.lark.closed_by(text, unfinished, &frame.close, dialect.vocabulary)
            ));
        }
        Ok(self.lark.any_rule(&options).expect("it can be filled"))
    }
}

/// A pattern for the texts that the reader takes for a value of `kinds`, and not for a string.
fn lookalikes(kinds: Kinds, dialect: Dialect<'_>) -> String {
    let patterns =
        [(JSON_NUMBER, Kinds::NUMBER), (r"\[[\s\S]*", Kinds::ARRAY), (r"\{[\s\S]*", Kinds::OBJECT)];
    let patterns = patterns.into_iter().chain(dialect.syntax.notation.words());
    patterns.filter(|(_, kind)| kinds.contains(*kind)).map(|(text, _)| text).collect::<Vec<_>>().join("|")
}

/// The set of one string.
pub(super) fn only(text: &str) -> Strings {
    Strings { listed: Some(Rc::new(BTreeSet::from([text.to_owned()]))), ..Strings::default() }
}
