//! How a network asks for its weights.

use std::fmt::Display;

use candle_nn::VarBuilder;

use super::names::{Naming, Slice};
use super::weight::Weight;
use crate::error::{Error, Result};

/// Somewhere that weights can be found by their diffusers names.
pub(crate) trait Store {
    /// What errors call it.
    fn label(&self) -> &str;

    /// Whether it has a module. A store that cannot list its names looks for its tensor `probe`.
    fn has_module(&self, module: &str, probe: &str) -> bool {
        self.find(&format!("{module}.{probe}")).is_ok()
    }

    /// The stored tensor that holds the weight `name`, and where in it the weight lies.
    fn find(&self, name: &str) -> Result<(Weight, Slice)>;

    /// A weight of the shape that is asked for, from a store that makes its weights up.
    fn synthesize(&self, _name: &str, _dims: &[usize]) -> Option<Weight> {
        None
    }

    /// The weight `name` after any LoRAs.
    fn adapt(&self, _name: &str, weight: Weight) -> Result<Weight> {
        Ok(weight)
    }

    /// Whether a LoRA changes the weight `name`, which need not exist.
    fn is_adapted(&self, _name: &str) -> bool {
        false
    }
}

impl Store for VarBuilder<'_> {
    fn label(&self) -> &str {
        "the VarBuilder"
    }

    fn find(&self, name: &str) -> Result<(Weight, Slice)> {
        for naming in [
            Naming::Diffusers,
            Naming::Flux,
            Naming::Mmdit,
            Naming::Wan,
            Naming::Ltx,
        ] {
            for (stored, slice) in naming.candidates(name) {
                if self.contains_tensor(&stored) {
                    let tensor = self.get_unchecked(&stored)?;
                    return Ok((Weight::from_tensor(&stored, tensor), slice));
                }
            }
        }
        // diffusers fuses or renames some of our weights, so `name` may be in no real file.
        let mut names = Vec::new();
        for (stored, _) in Naming::Diffusers.candidates(name) {
            if !names.contains(&stored) {
                names.push(stored);
            }
        }
        let problem = format!("the tensor {} is missing", names.join(" or "));
        Err(Error::model(self.label(), problem))
    }
}

/// A place in a network's tree of names.
#[derive(Clone)]
pub(crate) struct Params<'a> {
    store: &'a dyn Store,
    prefix: String,
}

fn squeezed(dims: &[usize]) -> Vec<usize> {
    dims.iter().copied().filter(|&len| len != 1).collect()
}

/// stable-diffusion.cpp's files have four axes at most, and join the first two of a 3-D kernel.
fn has_shape(weight: &Weight, dims: &[usize]) -> bool {
    let found = squeezed(weight.dims());
    found == squeezed(dims)
        || matches!(*dims, [outputs, inputs, frames, height, width]
            if found == squeezed(&[outputs * inputs, frames, height, width]))
}

impl<'a> Params<'a> {
    pub fn new(store: &'a dyn Store) -> Self {
        Self {
            store,
            prefix: String::new(),
        }
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self {
            store: self.store,
            prefix: format!("{}.", self.path(name)),
        }
    }

    fn path(&self, name: impl Display) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Loads `name.0`, `name.1` and so on.
    pub fn list<T>(
        &self,
        name: &str,
        count: usize,
        load: impl Fn(&Self, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        let list = self.at(name);
        (0..count)
            .map(|index| load(&list.at(index), index))
            .collect()
    }

    /// A weight that must have the shape `dims`, apart from any axes of length one.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<Weight> {
        let name = self.path(name);
        if let Some(weight) = self.store.synthesize(&name, dims) {
            return Ok(weight);
        }
        let (stored, slice) = self.store.find(&name)?;
        let stored_name = stored.name();
        if let Some(dtype) = stored.unsupported_dtype() {
            return Err(self.error(format!(
                "the tensor {stored_name} has the type {dtype}, which is not supported"
            )));
        }
        if let Some(weight) = slice.apply(&stored, dims[0])?
            && has_shape(&weight, dims)
            && !dims.contains(&0)
        {
            return self.store.adapt(&name, weight.reshaped(dims));
        }
        let found = stored.dims();
        let needed = match slice {
            Slice::Whole => format!("{dims:?} is needed"),
            _ => format!("it should hold one of {dims:?}"),
        };
        Err(self.error(format!(
            "the tensor {stored_name} has the shape {found:?}, where {needed}"
        )))
    }

    /// The bias that LoRAs give a layer that has none, if they do.
    pub fn added_bias(&self, outputs: usize) -> Result<Option<Weight>> {
        let name = self.path("bias");
        if !self.store.is_adapted(&name) {
            return Ok(None);
        }
        let zeros = Weight::from_f32(&name, &[outputs], &vec![0.0; outputs]);
        self.store.adapt(&name, zeros).map(Some)
    }

    /// Whether there is a weight of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.store.find(&self.path(name)).is_ok()
    }

    /// Whether there is a module of this name. `probes` are some of the tensors that it would have.
    /// With two, a module that lacks one of them fails to load, and is not taken to be absent.
    pub fn has_module(&self, name: impl Display, probes: &[&str]) -> bool {
        let module = self.path(name);
        probes
            .iter()
            .any(|probe| self.store.has_module(&module, probe))
    }

    /// How many of the modules `name.0`, `name.1` and so on there are.
    pub fn count(&self, name: &str, probes: &[&str]) -> usize {
        let list = self.at(name);
        (0..)
            .take_while(|index| list.has_module(index, probes))
            .count()
    }

    /// The length of one axis of a stored tensor, for sizes that are taken from the file.
    pub fn dim(&self, name: &str, axis: usize) -> Result<usize> {
        let (weight, slice) = self.store.find(&self.path(name))?;
        let axis = if slice == Slice::Transposed {
            axis ^ 1
        } else {
            axis
        };
        match weight.dims().get(axis) {
            Some(&len) if weight.count() > 0 => Ok(len),
            _ => Err(self.error(format!(
                "the tensor {} has the wrong shape, {:?}",
                weight.name(),
                weight.dims()
            ))),
        }
    }

    /// The number of values in a stored tensor.
    pub fn elements(&self, name: &str) -> Result<usize> {
        Ok(self.store.find(&self.path(name))?.0.count())
    }

    /// An error about the file that these weights are in.
    pub fn error(&self, problem: impl Display) -> Error {
        Error::model(self.store.label(), problem)
    }
}
