//! The grammar of a tool's arguments, where it differs from that of a JSON answer.
//!
//! Members come in any order, since models do not keep to the schema's, and an object that lists its properties
//! has no others unless it says so.

use serde_json::Value;

use super::{GrammarWriter, MemberRules, NamedMember, Result};
use crate::Vocabulary;
use crate::constraint::schema::document::{Document, first_or_root};
use crate::constraint::schema::keywords::Kinds;
use crate::constraint::schema::lark::{Rule, Terminal};
use crate::constraint::schema::literals::as_text;
use crate::constraint::schema::notation::{ArgumentKinds, NAME_ENDS, Quotes, Syntax, Tags, Unit};
use crate::constraint::schema::report::refusal;
use crate::constraint::schema::shapes::{BranchId, NameClass, Object, Shapes, SlotId};
use crate::constraint::schema::strings::Strings;

/// The most members that may come in any order. Each needs one bit of a rule's parameter, of which llguidance has 64.
const MAX_UNORDERED: usize = 64;

const JSON_NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?";

/// The syntax in which a model writes arguments, with the vocabulary that its marker tokens belong to.
#[derive(Clone, Copy)]
pub(crate) struct Dialect<'d> {
    pub syntax: &'d Syntax,
    pub vocabulary: &'d Vocabulary,
}

impl<'w> GrammarWriter<'w, '_> {
    /// Writes the rule for the root of the schema, which must allow an object.
    pub(super) fn arguments(&mut self, dialect: Dialect<'w>) -> Result<(Rule, ArgumentKinds)> {
        let shapes = self.shapes;
        let objects = shapes[Shapes::ROOT].branches.iter().filter_map(|&id| Some((id, shapes.object(id)?)));
        let objects: Vec<_> = objects.collect();
        let root = self.document.part(Document::ROOT).value.as_object();
        let allows_anything = shapes[Shapes::ROOT].branches.iter().all(|&id| shapes[id].parts.is_empty());
        // A common mistake is to list the parameters at the top level, where they are read as unknown keywords.
        let has_type = |value: &Value| value.get("type").is_some_and(Value::is_string);
        if allows_anything && root.is_some_and(|root| root.values().any(has_type)) {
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

    /// The kinds of value that each argument may have in any of `objects`, which are the root's branches.
    fn argument_kinds(&self, objects: &[(BranchId, &Object<'_>)]) -> ArgumentKinds {
        let mut kinds = ArgumentKinds { other: Kinds::empty(), ..ArgumentKinds::default() };
        for &(id, object) in objects {
            for property in &object.named {
                let named = kinds.named.entry(property.name.to_owned()).or_insert(Kinds::empty());
                *named |= self.shapes.kinds(property.slot);
            }
            kinds.other |=
                self.other_names(id, object).iter().map(|other| self.shapes.kinds(other.slot)).collect();
        }
        // A name that one branch lists may be an unlisted name in another, so all names then share one set of kinds.
        if objects.len() > 1 && !kinds.other.is_empty() {
            kinds.other |= kinds.named.drain().map(|(_, kinds)| kinds).collect();
        }
        kinds
    }

    /// The names that an object may have besides those that it lists. In a tool's arguments, an object with
    /// `properties` has no others unless one of its keywords speaks of them.
    pub(super) fn other_names<'o>(&self, id: BranchId, object: &'o Object<'_>) -> &'o [NameClass] {
        const OPENING_KEYWORDS: [&str; 4] =
            ["additionalProperties", "patternProperties", "propertyNames", "minProperties"];
        let parts = || self.shapes[id].parts.iter().map(|&part| self.document.part(part));
        let has = |keyword| parts().any(|part| part.has_keyword(keyword));
        let is_closed = self.dialect.is_some() && has("properties") && !OPENING_KEYWORDS.into_iter().any(has);
        if is_closed { &[] } else { &object.others }
    }

    /// Lark for one or more members in any order, and the closing text. Returns `None` for plain JSON, and if the
    /// object lists no members or too many, or its members must be counted.
    ///
    /// The rules carry a parameter with one bit for each listed member, which is set once that member is written.
    pub(super) fn unordered_members(&mut self, object: &Object<'_>, members: &MemberRules) -> Option<String> {
        let MemberRules { named, other, comma, close } = members;
        let n_required = object.required().count();
        let is_counted = object.count.max.is_some() || object.count.min > n_required.max(1);
        if self.dialect.is_none() || is_counted || !(1..=MAX_UNORDERED).contains(&named.len()) {
            return None;
        }
        let mut named: Vec<_> = named.iter().collect();
        // Required members get the lowest bits, so that one range of bits tests for all of them.
        named.sort_by_key(|member| !member.is_required);

        let (member, after) = (self.lark.declare(), self.lark.declare());
        let options = named.iter().enumerate();
        let options = options.map(|(bit, NamedMember { lark, .. })| {
            format!("{lark} {after}::set_bit({bit}) %if bit_clear({bit})")
        });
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

    /// A rule for any of `strings` in the notation's quotes, as a value or as a name.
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

    /// A terminal for any of `strings` without escapes. `close` will end the string, so the schema is refused if it
    /// needs a string that contains `close`.
    fn verbatim(
        &mut self,
        id: BranchId,
        strings: &Strings,
        close: &[Unit],
        dialect: Dialect<'_>,
    ) -> Result<Terminal> {
        if let Some(close) = as_text(close, dialect.vocabulary) {
            self.refuse_if_unwritable(id, "string", strings, &regex_syntax::escape(&close))?;
        }
        Ok(self.verbatim.content(self.lark, strings))
    }

    /// A terminal that covers every text that starts one of `strings` but is not one itself, or `None` if there is no
    /// such text. It is exact only if `strings` has no demand but a length.
    fn unfinished(&mut self, strings: &Strings) -> Option<Terminal> {
        if *strings != (Strings { length: strings.length, ..Strings::default() }) {
            return Some(self.lark.any_text());
        }
        strings.length.min.checked_sub(1).map(|most| self.lark.regex(&format!("(?s:.{{0,{most}}})")))
    }

    /// Refuses the schema if a listed string of `strings`, or every one of them, contains a match for the pattern
    /// `unwritable`. `what` names the string in the message.
    fn refuse_if_unwritable(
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

    /// The subset of `strings` that contain no match for `pattern`.
    fn without(&mut self, strings: &Strings, pattern: &str) -> Strings {
        strings.clone().and(&Strings {
            excluded_patterns: Vec::from_iter(self.patterns.get(pattern)),
            ..Strings::default()
        })
    }

    /// Whether `strings` is known to be empty. Only a set with a list, a pattern or a format is searched.
    fn is_empty(&mut self, id: BranchId, strings: &Strings) -> Result<bool> {
        let mut work = 0;
        let is_narrow =
            strings.listed.is_some() || !strings.patterns.is_empty() || !strings.formats.is_empty();
        let is_empty = is_narrow && strings.is_empty(&mut work) == Ok(true);
        let part = first_or_root(&self.shapes[id].parts);
        self.report.spend(self.document, part, work).map(|()| is_empty)
    }

    /// A rule for any of `names` without quotes.
    pub(super) fn bare_name(&mut self, id: BranchId, names: &Strings) -> Result<Rule> {
        let ends: String = NAME_ENDS.chars().map(|c| format!(r"\x{:02x}", u32::from(c))).collect();
        self.refuse_if_unwritable(id, "name", names, &format!(r"[\p{{Cc}}{ends}]|^$|^[ ()\[\]]| $"))?;
        let bare =
            self.lark.regex(&format!(r"[^\p{{Cc}}{ends} ()\[\]][^\p{{Cc}}{ends} ]*( +[^\p{{Cc}}{ends} ]+)*"));
        let content = self.verbatim.content(self.lark, names);
        let name =
            if names.listed.is_some() { content } else { self.lark.terminal(format!("{content} & {bare}")) };
        Ok(self.lexeme(name))
    }

    /// Lark for the root object in a syntax that puts each argument between `tags`.
    fn tagged_object(
        &mut self,
        id: BranchId,
        object: &Object<'_>,
        tags: &Tags,
        kinds: &ArgumentKinds,
        dialect: Dialect<'_>,
    ) -> Result<String> {
        let (shapes, others) = (self.shapes, self.other_names(id, object));
        let mut member = |names: &Strings, slot, kinds| {
            let (name, value) = (self.bare_name(id, names)?, self.tagged_value(slot, tags, kinds, dialect)?);
            Ok(format!("{name} {value}"))
        };
        let named = object.named.iter().filter(|property| shapes.can_fill(property.slot)).map(|property| {
            let lark = member(&Strings::only(property.name), property.slot, kinds.of(property.name))?;
            Ok(NamedMember { lark, is_required: property.is_required })
        });
        let named = named.collect::<Result<_>>()?;
        let others = others.iter().filter(|other| shapes.can_fill(other.slot));
        let others =
            others.map(|other| member(&other.names, other.slot, kinds.other)).collect::<Result<Vec<_>>>()?;

        let [first, comma, close, none] =
            [&tags.first, &tags.more, &tags.last, &tags.none].map(|literal| self.lark.literal(literal));
        let other = self.lark.any_rule(&others);
        let members = self.members(id, object, &MemberRules { named, other, comma, close })?;
        let options = object.may_be_empty().then(|| none.to_string()).into_iter();
        let options: Vec<_> = options.chain(members.map(|members| format!("{first} {members}"))).collect();
        Ok(self.lark.any_rule(&options).expect("some object has this shape").to_string())
    }

    /// A rule for a value of `slot` in its frame.
    ///
    /// Where the tags are ambiguous, the reader of calls takes a text for a value of any of `kinds` that it looks like.
    /// So no string is allowed that looks like one.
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
                    self.refuse_if_unwritable(id, "string", allowed, &format!("^({others})$"))?;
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
            // Numbers and words join the lexeme of the strings. If they had their own, the strings' lexeme would stay
            // live beside it and swallow the closing text.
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
