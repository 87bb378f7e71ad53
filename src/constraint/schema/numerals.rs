//! Writes Lark for the numerals of the unsigned numbers that lie in a range and are multiples of a divisor.
//!
//! The numerals are written digit by digit, as an automaton without cycles or dead ends. Each [`DigitState`] becomes a
//! piece of Lark for all that may follow it. See [`Decimal`] for what a *place* is.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::TooCostly;
use super::count::Count;
use super::decimal::{Decimal, Divisor};
use super::lark::{Lark, Terminal};

/// The most states for one range. With a divisor, each place can have a state for every remainder.
const MAX_STATES: usize = 40_000;
/// The exponent of the smallest double.
const MIN_EXPONENT: i32 = -324;
/// The largest exponent that a multiple may be written with. Python uses an exponent from here down, and `serde_json`
/// for slightly smaller numbers.
const SMALL_EXPONENT: i32 = -5;

/// Whether a numeral has a decimal point and digits after it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fraction {
    None,
    Optional,
    Required,
}

/// What the digits so far mean for the digits that may follow.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct DigitState {
    /// The place of the next digit.
    place: i32,
    /// Whether the digits so far equal those of the range's lower end, which therefore limits the next digit.
    at_low: bool,
    /// Whether the digits so far equal those of the range's upper end.
    at_high: bool,
    /// The remainder of the digits so far, as [`Divisor::add`] counts it.
    remainder: u64,
}

/// Writes the numerals of one range, from `low` to `high`.
pub(super) struct Numerals<'a> {
    lark: &'a mut Lark,
    divisor: Option<Divisor>,
    low: Decimal,
    high: Decimal,
    fraction: Fraction,
    /// For each state met so far, the Lark for what may follow it, or `None` if it is a dead end.
    rests: HashMap<DigitState, Option<String>>,
}

impl<'a> Numerals<'a> {
    pub(super) fn new(lark: &'a mut Lark, divisor: Option<Divisor>) -> Self {
        let (low, high, rests) = Default::default();
        Self { lark, divisor, low, high, fraction: Fraction::None, rests }
    }

    /// A terminal for the numerals in `range` that have no exponent, or `None` if there are none.
    pub(super) fn plain(
        mut self,
        range: RangeInclusive<Decimal>,
        fraction: Fraction,
    ) -> Result<Option<Terminal>, TooCostly> {
        if range.is_empty() {
            return Ok(None);
        }
        ((self.low, self.high), self.fraction) = (range.into_inner(), fraction);
        let [shortest, longest] = [&self.low, &self.high].map(|end| end.top().unwrap_or(0).max(0));
        let mut options = Vec::new();
        // Without a divisor, only the shortest and the longest numerals need states. Any digits will do in between.
        let has_divisor = self.divisor.is_some();
        for place in
            (shortest..=longest).filter(|&place| has_divisor || place == shortest || place == longest)
        {
            let state =
                DigitState { place, at_low: place == shortest, at_high: place == longest, remainder: 0 };
            options.extend(self.next_digit(state, u8::from(place > 0))?.map(|digits| digits.to_string()));
        }
        if self.divisor.is_none() && longest - shortest > 1 {
            let more = Count { min: shortest as usize + 1, max: Some(longest as usize - 1) };
            let (first, digit) = (self.digits(1..=9), self.digits(0..=9));
            options.push(format!("{first} {digit}{more} {}", self.fraction_of(digit)));
        }
        Ok(self.lark.any_terminal(&options))
    }

    /// A terminal for the numerals in `range` that have an exponent and one digit before the point, such as `1.5e-7`.
    pub(super) fn scientific(self, range: RangeInclusive<Decimal>) -> Result<Option<Terminal>, TooCostly> {
        let Some(last) = range.end().top().filter(|_| !range.is_empty()) else { return Ok(None) };
        let first = range.start().top().unwrap_or(MIN_EXPONENT);
        // Exponents are grouped so that all in a group allow the same mantissas.
        let groups: Vec<_> = match self.divisor {
            Some(divisor) => (first.max(divisor.place)..=last.min(SMALL_EXPONENT)).map(|e| e..=e).collect(),
            None if first == last => vec![first..=last],
            None => vec![first..=first, first + 1..=last - 1, last..=last],
        };
        let mut options = Vec::new();
        for exponents in groups.into_iter().filter(|exponents| !exponents.is_empty()) {
            let shift = -*exponents.start();
            let divisor = self.divisor.map(|divisor| Divisor { place: divisor.place + shift, ..divisor });
            let mut mantissas = Numerals::new(self.lark, divisor);
            (mantissas.low, mantissas.high) = (range.start().shifted(shift), range.end().shifted(shift));
            mantissas.fraction = Fraction::Optional;
            let [at_low, at_high] = [&mantissas.low, &mantissas.high].map(|end| end.top() == Some(0));
            if let Some(mantissa) =
                mantissas.next_digit(DigitState { place: 0, at_low, at_high, remainder: 0 }, 1)?
            {
                options.push(format!("{mantissa} {}", exponent(self.lark, exponents)?));
            }
        }
        Ok(self.lark.any_terminal(&options))
    }

    /// A terminal for a digit of at least `least` at the state's place, and all that follows it. `None` if no digit
    /// fits.
    fn next_digit(&mut self, state: DigitState, least: u8) -> Result<Option<Terminal>, TooCostly> {
        let DigitState { place, at_low, at_high, remainder } = state;
        let (low, high) = (self.low.digit(place), self.high.digit(place));
        let below_divisor = self.divisor.is_some_and(|divisor| place < divisor.place);
        let most = if below_divisor {
            0
        } else if at_high {
            high
        } else {
            9
        };
        let mut rests = Vec::new();
        for digit in least.max(if at_low { low } else { 0 })..=most {
            let next = DigitState {
                place: place - 1,
                at_low: at_low && digit == low && !self.low.ends_above(place - 1),
                at_high: at_high && digit == high,
                remainder: self.divisor.map_or(0, |divisor| divisor.add(remainder, digit, place)),
            };
            rests.push((digit, self.rest(next)?));
        }
        let runs = rests.chunk_by(|a, b| a.1 == b.1).filter_map(|run| {
            let rest = run[0].1.as_ref()?;
            Some(format!("{} {rest}", self.digits(run[0].0..=run[run.len() - 1].0)))
        });
        let options: Vec<_> = runs.collect();
        Ok(self.lark.any_terminal(&options))
    }

    /// Lark for all that may follow in `state`, or `None` if the numeral cannot be completed.
    fn rest(&mut self, state: DigitState) -> Result<Option<String>, TooCostly> {
        let DigitState { place, at_low, at_high, remainder } = state;
        let may_end = !at_low && remainder == 0;
        // In each of these cases, only zeros may follow.
        if at_high && self.high.ends_above(place)
            || self.divisor.is_some_and(|divisor| place < divisor.place)
            || place < 0 && self.fraction == Fraction::None
        {
            return Ok(may_end.then(|| self.any_digits_from(place, 0..=0)));
        }
        if !at_low && !at_high && self.divisor.is_none() {
            return Ok(Some(self.any_digits_from(place, 0..=9)));
        }
        if self.divisor.is_some_and(|divisor| !divisor.can_make_up(remainder, place)) {
            return Ok(None);
        }
        if let Some(rest) = self.rests.get(&state) {
            return Ok(rest.clone());
        }
        if self.rests.len() > MAX_STATES {
            return Err(TooCostly);
        }
        let may_end = may_end && (place < -1 || place == -1 && self.fraction == Fraction::Optional);
        let point = if place == -1 { "\".\" " } else { "" };
        let rest = match self.next_digit(state, 0)? {
            Some(digits) if may_end => Some(format!("({point}{digits})?")),
            Some(digits) => Some(format!("{point}{digits}")),
            None => may_end.then(String::new),
        };
        self.rests.insert(state, rest.clone());
        Ok(rest)
    }

    /// Lark for the rest of a numeral that has any of `digits` at every place from `place` down.
    fn any_digits_from(&mut self, place: i32, digits: RangeInclusive<u8>) -> String {
        let digit = self.digits(digits);
        match place {
            ..-1 => format!("{digit}*"),
            -1 => self.fraction_of(digit),
            0.. => format!("{digit}{} {}", Count::exactly(place as usize + 1), self.fraction_of(digit)),
        }
    }

    fn fraction_of(&self, digit: Terminal) -> String {
        match self.fraction {
            Fraction::None => String::new(),
            Fraction::Optional => format!("(\".\" {digit}+)?"),
            Fraction::Required => format!("\".\" {digit}+"),
        }
    }

    fn digits(&mut self, digits: RangeInclusive<u8>) -> Terminal {
        self.lark.regex(&format!("[{}-{}]", digits.start(), digits.end()))
    }
}

/// A terminal for `e` or `E` and one of `exponents`, which may be padded with a zero to two digits.
fn exponent(lark: &mut Lark, exponents: RangeInclusive<i32>) -> Result<Terminal, TooCostly> {
    let (first, last) = exponents.into_inner();
    let mut options = Vec::new();
    for (sign, low, high) in [("\"+\"?", first.max(0), last), ("\"-\"", (-last).max(1), -first)] {
        for (padding, high) in [("", high), ("\"0\"", high.min(9))] {
            let range = i128::from(low).into()..=i128::from(high).into();
            let digits = Numerals::new(lark, None).plain(range, Fraction::None)?;
            options.extend(digits.map(|digits| format!("{sign} {padding} {digits}")));
        }
    }
    Ok(lark.terminal(format!("/[eE]/ ({})", options.join(" | "))))
}
