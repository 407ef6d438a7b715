//! An in-process sentence-embedding model: a word-piece tokenizer, an ONNX encoder on one thread, and mean pooling.

use std::{collections::HashMap, error::Error, fs, path::Path, sync::Arc};

use rten::{ModelOptions, NodeId, RunOptions, ThreadPool, Value, op_registry};
use rten_text::Tokenizer;
use serde::Deserialize;

use super::{EmbedError, ModelSource, hub};
use crate::layers::cache::semantic::verifier::Vocabulary;

const TOKENIZER_FILE: &str = "tokenizer.json";
/// Where a model's weights may be, in order of preference.
const WEIGHT_FILES: [&str; 4] = ["onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx"];
/// The context window. Sentence models are not trained on longer inputs.
const MAX_TOKENS: usize = 256;

pub struct EmbeddingModel {
    graph: rten::Model,
    tokenizer: Tokenizer,
    pool: Arc<ThreadPool>,
}

impl EmbeddingModel {
    /// Loads the model, downloading it first if need be. `progress` receives lines for `/status`.
    pub fn load(source: &ModelSource, progress: &dyn Fn(String)) -> Result<(Self, Vocabulary), String> {
        let folder = match source {
            ModelSource::Hub(name) => &hub::fetch(name, &[&[TOKENIZER_FILE], &WEIGHT_FILES], progress)?,
            ModelSource::Folder(folder) if folder.is_dir() => folder,
            _ => return Err(format!("`{source}` is neither a folder nor a name on the hub, such as `owner/model`")),
        };
        let weights = WEIGHT_FILES.iter().map(|name| folder.join(name)).find(|path| path.is_file());
        let weights = weights.ok_or_else(|| format!("{} has none of {}", folder.display(), WEIGHT_FILES.join(", ")))?;
        let load_error = |path: &Path, error: Box<dyn Error>| format!("cannot load {}: {error}", path.display());

        let path = folder.join(TOKENIZER_FILE);
        let (tokenizer, vocabulary) = read_tokenizer(&path).map_err(|error| load_error(&path, error))?;
        let pool = Arc::new(ThreadPool::with_num_threads(1));
        let graph = pool.run(|| options().load_file(&weights)).map_err(|error| load_error(&weights, error.into()))?;
        let model = Self { graph, tokenizer, pool };
        // A warm-up run, which also proves that the model works.
        model
            .run(
                &model
                    .tokenizer
                    .encode("a test", None)
                    .map_err(|error| load_error(&path, error.into()))?
                    .into_token_ids(),
            )
            .map_err(|error| load_error(&weights, error))?;
        Ok((model, vocabulary))
    }

    pub fn embed(&self, text: &str) -> Result<Vec<f32>, EmbedError> {
        let failed = |error: Box<dyn Error>| EmbedError::Unavailable(format!("the model failed: {error}"));
        // rten-text 0.27 counts each piece's "##" into its offset, and panics if that passes the end of the text.
        // Trailing spaces prevent this, and add no tokens.
        let padded = format!("{text}{:1$}", "", 2 * text.len());
        let tokens =
            self.tokenizer.encode(padded.as_str(), None).map_err(|_| failed("its tokenizer refused a text".into()))?;
        if tokens.token_ids().len() > MAX_TOKENS {
            return Err(EmbedError::TooLong);
        }
        self.run(tokens.token_ids()).map_err(failed)
    }

    /// The sum of the tokens' vectors. For cosine similarity, that is equivalent to their mean.
    fn run(&self, tokens: &[u32]) -> Result<Vec<f32>, Box<dyn Error>> {
        let input = |id: &NodeId| {
            let values = match self.graph.node_info(*id).and_then(|node| node.name()) {
                Some("input_ids") => tokens.iter().map(|token| token.cast_signed()).collect(),
                Some("attention_mask") => vec![1; tokens.len()],
                _ => vec![0; tokens.len()],
            };
            Value::from_shape([1, tokens.len()], values).map(|value| (*id, value.into()))
        };
        let inputs = self.graph.input_ids().iter().map(input).collect::<Result<_, _>>()?;
        let mut options = RunOptions::default();
        options.thread_pool = Some(self.pool.clone());
        let [output] = self.graph.run_n(
            inputs,
            [*self.graph.output_ids().first().ok_or("the model has no output")?],
            Some(options),
        )?;
        let ([_, _, width], states) = output.into_shape_vec::<f32, 3>()?;
        Ok((0..width).map(|axis| states.iter().skip(axis).step_by(width).sum()).collect())
    }
}

/// Registers only the operators that text encoders use, which keeps the others out of the binary.
fn options() -> ModelOptions {
    let mut options = ModelOptions::with_ops(op_registry!(
        Add,
        And,
        Cast,
        Clip,
        Concat,
        ConstantOfShape,
        CumSum,
        DequantizeLinear,
        Div,
        DynamicQuantizeLinear,
        Equal,
        Erf,
        Expand,
        Flatten,
        Gather,
        GatherElements,
        Gelu,
        Gemm,
        Identity,
        IsNaN,
        LayerNormalization,
        MatMul,
        MatMulInteger,
        Mul,
        Not,
        Pow,
        Range,
        ReduceMean,
        ReduceSum,
        Reshape,
        Shape,
        Slice,
        Softmax,
        Sqrt,
        Squeeze,
        Sub,
        Tanh,
        Transpose,
        Unsqueeze,
        Where
    ));
    options.prepack_weights(true);
    options
}

fn read_tokenizer(path: &Path) -> Result<(Tokenizer, Vocabulary), Box<dyn Error>> {
    #[derive(Deserialize)]
    struct TokenizerFile {
        model: WordPieceModel,
    }
    #[derive(Deserialize)]
    struct WordPieceModel {
        vocab: HashMap<Box<str>, u32>,
    }
    let text = fs::read_to_string(path)?;
    let tokenizer = Tokenizer::from_json(&text)?;
    Ok((tokenizer, serde_json::from_str::<TokenizerFile>(&text)?.model.vocab.into_keys().collect()))
}
