//! What a schema demands of a number, and the Lark for the *numerals*, or written forms, of such numbers.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use serde_json::Number;

use super::TooCostly;
use super::decimal::{Decimal, Divisor};
use super::lark::{Lark, Terminal};
use super::numerals::{Fraction, Numerals};
use crate::dumps;

/// How many significant decimal digits a double always preserves.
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
    /// Only where the digits before the exponent would be valid without it. Otherwise, under a maximum of 1, a model
    /// that has written `8.5` could go on only with digits or an exponent, and it tends to pick digits for ever.
    WhereOptional,
}

/// A set of numbers.
///
/// Parsers read `1` exactly, and round `1.0` to a double, so each way of writing has its own range.
/// Below an exclusive maximum of 1, for instance, `0.99999999999999999` is out: it is read as 1.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Numbers {
    /// The range for numerals with no fraction and no exponent.
    whole: RangeInclusive<Decimal>,
    /// The range for all other numerals.
    real: RangeInclusive<Decimal>,
    /// Whether only integers are allowed.
    pub integer: bool,
    /// The values of `multipleOf`.
    pub divisors: Vec<Divisor>,
    /// The values of `const` and `enum`.
    pub listed: Option<Rc<BTreeMap<Decimal, Number>>>,
}

impl Default for Numbers {
    /// Every number within the range of a double. Parsers refuse larger ones, or read them as infinite.
    fn default() -> Self {
        let range = Decimal::shortest(f64::MIN)..=Decimal::shortest(f64::MAX);
        Self { whole: range.clone(), real: range, integer: false, divisors: Vec::new(), listed: None }
    }
}

impl Numbers {
    pub(super) fn at_least(&mut self, bound: Bound<'_>) {
        let (whole, real) = least_allowed(bound, 1);
        self.narrow(whole..=self.whole.end().clone(), real..=self.real.end().clone());
    }

    pub(super) fn at_most(&mut self, bound: Bound<'_>) {
        let (whole, real) = least_allowed(bound, -1);
        self.narrow(self.whole.start().clone()..=-&whole, self.real.start().clone()..=-&real);
    }

    fn narrow(&mut self, whole: RangeInclusive<Decimal>, real: RangeInclusive<Decimal>) {
        (self.whole, self.real) = (intersection(&self.whole, &whole), intersection(&self.real, &real));
    }

    /// The intersection of the two sets.
    pub(super) fn and(mut self, other: &Self) -> Self {
        self.narrow(other.whole.clone(), other.real.clone());
        self.integer |= other.integer;
        self.divisors.extend(&other.divisors);
        self.listed = match (self.listed, &other.listed) {
            (Some(ours), Some(theirs)) => {
                let both = ours.iter().filter(|(value, _)| theirs.contains_key(value));
                Some(Rc::new(both.map(|(value, number)| (value.clone(), number.clone())).collect()))
            }
            (ours, theirs) => ours.or(theirs.clone()),
        };
        self
    }

    /// Whether no number meets the demands. The cost of finding out is added to `work`.
    pub(super) fn is_empty(&self, work: &mut usize) -> Result<bool, TooCostly> {
        if let Some(listed) = &self.listed {
            return Ok(!listed.keys().any(|value| self.contains(value)));
        }
        if self.divisors.is_empty() {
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
            && self.divisors.iter().all(|divisor| divisor.divides(value))
    }

    /// A terminal for the numerals of these numbers, or `None` if the set is empty.
    pub(super) fn write(&self, lark: &mut Lark, exponents: Exponents) -> Result<Option<Terminal>, TooCostly> {
        if let Some(listed) = &self.listed {
            let kept = listed.iter().filter(|(value, _)| self.contains(value));
            let numerals = kept.flat_map(|(value, number)| self.spellings(value, number));
            return Ok(
                lark.any_terminal(&numerals.map(|numeral| format!("\"{numeral}\"")).collect::<Vec<_>>())
            );
        }
        let divisor = self.divisor()?;
        let (whole, real) = divisor
            .map_or_else(|| (self.whole.clone(), self.real.clone()), |divisor| self.exact_ranges(divisor));

        let mut options = signed(lark, &whole, |lark, magnitudes| {
            Numerals::new(lark, divisor).plain(magnitudes, Fraction::None)
        })?;
        if !self.integer {
            options.extend(signed(lark, &real, |lark, magnitudes| {
                Numerals::new(lark, divisor).plain(magnitudes, Fraction::Required)
            })?);
            options.extend(signed(lark, &real, |lark, magnitudes| {
                let is_optional =
                    divisor.is_none() && magnitudes.contains(&1.into()) && magnitudes.contains(&10.into());
                if exponents == Exponents::Always || is_optional {
                    Numerals::new(lark, divisor).scientific(magnitudes)
                } else {
                    Ok(None)
                }
            })?);
        }
        if *self == Self::default() {
            // With no demands, the mantissa may have several digits before the point. These lengths keep the value
            // within the range of a double.
            options.push(lark.regex(r"-?(0|[1-9][0-9]{0,199})(\.[0-9]+)?[eE][+-]?[0-9]{1,2}").to_string());
        }
        if options.is_empty() && whole != self.whole {
            // There may be multiples among the numbers that `exact_ranges` left out.
            return Err(TooCostly);
        }
        Ok(lark.any_terminal(&options))
    }

    /// The least common multiple of all divisors. `None` if there are none, or if every integer satisfies them and only
    /// integers are allowed.
    fn divisor(&self) -> Result<Option<Divisor>, TooCostly> {
        let mut divisors = self.divisors.iter().copied().chain(self.integer.then_some(Divisor::ONE));
        let Some(first) = divisors.next() else { return Ok(None) };
        let divisor = divisors.try_fold(first, Divisor::and).ok_or(TooCostly)?;
        Ok((!self.integer || divisor != Divisor::ONE).then_some(divisor))
    }

    /// The ranges `whole` and `real`, without the numbers that a parser would round. A rounded number may no longer be
    /// a multiple of `divisor`.
    fn exact_ranges(&self, divisor: Divisor) -> (RangeInclusive<Decimal>, RangeInclusive<Decimal>) {
        let in_a_double = Decimal::from(10i128.pow(DOUBLE_DIGITS as u32)).shifted(divisor.place.min(0));
        let in_an_integer = if divisor.place < 0 { in_a_double.clone() } else { Decimal::from(1i128 << 53) };
        let within = |range, limit: Decimal| intersection(range, &(-&limit..=limit));
        (within(&self.whole, in_an_integer), within(&self.real, in_a_double))
    }

    /// The numerals of a listed number: as `serde_json` and Python write it, and as an integer if it is one.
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

/// The least whole number and the least double that the minimum `bound` allows. With a `sign` of -1 the bound is
/// negated first, so that the same code serves for a maximum.
fn least_allowed(bound: Bound<'_>, sign: i8) -> (Decimal, Decimal) {
    let (Bound::Inclusive(number) | Bound::Exclusive(number)) = bound;
    let exclusive = matches!(bound, Bound::Exclusive(_));
    let nearest = number.as_f64().unwrap_or_default() * f64::from(sign);
    if let Some(integer) = number.as_i128().map(|integer| integer * i128::from(sign)) {
        let whole = integer + i128::from(exclusive);
        let real = if (nearest as i128) < whole { nearest.next_up() } else { nearest };
        return (whole.into(), Decimal::shortest(real));
    }
    let real = if exclusive { nearest.next_up() } else { nearest };
    // Python compares a long integer with the exact value of a double, and other validators with its shortest decimal.
    // The whole number must pass both.
    (Decimal::shortest(real.ceil()).max(Decimal::exact(real.ceil())), Decimal::shortest(real))
}

fn intersection(a: &RangeInclusive<Decimal>, b: &RangeInclusive<Decimal>) -> RangeInclusive<Decimal> {
    a.start().max(b.start()).clone()..=a.end().min(b.end()).clone()
}

/// Lark for the numbers in `range`, as one option for each sign. `unsigned` writes the numerals of a range of
/// magnitudes.
fn signed(
    lark: &mut Lark,
    range: &RangeInclusive<Decimal>,
    mut unsigned: impl FnMut(&mut Lark, RangeInclusive<Decimal>) -> Result<Option<Terminal>, TooCostly>,
) -> Result<Vec<String>, TooCostly> {
    let (low, high, zero) = (range.start(), range.end(), Decimal::default());
    let mut options = Vec::new();
    if !high.is_negative() {
        options
            .extend(unsigned(lark, low.max(&zero).clone()..=high.clone())?.map(|digits| digits.to_string()));
    }
    if low.is_negative() {
        options.extend(unsigned(lark, (-high).max(zero)..=-low)?.map(|digits| format!("\"-\" {digits}")));
    }
    Ok(options)
}
