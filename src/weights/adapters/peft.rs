//! PEFT's settings of an adapter, which stand in for the `alpha` tensors of other trainers.

use std::collections::BTreeMap;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::Result;
use crate::weights::schema::Schema;

const SCHEMA: Schema = Schema {
    fixed: &[("fan_in_fan_out", "false"), ("use_qalora", "false")],
    // These concern training, or say what the tensors show.
    ignored: "peft_type peft_version task_type inference_mode auto_mapping base_model_name_or_path \
              revision runtime_config target_modules target_parameters exclude_modules \
              modules_to_save layers_to_transform layers_pattern bias lora_bias use_dora \
              lora_dropout rank_dropout rank_dropout_scale module_dropout init_weights \
              loftq_config eva_config megatron_core qalora_group_size ensure_weight_tying \
              use_effective_conv2d decompose_both decompose_factor",
    ..Schema::EMPTY
};

/// The initializations that leave the model's own weights as they are.
const PLAIN_INITIALIZATIONS: &[&str] = &["gaussian", "eva", "orthogonal"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Json {
    r: Option<f32>,
    #[serde(alias = "alpha")]
    lora_alpha: Option<f32>,
    use_rslora: bool,
    rank_pattern: BTreeMap<String, f32>,
    alpha_pattern: BTreeMap<String, f32>,
    init_lora_weights: Value,
}

/// A number for all layers, but for those whose names end in a pattern.
struct PerLayer {
    default: Option<f32>,
    patterns: Vec<(Regex, f32)>,
}

impl PerLayer {
    fn new(default: Option<f32>, patterns: BTreeMap<String, f32>) -> Result<Self, String> {
        let mut compiled = Vec::new();
        for (pattern, value) in patterns {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            compiled.push((
                regex.map_err(|_| format!("the pattern {pattern:?}"))?,
                value,
            ));
        }
        Ok(Self {
            default,
            patterns: compiled,
        })
    }

    fn at(&self, layer: &str) -> Option<f32> {
        let found = self
            .patterns
            .iter()
            .find(|(regex, _)| regex.is_match(layer));
        found.map(|&(_, value)| value).or(self.default)
    }
}

struct NetworkConfig {
    rank: PerLayer,
    alpha: PerLayer,
    /// rsLoRA (Kalajdzievski 2023).
    is_rank_stabilized: bool,
}

impl NetworkConfig {
    fn new(json: Json) -> Result<Self, String> {
        if let Some(method) = json.init_lora_weights.as_str()
            && !PLAIN_INITIALIZATIONS.contains(&method)
        {
            return Err(format!("init_lora_weights = {method:?}"));
        }
        Ok(Self {
            rank: PerLayer::new(json.r, json.rank_pattern)?,
            alpha: PerLayer::new(json.lora_alpha, json.alpha_pattern)?,
            is_rank_stabilized: json.use_rslora,
        })
    }
}

/// By the prefix of a network's tensors, such as `unet.`, which may be empty.
#[derive(Default)]
pub(super) struct PeftConfig(BTreeMap<String, NetworkConfig>);

impl PeftConfig {
    /// Reads an `adapter_config.json`, or diffusers' `lora_adapter_metadata`, whose keys have their
    /// network's prefix.
    pub fn parse(label: &str, text: &str) -> Result<Self> {
        let label = format!("the PEFT settings of {label}");
        let error = |problem: String| crate::Error::model(&label, problem);
        let fields: Map<String, Value> =
            serde_json::from_str(text).map_err(|problem| error(problem.to_string()))?;
        let mut networks: BTreeMap<String, Value> = BTreeMap::new();
        for (key, value) in fields {
            let (prefix, key) = key.split_at(key.find('.').map_or(0, |dot| dot + 1));
            networks.entry(prefix.into()).or_default()[key] = value;
        }
        let mut config = Self::default();
        for (prefix, json) in networks {
            let network = NetworkConfig::new(SCHEMA.read(&label, &json)?);
            let network =
                network.map_err(|setting| error(format!("{setting} is not supported")))?;
            config.0.insert(prefix, network);
        }
        Ok(config)
    }

    /// What multiplies the update of `module`, if the settings say. `rank` is that of its tensors.
    pub fn scale(&self, module: &str, rank: Option<usize>) -> Option<f32> {
        let module = module.replace("base_model.model.", "");
        let (network, layer) = self
            .0
            .iter()
            .rev()
            .find_map(|(prefix, network)| Some((network, module.strip_prefix(prefix)?)))?;
        let rank = rank.map(|rank| rank as f32).or(network.rank.at(layer))?;
        let divisor = if network.is_rank_stabilized {
            rank.sqrt()
        } else {
            rank
        };
        Some(network.alpha.at(layer)? / divisor)
    }
}
