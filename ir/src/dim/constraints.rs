//! Constraints on dimensions, derived from nodes that fail unless they hold.
//!
//! A constraint holds in the scope of its node and in nested scopes only: the other branch of an If
//! may accept dimensions that this one rejects.

use std::iter::successors;

use rustc_hash::{FxHashMap, FxHashSet};

use super::sizes::find_common_term;
use super::{Definition, Dim, Sizes, Symbol, Term};
use crate::id::ScopeId;

#[derive(Clone, Debug, Default)]
pub(super) struct DimConstraints {
    parent: Option<ScopeId>,
    substitutions: FxHashMap<Symbol, Dim>,
    /// For a dimension, those that equal either it or 1.
    broadcast_sources: FxHashMap<Dim, Vec<Dim>>,
    /// For a divisor, the dividends that it is known to divide, with their quotients.
    quotients: FxHashMap<Dim, Vec<(Dim, Dim)>>,
    /// Pairs of equal element counts that could not be solved for a symbol.
    equal_counts: Vec<(Dim, Dim)>,
    /// Dimensions for which some node fails on 0.
    nonzero: FxHashSet<Dim>,
}

/// The maximum length of a chain of substitutions. A truncated result is correct but not minimal.
const MAX_CHAIN: usize = 32;

impl Sizes {
    pub(crate) fn enter_scope(&mut self, scope: ScopeId, parent: ScopeId) {
        self.constraints.entry(scope).or_default().parent = Some(parent);
    }

    /// Discards the constraints of a loop body that was inferred from speculative input types.
    pub(crate) fn clear_scope(&mut self, scope: ScopeId) {
        self.constraints.remove(&scope);
    }

    fn constraints_in(&self, scope: ScopeId) -> impl Iterator<Item = &DimConstraints> {
        successors(self.constraints.get(&scope), |constraints| {
            self.constraints.get(&constraints.parent?)
        })
    }

    fn find_substitution(&self, scope: ScopeId, symbol: Symbol) -> Option<&Dim> {
        self.constraints_in(scope).find_map(|constraints| constraints.substitutions.get(&symbol))
    }

    /// Simplifies `dim` with the constraints that hold in `scope`.
    pub fn resolve(&self, scope: ScopeId, dim: &Dim) -> Dim {
        let mut dim = dim.clone();
        for _ in (0..MAX_CHAIN).take_while(|_| !self.constraints.is_empty()) {
            if dim.symbols().all(|symbol| self.find_substitution(scope, symbol).is_none()) {
                break;
            }
            match dim.substitute(|symbol| self.find_substitution(scope, symbol).cloned()) {
                Dim::Unknown => break,
                simpler => dim = simpler,
            }
        }
        dim
    }

    /// Records that `a == b` wherever `scope` runs, and returns their simplest form.
    pub(crate) fn equate(&mut self, scope: ScopeId, a: &Dim, b: &Dim) -> Dim {
        let (a, b) = (self.resolve(scope, a), self.resolve(scope, b));
        if a == b || b.is_unknown() {
            return a;
        }
        // One equality can imply another, so the recursion is bounded.
        if let Some((symbol, value)) = self.solve(&(&a - &b))
            && self.find_substitution(scope, symbol).is_none()
            && self.recursion_depth < MAX_CHAIN
        {
            self.recursion_depth += 1;
            self.record_substitution(scope, symbol, value);
            self.recursion_depth -= 1;
        }
        self.resolve(scope, &a).min(self.resolve(scope, &b))
    }

    /// Records that `dim`, and so each of its factors, is not 0 wherever `scope` runs.
    pub(crate) fn record_nonzero(&mut self, scope: ScopeId, dim: &Dim) {
        let nonzero = &mut self.constraints.entry(scope).or_default().nonzero;
        match dim {
            Dim::Fixed(_) | Dim::Unknown => {}
            Dim::Sum(terms) if terms.len() == 1 => nonzero.extend(dim.symbols().map(Dim::Symbol)),
            _ => _ = nonzero.insert(dim.clone()),
        }
    }

    /// Solves the recorded equal element counts again, after a dimension was found to be nonzero.
    pub(crate) fn resolve_equal_counts(&mut self, scope: ScopeId) {
        let counts = std::mem::take(&mut self.constraints.entry(scope).or_default().equal_counts);
        for (a, b) in counts {
            self.equate_counts(scope, &self.resolve(scope, &a), &self.resolve(scope, &b));
        }
    }

    /// True if the axis length `dim` is proven not to be 0 wherever `scope` runs.
    pub fn is_nonzero(&self, scope: ScopeId, dim: &Dim) -> bool {
        let is_recorded = |dim: &Dim| {
            self.at_least(dim, &Dim::ONE)
                || self.constraints_in(scope).any(|constraints| constraints.nonzero.contains(dim))
        };
        let is_positive_term = |term: &Term| {
            let current = Dim::from_terms([term.clone()]);
            term.symbols.iter().all(|&symbol| is_recorded(&Dim::Symbol(symbol)))
                && term.coefficient > 0
                && self.at_least(&current, &Dim::ZERO)
                && self.at_least(dim, &current)
        };
        is_recorded(dim) || matches!(dim, Dim::Sum(terms) if terms.iter().any(is_positive_term))
    }

    /// Records that the element counts `a` and `b` are equal. A common symbolic factor may be 0,
    /// which makes the counts equal whatever the other factors are, so it is never cancelled.
    pub(crate) fn equate_counts(&mut self, scope: ScopeId, a: &Dim, b: &Dim) {
        const MAX_RECORDED: usize = 16;
        let Some(Term { symbols, coefficient }) = find_common_term(a, b) else { return };
        let reduced = |count: &Dim| count.divided_exactly(&coefficient.into());
        let Some((x, y)) = reduced(a).zip(reduced(b)) else { return };
        let pairs = [(&x, &y), (&y, &x)]
            .into_iter()
            .filter(|_| symbols.is_empty())
            .find_map(|(small, large)| self.match_broadcast_factors(scope, small, large));
        for (small, large) in pairs.unwrap_or_else(|| vec![(a.clone(), b.clone())]) {
            self.equate(scope, &small, &large);
        }
        if !self.are_counts_equal(scope, a, b) {
            let known = &mut self.constraints.entry(scope).or_default().equal_counts;
            known.extend((known.len() < MAX_RECORDED).then_some((x, y)));
        }
    }

    /// True if two element counts are proven to be equal, whether or not their factors are.
    pub fn are_counts_equal(&self, scope: ScopeId, a: &Dim, b: &Dim) -> bool {
        let multiple = |count: &Dim, part: &Dim| {
            self.resolve(scope, count).divided_exactly(&self.resolve(scope, part))
        };
        let are_multiples =
            |x, y| multiple(a, x).is_some_and(|current| Some(current) == multiple(b, y));
        let mut known =
            self.constraints_in(scope).flat_map(|constraints| &constraints.equal_counts);
        !a.is_unknown()
            && (self.resolve(scope, a) == self.resolve(scope, b)
                || known.any(|(x, y)| are_multiples(x, y) || are_multiples(y, x)))
    }

    /// Pairs each factor of `small` with a factor of `large` that it broadcasts to. If the two
    /// products are equal and nonzero, the factors of each pair are equal.
    fn match_broadcast_factors(
        &self,
        scope: ScopeId,
        small: &Dim,
        large: &Dim,
    ) -> Option<Vec<(Dim, Dim)>> {
        if self.broadcasts_to(scope, small, large) {
            return Some(vec![(small.clone(), large.clone())]);
        }
        if !self.is_nonzero(scope, small) {
            return None;
        }
        let factors = |dim: &Dim| match &dim.terms()?[..] {
            [term] if term.coefficient == 1 => {
                Some(dim.symbols().map(Dim::Symbol).collect::<Vec<_>>())
            }
            _ => None,
        };
        let (small, mut large) = (factors(small)?, factors(large)?);
        let pair = |small: Dim| {
            let index = large.iter().position(|large| self.broadcasts_to(scope, &small, large))?;
            Some((small, large.remove(index)))
        };
        let pairs: Vec<_> = small.into_iter().map(pair).collect::<Option<_>>()?;
        large.is_empty().then_some(pairs)
    }

    /// Relates an exact quotient to others with the same divisor: if `2n / d` is an integer in
    /// `scope`, then `4n / d` is twice that, and so is never 1.
    pub(crate) fn record_quotient(&mut self, scope: ScopeId, quotient: &Dim) {
        const MAX_RECORDED: usize = 8;
        let Some(Definition::Quotient(dividend, divisor)) =
            self.get_symbol_definition(quotient).cloned()
        else {
            return;
        };
        let same_divisor =
            self.constraints.entry(scope).or_default().quotients.entry(divisor).or_default();
        let (current, earlier) = ((dividend, quotient.clone()), same_divisor.clone());
        if earlier.contains(&current) || earlier.len() >= MAX_RECORDED {
            return;
        }
        same_divisor.push(current.clone());
        for other in &earlier {
            for (large, small) in [(&current, other), (other, &current)] {
                if let Some(multiple) =
                    large.0.divided_exactly(&small.0).and_then(|multiple| multiple.fixed())
                    && let Dim::Symbol(symbol) = self.resolve(scope, &large.1)
                    && large.1 == Dim::Symbol(symbol)
                    && self.resolve(scope, &small.1) == small.1
                {
                    self.constraint_count += 1;
                    self.constraints
                        .entry(scope)
                        .or_default()
                        .substitutions
                        .insert(symbol, &small.1 * multiple);
                }
            }
        }
    }

    /// Solves `difference == 0` for the newest symbol that forms a term by itself, so that
    /// dimensions are expressed in terms of the graph's inputs.
    fn solve(&self, difference: &Dim) -> Option<(Symbol, Dim)> {
        let solutions = difference.terms()?.into_iter().filter_map(|term| {
            let [symbol] = term.symbols[..] else { return None };
            let rest = Dim::Symbol(symbol) * term.coefficient - difference;
            let value = rest.divided_exactly(&term.coefficient.into())?;
            let is_simpler = value.symbols().all(|other| other < symbol);
            // `mask = past + new` keeps the signs known; `past = mask - new` would not.
            let keeps_sign = self.at_least(&value, &Dim::ZERO);
            let is_axis = |symbol| matches!(self.definition(symbol), Definition::Axis(..));
            let has_only_axis_symbols =
                value.symbols().all(|other| other != symbol && is_axis(other));
            (keeps_sign && (is_simpler || has_only_axis_symbols)).then_some((symbol, value))
        });
        solutions.max_by_key(|(symbol, _)| *symbol)
    }

    fn record_substitution(&mut self, scope: ScopeId, symbol: Symbol, value: Dim) {
        self.constraint_count += 1;
        let constraints = self.constraints.entry(scope).or_default();
        constraints.substitutions.insert(symbol, value.clone());
        for small in constraints.broadcast_sources.remove(&Dim::Symbol(symbol)).unwrap_or_default()
        {
            self.record_broadcast(scope, &small, &value);
        }
        match self.definition(symbol).clone() {
            Definition::Broadcast(operands) => {
                operands.iter().for_each(|operand| self.record_broadcast(scope, operand, &value));
            }
            Definition::Quotient(dividend, divisor) => {
                let product = self.resolve(scope, &(divisor * value));
                self.equate_counts(scope, &self.resolve(scope, &dividend), &product);
            }
            _ => {}
        }
    }

    pub(crate) fn record_broadcast(&mut self, scope: ScopeId, small: &Dim, large: &Dim) {
        const MAX_RECORDED: usize = 16;
        if *large == 1 {
            self.equate(scope, small, large);
        } else if !small.is_unknown() && !self.broadcasts_to(scope, small, large) {
            let known =
                self.constraints.entry(scope).or_default().broadcast_sources.entry(large.clone());
            let known = known.or_default();
            if known.len() < MAX_RECORDED {
                known.push(small.clone());
            }
        }
    }

    /// True if `small` is proven to be 1 or equal to `large`.
    pub fn broadcasts_to(&self, scope: ScopeId, small: &Dim, large: &Dim) -> bool {
        if small.is_unknown() || large.is_unknown() {
            return *small == 1;
        }
        let targets = || std::iter::once(large).chain(self.get_broadcast_operands(large));
        let is_source = |size: &Dim| {
            *size == 1
                || targets().any(|target| {
                    let broadcast_sources =
                        self.constraints_in(scope).filter_map(|f| f.broadcast_sources.get(target));
                    let mut known = std::iter::once(target).chain(broadcast_sources.flatten());
                    known.any(|other| self.resolve(scope, other) == *size)
                })
        };
        small == large
            || is_source(small)
            || self
                .get_broadcast_operands(small)
                .iter()
                .all(|operand| is_source(&self.resolve(scope, operand)))
    }
}
