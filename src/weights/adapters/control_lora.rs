//! Stability's Control-LoRA: a ControlNet whose file holds its encoder as low-rank changes to the
//! UNet's.

use super::change::{Change, Update};
use super::factor::{Factor, LowRank};
use crate::error::Result;
use crate::weights::component::Component;
use crate::weights::names::Slice;
use crate::weights::params::{Params, Store};
use crate::weights::weight::{LoraDelta, Weight};

/// An empty tensor that such a file has.
const MARKER: &str = "lora_controlnet";

pub(crate) struct ControlLora<'a> {
    own: &'a Component,
    unet: &'a Component,
}

impl<'a> ControlLora<'a> {
    /// `None` if `control_net` is an ordinary one.
    pub fn new(control_net: &'a Component, unet: &'a Component) -> Option<Self> {
        control_net.params().contains(MARKER).then_some(Self {
            own: control_net,
            unet,
        })
    }

    pub fn params(&self) -> Params<'_> {
        Params::new(self)
    }
}

impl Store for ControlLora<'_> {
    fn label(&self) -> &str {
        &self.own.label
    }

    fn find(&self, name: &str) -> Result<(Weight, Slice)> {
        let own = self.own.find(name);
        own.or_else(|missing| self.unet.find(name).map_err(|_| missing))
    }

    fn adapt(&self, name: &str, weight: Weight) -> Result<Weight> {
        let Some(layer) = name.strip_suffix(".weight") else {
            return Ok(weight);
        };
        let Ok((up, _)) = self.own.find(&format!("{layer}.up")) else {
            return Ok(weight);
        };
        let (down, _) = self.own.find(&format!("{layer}.down"))?;
        let factors = LowRank::read(self.label(), &up, None, &down)?;
        let change = Change::new(up.name(), Update::Sum(Factor::LowRank(factors)), 1.0);
        let rows = weight.dims()[0];
        if weight.dims().len() > 1
            && change.update.shape() == (rows, weight.columns())
            && let Some(delta) = change.as_delta(LoraDelta::FIXED_STRENGTH, 0..rows)
        {
            return Ok(weight.with_delta(delta));
        }
        Err(self.own.error(format!(
            "this Control LoRA is for another kind of model: {} does not fit {:?}",
            up.name(),
            weight.dims()
        )))
    }
}
