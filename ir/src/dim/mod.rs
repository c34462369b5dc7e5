//! Symbolic integers: polynomials over symbols, in one canonical form.

mod bounds;
mod constraints;
mod sizes;

use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use smallvec::SmallVec;

pub use sizes::{Definition, Sizes};

/// An integer that is fixed for one run of the model. [`Sizes`] holds its definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(u32);

/// A monomial: a coefficient times a product of symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// The factors, in ascending order.
    pub symbols: SmallVec<Symbol, 4>,
    /// The constant factor.
    pub coefficient: i64,
}

/// A dimension, or one element of a small integer tensor.
///
/// `==` proves equality, except between two `Unknown`s. Shapes stored in a graph contain no
/// `Unknown`: each unknown dimension gets its own symbol.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Dim {
    /// A constant.
    Fixed(i64),
    /// A single symbol with coefficient 1.
    Symbol(Symbol),
    /// Any other polynomial, as a sorted list of terms.
    Sum(Arc<[Term]>),
    /// An unknown value, also after an overflow or when a polynomial exceeds the size limits.
    Unknown,
}

const MAX_TERMS: usize = 16;
const MAX_DEGREE: usize = 8;

type Terms = SmallVec<Term, 4>;

impl Dim {
    /// The constant 0.
    pub const ZERO: Self = Self::Fixed(0);
    /// The constant 1.
    pub const ONE: Self = Self::Fixed(1);

    /// The value, if it is a constant.
    pub fn fixed(&self) -> Option<i64> {
        match self {
            Self::Fixed(size) => Some(*size),
            _ => None,
        }
    }

    /// Whether this is [`Dim::Unknown`].
    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown)
    }

    /// The product of `dims`, which is 1 if there are none.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Dim {
        dims.into_iter().fold(Self::ONE, |product, dim| &product * dim)
    }

    /// The terms of the polynomial, or `None` for [`Dim::Unknown`].
    pub fn terms(&self) -> Option<Terms> {
        Some(match self {
            Self::Fixed(0) => SmallVec::new(),
            Self::Fixed(size) => {
                SmallVec::from([Term { symbols: SmallVec::new(), coefficient: *size }])
            }
            Self::Symbol(symbol) => {
                SmallVec::from([Term { symbols: SmallVec::from([*symbol]), coefficient: 1 }])
            }
            Self::Sum(terms) => terms.iter().cloned().collect(),
            Self::Unknown => return None,
        })
    }

    /// Each occurrence of a symbol in the polynomial.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol> + '_ {
        let (single, terms) = match self {
            Self::Symbol(symbol) => (Some(*symbol), &[][..]),
            Self::Sum(terms) => (None, &terms[..]),
            _ => (None, &[][..]),
        };
        single.into_iter().chain(terms.iter().flat_map(|term| term.symbols.iter().copied()))
    }

    /// The sum of `terms`, in canonical form.
    pub fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut terms: Terms = terms.into_iter().collect();
        // A graded monomial order, which polynomial division requires.
        terms.sort_by(|a, b| (b.symbols.len(), &a.symbols).cmp(&(a.symbols.len(), &b.symbols)));
        let mut merged = Terms::new();
        for term in terms {
            match merged.last_mut().filter(|last| last.symbols == term.symbols) {
                Some(last) => match last.coefficient.checked_add(term.coefficient) {
                    Some(sum) => last.coefficient = sum,
                    None => return Self::Unknown,
                },
                None => merged.push(term),
            }
        }
        merged.retain(|term| term.coefficient != 0);
        match &merged[..] {
            [] => Self::ZERO,
            [term] if term.symbols.is_empty() => Self::Fixed(term.coefficient),
            [term] if term.symbols.len() == 1 && term.coefficient == 1 => {
                Self::Symbol(term.symbols[0])
            }
            [first, ..] if first.symbols.len() > MAX_DEGREE || merged.len() > MAX_TERMS => {
                Self::Unknown
            }
            _ => Self::Sum(merged.into_iter().collect()),
        }
    }

    /// The quotient, if `divisor` divides the polynomial for all values of the symbols.
    pub fn divided_exactly(&self, divisor: &Dim) -> Option<Dim> {
        if let (Self::Fixed(a), Self::Fixed(b)) = (self, divisor) {
            return (a.checked_rem(*b)? == 0).then(|| Self::Fixed(a / b));
        }
        let leading = divisor.terms()?.into_iter().next()?;
        let (mut quotient, mut remainder) = (Self::ZERO, self.clone());
        for _ in 0..=MAX_TERMS {
            let Some(term) = remainder.terms()?.into_iter().next() else { return Some(quotient) };
            let part = Self::from_terms([term.divided_exactly(&leading)?]);
            remainder = remainder - &part * divisor;
            quotient = quotient + part;
        }
        None
    }

    /// Replaces each symbol for which `value` returns a dimension.
    pub(crate) fn substitute(&self, mut value: impl FnMut(Symbol) -> Option<Dim>) -> Dim {
        let mut factor = |symbol| value(symbol).unwrap_or(Self::Symbol(symbol));
        match self {
            Self::Symbol(symbol) => factor(*symbol),
            Self::Sum(terms) => terms.iter().fold(Self::ZERO, |sum, term| {
                let start = Self::Fixed(term.coefficient);
                sum + term.symbols.iter().fold(start, |product, &symbol| product * factor(symbol))
            }),
            _ => self.clone(),
        }
    }

    fn checked_add(&self, other: &Dim) -> Option<Dim> {
        match (self, other) {
            (Self::Fixed(a), Self::Fixed(b)) => a.checked_add(*b).map(Self::Fixed),
            (Self::Fixed(0), dim) | (dim, Self::Fixed(0)) => Some(dim.clone()),
            _ => Some(Self::from_terms(self.terms()?.into_iter().chain(other.terms()?))),
        }
    }

    fn checked_sub(&self, other: &Dim) -> Option<Dim> {
        self.checked_add(&other.checked_mul(&Self::Fixed(-1))?)
    }

    fn checked_mul(&self, other: &Dim) -> Option<Dim> {
        match (self, other) {
            (Self::Fixed(a), Self::Fixed(b)) => return a.checked_mul(*b).map(Self::Fixed),
            (Self::Fixed(1), dim) | (dim, Self::Fixed(1)) => return Some(dim.clone()),
            _ => {}
        }
        let (left, right) = (self.terms()?, other.terms()?);
        let mut terms = Terms::new();
        for (a, b) in itertools::iproduct!(&left, &right) {
            let symbols = itertools::merge(&a.symbols, &b.symbols).copied().collect();
            terms.push(Term { symbols, coefficient: a.coefficient.checked_mul(b.coefficient)? });
        }
        Some(Self::from_terms(terms))
    }
}

impl Term {
    fn divided_exactly(&self, divisor: &Term) -> Option<Term> {
        let mut symbols = self.symbols.clone();
        for symbol in &divisor.symbols {
            symbols.remove(symbols.iter().position(|factor| factor == symbol)?);
        }
        let is_exact = self.coefficient.checked_rem(divisor.coefficient)? == 0;
        is_exact.then(|| Term { symbols, coefficient: self.coefficient / divisor.coefficient })
    }
}

impl From<i64> for Dim {
    fn from(size: i64) -> Self {
        Self::Fixed(size)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, size: &i64) -> bool {
        self.fixed() == Some(*size)
    }
}

macro_rules! arithmetic {
    ($($Trait:ident $method:ident $checked:ident),*) => {$(
        impl<T: Into<Dim>> $Trait<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$checked(&other.into()).unwrap_or(Dim::Unknown)
            }
        }
        impl<T: Into<Dim>> $Trait<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                (&self).$method(other)
            }
        }
    )*};
}
arithmetic!(Add add checked_add, Sub sub checked_sub, Mul mul checked_mul);

impl Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn symbols() -> [Dim; 3] {
        [0, 1, 2].map(|index| Dim::Symbol(Symbol(index)))
    }

    #[test]
    fn equal_polynomials_have_one_canonical_form() {
        let [a, b, _] = symbols();
        assert_eq!((&a + &b) * (&a - &b), &a * &a - &b * &b);
        assert_eq!(&a + &b - &b, a);
    }

    #[test]
    fn inexact_division_returns_none() {
        let [batch, past, new] = symbols();
        let total = &past + &new;
        assert_eq!((&batch * &total * 768).divided_exactly(&(&total * 64)), Some(&batch * 12));
        assert_eq!((&batch * 3).divided_exactly(&2.into()), None);
        assert_eq!(total.divided_exactly(&past), None);
        assert_eq!(total.divided_exactly(&Dim::ZERO), None);
    }

    #[test]
    fn overflow_returns_unknown() {
        assert!((Dim::Fixed(i64::MAX) + 1).is_unknown());
        assert!((&symbols()[0] * i64::MAX * 2).is_unknown());
    }
}
