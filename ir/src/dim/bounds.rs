//! Interval analysis, to prove inequalities between dimensions.

use super::{Definition, Dim, Sizes};

/// A closed interval. The bounds are floats so that they can be infinite; they are exact for any
/// dimension of a tensor that fits in memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    low: f64,
    high: f64,
}

impl Bounds {
    const UNBOUNDED: Self = Self { low: f64::NEG_INFINITY, high: f64::INFINITY };
    const NON_NEGATIVE: Self = Self { low: 0.0, high: f64::INFINITY };

    fn from_constant(value: i64) -> Self {
        Self { low: value as f64, high: value as f64 }
    }

    fn multiply(self, other: Self) -> Self {
        let corners = itertools::iproduct!([self.low, self.high], [other.low, other.high])
            .map(|(a, b)| if a == 0.0 || b == 0.0 { 0.0 } else { a * b });
        corners.fold(Self { low: f64::INFINITY, high: f64::NEG_INFINITY }, |bounds, corner| Self {
            low: bounds.low.min(corner),
            high: bounds.high.max(corner),
        })
    }
}

impl Sizes {
    /// True if `a >= b` is proven. False means unknown.
    pub fn at_least(&self, a: &Dim, b: &Dim) -> bool {
        match (a, b) {
            (Dim::Fixed(a), Dim::Fixed(b)) => a >= b,
            _ => self.is_non_negative(&(a - b), 3),
        }
    }

    /// Whether `a` equals `b`, or `None` if neither result is proven.
    pub fn equal(&self, a: &Dim, b: &Dim) -> Option<bool> {
        if a == b && !a.is_unknown() {
            return Some(true);
        }
        (self.at_least(a, &(b + 1)) || self.at_least(b, &(a + 1))).then_some(false)
    }

    /// Records that `length` is the length of an axis in every run, and so is not negative.
    pub(crate) fn record_length(&mut self, length: &Dim) {
        if matches!(length, Dim::Sum(_)) && self.compute_bounds(length).low < 0.0 {
            self.lengths.insert(length.clone());
        }
    }

    fn is_non_negative(&self, dim: &Dim, depth: usize) -> bool {
        if self.compute_bounds(dim).low >= 0.0 || self.lengths.contains(dim) {
            return true;
        }
        // Intervals lose the relation min(n, c) <= n, so split on the operands of one Min or Max.
        let cases = dim.symbols().find_map(|symbol| match self.definition(symbol) {
            Definition::Min(a, b) => Some((symbol, [a, b], -1)),
            Definition::Max(a, b) => Some((symbol, [a, b], 1)),
            _ => None,
        });
        let Some((symbol, cases, sufficient_sign)) = cases.filter(|_| depth > 0) else {
            return false;
        };
        let substitute =
            |case: &Dim| dim.substitute(|other| (other == symbol).then(|| case.clone()));
        let slope = (substitute(&Dim::ONE) - substitute(&Dim::ZERO)).fixed();
        let is_linear = dim.symbols().filter(|&other| other == symbol).count() == 1;
        let holds = |case: &&Dim| self.is_non_negative(&substitute(case), depth - 1);
        if is_linear && slope.is_some_and(|slope| slope.signum() == sufficient_sign) {
            cases.iter().any(holds)
        } else {
            cases.iter().all(holds)
        }
    }

    fn compute_bounds(&self, dim: &Dim) -> Bounds {
        match dim {
            Dim::Fixed(size) => Bounds::from_constant(*size),
            Dim::Symbol(symbol) => self.symbol_bounds(*symbol),
            Dim::Sum(terms) => terms.iter().fold(Bounds::from_constant(0), |sum, term| {
                let factors = term.symbols.iter().map(|&symbol| self.symbol_bounds(symbol));
                let term = factors.fold(Bounds::from_constant(term.coefficient), Bounds::multiply);
                Bounds { low: sum.low + term.low, high: sum.high + term.high }
            }),
            Dim::Unknown => Bounds::UNBOUNDED,
        }
    }

    pub(super) fn compute_definition_bounds(&self, definition: &Definition) -> Bounds {
        let combined = |a, b, select: fn(f64, f64) -> f64| {
            let (a, b) = (self.compute_bounds(a), self.compute_bounds(b));
            Bounds { low: select(a.low, b.low), high: select(a.high, b.high) }
        };
        match definition {
            Definition::Axis(..) | Definition::Quotient(..) | Definition::Broadcast(_) => {
                Bounds::NON_NEGATIVE
            }
            Definition::FloorDiv(a, _) if self.at_least(a, &Dim::ZERO) => Bounds::NON_NEGATIVE,
            Definition::FloorDiv(..) => Bounds::UNBOUNDED,
            Definition::WrappedI32(_) => Bounds { low: i32::MIN.into(), high: i32::MAX.into() },
            Definition::Min(a, b) => combined(a, b, f64::min),
            Definition::Max(a, b) => combined(a, b, f64::max),
        }
    }
}
