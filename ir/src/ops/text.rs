//! Operators on strings and tokens.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use crate::{DType, Dim};

pub(super) const OPERATORS: OperatorFamily = &[
    ("StringNormalizer", Operator::new(infer_string_normalizer)),
    ("StringSplit com.microsoft::Tokenizer", Operator::new(infer_string_split)),
    ("TfIdfVectorizer", Operator::new(infer_tf_idf_vectorizer)),
    ("com.microsoft::MurmurHash3", Operator::new(infer_murmur_hash)),
];

fn infer_string_normalizer(cx: &mut Inference) -> Option<()> {
    let mut shape = cx.shape(0)?;
    *shape.last_mut()? = Dim::Unknown;
    cx.set_shape(0, shape)
}

fn infer_string_split(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(1, DType::I64);
    cx.set_shape(1, cx.shape(0)?);
    cx.set_shape(0, [cx.shape(0)?, vec![Dim::Unknown]].concat())
}

fn infer_tf_idf_vectorizer(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::F32);
    let mut shape = cx.shape(0)?;
    *shape.last_mut()? = Dim::Fixed(*cx.node().ints("ngram_indexes")?.iter().max()?) + 1;
    cx.set_shape(0, shape)
}

fn infer_murmur_hash(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, if cx.node().int("positive") == Some(0) { DType::I32 } else { DType::U32 });
    infer_same_shape(cx)
}
