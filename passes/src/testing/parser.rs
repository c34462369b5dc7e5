//! Parses the text form that [`crate::text`] prints, and panics on a syntax error.
//!
//! The types of node outputs are optional, and a float constant without elements gets seeded random
//! ones. Three more kinds of line exist: `opset 13`, `metadata key "value"`, and
//! `const w = f32[64,64]` for a constant with several uses.

use onnxforge_ir::proto::{
    AttributeProto, DimensionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    StringStringEntryProto, TensorProto, TensorShapeProto, TensorTypeProto, TypeProto,
    ValueInfoProto,
};
use onnxforge_ir::tensor::ScalarValues;
use onnxforge_ir::{DType, Model, Tensor};
use prost::Message;

const DEFAULT_OPSET: i64 = 18;

pub(crate) fn parse_model(text: &str) -> Model {
    let mut parser = Parser { rest: text, constants: Vec::new() };
    let opset = if parser.accept("opset ") { parser.parse_number() } else { DEFAULT_OPSET };
    let mut model = ModelProto { ir_version: Some(10), ..Default::default() };
    while parser.accept("metadata ") {
        let entry = StringStringEntryProto::new(parser.parse_word(), parser.parse_string());
        model.metadata_props.push(entry);
    }
    for (domain, version) in [("", opset), ("com.microsoft", 1)] {
        let (domain, version) = (Some(domain.into()), Some(version));
        model.opset_import.push(OperatorSetIdProto { domain, version });
    }
    let graph = parser.parse_graph();
    assert_eq!(parser.rest.trim(), "", "text follows the outputs");
    model.graph = Some(GraphProto { initializer: parser.constants, ..graph });
    Model::from_bytes(model.encode_to_vec()).unwrap()
}

/// `count` values in [−1, 1), from a linear congruential generator.
fn make_random_values(mut seed: u64, count: usize) -> Vec<f64> {
    let generate = |_| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 40) as f64 / f64::from(1 << 23) - 1.0
    };
    (0..count).map(generate).collect()
}

fn find_dtype(name: &str) -> Option<DType> {
    (0..64).map(DType::from_code).find(|dtype| dtype.to_string() == name)
}

struct Parser<'a> {
    rest: &'a str,
    constants: Vec<TensorProto>,
}

impl<'a> Parser<'a> {
    fn accept(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, token: &str) {
        assert!(self.accept(token), "expected {token:?} at {:.40}", self.rest);
    }

    fn parse_word(&mut self) -> &'a str {
        let rest = self.rest.trim_start();
        let is_delimiter = |c: char| c.is_whitespace() || ":,=<>()[]{}\"".contains(c);
        let word;
        (word, self.rest) = rest.split_at(rest.find(is_delimiter).unwrap_or(rest.len()));
        word
    }

    fn parse_number<T: std::str::FromStr>(&mut self) -> T {
        let word = self.parse_word();
        word.parse().unwrap_or_else(|_| panic!("expected a number, found {word:?}"))
    }

    fn parse_string(&mut self) -> &'a str {
        self.require("\"");
        let string;
        (string, self.rest) = self.rest.split_once('"').expect("a closing quote");
        string
    }

    fn parse_list<T>(&mut self, mut parse_item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let mut items = vec![parse_item(self)];
        while self.accept(",") {
            items.push(parse_item(self));
        }
        items
    }

    /// A list between the two characters of `brackets`, if one is next.
    fn parse_enclosed<T>(
        &mut self,
        brackets: &str,
        parse_item: impl FnMut(&mut Self) -> T,
    ) -> Option<Vec<T>> {
        let (open, close) = brackets.split_at(1);
        self.rest = self.rest.strip_prefix(open)?;
        if self.accept(close) {
            return Some(Vec::new());
        }
        let items = self.parse_list(parse_item);
        self.require(close);
        Some(items)
    }

    fn parse_graph(&mut self) -> GraphProto {
        let mut graph = GraphProto::default();
        while !self.accept("output ") {
            if self.accept("input ") {
                graph.input.push(self.parse_definition());
            } else if self.accept("const ") {
                let name = Some(self.parse_word().into());
                self.require("=");
                let dtype = find_dtype(self.parse_word()).expect("an element type");
                let tensor = TensorProto { name, ..self.parse_tensor(dtype) };
                self.constants.push(tensor);
            } else {
                graph.node.push(self.parse_node());
            }
        }
        graph.output = self.parse_list(Self::parse_definition);
        graph
    }

    fn parse_definition(&mut self) -> ValueInfoProto {
        let name = self.parse_word();
        let r#type = self.accept(":").then(|| {
            let elem_type = Some(find_dtype(self.parse_word()).expect("an element type") as i32);
            let shape =
                self.parse_enclosed("[]", Self::parse_dim).map(|dim| TensorShapeProto { dim });
            let tensor_type = Some(TensorTypeProto { elem_type, shape });
            TypeProto { tensor_type, ..Default::default() }
        });
        let name = Some(if name == "_" { "" } else { name }.into());
        ValueInfoProto { name, r#type, ..Default::default() }
    }

    fn parse_dim(&mut self) -> DimensionProto {
        let word = self.parse_word();
        let dim_value = word.parse().ok();
        let dim_param = dim_value.is_none().then(|| word.into());
        DimensionProto { dim_value, dim_param, denotation: None }
    }

    fn parse_node(&mut self) -> NodeProto {
        let output = self.parse_list(|parser| parser.parse_definition().name.unwrap_or_default());
        self.require("=");
        let word = self.parse_word();
        let (domain, op) = if self.accept("::") { (word, self.parse_word()) } else { ("", word) };
        let mut attribute = self.parse_enclosed("<>", Self::parse_attribute).unwrap_or_default();
        let input = self.parse_enclosed("()", Self::parse_use).expect("a list of inputs");
        for name in if op == "If" { &["then_branch", "else_branch"][..] } else { &["body"] } {
            if self.accept("{") {
                let (name, g) = (Some((*name).into()), Some(Box::new(self.parse_graph())));
                attribute.push(AttributeProto { name, g, r#type: Some(5), ..Default::default() });
                self.require("}");
            }
        }
        let (op_type, domain) = (Some(op.into()), Some(domain.into()));
        NodeProto { input, output, op_type, domain, attribute, ..Default::default() }
    }

    fn parse_attribute(&mut self) -> AttributeProto {
        let mut attribute =
            AttributeProto { name: Some(self.parse_word().into()), ..Default::default() };
        self.require("=");
        // The values of `AttributeProto.AttributeType`.
        let kind = if self.rest.starts_with('"') {
            attribute.s = Some(self.parse_string().to_owned().into());
            3
        } else if let Some(words) = self.parse_enclosed("[]", Self::parse_word) {
            if let Ok(ints) = words.iter().map(|word| word.parse()).collect() {
                attribute.ints = ints;
                7
            } else {
                attribute.floats = words.iter().map(|word| word.parse().unwrap()).collect();
                6
            }
        } else {
            let word = self.parse_word();
            if let Some(dtype) = find_dtype(word) {
                attribute.t = Some(Box::new(self.parse_tensor(dtype)));
                4
            } else if let Ok(int) = word.parse() {
                attribute.i = Some(int);
                2
            } else {
                attribute.f = Some(word.parse().expect("an attribute value"));
                1
            }
        };
        AttributeProto { r#type: Some(kind), ..attribute }
    }

    fn parse_use(&mut self) -> String {
        let word = self.parse_word();
        let Some(dtype) = find_dtype(word) else {
            return if word == "_" { "" } else { word }.into();
        };
        let name = format!("constant{}", self.constants.len());
        let tensor = TensorProto { name: Some(name.clone()), ..self.parse_tensor(dtype) };
        self.constants.push(tensor);
        name
    }

    fn parse_tensor(&mut self, dtype: DType) -> TensorProto {
        let dims: Vec<usize> = self.parse_enclosed("[]", Self::parse_number).expect("dimensions");
        let values = if dtype.is_float() {
            let (seed, count) = (self.constants.len() as u64, dims.iter().product());
            let elements = self.parse_enclosed("{}", Self::parse_number);
            ScalarValues::Floats(elements.unwrap_or_else(|| make_random_values(seed, count)))
        } else {
            ScalarValues::Ints(self.parse_enclosed("{}", Self::parse_number).expect("elements"))
        };
        let tensor = Tensor::from_scalar_values(dtype, &dims, &values).expect("the element count");
        TensorProto {
            dims: dims.iter().map(|&dim| dim as i64).collect(),
            data_type: Some(dtype as i32),
            raw_data: Some(tensor.bytes().into_owned().into()),
            ..Default::default()
        }
    }
}

#[test]
fn printed_graph_round_trips() {
    let text = r#"input x: f32[B,4]
input c: bool[]
p: f32[B,6] = Pad<mode="edge">(x, i64[4]{0,1,0,1}, _, i64[2]{0,1})
y: f32[B,16] = If(c)
{
  a: f32[B,16] = Gemm<alpha=0.5, transB=1>(p, f32[16,6])
  output a
}
{
  b: f32[B,16] = com.microsoft::FusedMatMul(x, f32[4,16])
  output b
}
t: f32[4,B] = Transpose<perm=[1,0]>(x)
output y, t
"#;
    let mut model = parse_model(text);
    model.graph.infer();
    assert_eq!(crate::text::format_graph(&model.graph), text);
}
