//! The numerals of the unsigned numbers in a range that are multiples of a step.
//!
//! They are written digit by digit, as an automaton without cycles or dead ends. Its state is the place
//! of the next digit, whether the digits so far are those of each end of the range, and a remainder.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::TooCostly;
use super::count::Count;
use super::decimal::{Decimal, Step};
use super::lark::{Lark, Terminal};

/// The most states for one range. A step has up to one for each remainder at each place.
const MAX_STATES: usize = 40_000;
/// The exponent of the smallest double.
const MIN_EXPONENT: i32 = -324;
/// Python writes an exponent from here down, and `serde_json` a little later.
const SMALL_EXPONENT: i32 = -5;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fraction {
    None,
    Optional,
    Required,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct State {
    place: i32,
    at_low: bool,
    at_high: bool,
    remainder: u64,
}

pub(super) struct Numerals<'a> {
    lark: &'a mut Lark,
    step: Option<Step>,
    low: Decimal,
    high: Decimal,
    fraction: Fraction,
    /// What may follow each state, as Lark, if anything may.
    rests: HashMap<State, Option<String>>,
}

impl<'a> Numerals<'a> {
    pub(super) fn new(lark: &'a mut Lark, step: Option<Step>) -> Self {
        let (low, high, rests) = Default::default();
        Self { lark, step, low, high, fraction: Fraction::None, rests }
    }

    /// Numerals without an exponent.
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
        for place in (shortest..=longest)
            .filter(|&place| self.step.is_some() || place == shortest || place == longest)
            .collect::<Vec<_>>()
        {
            let state = State { place, at_low: place == shortest, at_high: place == longest, remainder: 0 };
            options.extend(self.next_digit(state, u8::from(place > 0))?.map(|digits| digits.to_string()));
        }
        if self.step.is_none() && longest - shortest > 1 {
            let more = Count { min: shortest as usize + 1, max: Some(longest as usize - 1) };
            let (first, digit) = (self.digits(1..=9), self.digits(0..=9));
            options.push(format!("{first} {digit}{more} {}", self.fraction_of(digit)));
        }
        Ok(self.lark.any_terminal(&options))
    }

    /// Numerals such as `1.5e-7`, with one digit before the point.
    pub(super) fn scientific(self, range: RangeInclusive<Decimal>) -> Result<Option<Terminal>, TooCostly> {
        let Some(last) = range.end().top().filter(|_| !range.is_empty()) else { return Ok(None) };
        let first = range.start().top().unwrap_or(MIN_EXPONENT);
        // Each group of exponents has the same mantissas.
        let groups: Vec<_> = match self.step {
            Some(step) => (first.max(step.place)..=last.min(SMALL_EXPONENT)).map(|e| e..=e).collect(),
            None if first == last => vec![first..=last],
            None => vec![first..=first, first + 1..=last - 1, last..=last],
        };
        let mut options = Vec::new();
        for exponents in groups.into_iter().filter(|exponents| !exponents.is_empty()) {
            let shift = -*exponents.start();
            let mut mantissas =
                Numerals::new(self.lark, self.step.map(|step| Step { place: step.place + shift, ..step }));
            (mantissas.low, mantissas.high) = (range.start().shifted(shift), range.end().shifted(shift));
            mantissas.fraction = Fraction::Optional;
            let [at_low, at_high] = [&mantissas.low, &mantissas.high].map(|end| end.top() == Some(0));
            if let Some(mantissa) =
                mantissas.next_digit(State { place: 0, at_low, at_high, remainder: 0 }, 1)?
            {
                options.push(format!("{mantissa} {}", exponent(self.lark, exponents)?));
            }
        }
        Ok(self.lark.any_terminal(&options))
    }

    /// A digit of at least `least` at the state's place, and all that follows it.
    fn next_digit(&mut self, state: State, least: u8) -> Result<Option<Terminal>, TooCostly> {
        let State { place, at_low, at_high, remainder } = state;
        let (low, high) = (self.low.digit(place), self.high.digit(place));
        let below_step = self.step.is_some_and(|step| place < step.place);
        let most = if below_step {
            0
        } else if at_high {
            high
        } else {
            9
        };
        let mut rests = Vec::new();
        for digit in least.max(if at_low { low } else { 0 })..=most {
            let next = State {
                place: place - 1,
                at_low: at_low && digit == low && !self.low.ends_above(place - 1),
                at_high: at_high && digit == high,
                remainder: self.step.map_or(0, |step| step.add(remainder, digit, place)),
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

    /// All that may follow the digits before the state's place.
    fn rest(&mut self, state: State) -> Result<Option<String>, TooCostly> {
        let State { place, at_low, at_high, remainder } = state;
        let may_end = !at_low && remainder == 0;
        if at_high && self.high.ends_above(place)
            || self.step.is_some_and(|step| place < step.place)
            || place < 0 && self.fraction == Fraction::None
        {
            return Ok(may_end.then(|| self.run(place, 0..=0)));
        }
        if !at_low && !at_high && self.step.is_none() {
            return Ok(Some(self.run(place, 0..=9)));
        }
        if self.step.is_some_and(|step| !step.can_make_up(remainder, place)) {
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

    /// Any of `digits` at every place from `place` down.
    fn run(&mut self, place: i32, digits: RangeInclusive<u8>) -> String {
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

/// An `e` and one of `exponents`, which may be padded to two digits.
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
