//! What a schema demands of a number.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use serde_json::Number;

use super::TooCostly;
use super::decimal::{Decimal, Step};
use super::lark::{Lark, Terminal};
use super::numerals::{Fraction, Numerals};
use crate::dumps;

/// Significant digits that survive a double.
const DOUBLE_DIGITS: i32 = 15;

/// One end of a range.
#[derive(Clone, Copy)]
pub(super) enum Bound<'a> {
    Inclusive(&'a Number),
    Exclusive(&'a Number),
}

/// Where a number may be written with an exponent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exponents {
    Always,
    /// Only if the digits before it are valid alone. Under a maximum of 1, a model that has written `8.5` could
    /// otherwise go on with nothing but digits or an exponent, and it tends to pick digits for ever.
    WhereOptional,
}

/// A set of numbers.
///
/// Parsers read `1` exactly, and round `1.0` to a double, so each way of writing has its own range.
/// Below an exclusive maximum of 1, for instance, `0.99999999999999999` is out: it is read as 1.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Numbers {
    /// For numerals with no fraction and no exponent.
    whole: RangeInclusive<Decimal>,
    /// For all others.
    real: RangeInclusive<Decimal>,
    pub integer: bool,
    pub steps: Vec<Step>,
    /// The values of `const` and `enum`.
    pub listed: Option<Rc<BTreeMap<Decimal, Number>>>,
}

impl Default for Numbers {
    /// All that a double holds. Parsers refuse the rest, or read it as infinite.
    fn default() -> Self {
        let range = Decimal::shortest(f64::MIN)..=Decimal::shortest(f64::MAX);
        Self { whole: range.clone(), real: range, integer: false, steps: Vec::new(), listed: None }
    }
}

impl Numbers {
    pub(super) fn at_least(&mut self, bound: Bound<'_>) {
        let (whole, real) = least(bound, 1);
        self.narrow(whole..=self.whole.end().clone(), real..=self.real.end().clone());
    }

    pub(super) fn at_most(&mut self, bound: Bound<'_>) {
        let (whole, real) = least(bound, -1);
        self.narrow(self.whole.start().clone()..=-&whole, self.real.start().clone()..=-&real);
    }

    fn narrow(&mut self, whole: RangeInclusive<Decimal>, real: RangeInclusive<Decimal>) {
        (self.whole, self.real) = (overlap(&self.whole, &whole), overlap(&self.real, &real));
    }

    pub(super) fn and(mut self, other: &Self) -> Self {
        self.narrow(other.whole.clone(), other.real.clone());
        self.integer |= other.integer;
        self.steps.extend(&other.steps);
        self.listed = match (self.listed, &other.listed) {
            (Some(ours), Some(theirs)) => {
                let both = ours.iter().filter(|(value, _)| theirs.contains_key(value));
                Some(Rc::new(both.map(|(value, number)| (value.clone(), number.clone())).collect()))
            }
            (ours, theirs) => ours.or(theirs.clone()),
        };
        self
    }

    /// Adds what it took to find out to `work`.
    pub(super) fn is_empty(&self, work: &mut usize) -> Result<bool, TooCostly> {
        if let Some(listed) = &self.listed {
            return Ok(!listed.keys().any(|value| self.contains(value)));
        }
        if self.steps.is_empty() {
            return Ok(self.whole.is_empty() && (self.integer || self.real.is_empty()));
        }
        let mut lark = Lark::default();
        let numerals = self.write(&mut lark, Exponents::Always);
        *work += lark.n_bytes() / 16;
        Ok(numerals?.is_none())
    }

    fn contains(&self, value: &Decimal) -> bool {
        let is_whole = value.ends_above(-1);
        (is_whole && self.whole.contains(value) || self.real.contains(value))
            && (is_whole || !self.integer)
            && self.steps.iter().all(|step| step.divides(value))
    }

    /// The numerals of these numbers, unless there are none.
    pub(super) fn write(&self, lark: &mut Lark, exponents: Exponents) -> Result<Option<Terminal>, TooCostly> {
        if let Some(listed) = &self.listed {
            let kept = listed.iter().filter(|(value, _)| self.contains(value));
            let numerals = kept.flat_map(|(value, number)| self.spellings(value, number));
            return Ok(
                lark.any_terminal(&numerals.map(|numeral| format!("\"{numeral}\"")).collect::<Vec<_>>())
            );
        }
        let step = self.step()?;
        let (whole, real) =
            step.map_or_else(|| (self.whole.clone(), self.real.clone()), |step| self.exact(step));

        let mut options =
            signed(lark, &whole, |lark, sizes| Numerals::new(lark, step).plain(sizes, Fraction::None))?;
        if !self.integer {
            options.extend(signed(lark, &real, |lark, sizes| {
                Numerals::new(lark, step).plain(sizes, Fraction::Required)
            })?);
            options.extend(signed(lark, &real, |lark, sizes| {
                let is_optional = step.is_none() && sizes.contains(&1.into()) && sizes.contains(&10.into());
                if exponents == Exponents::Always || is_optional {
                    Numerals::new(lark, step).scientific(sizes)
                } else {
                    Ok(None)
                }
            })?);
        }
        if *self == Self::default() {
            // Any mantissa will do where the value can be neither out of range nor too large for a double.
            options.push(lark.regex(r"-?(0|[1-9][0-9]{0,199})(\.[0-9]+)?[eE][+-]?[0-9]{1,2}").to_string());
        }
        if options.is_empty() && whole != self.whole {
            // There may be multiples among the numbers that `exact` left out.
            return Err(TooCostly);
        }
        Ok(lark.any_terminal(&options))
    }

    /// The one step that stands for all, if they demand anything.
    fn step(&self) -> Result<Option<Step>, TooCostly> {
        let mut steps = self.steps.iter().copied().chain(self.integer.then_some(Step::ONE));
        let Some(first) = steps.next() else { return Ok(None) };
        let step = steps.try_fold(first, Step::and).ok_or(TooCostly)?;
        Ok((!self.integer || step != Step::ONE).then_some(step))
    }

    /// The ranges without the numbers that a parser would round, after which they may be no multiples.
    fn exact(&self, step: Step) -> (RangeInclusive<Decimal>, RangeInclusive<Decimal>) {
        let in_a_double = Decimal::from(10i128.pow(DOUBLE_DIGITS as u32)).shifted(step.place.min(0));
        let in_an_integer = if step.place < 0 { in_a_double.clone() } else { Decimal::from(1i128 << 53) };
        let within = |range, limit: Decimal| overlap(range, &(-&limit..=limit));
        (within(&self.whole, in_an_integer), within(&self.real, in_a_double))
    }

    /// A listed number as `serde_json` and Python write it, and as an integer if it is one.
    fn spellings(&self, value: &Decimal, number: &Number) -> Vec<String> {
        let mut spellings = Vec::new();
        if let Some(float) = number.as_f64().filter(|_| number.is_f64()) {
            spellings.extend(value.ends_above(-1).then(|| format!("{float:.0}")));
            spellings.extend([number.to_string(), dumps::float(float)].into_iter().filter(|_| !self.integer));
        } else {
            spellings.push(number.to_string());
        }
        spellings.dedup();
        spellings
    }
}

/// The least whole number and the least double that pass `bound` times `sign` as a minimum.
fn least(bound: Bound<'_>, sign: i8) -> (Decimal, Decimal) {
    let (Bound::Inclusive(number) | Bound::Exclusive(number)) = bound;
    let exclusive = matches!(bound, Bound::Exclusive(_));
    let nearest = number.as_f64().unwrap_or_default() * f64::from(sign);
    if let Some(integer) = number.as_i128().map(|integer| integer * i128::from(sign)) {
        let whole = integer + i128::from(exclusive);
        let real = if (nearest as i128) < whole { nearest.next_up() } else { nearest };
        return (whole.into(), Decimal::shortest(real));
    }
    let real = if exclusive { nearest.next_up() } else { nearest };
    // Python compares a long integer with a double's exact value, and others with its digits.
    (Decimal::shortest(real.ceil()).max(Decimal::exact(real.ceil())), Decimal::shortest(real))
}

fn overlap(a: &RangeInclusive<Decimal>, b: &RangeInclusive<Decimal>) -> RangeInclusive<Decimal> {
    a.start().max(b.start()).clone()..=a.end().min(b.end()).clone()
}

/// The options for each sign in `range`, given the numerals for a range of sizes.
fn signed(
    lark: &mut Lark,
    range: &RangeInclusive<Decimal>,
    mut unsigned: impl FnMut(&mut Lark, RangeInclusive<Decimal>) -> Result<Option<Terminal>, TooCostly>,
) -> Result<Vec<String>, TooCostly> {
    let (low, high, zero) = (range.start(), range.end(), Decimal::default());
    let mut options = Vec::new();
    if !high.is_negative() {
        options.extend(unsigned(lark, low.max(&zero).clone()..=high.clone())?.map(|size| size.to_string()));
    }
    if low.is_negative() {
        options.extend(unsigned(lark, (-high).max(zero)..=-low)?.map(|size| format!("\"-\" {size}")));
    }
    Ok(options)
}
