//! How a network asks for its weights.

use std::fmt::Display;

use candle_nn::VarBuilder;

use super::Weight;
use super::names::{Cut, Naming};
use crate::error::{Error, Result};

/// Somewhere that weights can be found by their diffusers names.
pub(crate) trait Store {
    /// What errors call it.
    fn label(&self) -> &str;

    /// The stored tensor that holds the weight `name`, and where in it the weight lies.
    fn find(&self, name: &str) -> Result<(Weight, Cut)>;

    /// The weight `name` after any LoRAs.
    fn adapt(&self, _name: &str, weight: Weight) -> Result<Weight> {
        Ok(weight)
    }
}

impl Store for VarBuilder<'_> {
    fn label(&self) -> &str {
        "the VarBuilder"
    }

    fn find(&self, name: &str) -> Result<(Weight, Cut)> {
        let found = Naming::Diffusers.candidates(name).into_iter().find(|(name, _)| self.contains_tensor(name));
        let (stored, cut) = found.ok_or_else(|| Error::model(self.label(), format!("the tensor {name} is missing")))?;
        Ok((Weight::from_tensor(&stored, self.get_unchecked(&stored)?), cut))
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

    /// A weight that must have the shape `dims`, apart from any axes of length one.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<Weight> {
        let name = format!("{}{name}", self.prefix);
        let (stored, cut) = self.store.find(&name)?;
        if let Some(kind) = stored.unusable_type() {
            return Err(self.error(format!("the tensor {} has the type {kind}, which is not supported", stored.name())));
        }
        let long = |dims: &[usize]| dims.iter().copied().filter(|&length| length != 1).collect::<Vec<_>>();
        let Some(weight) =
            cut.apply(&stored, dims[0])?.filter(|weight| long(weight.dims()) == long(dims) && !dims.contains(&0))
        else {
            let (name, found) = (stored.name(), stored.dims());
            let needed = if cut == Cut::Whole {
                format!("{dims:?} is needed")
            } else {
                format!("it should hold one of {dims:?}")
            };
            return Err(self.error(format!("the tensor {name} has the shape {found:?}, where {needed}")));
        };
        self.store.adapt(&name, weight.reshaped(dims))
    }

    /// Whether there is a weight of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.store.find(&format!("{}{name}", self.prefix)).is_ok()
    }

    /// The length of one axis of a stored tensor, for sizes that are taken from the file.
    pub fn length(&self, name: &str, axis: usize) -> Result<usize> {
        let (weight, cut) = self.store.find(&format!("{}{name}", self.prefix))?;
        let problem = || format!("the tensor {} has the wrong shape, {:?}", weight.name(), weight.dims());
        let length = weight.dims().get(axis ^ usize::from(cut == Cut::Transposed));
        length.copied().filter(|_| weight.count() > 0).ok_or_else(|| self.error(problem()))
    }

    /// An error about the file that these weights are in.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::model(self.store.label(), problem)
    }
}
