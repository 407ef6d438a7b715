//! Stands in for the model in a build without the `embedding` feature.

use super::{Failure, Source};
use crate::layers::cache::semantic::verifier::Vocabulary;

pub enum Model {}

impl Model {
    pub fn load(_: &Source, _: &dyn Fn(String)) -> Result<(Self, Vocabulary), String> {
        Err("this build lacks the `embedding` feature; set `cache.semantic.endpoint`".to_owned())
    }

    pub fn embed(&self, _: &str) -> Result<Vec<f32>, Failure> {
        match *self {}
    }
}
