//! A stub for the in-process model, in a build without the `embedding` feature.

pub use self::NoModel as EmbeddingModel;
use super::{EmbedError, ModelSource};
use crate::layers::cache::semantic::verifier::Vocabulary;

pub enum NoModel {}

impl NoModel {
    pub fn load(_: &ModelSource, _: &dyn Fn(String)) -> Result<(Self, Vocabulary), String> {
        Err("this build lacks the `embedding` feature; set `cache.semantic.endpoint`".to_owned())
    }

    pub fn embed(&self, _: &str) -> Result<Vec<f32>, EmbedError> {
        match *self {}
    }
}
