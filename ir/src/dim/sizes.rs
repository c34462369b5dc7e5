//! The symbol table, and the operations that polynomials cannot express.

use rustc_hash::{FxHashMap, FxHashSet};

use super::bounds::Bounds;
use super::constraints::DimConstraints;
use super::{Dim, Symbol, Term};
use crate::id::{ScopeId, ValueId};

/// The definition of a symbol. Equal definitions share one symbol.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Definition {
    /// The length of an axis of a value, where no expression for it is known.
    Axis(ValueId, usize),
    /// A division that must be exact for the model to run, as for a -1 in a Reshape target.
    Quotient(Dim, Dim),
    /// A division that rounds down, by a non-negative divisor.
    FloorDiv(Dim, Dim),
    /// The minimum of two dimensions.
    Min(Dim, Dim),
    /// The maximum of two dimensions.
    Max(Dim, Dim),
    /// The result of broadcasting these dimensions: the one that is not 1, or else 1.
    Broadcast(Vec<Dim>),
    /// The low 32 bits of an integer, as a signed value.
    WrappedI32(Dim),
}

/// The symbols of a graph, and the constraints on them in each scope.
///
/// Operations expect dimensions that [`Sizes::resolve`] has already simplified.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    symbols: Vec<(Definition, Bounds)>,
    interned: FxHashMap<Definition, Symbol>,
    pub(super) constraints: FxHashMap<ScopeId, DimConstraints>,
    /// The number of equalities recorded so far; inference repeats while it grows.
    pub(crate) constraint_count: usize,
    pub(super) recursion_depth: usize,
    /// Sums such as `n - 2` that are the length of an axis in every run, and so not negative.
    pub(super) lengths: FxHashSet<Dim>,
}

impl Sizes {
    /// The definition of `symbol`.
    pub fn definition(&self, symbol: Symbol) -> &Definition {
        &self.symbols[symbol.0 as usize].0
    }

    pub(super) fn symbol_bounds(&self, symbol: Symbol) -> Bounds {
        self.symbols[symbol.0 as usize].1
    }

    pub(super) fn get_symbol_definition(&self, dim: &Dim) -> Option<&Definition> {
        match dim {
            Dim::Symbol(symbol) => Some(self.definition(*symbol)),
            _ => None,
        }
    }

    fn define(&mut self, definition: Definition) -> Dim {
        use Definition::*;
        if let Quotient(a, b) | FloorDiv(a, b) | Min(a, b) | Max(a, b) = &definition
            && (a.is_unknown() || b.is_unknown())
        {
            return Dim::Unknown;
        }
        if let Some(&symbol) = self.interned.get(&definition) {
            return Dim::Symbol(symbol);
        }
        let symbol = Symbol(self.symbols.len() as u32);
        let bounds = self.compute_definition_bounds(&definition);
        self.symbols.push((definition.clone(), bounds));
        self.interned.insert(definition, symbol);
        Dim::Symbol(symbol)
    }

    pub(crate) fn axis(&mut self, value: ValueId, axis: usize) -> Dim {
        self.define(Definition::Axis(value, axis))
    }

    /// `a / b`, where the model fails unless `b` divides `a`.
    pub(crate) fn quotient(&mut self, a: &Dim, b: &Dim) -> Dim {
        match a.divided_exactly(b) {
            Some(quotient) => quotient,
            None if *b == 0 || a.fixed().and(b.fixed()).is_some() => Dim::Unknown,
            None => {
                let (a, b) = cancel_common_factor(a, b);
                self.define(Definition::Quotient(a, b))
            }
        }
    }

    /// `a / b` rounded down, for a positive `b`.
    pub(crate) fn floor_div(&mut self, a: &Dim, b: &Dim) -> Dim {
        if *b == 0 || !self.at_least(b, &Dim::ZERO) {
            return Dim::Unknown;
        }
        if let Some(quotient) = a.divided_exactly(b) {
            return quotient;
        }
        let (a, b) = cancel_common_factor(a, b);
        let (Some(divisor), Some(terms)) = (b.fixed(), a.terms()) else {
            return self.define(Definition::FloorDiv(a, b));
        };
        // (k·d + r) / d = k + r / d, which gives strided window outputs a canonical form.
        let quotient_part =
            Dim::from_terms(terms.into_iter().filter_map(|Term { symbols, coefficient }| {
                (symbols.is_empty() || coefficient % divisor == 0)
                    .then(|| Term { symbols, coefficient: coefficient.div_euclid(divisor) })
            }));
        let remainder = &a - &quotient_part * divisor;
        match remainder.fixed() {
            Some(_) => quotient_part,
            None => quotient_part + self.define(Definition::FloorDiv(remainder, b)),
        }
    }

    /// `a / b` rounded up, for a positive `b`.
    pub(crate) fn ceil_div(&mut self, a: &Dim, b: &Dim) -> Dim {
        self.floor_div(&(a + b - 1), b)
    }

    /// The value that an int32 holds for the mathematical result `dim`.
    pub(crate) fn wrap_to_i32(&mut self, dim: &Dim) -> Dim {
        let (low, high) = (Dim::Fixed(i32::MIN.into()), Dim::Fixed(i32::MAX.into()));
        if self.at_least(dim, &low) && self.at_least(&high, dim) {
            return dim.clone();
        }
        // Sums and products commute with wrapping, so one symbol stands for a whole expression.
        match self.unwrap_i32(dim) {
            Dim::Fixed(value) => Dim::Fixed((value as i32).into()),
            Dim::Unknown => Dim::Unknown,
            unwrapped => self.define(Definition::WrappedI32(unwrapped)),
        }
    }

    /// The value that `dim` has if no int32 in it wraps around.
    pub(crate) fn unwrap_i32(&self, dim: &Dim) -> Dim {
        dim.substitute(|symbol| match self.definition(symbol) {
            Definition::WrappedI32(unwrapped) => Some(unwrapped.clone()),
            _ => None,
        })
    }

    pub(crate) fn min(&mut self, a: &Dim, b: &Dim) -> Dim {
        match self.sort_pair(a, b) {
            Some((low, _)) => low.clone(),
            None => self.define(Definition::Min(a.min(b).clone(), a.max(b).clone())),
        }
    }

    pub(crate) fn max(&mut self, a: &Dim, b: &Dim) -> Dim {
        match self.sort_pair(a, b) {
            Some((_, high)) => high.clone(),
            None => self.define(Definition::Max(a.min(b).clone(), a.max(b).clone())),
        }
    }

    fn sort_pair<'a>(&self, a: &'a Dim, b: &'a Dim) -> Option<(&'a Dim, &'a Dim)> {
        [(a, b), (b, a)].into_iter().find(|(low, high)| self.at_least(high, low))
    }

    /// The dimension that `a` and `b` broadcast to, in a node of `scope`.
    pub(crate) fn broadcast(&mut self, scope: ScopeId, a: &Dim, b: &Dim) -> Dim {
        const MAX_OPERANDS: usize = 8;
        let is_multiple = |dim: &Dim| {
            let common = dim.terms().and_then(|terms| terms.into_iter().reduce(find_common_factor));
            common.is_some_and(|common| common.coefficient > 1)
        };
        let is_never_one =
            |dim: &Dim| *dim == 0 || self.at_least(dim, &Dim::Fixed(2)) || is_multiple(dim);
        let is_rescaled =
            self.is_rescaled_again(scope, a, b) || self.is_rescaled_again(scope, b, a);
        if is_never_one(a) && is_never_one(b) || is_rescaled {
            return self.equate(scope, a, b);
        }
        for (small, large) in [(a, b), (b, a)] {
            if self.broadcasts_to(scope, small, large) {
                return large.clone();
            }
            if is_never_one(large) {
                self.record_broadcast(scope, small, large);
                return large.clone();
            }
            // The length of a slice `[:n]` exceeds n in no case, so it is either n or broadcast to
            // n.
            if let Some(Definition::Min(x, y)) = self.get_symbol_definition(small)
                && let Some(limit) =
                    [(x, y), (y, x)].iter().find(|pair| pair.0 == large).map(|pair| pair.1)
            {
                if is_never_one(limit) {
                    return self.equate(scope, small, large);
                }
                if self.at_least(limit, &Dim::ONE) {
                    self.record_broadcast(scope, small, large);
                    return large.clone();
                }
            }
        }
        let mut operands =
            [self.get_broadcast_operands(a), self.get_broadcast_operands(b)].concat();
        operands.sort();
        operands.dedup();
        if operands.len() > MAX_OPERANDS {
            operands = vec![a.min(b).clone(), a.max(b).clone()];
        }
        if operands.contains(&Dim::Unknown) {
            return Dim::Unknown;
        }
        let size = self.define(Definition::Broadcast(operands));
        self.resolve(scope, &size)
    }

    /// Whether `rescaled` is `r·length` for an integer r, where `length` is the broadcast of some s
    /// and `r·s`. Such dimensions broadcast only if they are equal, since a `length` of 1 implies r
    /// = 1.
    ///
    /// A Reshape to `[batch, -1, width]` produces this in each layer, because broadcasting with a
    /// mask may enlarge the batch.
    fn is_rescaled_again(&self, scope: ScopeId, length: &Dim, rescaled: &Dim) -> bool {
        let fraction = |dim: &Dim| match self.get_symbol_definition(dim)? {
            Definition::Quotient(dividend, divisor) => Some((dividend, divisor)),
            _ => None,
        };
        let Some((dividend, batch)) = fraction(rescaled) else { return false };
        let Some(broadcast_batch) = dividend.divided_exactly(length) else { return false };
        self.broadcasts_to(scope, batch, &broadcast_batch)
            && (self.get_broadcast_operands(length).iter().filter_map(fraction))
                .filter(|(_, divisor)| *divisor == batch)
                .filter_map(|(earlier, _)| earlier.divided_exactly(&broadcast_batch))
                .any(|source| self.broadcasts_to(scope, &source, length))
    }

    /// The dimensions that were broadcast to give `dim`, or else `dim` itself.
    pub(super) fn get_broadcast_operands<'a>(&'a self, dim: &'a Dim) -> &'a [Dim] {
        match self.get_symbol_definition(dim) {
            Some(Definition::Broadcast(operands)) => operands,
            _ => std::slice::from_ref(dim),
        }
    }
}

/// The greatest common divisor of all terms of `a` and `b`.
pub(super) fn find_common_term(a: &Dim, b: &Dim) -> Option<Term> {
    a.terms()?.into_iter().chain(b.terms()?).reduce(find_common_factor)
}

fn cancel_common_factor(a: &Dim, b: &Dim) -> (Dim, Dim) {
    let reduced = || {
        let common = Dim::from_terms([find_common_term(a, b)?]);
        Some((a.divided_exactly(&common)?, b.divided_exactly(&common)?))
    };
    reduced().unwrap_or_else(|| (a.clone(), b.clone()))
}

fn find_common_factor(mut a: Term, mut b: Term) -> Term {
    a.symbols.retain(|symbol| {
        b.symbols
            .iter()
            .position(|other| other == symbol)
            .map(|index| b.symbols.remove(index))
            .is_some()
    });
    let (mut x, mut y) = (a.coefficient.unsigned_abs(), b.coefficient.unsigned_abs());
    while y != 0 {
        (x, y) = (y, x % y);
    }
    Term { symbols: a.symbols, coefficient: x.try_into().unwrap_or(1) }
}
