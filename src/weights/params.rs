//! How a network asks for its weights.

use std::fmt::Display;

use candle_nn::VarBuilder;

use super::Weight;
use super::names::Naming;
use crate::error::{Error, Result};

/// Somewhere that weights can be found by their diffusers names.
pub(crate) trait Store {
    /// What errors call it.
    fn label(&self) -> &str;

    fn find(&self, name: &str) -> Result<Weight>;
}

impl Store for VarBuilder<'_> {
    fn label(&self) -> &str {
        "the VarBuilder"
    }

    fn find(&self, name: &str) -> Result<Weight> {
        let stored = Naming::Diffusers.candidates(name).into_iter().find(|name| self.contains_tensor(name));
        let stored = stored.ok_or_else(|| Error::model(self.label(), format!("the tensor {name} is missing")))?;
        Ok(Weight::from_tensor(&stored, self.get_unchecked(&stored)?))
    }
}

/// A place in a network's tree of names.
#[derive(Clone)]
pub(crate) struct Params<'a> {
    store: &'a dyn Store,
    prefix: String,
}

impl<'a> Params<'a> {
    pub fn new(store: &'a dyn Store) -> Self {
        Self { store, prefix: String::new() }
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self { store: self.store, prefix: format!("{}{name}.", self.prefix) }
    }

    /// Loads `name.0`, `name.1` and so on.
    pub fn list<T>(&self, name: &str, count: usize, load: impl Fn(&Self, usize) -> Result<T>) -> Result<Vec<T>> {
        (0..count).map(|index| load(&self.at(name).at(index), index)).collect()
    }

    /// A weight that must have the shape `dims`, apart from any last axes of length one.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<Weight> {
        let weight = self.store.find(&format!("{}{name}", self.prefix))?;
        let (name, found) = (weight.name(), weight.dims());
        if let Some(kind) = weight.unusable_type() {
            return Err(self.error(format!("the tensor {name} has the type {kind}, which is not supported")));
        }
        if !found.strip_prefix(dims).is_some_and(|rest| rest.iter().all(|&length| length == 1)) || dims.contains(&0) {
            return Err(self.error(format!("the tensor {name} has the shape {found:?}, where {dims:?} is needed")));
        }
        Ok(weight.reshaped(dims))
    }

    /// The length of one axis of a weight, for sizes that are taken from the file.
    pub fn length(&self, name: &str, axis: usize) -> Result<usize> {
        let weight = self.store.find(&format!("{}{name}", self.prefix))?;
        let problem = || format!("the tensor {} has the wrong shape, {:?}", weight.name(), weight.dims());
        weight.dims().get(axis).copied().filter(|_| weight.count() > 0).ok_or_else(|| self.error(problem()))
    }

    /// An error about the file that these weights are in.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::model(self.store.label(), problem)
    }
}
