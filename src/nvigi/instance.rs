//! What a host's `InferenceInstance` stands for.

use std::sync::{Arc, Weak};

use super::abi::InferenceInstance;
use super::evaluation::Evaluator;
use super::model::LoadedModel;
use super::plugins::Plugin;

/// `abi` comes first, so that its address is the instance's.
#[repr(C)]
pub struct Instance {
    pub abi: InferenceInstance,
    pub plugin: &'static Plugin,
    pub evaluator: Arc<Evaluator>,
    pub model: LoadedModel,
}

impl Instance {
    /// `functions` lacks only its `data`, which becomes the instance's address.
    pub fn new(
        functions: InferenceInstance,
        plugin: &'static Plugin,
        model: LoadedModel,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            abi: InferenceInstance {
                data: this.as_ptr().cast_mut().cast(),
                ..functions
            },
            plugin,
            evaluator: Arc::default(),
            model,
        })
    }
}
