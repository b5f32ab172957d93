//! A prompt through a Qwen language model, in the way of each family that has one.

use super::qwen::{EPS, KLEIN_LAYERS, LanguageModel, MASKED};
use super::qwen_vision::QwenVision;
use crate::error::{Error, Result};
use crate::ops::{Array, Norm, Ops};
use crate::plan::{DType, Graph, GraphCache, Module, Runtime, Tracer};
use crate::text::{Prompt, Tokenizer, qwen_chat_chunk, qwen_message};
use crate::weights::{Component, Schema};

/// FLUX.2 Klein's prompts are padded to this many tokens, and its denoiser sees the padding.
const KLEIN_TOKENS: usize = 512;
/// Its keys are computed for a multiple of this many tokens, so that most prompts share one graph.
const KEY_BUCKET: usize = 64;

const QWEN3_SCHEMA: Schema = Schema {
    fixed: &[
        ("hidden_act", "\"silu\""),
        ("rms_norm_eps", "1e-6"),
        (
            "rope_parameters",
            r#"{"rope_theta": 1e6, "rope_type": "default"}"#,
        ),
        ("rope_scaling", "null"),
        ("rope_theta", "1e6"),
        ("use_sliding_window", "false"),
    ],
    is_open: true,
    ..Schema::EMPTY
};

#[derive(Clone, Copy, PartialEq)]
struct GraphKey {
    tokens: usize,
    /// The tokens that the mask covers, if there is padding.
    keys: Option<usize>,
}

pub(super) struct QwenEncoder {
    tokenizer: Tokenizer,
    model: LanguageModel,
    /// Counted from 1. The layers after the last are never loaded.
    output_layers: Vec<usize>,
    norm: Option<Norm>,
    graphs: GraphCache<GraphKey>,
}

fn layer_count(weights: &Component) -> usize {
    weights.count(|index| format!("model.layers.{index}"))
}

pub(super) fn is_qwen3(weights: &Component) -> bool {
    weights.has("model.layers.0.self_attn.q_norm")
}

/// transformers has Qwen2.5-VL's settings at the top of its config, or under `text_config`.
fn text_config(weights: &Component) -> &serde_json::Value {
    let config = weights.config.as_ref().unwrap_or(&serde_json::Value::Null);
    config.get("text_config").unwrap_or(config)
}

impl QwenEncoder {
    pub fn load_for_klein(weights: &Component) -> Result<Self> {
        Self::load(weights, KLEIN_LAYERS.to_vec())
    }

    /// A file that lacks the last norm has been cut short for FLUX.2 Klein.
    pub fn load_to_penultimate_layer(weights: &Component) -> Result<Self> {
        let count = layer_count(weights);
        if count == KLEIN_LAYERS[2] && !weights.has("model.norm") {
            let problem =
                "it has only the layers that FLUX.2 Klein needs: convert the original again";
            return Err(weights.error(problem));
        }
        Self::load(weights, vec![count.max(2) - 1])
    }

    /// For a file that no family has asked for yet.
    pub fn load_as_far_as_stored(weights: &Component) -> Result<Self> {
        if weights.has("model.norm") {
            Self::load_whole(weights)
        } else {
            Self::load(weights, vec![layer_count(weights).max(1)])
        }
    }

    /// With all its layers and its last norm.
    fn load_whole(weights: &Component) -> Result<Self> {
        let mut encoder = Self::load(weights, vec![layer_count(weights).max(1)])?;
        let norm = weights.params().at("model.norm");
        encoder.norm = Some(Norm::rms(&norm, encoder.model.hidden_size(), EPS)?);
        Ok(encoder)
    }

    fn load(weights: &Component, output_layers: Vec<usize>) -> Result<Self> {
        let depth = output_layers[output_layers.len() - 1];
        for index in depth..layer_count(weights) {
            weights.skip(&format!("model.layers.{index}"));
        }
        weights.skip("model.norm");
        weights.skip("lm_head");
        let mut head_dim = None;
        if is_qwen3(weights) {
            QWEN3_SCHEMA.check_config(weights)?;
        } else {
            let width = weights.dim("model.embed_tokens.weight", 1)?;
            let heads = text_config(weights)["num_attention_heads"].as_u64();
            let stated = heads.and_then(|heads| width.checked_div(heads as usize));
            head_dim = Some(stated.unwrap_or(128).max(1));
        }
        Ok(Self {
            model: LanguageModel::load(&weights.params(), depth, head_dim)?,
            tokenizer: Tokenizer::qwen(&weights.label, weights.vocabulary.as_deref())?,
            output_layers,
            norm: None,
            graphs: GraphCache::default(),
        })
    }

    pub fn output_dim(&self) -> usize {
        self.output_layers.len() * self.model.hidden_size()
    }

    pub fn encode_for_klein(&self, runtime: &dyn Runtime, prompt: &Prompt) -> Result<Array> {
        let (chunk, unpadded_len) = qwen_chat_chunk(&self.tokenizer, prompt, KLEIN_TOKENS)?;
        let tokens = chunk.ids.len();
        let keys = unpadded_len.next_multiple_of(KEY_BUCKET).min(tokens);
        let mut mask = Array::filled(&[1, 1, 1, keys], 0.0);
        mask.data[unpadded_len..].fill(MASKED);
        let rope = self.model.rope_table(0..tokens);
        self.run(runtime, &self.embed(runtime, &chunk.ids)?, rope, Some(mask))
    }

    /// The prompt as a user's message, without padding.
    pub fn encode_message(&self, runtime: &dyn Runtime, prompt: &Prompt) -> Result<Array> {
        let mut ids = vec![self.tokenizer.start];
        ids.extend(qwen_message(&self.tokenizer, "user\n", prompt)?);
        let rope = self.model.rope_table(0..ids.len());
        self.run(runtime, &self.embed(runtime, &ids)?, rope, None)
    }

    fn embed(&self, runtime: &dyn Runtime, ids: &[u32]) -> Result<Array> {
        let rows: Vec<usize> = ids.iter().map(|&id| id as usize).collect();
        runtime.gather_rows(&self.model.embed_tokens, &rows)
    }

    fn run(
        &self,
        runtime: &dyn Runtime,
        embeddings: &Array,
        rope: Array,
        mask: Option<Array>,
    ) -> Result<Array> {
        let key = GraphKey {
            tokens: embeddings.dims[1],
            keys: mask.as_ref().map(Array::width),
        };
        let graph = self.graphs.get_or_trace(key, |&key| self.trace(key))?;
        let constants = [rope].into_iter().chain(mask).collect();
        runtime.bind(&graph, constants)?.call(0, &[embeddings])
    }

    fn trace(&self, GraphKey { tokens, keys }: GraphKey) -> Result<Graph> {
        let tracer = Tracer::new(Module::TEXT_ENCODER);
        tracer.set_min_dtype(DType::Bf16);
        let rope = tracer
            .constant(&[tokens, self.model.head_dim / 2 * 2])
            .keep_f32();
        let mask = keys.map(|keys| tracer.constant(&[1, 1, 1, keys]));
        let embeddings = tracer.input(&[1, tokens, self.model.hidden_size()]);
        let mut x = self
            .model
            .run(embeddings, &rope, mask.as_ref(), &self.output_layers)?;
        if let Some(norm) = &self.norm {
            x = x.norm(norm)?.keep_f32();
        }
        tracer.end_entry_point(&[&x]);
        tracer.finish()
    }
}

/// The system messages that Qwen-Image was trained with.
const DESCRIBING: &str = "Describe the image by detailing the color, shape, size, texture, \
    quantity, text, spatial relationships of the objects and background:";
const EDITING: &str = "Describe the key features of the input image (color, shape, size, texture, \
    objects, background), then explain how the user's text instruction should alter or modify the \
    image. Generate a new image that meets the user's requirements while maintaining consistency \
    with the original input where appropriate.";

/// A prompt and its pictures through Qwen2.5-VL.
pub(super) struct QwenVlEncoder {
    pub text: QwenEncoder,
    vision: Option<QwenVision>,
    /// Whether the message has "Picture 1: " before the first picture, and so on.
    numbers_pictures: bool,
    /// RoPE's pairs for time and for y. The rest are for x.
    mrope_section: [usize; 2],
}

/// A message as it is put together.
#[derive(Default)]
struct Message {
    embeddings: Vec<Array>,
    /// Time, y and x. For text they are equal.
    positions: Vec<[usize; 3]>,
    next_position: usize,
}

impl Message {
    fn add_text(&mut self, embeddings: Array) {
        let end = self.next_position + embeddings.dims[1];
        self.positions
            .extend((self.next_position..end).map(|at| [at; 3]));
        self.next_position = end;
        self.embeddings.push(embeddings);
    }

    fn add_picture(&mut self, embeddings: Array, columns: usize) {
        let start = self.next_position;
        let count = embeddings.dims[1];
        let position = |index: usize| [start, start + index / columns, start + index % columns];
        self.positions.extend((0..count).map(position));
        self.next_position += columns.max(count / columns);
        self.embeddings.push(embeddings);
    }
}

impl QwenVlEncoder {
    pub fn load(
        weights: &Component,
        vision_weights: Option<&Component>,
        numbers_pictures: bool,
    ) -> Result<Self> {
        let text = QwenEncoder::load_whole(weights)?;
        let vision = vision_weights.map(QwenVision::load).transpose()?;
        if let (Some(vision), Some(weights)) = (&vision, vision_weights) {
            weights.check_size("output's width", vision.output_dim(), text.output_dim())?;
        }
        let config = text_config(weights);
        let rope = config
            .get("rope_parameters")
            .unwrap_or(&config["rope_scaling"]);
        let section = |axis: usize, eighths: usize| {
            let stated = rope["mrope_section"][axis].as_u64();
            stated.map_or(eighths * text.model.head_dim / 16, |pairs| pairs as usize)
        };
        Ok(Self {
            mrope_section: [section(0, 2), section(1, 3)],
            text,
            vision,
            numbers_pictures,
        })
    }

    /// The encoding of what follows the system message.
    pub fn encode(&self, runtime: &dyn Runtime, prompt: &Prompt) -> Result<Array> {
        let tokenizer = &self.text.tokenizer;
        let embed = |text: &str| self.text.embed(runtime, &tokenizer.encode(text, false)?);
        let system = if prompt.images.is_empty() {
            DESCRIBING
        } else {
            EDITING
        };
        let mut message = Message::default();
        message.add_text(embed(&format!(
            "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
        ))?);
        let skipped = message.positions.len();
        for (number, image) in (1..).zip(&prompt.images) {
            let lacking =
                || Error::setting("llm_vision", "editing needs Qwen2.5-VL's image encoder");
            let tokens = self
                .vision
                .as_ref()
                .ok_or_else(lacking)?
                .encode(runtime, image)?;
            if self.numbers_pictures {
                message.add_text(embed(&format!("Picture {number}: "))?);
            }
            message.add_text(embed("<|vision_start|>")?);
            message.add_picture(tokens, QwenVision::grid(image).width);
            message.add_text(embed("<|vision_end|>")?);
        }
        message.add_text(
            self.text
                .embed(runtime, &qwen_message(tokenizer, "", prompt)?)?,
        );

        let embeddings = Array::concat(&message.embeddings, 1);
        let rope = self.rope_table(&message.positions);
        let mut hidden = self.text.run(runtime, &embeddings, rope, None)?;
        hidden.data.drain(..skipped * hidden.width());
        hidden.dims[1] -= skipped;
        Ok(hidden)
    }

    /// Multimodal RoPE: each section of the frequencies follows one coordinate.
    fn rope_table(&self, positions: &[[usize; 3]]) -> Array {
        let table_of = |axis: usize| {
            self.text
                .model
                .rope_table(positions.iter().map(|at| at[axis]))
        };
        let tables = [0, 1, 2].map(table_of);
        let [time_pairs, y_pairs] = self.mrope_section;
        let pairs = tables[0].width() / 2;
        let value = |index: usize| {
            let pair = index % pairs;
            let axis = usize::from(pair >= time_pairs)
                + usize::from(pair >= time_pairs.saturating_add(y_pairs));
            tables[axis].data[index]
        };
        Array::new(
            &tables[0].dims,
            (0..tables[0].data.len()).map(value).collect(),
        )
    }
}
