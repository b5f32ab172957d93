//! Reading the JSON settings beside a network's weights, so that none is dropped in silence.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::component::Component;
use crate::error::{Error, Result};

/// No network has a width, depth or count near this, and two such sizes multiply without overflow.
const MAX_SIZE: u64 = 1 << 24;

/// What becomes of the keys that a type does not read. Any that is not named here is refused,
/// unless it is null, or starts with an underscore as the notes of the program that saved it do.
pub(crate) struct Schema {
    /// The keys that are implemented for one value only, and that value as JSON. A list may repeat
    /// it.
    pub fixed: &'static [(&'static str, &'static str)],
    /// The keys that cannot change the picture, or that say what the tensors' shapes show,
    /// separated by spaces.
    pub ignored: &'static str,
    /// The keys for which null differs from the default.
    pub nullable: &'static [&'static str],
    /// Other keys are ignored too. transformers saves any attribute of a model, and its
    /// `model_type` settles which of them count.
    pub is_open: bool,
}

/// diffusers' training scripts save the state of their EMA beside a network's settings.
const TRAINING_KEYS: &str = "decay min_decay inv_gamma power optimization_step update_after_step \
                             use_ema_warmup";

#[derive(Deserialize)]
struct Nothing {}

impl Schema {
    pub const EMPTY: Self = Self {
        fixed: &[],
        ignored: "",
        nullable: &[],
        is_open: false,
    };

    /// `label` names the settings in errors.
    pub fn read<T: DeserializeOwned>(&self, label: &str, json: &Value) -> Result<T> {
        let Some(mut fields) = json.as_object().cloned() else {
            return Err(Error::model(label, "this is not a JSON object"));
        };
        let unsupported =
            |key: &str| Error::model(label, format!("{key} = {} is not supported", json[key]));
        fields.retain(|key, value| !value.is_null() || self.nullable.contains(&key.as_str()));
        for (key, value) in &fields {
            let required = self.fixed_value(key).and_then(|json| json.parse().ok());
            if !self.ignores(key) && !is_supported(value, required.as_ref()) {
                return Err(unsupported(key));
            }
        }
        let mut unread = Vec::new();
        let read =
            serde_ignored::deserialize(Value::from(fields), |key| unread.push(key.to_string()));
        let read = read.map_err(|error| Error::model(label, error))?;
        let is_known =
            |key: &str| self.is_open || self.ignores(key) || self.fixed_value(key).is_some();
        match unread.iter().find(|key| !is_known(key)) {
            Some(key) => Err(unsupported(key)),
            None => Ok(read),
        }
    }

    /// Reads the `config.json` of a network, if it has one.
    pub fn read_config<T: DeserializeOwned>(&self, weights: &Component) -> Result<Option<T>> {
        let label = format!("the config.json of {}", weights.label);
        let config = weights.config.as_ref();
        config.map(|json| self.read(&label, json)).transpose()
    }

    /// For a network whose sizes all come from its tensors.
    pub fn check_config(&self, weights: &Component) -> Result<()> {
        self.read_config::<Nothing>(weights).map(drop)
    }

    fn fixed_value(&self, key: &str) -> Option<&'static str> {
        let (_, value) = self.fixed.iter().find(|(fixed, _)| *fixed == key)?;
        Some(value)
    }

    fn ignores(&self, key: &str) -> bool {
        let mut ignored = self.ignored.split(' ').chain(TRAINING_KEYS.split(' '));
        key.starts_with('_') || ignored.any(|ignored| ignored == key)
    }
}

fn is_supported(value: &Value, required: Option<&Value>) -> bool {
    match (value, required) {
        (Value::Array(items), _) => items.iter().all(|item| is_supported(item, required)),
        (_, None) => value.as_u64() <= Some(MAX_SIZE),
        (Value::Object(fields), Some(required)) => fields
            .iter()
            .all(|(key, value)| is_supported(value, Some(&required[key]))),
        (Value::Number(number), Some(required)) => number.as_f64() == required.as_f64(),
        (_, Some(required)) => value == required,
    }
}
