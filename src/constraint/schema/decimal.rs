//! Exact decimal numbers, and the arithmetic of `multipleOf` on their digits.

use std::cmp::Ordering;
use std::ops::Neg;

use serde_json::Number;

/// A decimal number of any size.
///
/// A *place* is a power of ten: in 12.5, the digit at place 1 is 1 and that at place -1 is 5.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Decimal {
    negative: bool,
    /// The significant digits, with no zero at either end. The number zero has no digits.
    digits: Vec<u8>,
    /// The place of the first digit.
    top: i32,
}

impl Decimal {
    /// Reads what Rust prints for an integer or a finite float.
    fn parse(text: &str) -> Self {
        let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let n_whole = mantissa.trim_start_matches('-').split('.').next().map_or(0, str::len);
        let all: Vec<u8> = mantissa.bytes().filter(u8::is_ascii_digit).map(|byte| byte - b'0').collect();
        let nonzero = |digit: &u8| *digit != 0;
        let Some((first, last)) = all.iter().position(nonzero).zip(all.iter().rposition(nonzero)) else {
            return Self::default();
        };
        let top = exponent.parse::<i32>().expect("Rust printed it") + n_whole as i32 - 1 - first as i32;
        Self { negative: text.starts_with('-'), digits: all[first..=last].to_vec(), top }
    }

    /// The shortest decimal that is read as `value`. An infinity becomes a number beyond all floats.
    pub(super) fn shortest(value: f64) -> Self {
        Self::parse(&format!("{value:e}").replace("inf", "1e309"))
    }

    /// The exact value of a float that has no fraction.
    pub(super) fn exact(value: f64) -> Self {
        Self::parse(&format!("{value:.0}").replace("inf", "1e309"))
    }

    pub(super) fn is_zero(&self) -> bool {
        self.digits.is_empty()
    }

    pub(super) fn is_negative(&self) -> bool {
        self.negative
    }

    /// The place of the first digit that is not zero.
    pub(super) fn top(&self) -> Option<i32> {
        (!self.is_zero()).then_some(self.top)
    }

    /// The place of the last digit that is not zero.
    pub(super) fn bottom(&self) -> Option<i32> {
        self.top().map(|top| top + 1 - self.digits.len() as i32)
    }

    pub(super) fn digit(&self, place: i32) -> u8 {
        usize::try_from(self.top - place).ok().and_then(|i| self.digits.get(i)).copied().unwrap_or(0)
    }

    /// Whether every digit from `place` down is zero.
    pub(super) fn ends_above(&self, place: i32) -> bool {
        self.bottom().is_none_or(|bottom| bottom > place)
    }

    /// This times ten to the power of `places`.
    pub(super) fn shifted(&self, places: i32) -> Self {
        Self { top: self.top().map_or(0, |top| top + places), ..self.clone() }
    }
}

impl From<i128> for Decimal {
    fn from(value: i128) -> Self {
        Self::parse(&value.to_string())
    }
}

impl From<&Number> for Decimal {
    fn from(value: &Number) -> Self {
        value.as_i128().map_or_else(|| Self::shortest(value.as_f64().unwrap_or_default()), Self::from)
    }
}

impl Neg for &Decimal {
    type Output = Decimal;

    fn neg(self) -> Decimal {
        Decimal { negative: !self.negative && !self.is_zero(), ..self.clone() }
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_size = (self.top(), &self.digits).cmp(&(other.top(), &other.digits));
        other.negative.cmp(&self.negative).then(if self.negative { by_size.reverse() } else { by_size })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The value of a `multipleOf`: `factor` times ten to the power of `place`, where ten does not divide `factor`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Divisor {
    pub factor: u64,
    pub place: i32,
}

impl Divisor {
    pub(super) const ONE: Self = Self { factor: 1, place: 0 };

    /// The divisor of this size, or `None` for zero.
    pub(super) fn new(size: &Decimal) -> Option<Self> {
        let factor = size.digits.iter().fold(0, |factor, &digit| factor * 10 + u64::from(digit));
        Some(Self { factor, place: size.bottom()? })
    }

    /// The least common multiple, or `None` if its factor might not fit in 64 bits.
    pub(super) fn and(self, other: Self) -> Option<Self> {
        let place = self.place.min(other.place);
        let scaled = |divisor: Self| {
            i128::from(divisor.factor).checked_mul(10i128.checked_pow(divisor.place.abs_diff(place))?)
        };
        let (a, b) = (scaled(self)?, scaled(other)?);
        let (mut gcd, mut rest) = (a, b);
        while rest != 0 {
            (gcd, rest) = (rest, gcd % rest);
        }
        let multiple = Decimal::from((a / gcd).checked_mul(b)?).shifted(place);
        Self::new(Some(&multiple).filter(|multiple| multiple.digits.len() < 20)?)
    }

    /// Updates a number's `remainder` for one more `digit` at `place`. Remainders count in units of the divisor's own
    /// place, and a digit below that place must be zero.
    pub(super) fn add(self, remainder: u64, digit: u8, place: i32) -> u64 {
        let factor = u128::from(self.factor);
        let worth = (self.place..place).fold(u128::from(digit), |worth, _| worth * 10 % factor);
        ((u128::from(remainder) + worth) % factor) as u64
    }

    /// Whether the digits from `place` down can still be chosen so that a number with `remainder` becomes a multiple.
    pub(super) fn can_make_up(self, remainder: u64, place: i32) -> bool {
        let reach = 10u64.checked_pow(place.abs_diff(self.place) + 1);
        remainder == 0 || reach.is_none_or(|reach| self.factor - remainder < reach)
    }

    pub(super) fn divides(self, value: &Decimal) -> bool {
        let places = self.place..=value.top;
        value.ends_above(self.place - 1)
            && places.fold(0, |remainder, place| self.add(remainder, value.digit(place), place)) == 0
    }
}
