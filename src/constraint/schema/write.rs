//! From a schema's [`Shapes`] to a grammar in which every prefix can be completed.

use std::collections::HashMap;

use super::Spacing;
use super::count::Count;
use super::document::{Document, PartId};
use super::keywords::Kinds;
use super::lark::{Lark, Rule, Terminal};
use super::numbers::Numbers;
use super::report::{Report, refusal};
use super::shapes::{Array, BranchId, Object, Shapes, SlotId};
use super::strings::{self, Speller};
use crate::constraint::GrammarError;

type Result<T> = std::result::Result<T, GrammarError>;

/// The most optional properties in a row. The parser's work for a name is their number squared.
const MAX_OPTIONAL: usize = 2_500;

pub(super) fn write(
    document: &Document<'_>,
    shapes: &Shapes<'_>,
    report: &mut Report,
    spacing: &Spacing,
) -> Result<String> {
    if !shapes.can_fill(Shapes::ROOT) {
        return Err(unsatisfiable(document, shapes.culprits(Shapes::ROOT)));
    }
    let mut lark = Lark::default();
    let [comma, colon] = [&spacing.item_separator, &spacing.key_separator].map(|pattern| {
        let separator = lark.regex(&llguidance::regex_to_lark(pattern, ""));
        lark.rule(separator.to_string())
    });
    let skipped = spacing.skipped.as_ref().map(|pattern| lark.regex(&llguidance::regex_to_lark(pattern, "")));
    let (speller, numerals, branches, todo) = Default::default();
    let mut writer =
        Writer { document, shapes, report, lark, speller, numerals, branches, todo, comma, colon };
    let start = writer.slot(Shapes::ROOT).expect("the root can be filled");
    while let Some((branch, rule)) = writer.todo.pop() {
        let options = writer.branch(branch)?;
        writer.lark.define(rule, &options.join(" | "));
        writer.check_size(branch)?;
    }
    Ok(writer.lark.finish(start, skipped))
}

/// The error for `parts` that no value satisfies together.
fn unsatisfiable(document: &Document<'_>, parts: &[PartId]) -> GrammarError {
    let culprit = parts.first().copied().unwrap_or(Document::ROOT);
    let keywords = document.part(culprit).value.as_object().into_iter().flat_map(|schema| schema.keys());
    let keywords: Vec<_> = keywords.take(8).map(|keyword| format!("`{keyword:.40}`")).collect();
    let own = if keywords.is_empty() { "it".to_owned() } else { format!("its {}", keywords.join(", ")) };
    let others = parts.iter().skip(1).take(4).map(|&part| format!(" and #{}", document.pointer(part)));
    refusal(document, culprit, format!("no value satisfies {own}{}", others.collect::<String>()))
}

struct Writer<'w, 'a> {
    document: &'w Document<'a>,
    shapes: &'w Shapes<'a>,
    report: &'w mut Report,
    lark: Lark,
    speller: Speller,
    numerals: HashMap<&'w Numbers, Option<Terminal>>,
    branches: HashMap<BranchId, Rule>,
    /// Branches that have a rule, but not yet its definition.
    todo: Vec<(BranchId, Rule)>,
    comma: Rule,
    colon: Rule,
}

impl Writer<'_, '_> {
    /// A rule for one lexeme. Used directly, it would count as a new symbol each time.
    fn lexeme(&mut self, terminal: impl ToString) -> Rule {
        self.lark.rule(terminal.to_string())
    }

    fn refusal(&self, branch: BranchId, message: impl Into<String>) -> GrammarError {
        refusal(self.document, self.shapes[branch].parts.first().copied().unwrap_or(Document::ROOT), message)
    }

    fn check_size(&self, branch: BranchId) -> Result<()> {
        match self.lark.is_too_large() {
            true => Err(self.refusal(branch, "the schema is too complex: its grammar would be too large")),
            false => Ok(()),
        }
    }

    /// The values of a slot, unless it has none.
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

    fn branch(&mut self, id: BranchId) -> Result<Vec<String>> {
        let (shapes, branch) = (self.shapes, &self.shapes[id]);
        let words = [(Kinds::NULL, "\"null\""), (Kinds::TRUE, "\"true\""), (Kinds::FALSE, "\"false\"")];
        let mut lexemes: Vec<_> =
            words.iter().filter(|word| branch.words.contains(word.0)).map(|word| word.1.to_owned()).collect();
        if let Some(numbers) = &branch.numbers {
            let write =
                || numbers.write(&mut self.lark).expect("it was written when it was found not to be empty");
            lexemes.extend(
                self.numerals.entry(numbers).or_insert_with(write).map(|numerals| numerals.to_string()),
            );
        }
        lexemes.extend(
            branch.strings.iter().map(|strings| self.speller.write(&mut self.lark, strings).to_string()),
        );

        let mut options: Vec<_> = lexemes.into_iter().map(|lexeme| self.lexeme(lexeme).to_string()).collect();
        options.extend(shapes.array(id).map(|array| self.array(array)));
        options.extend(shapes.object(id).map(|object| self.object(id, object)).transpose()?);
        Ok(options)
    }

    /// One or more of `item` with commas between them, as many as `count` allows, and then `close`.
    fn list(&mut self, item: Rule, count: Count, close: Rule) -> Option<String> {
        let more = count.after(1)?;
        let next = self.lark.rule(format!("{} {item}", self.comma));
        Some(format!("{item} {} {close}", self.lark.rule(more.of(next))))
    }

    /// What follows an opening bracket or an element: the closing one if it may, or else `more`.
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

    fn array(&mut self, array: &Array) -> String {
        let (open, close) = (self.lexeme("\"[\""), self.lexeme("\"]\""));
        let n_first = array.first.len();
        let left = array.count.after(n_first).filter(|left| left.max != Some(0));
        // The items from the index at hand on, of which there is at least one, and the bracket.
        let mut items =
            left.and_then(|left| self.slot(array.rest).and_then(|item| self.list(item, left, close)));
        for (i, &slot) in array.first.iter().enumerate().rev() {
            let after = self.end_or(array.count.contains(i + 1).then_some(close), Some(self.comma), items);
            items = after.and_then(|after| Some(format!("{} {after}", self.slot(slot)?)));
        }
        let body = self.end_or(array.count.contains(0).then_some(close), None, items);
        format!("{open} {}", body.expect("some array has this shape"))
    }

    fn object(&mut self, id: BranchId, object: &Object<'_>) -> Result<String> {
        let (open, close) = (self.lexeme("\"{\""), self.lexeme("\"}\""));
        let named: Vec<_> =
            object.named.iter().filter(|property| self.shapes.can_fill(property.slot)).collect();
        let longest_run = named.split(|property| property.is_required).map(<[_]>::len).max().unwrap_or(0);
        if longest_run > MAX_OPTIONAL {
            let message =
                format!("it has {longest_run} optional properties in a row, and the limit is {MAX_OPTIONAL}");
            return Err(self.refusal(id, message));
        }
        let other = self.other_member(object);

        // Only optional members are counted, and only as far as the count makes a difference.
        let n_required = object.required().count();
        let mut optional = object.count.after(n_required).expect("some object has this shape");
        if other.is_none() {
            optional.max = optional.max.filter(|&max| max < named.len() - n_required);
        } else if optional.min > 1 {
            self.report.relax_all(self.document, &self.shapes[id].parts, "minProperties")?;
            optional.min = 1;
        }
        let n_counts = 1 + optional.max.unwrap_or(optional.min).min(named.len() - n_required);

        // For each count so far, the members from the one at hand on, of which there is at least one, and the brace.
        let rest = |writer: &mut Self, count| {
            let list = writer.list(other?, optional.after(count)?, close)?;
            Some(writer.lark.rule(list))
        };
        let mut members: Vec<_> = (0..n_counts).map(|count| rest(self, count)).collect();
        let mut may_end = true;
        for property in named.iter().rev() {
            let name = strings::fixed(&mut self.lark, [property.name]);
            let (name, value) = (self.lexeme(name), self.slot(property.slot).expect("it can be filled"));
            let from_here = |count: usize| {
                let next = count + usize::from(!property.is_required);
                let closes = (may_end && optional.contains(next)).then_some(close);
                let more = optional.after(next).and_then(|_| members[next.min(n_counts - 1)]);
                let taken = self
                    .end_or(closes, Some(self.comma), more)
                    .map(|after| format!("{name} {} {value} {after}", self.colon));
                let skipped = members[count].filter(|_| !property.is_required).map(|rule| rule.to_string());
                self.lark.any_rule(&taken.into_iter().chain(skipped).collect::<Vec<_>>())
            };
            members = (0..n_counts).map(from_here).collect();
            may_end &= !property.is_required;
            self.report.spend(self.document, self.shapes[id].parts[0], n_counts)?;
            self.check_size(id)?;
        }
        let body = self.end_or((may_end && optional.contains(0)).then_some(close), None, members[0]);
        Ok(format!("{open} {}", body.expect("some object has this shape")))
    }

    /// A member whose name the schema does not list, unless there can be none.
    fn other_member(&mut self, object: &Object<'_>) -> Option<Rule> {
        let members = object.others.iter().filter_map(|(names, slot)| {
            let value = self.slot(*slot)?;
            let names = self.speller.write(&mut self.lark, names);
            Some(format!("{} {} {value}", self.lexeme(names), self.colon))
        });
        let members: Vec<_> = members.collect();
        self.lark.any_rule(&members)
    }
}
