//! The classical models and feature transforms of `ai.onnx.ml`.

use super::context::Inference;
use super::definition::{Operator, OperatorFamily, infer_same_shape};
use crate::{Attr, DType, Dim, NodeRef, Type};

pub(super) const OPERATORS: OperatorFamily = &[
    ("ai.onnx.ml::Binarizer ai.onnx.ml::Imputer", Operator::new(infer_same_shape)),
    ("ai.onnx.ml::Normalizer ai.onnx.ml::Scaler", Operator::new(infer_scaler)),
    ("ai.onnx.ml::CategoryMapper ai.onnx.ml::LabelEncoder", Operator::new(infer_label_encoder)),
    ("ai.onnx.ml::ArrayFeatureExtractor", Operator::new(infer_array_feature_extractor)),
    ("ai.onnx.ml::OneHotEncoder", Operator::new(infer_one_hot_encoder)),
    (
        "ai.onnx.ml::LinearClassifier ai.onnx.ml::SVMClassifier ai.onnx.ml::TreeEnsembleClassifier",
        Operator::new(infer_classifier),
    ),
    (
        "ai.onnx.ml::LinearRegressor ai.onnx.ml::SVMRegressor ai.onnx.ml::TreeEnsembleRegressor \
         ai.onnx.ml::TreeEnsemble ai.onnx.ml::FeatureVectorizer",
        Operator::new(infer_regressor),
    ),
    ("ai.onnx.ml::CastMap", Operator::new(infer_cast_map)),
    ("ai.onnx.ml::DictVectorizer", Operator::new(infer_dict_vectorizer)),
    ("ai.onnx.ml::ZipMap", Operator::new(infer_zip_map)),
];

fn get_list_length(node: NodeRef, attribute: &str) -> Option<usize> {
    let length = match node.attr(attribute)? {
        Attr::Ints(list) => list.len(),
        Attr::Floats(list) => list.len(),
        Attr::Strings(list) => list.len(),
        _ => 0,
    };
    (length > 0).then_some(length)
}

fn get_label_dtype(node: NodeRef) -> DType {
    get_list_length(node, "classlabels_strings").map_or(DType::I64, |_| DType::String)
}

/// An input of rank 1 is a single sample.
fn get_sample_count(cx: &Inference) -> Dim {
    if cx.rank(0) == Some(1) { Dim::ONE } else { cx.dim(0, 0) }
}

fn infer_scaler(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::F32);
    infer_same_shape(cx)
}

fn infer_label_encoder(cx: &mut Inference) -> Option<()> {
    let node = cx.node();
    let lists = [
        ("values_strings", DType::String),
        ("values_int64s", DType::I64),
        ("values_floats", DType::F32),
    ];
    let listed =
        lists.into_iter().find_map(|(name, dtype)| get_list_length(node, name).map(|_| dtype));
    // Without a list of values, strings become integers and integers strings.
    let default_dtype = match cx.dtype(0) {
        DType::String => DType::I64,
        DType::I64 => DType::String,
        _ => DType::Undefined,
    };
    let in_tensor = node.tensor("values_tensor").map(|values| values.dtype());
    cx.set_dtype(0, in_tensor.or(listed).unwrap_or(default_dtype));
    infer_same_shape(cx)
}

fn infer_array_feature_extractor(cx: &mut Inference) -> Option<()> {
    // For rank 1, ONNX Runtime returns rank 2 and the specification rank 1.
    let mut shape = cx.shape(0).filter(|shape| shape.len() > 1)?;
    *shape.last_mut()? = cx.shape(1).map_or(Dim::Unknown, |indices| Dim::product(&indices));
    cx.set_shape(0, shape)
}

fn infer_one_hot_encoder(cx: &mut Inference) -> Option<()> {
    cx.set_dtype(0, DType::F32);
    let count =
        ["cats_int64s", "cats_strings"].iter().find_map(|name| get_list_length(cx.node(), name));
    cx.set_shape(0, [cx.shape(0)?, vec![Dim::Fixed(count? as i64)]].concat())
}

fn infer_classifier(cx: &mut Inference) -> Option<()> {
    cx.set_tensor(0, get_label_dtype(cx.node()), [get_sample_count(cx)]);
    cx.set_tensor(1, DType::F32, [get_sample_count(cx), Dim::Unknown])
}

fn infer_regressor(cx: &mut Inference) -> Option<()> {
    let node = cx.node();
    let dtype = if node.is("ai.onnx.ml::TreeEnsemble") { cx.dtype(0) } else { DType::F32 };
    let targets = node.int("n_targets").or(node.int("targets")).map_or(Dim::Unknown, Dim::Fixed);
    cx.set_tensor(0, dtype, [get_sample_count(cx), targets])
}

fn infer_cast_map(cx: &mut Inference) -> Option<()> {
    let dtype = match cx.node().text("cast_to") {
        Some("TO_STRING") => DType::String,
        Some("TO_INT64") => DType::I64,
        _ => DType::F32,
    };
    cx.set_dtype(0, dtype);
    Some(())
}

fn infer_dict_vectorizer(cx: &mut Inference) -> Option<()> {
    let Type::Map(_, values) = cx.ty(0) else { return None };
    cx.set_type(0, values.without_shape());
    Some(())
}

fn infer_zip_map(cx: &mut Inference) -> Option<()> {
    let scores = Type::Map(get_label_dtype(cx.node()), Type::tensor(DType::F32, None).into());
    cx.set_type(0, Type::Sequence(scores.into()));
    Some(())
}
