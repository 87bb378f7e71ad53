//! Writes a schema's [`Shapes`] as a grammar in which every prefix can be completed.
//!
//! Each branch becomes one rule. Slots that cannot be filled are left out, and a comma is offered only where another
//! item or member can follow it.

mod arguments;

use std::collections::HashMap;

pub(crate) use self::arguments::Dialect;
use super::Spacing;
use super::count::Count;
use super::document::{Document, PartId, first_or_root};
use super::escapes::Quote;
use super::keywords::PatternCache;
use super::lark::{Lark, Rule, Terminal};
use super::notation::{ArgumentKinds, Notation};
use super::numbers::{Exponents, Numbers};
use super::report::{Report, refusal};
use super::shapes::{Array, BranchId, Object, Shapes, SlotId};
use super::strings::{Speller, Strings};
use crate::constraint::GrammarError;
use crate::constraint::grammar::lark_literal;

type Result<T> = std::result::Result<T, GrammarError>;

/// The most optional properties in a row. The parser's work for one name grows with the square of their number.
const MAX_OPTIONAL: usize = 2_500;

/// A line break and its indentation, in arguments that may span lines.
const LINE_BREAK: &str = r"\n[ \t]{0,40}";

/// Writes the whole grammar for a JSON value.
pub(super) fn json(
    document: &Document<'_>,
    shapes: &Shapes<'_>,
    report: &mut Report,
    spacing: &Spacing,
) -> Result<String> {
    let mut lark = Lark::default();
    let mut regex = |pattern: &String| lark.regex(&llguidance::regex_to_lark(pattern, ""));
    let separators = [&spacing.item_separator, &spacing.key_separator].map(&mut regex);
    let skipped = spacing.skipped.as_ref().map(regex);
    let mut writer = GrammarWriter::new(document, shapes, report, &mut lark, separators, None)?;
    let start = writer.slot(Shapes::ROOT).expect("the root can be filled");
    writer.finish()?;
    Ok(lark.finish(start, skipped))
}

/// Adds a rule for a tool's arguments to `lark`. Returns it with the kinds of value that each argument may have.
pub(super) fn arguments(
    document: &Document<'_>,
    shapes: &Shapes<'_>,
    report: &mut Report,
    lark: &mut Lark,
    dialect: Dialect<'_>,
) -> Result<(Rule, ArgumentKinds)> {
    let after_comma =
        if dialect.syntax.notation.is_indented { format!("( |{LINE_BREAK})?") } else { " ?".into() };
    let separators = [lark.regex(&format!(",{after_comma}")), lark.regex(": ?")];
    let mut writer = GrammarWriter::new(document, shapes, report, lark, separators, Some(dialect))?;
    let written = writer.arguments(dialect)?;
    writer.finish().map(|()| written)
}

/// The error for `parts` that no value satisfies together.
fn unsatisfiable(document: &Document<'_>, parts: &[PartId]) -> GrammarError {
    let culprit = first_or_root(parts);
    let keywords = document.part(culprit).value.as_object().into_iter().flat_map(|schema| schema.keys());
    let keywords: Vec<_> = keywords.take(8).map(|keyword| format!("`{keyword:.40}`")).collect();
    let own = if keywords.is_empty() { "it".to_owned() } else { format!("its {}", keywords.join(", ")) };
    let others = parts.iter().skip(1).take(4).map(|&part| format!(" and #{}", document.pointer(part)));
    refusal(document, culprit, format!("no value satisfies {own}{}", others.collect::<String>()))
}

/// The Lark for the pieces of an object. A *member* is one name with its value.
struct MemberRules {
    named: Vec<NamedMember>,
    /// Any member whose name the schema does not list.
    other: Option<Rule>,
    comma: Rule,
    close: Rule,
}

/// A member whose name the schema lists.
struct NamedMember {
    lark: String,
    is_required: bool,
}

/// Writes the rules for one schema.
struct GrammarWriter<'w, 'a> {
    document: &'w Document<'a>,
    shapes: &'w Shapes<'a>,
    report: &'w mut Report,
    lark: &'w mut Lark,
    /// How a tool's arguments are written, or `None` for plain JSON.
    dialect: Option<Dialect<'w>>,
    double_quoted: Speller,
    single_quoted: Speller,
    verbatim: Speller,
    patterns: PatternCache,
    numerals: HashMap<&'w Numbers, Option<Terminal>>,
    branches: HashMap<BranchId, Rule>,
    /// Branches that have a rule, but not yet its definition.
    todo: Vec<(BranchId, Rule)>,
    comma: Rule,
    colon: Rule,
}

impl<'w, 'a> GrammarWriter<'w, 'a> {
    fn new(
        document: &'w Document<'a>,
        shapes: &'w Shapes<'a>,
        report: &'w mut Report,
        lark: &'w mut Lark,
        separators: [Terminal; 2],
        dialect: Option<Dialect<'w>>,
    ) -> Result<Self> {
        if !shapes.can_fill(Shapes::ROOT) {
            return Err(unsatisfiable(document, shapes.unsatisfiable_parts(Shapes::ROOT)));
        }
        let [comma, colon] = separators.map(|separator| lark.rule(separator.to_string()));
        let [double_quoted, single_quoted, verbatim] =
            [Quote::Double, Quote::Single, Quote::None].map(Speller::new);
        let (patterns, numerals, branches, todo) = Default::default();
        Ok(Self {
            document,
            shapes,
            report,
            lark,
            dialect,
            double_quoted,
            single_quoted,
            verbatim,
            patterns,
            numerals,
            branches,
            todo,
            comma,
            colon,
        })
    }

    /// Defines the rules of the branches in `todo`, and of all branches that those lead to.
    fn finish(mut self) -> Result<()> {
        while let Some((branch, rule)) = self.todo.pop() {
            let options = self.branch(branch)?;
            self.lark.define(rule, &options.join(" | "));
            self.check_size(branch)?;
        }
        Ok(())
    }

    /// Wraps `terminal` in a shared rule. llguidance would make a new symbol for each direct use, and symbols are
    /// limited.
    fn lexeme(&mut self, terminal: impl ToString) -> Rule {
        self.lark.rule(terminal.to_string())
    }

    fn refusal(&self, branch: BranchId, message: impl Into<String>) -> GrammarError {
        refusal(self.document, first_or_root(&self.shapes[branch].parts), message)
    }

    fn check_size(&self, branch: BranchId) -> Result<()> {
        if self.lark.is_too_large() {
            return Err(self.refusal(branch, "the schema is too complex: its grammar would be too large"));
        }
        Ok(())
    }

    /// A rule for the values of `slot`, or `None` if it cannot be filled. Its branches are defined by `finish`.
    fn slot(&mut self, slot: SlotId) -> Option<Rule> {
        let live = self.shapes[slot].branches.iter().filter(|&&branch| self.shapes.allows_any(branch));
        let rules = live.map(|&branch| {
            *self.branches.entry(branch).or_insert_with(|| {
                let rule = self.lark.declare();
                self.todo.push((branch, rule));
                rule
            })
        });
        match rules.collect::<Vec<_>>()[..] {
            [only] => Some(only),
            ref rules => self.lark.any_rule(&rules.iter().map(Rule::to_string).collect::<Vec<_>>()),
        }
    }

    /// The alternatives of a branch's rule.
    fn branch(&mut self, id: BranchId) -> Result<Vec<String>> {
        let scalars = self.scalars(id);
        let mut options: Vec<_> = scalars.into_iter().map(|scalar| self.lexeme(scalar).to_string()).collect();
        if let Some(strings) = &self.shapes[id].strings {
            options.push(self.quoted(id, strings)?.to_string());
        }
        options.extend(self.compounds(id)?);
        Ok(options)
    }

    /// The terminals for a branch's `null`, `true`, `false` and numbers.
    fn scalars(&mut self, id: BranchId) -> Vec<String> {
        let branch = &self.shapes[id];
        let words =
            self.dialect.map_or(Notation::default().words(), |dialect| dialect.syntax.notation.words());
        let mut scalars: Vec<_> = words
            .filter(|(_, kind)| branch.words.contains(*kind))
            .map(|(word, _)| lark_literal(word))
            .collect();
        if let Some(numbers) = &branch.numbers {
            let exponents = if self.dialect.is_some() { Exponents::WhereOptional } else { Exponents::Always };
            let write = || {
                numbers.write(self.lark, exponents).expect("it was written when it was found not to be empty")
            };
            scalars.extend(
                self.numerals.entry(numbers).or_insert_with(write).map(|numerals| numerals.to_string()),
            );
        }
        scalars
    }

    fn json_string(&mut self, strings: &Strings) -> Rule {
        let string = self.double_quoted.write(self.lark, strings);
        self.lexeme(string)
    }

    /// The alternatives for a branch's arrays and objects.
    fn compounds(&mut self, id: BranchId) -> Result<Vec<String>> {
        let shapes = self.shapes;
        let array = shapes.array(id).map(|array| self.array(array));
        let object = shapes.object(id).map(|object| self.object(id, object)).transpose()?;
        Ok(array.into_iter().chain(object).collect())
    }

    fn brackets(&mut self, open: char, close: char) -> (Rule, Rule) {
        if self.dialect.is_some_and(|dialect| dialect.syntax.notation.is_indented) {
            (
                self.lexeme(format!(r"/\{open}({LINE_BREAK})?/")),
                self.lexeme(format!(r"/({LINE_BREAK})?\{close}/")),
            )
        } else {
            (self.lexeme(format!("\"{open}\"")), self.lexeme(format!("\"{close}\"")))
        }
    }

    /// Lark for one or more of `item` with commas between them, as many as `count` allows, and then `close`. `None` if
    /// `count` allows no item.
    fn list(&mut self, item: Rule, count: Count, comma: Rule, close: Rule) -> Option<String> {
        let more = count.after(1)?;
        let next = self.lark.rule(format!("{comma} {item}"));
        Some(format!("{item} {} {close}", self.lark.rule(more.of(next))))
    }

    /// A rule for what follows an opening bracket or an element: either `close`, or `comma` and then `more`. Each piece
    /// is left out if it is `None`, and the result is `None` if no alternative is left.
    fn end_or(
        &mut self,
        close: Option<Rule>,
        comma: Option<Rule>,
        more: Option<impl ToString>,
    ) -> Option<Rule> {
        let comma = comma.map(|comma| format!("{comma} ")).unwrap_or_default();
        let options = close
            .map(|close| close.to_string())
            .into_iter()
            .chain(more.map(|more| comma + &more.to_string()));
        self.lark.any_rule(&options.collect::<Vec<_>>())
    }

    /// Lark for an array, which is built from its last item to its first.
    fn array(&mut self, array: &Array) -> String {
        let (open, close) = self.brackets('[', ']');
        let n_first = array.first.len();
        let left = array.count.after(n_first).filter(|left| left.max != Some(0));
        // `items` matches one or more items from the current index on, and the closing bracket. It is `None` if no item
        // can stand at that index.
        let mut items = left
            .and_then(|left| self.slot(array.rest).and_then(|item| self.list(item, left, self.comma, close)));
        for (i, &slot) in array.first.iter().enumerate().rev() {
            let after = self.end_or(array.count.contains(i + 1).then_some(close), Some(self.comma), items);
            items = after.and_then(|after| Some(format!("{} {after}", self.slot(slot)?)));
        }
        let body = self.end_or(array.count.contains(0).then_some(close), None, items);
        format!("{open} {}", body.expect("some array has this shape"))
    }

    fn object(&mut self, id: BranchId, object: &Object<'_>) -> Result<String> {
        let (shapes, (open, close)) = (self.shapes, self.brackets('{', '}'));
        let named = object.named.iter().filter(|property| shapes.can_fill(property.slot));
        let named = named.map(|property| {
            let lark = self.member(id, &Strings::only(property.name), property.slot)?;
            Ok(NamedMember { lark, is_required: property.is_required })
        });
        let named = named.collect::<Result<_>>()?;
        let others = self.other_names(id, object).iter().filter(|other| shapes.can_fill(other.slot));
        let others =
            others.map(|other| self.member(id, &other.names, other.slot)).collect::<Result<Vec<_>>>()?;
        let members = MemberRules { named, other: self.lark.any_rule(&others), comma: self.comma, close };
        let members = self.members(id, object, &members)?;
        let body = self.end_or(object.may_be_empty().then_some(close), None, members);
        Ok(format!("{open} {}", body.expect("some object has this shape")))
    }

    /// Lark for one of `names`, a colon, and a value of `slot`.
    fn member(&mut self, id: BranchId, names: &Strings, slot: SlotId) -> Result<String> {
        let is_bare = self.dialect.is_some_and(|dialect| dialect.syntax.notation.has_bare_names);
        let name = if is_bare { self.bare_name(id, names)? } else { self.quoted(id, names)? };
        let value = self.slot(slot).expect("it can be filled");
        Ok(format!("{name} {} {value}", self.colon))
    }

    /// Lark for one or more members and the closing text, or `None` if the object can have no member.
    ///
    /// Unless they may come in any order, the listed members come in the schema's order and the others after them. The
    /// rules are built from the last member to the first. To enforce `minProperties` and `maxProperties`, each member
    /// gets one rule for each number of optional members that may have come before it.
    fn members(
        &mut self,
        id: BranchId,
        object: &Object<'_>,
        members: &MemberRules,
    ) -> Result<Option<String>> {
        let n_required = object.required().count();
        if let Some(unordered) = self.unordered_members(object, members) {
            return Ok(Some(unordered));
        }
        let &MemberRules { ref named, other, comma, close } = members;
        let longest_run = named.split(|member| member.is_required).map(<[_]>::len).max().unwrap_or(0);
        if longest_run > MAX_OPTIONAL {
            let message =
                format!("it has {longest_run} optional properties in a row, and the limit is {MAX_OPTIONAL}");
            return Err(self.refusal(id, message));
        }

        // Only optional members are counted, and only as far as the count makes a difference.
        let mut optional = object.count.after(n_required).expect("some object has this shape");
        if other.is_none() {
            optional.max = optional.max.filter(|&max| max < named.len() - n_required);
        } else if optional.min > 1 {
            // An unlisted name could be written twice, and would then count as only one property.
            self.report.relax_all(self.document, &self.shapes[id].parts, "minProperties")?;
            optional.min = 1;
        }
        let n_counts = 1 + optional.max.unwrap_or(optional.min).min(named.len() - n_required);

        // `tails[count]` matches one or more members from the current one on, and the closing text, after `count`
        // optional members. At first, only the members with unlisted names are left.
        let rest = |writer: &mut Self, count| {
            let list = writer.list(other?, optional.after(count)?, comma, close)?;
            Some(writer.lark.rule(list))
        };
        let mut tails: Vec<_> = (0..n_counts).map(|count| rest(self, count)).collect();
        // The object may end after a member only if no required member comes later.
        let mut may_end = true;
        for &NamedMember { lark: ref member, is_required } in named.iter().rev() {
            let from_here = |count: usize| {
                let next = count + usize::from(!is_required);
                let closes = (may_end && optional.contains(next)).then_some(close);
                let more = optional.after(next).and_then(|_| tails[next.min(n_counts - 1)]);
                let taken = self.end_or(closes, Some(comma), more).map(|after| format!("{member} {after}"));
                let skipped = tails[count].filter(|_| !is_required).map(|rule| rule.to_string());
                self.lark.any_rule(&taken.into_iter().chain(skipped).collect::<Vec<_>>())
            };
            tails = (0..n_counts).map(from_here).collect();
            may_end &= !is_required;
            self.report.spend(self.document, self.shapes[id].parts[0], n_counts)?;
            self.check_size(id)?;
        }
        Ok(tails[0].map(|tail| tail.to_string()))
    }
}
