//! Elementwise arithmetic as a polynomial over chosen values, independent of the order and
//! association of its nodes.

use onnxforge_ir::{DType, NodeRef, ValueId, ValueRef};

/// Values with their exponents, sorted by value. A factor with exponent 0 is kept, since it may
/// broadcast or be zero.
pub(super) type Monomial = Vec<(ValueId, i32)>;

#[derive(Clone, Default)]
pub(super) struct Formula<'g> {
    pub terms: Vec<(Monomial, f64)>,
    /// The nodes that compute the formula.
    pub nodes: Vec<NodeRef<'g>>,
}

const MAX_DEPTH: usize = 7;
const MAX_TERMS: usize = 8;

pub(super) fn is_arithmetic(node: NodeRef) -> bool {
    matches!(node.op(), "Add" | "Sum" | "Sub" | "Mul" | "Div" | "Neg" | "Reciprocal" | "Pow")
}

/// `value` and its arithmetic ancestors, following the first non-constant operand.
pub(super) fn trace_backward<'g>(value: ValueRef<'g>) -> impl Iterator<Item = ValueRef<'g>> {
    std::iter::successors(Some(value), |value| {
        let node = value.producer().filter(|&node| is_arithmetic(node))?;
        node.inputs().find(|input| input.constant().is_none())
    })
}

/// `value` and its arithmetic descendants, following the first arithmetic consumer.
pub(super) fn trace_forward<'g>(value: ValueRef<'g>) -> impl Iterator<Item = ValueRef<'g>> {
    let next = |value: &ValueRef<'g>| {
        value.consumers().find(|&consumer| is_arithmetic(consumer))?.output(0)
    };
    std::iter::successors(Some(value), next).take(MAX_DEPTH)
}

impl<'g> Formula<'g> {
    /// `value` as a polynomial in `variables`. An operand that does not depend on them is a
    /// coefficient if it is a scalar constant, and otherwise an additional variable.
    pub fn from_value(value: ValueRef<'g>, variables: &[ValueId]) -> Self {
        Self::expand(value, variables, MAX_DEPTH).unwrap_or_else(|| Self::from_leaf(value))
    }

    fn from_leaf(value: ValueRef<'g>) -> Self {
        match value.scalar() {
            Some(scalar) => Self::from_terms([(vec![], scalar)]),
            None => Self::from_terms([(vec![(value.id, 1)], 1.0)]),
        }
    }

    /// `None` if no variable is within reach.
    fn expand(value: ValueRef<'g>, variables: &[ValueId], depth: usize) -> Option<Self> {
        if variables.contains(&value.id) {
            return Some(Self::from_terms([(vec![(value.id, 1)], 1.0)]));
        }
        let node = value
            .producer()
            .filter(|&node| depth > 0 && is_arithmetic(node) && node.input_ids().len() <= 2)?;
        let operands: Vec<_> =
            node.inputs().map(|input| Self::expand(input, variables, depth - 1)).collect();
        operands.iter().flatten().next()?;
        let operands = operands.into_iter().zip(node.inputs());
        let operands: Vec<Self> = operands
            .map(|(formula, input)| formula.unwrap_or_else(|| Self::from_leaf(input)))
            .collect();
        let minus_one = Self::from_terms([(vec![], -1.0)]);
        let mut result = match (node.op(), &operands[..]) {
            ("Add" | "Sum", [a, b]) => a.add(b),
            ("Sub", [a, b]) => a.add(&b.multiply(&minus_one)),
            ("Mul", [a, b]) => a.multiply(b),
            ("Div", [a, b]) => a.multiply(&b.inverse()?),
            ("Neg", [a]) => a.multiply(&minus_one),
            ("Reciprocal", [a]) => a.inverse()?,
            ("Pow", [a, _]) => match node.input(1)?.scalar()? {
                -1.0 => a.inverse()?,
                2.0 => a.multiply(a),
                3.0 => a.multiply(a).multiply(a),
                _ => return None,
            },
            _ => return None,
        };
        result.nodes =
            operands.into_iter().flat_map(|operand| operand.nodes).chain([node]).collect();
        (result.terms.len() <= MAX_TERMS).then_some(result)
    }

    fn from_terms(terms: impl IntoIterator<Item = (Monomial, f64)>) -> Self {
        let mut merged: Vec<(Monomial, f64)> = Vec::new();
        for (monomial, coefficient) in terms {
            match merged.iter_mut().find(|(other, _)| *other == monomial) {
                Some((_, sum)) => *sum += coefficient,
                None => merged.push((monomial, coefficient)),
            }
        }
        Self { terms: merged, nodes: Vec::new() }
    }

    fn add(&self, other: &Self) -> Self {
        Self::from_terms(self.terms.iter().chain(&other.terms).cloned())
    }

    fn multiply(&self, other: &Self) -> Self {
        let pairs = itertools::iproduct!(&self.terms, &other.terms);
        Self::from_terms(
            pairs.map(|((a, x), (b, y))| (make_monomial(a.iter().chain(b).copied()), x * y)),
        )
    }

    fn inverse(&self) -> Option<Self> {
        let [(factors, coefficient)] = &self.terms[..] else { return None };
        let inverted = factors.iter().map(|&(value, exponent)| (value, -exponent));
        Some(Self::from_terms([(inverted.collect(), coefficient.recip())]))
    }

    pub fn coefficient(&self, factors: &[(ValueId, i32)]) -> Option<f64> {
        let expected = make_monomial(factors.iter().copied());
        self.terms.iter().find(|(other, _)| *other == expected).map(|(_, coefficient)| *coefficient)
    }

    /// Whether the formula has exactly `terms`, within the precision of a `dtype` constant.
    pub fn matches(&self, terms: &[(&[(ValueId, i32)], f64)], dtype: DType) -> bool {
        let tolerance = if dtype.bits() < 32 { 2e-3 } else { 4e-6 };
        let has_term = |(factors, expected): &(&[(ValueId, i32)], f64)| {
            self.coefficient(factors)
                .is_some_and(|actual| (actual - expected).abs() <= tolerance * expected.abs())
        };
        self.terms.len() == terms.len() && terms.iter().all(has_term)
    }

    /// The variables that it has beside `known`.
    pub fn list_other_variables(&self, known: &[ValueId]) -> Vec<ValueId> {
        let variables = self.terms.iter().flat_map(|(factors, _)| factors).map(|&(value, _)| value);
        itertools::Itertools::unique(variables.filter(|value| !known.contains(value))).collect()
    }

    /// Whether a scalar constant has a higher rank than `x`, and so increases the rank of the
    /// result.
    pub fn has_higher_rank_constant(&self, x: ValueRef) -> bool {
        let scalars = self
            .nodes
            .iter()
            .flat_map(|node| node.inputs())
            .filter(|input| input.scalar().is_some());
        scalars.filter_map(ValueRef::rank).any(|rank| rank > x.rank().unwrap_or(0))
    }
}

fn make_monomial(factors: impl Iterator<Item = (ValueId, i32)>) -> Monomial {
    let mut merged = Monomial::new();
    for (value, exponent) in factors {
        match merged.binary_search_by_key(&value, |&(other, _)| other) {
            Ok(index) => merged[index].1 += exponent,
            Err(index) => merged.insert(index, (value, exponent)),
        }
    }
    merged
}
