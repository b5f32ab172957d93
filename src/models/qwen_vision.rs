//! The image encoder of Qwen2.5-VL (Bai et al. 2025): a vision transformer whose layers mostly attend
//! within windows, and which merges each 2×2 patches into one of the language model's tokens.

use image::RgbImage;
use serde::Deserialize;

use super::blocks::{Mlp, MlpIn};
use super::embeddings::{RopeAxis, rope_table};
use super::vit::{MEAN, STD};
use crate::error::Result;
use crate::ops::{
    Activation, Array, AttentionConfig, Epilogue, Linear, Norm, Ops, RopeLayout, Size,
};
use crate::plan::{DType, Graph, GraphCache, Module, Runtime, Traced, Tracer};
use crate::weights::{Component, Params};

const EPS: f32 = 1e-6;
const PATCH_SIZE: usize = 14;
/// The pixels along each side of a token.
pub(crate) const TOKEN_PIXELS: usize = 2 * PATCH_SIZE;
const PATCH_VALUES: usize = 3 * PATCH_SIZE * PATCH_SIZE;

#[derive(Deserialize)]
#[serde(default)]
struct VisionConfig {
    num_heads: usize,
    /// In pixels.
    window_size: usize,
    fullatt_block_indexes: Vec<usize>,
}

impl Default for VisionConfig {
    fn default() -> Self {
        Self {
            num_heads: 16,
            window_size: 112,
            fullatt_block_indexes: vec![7, 15, 23, 31],
        }
    }
}

/// An order of the tokens in which each window's are together, and windows of one size are too.
struct Windows {
    /// Each token's row and column.
    tokens: Vec<(usize, usize)>,
    /// The number of windows of each size, and the patches in each.
    runs: Vec<(usize, usize)>,
}

impl Windows {
    fn new(grid: Size, side: usize) -> Self {
        let mut windows = Vec::new();
        for top in (0..grid.height).step_by(side) {
            for left in (0..grid.width).step_by(side) {
                let columns = left..grid.width.min(left + side);
                let rows = top..grid.height.min(top + side);
                let tokens = rows.flat_map(|y| columns.clone().map(move |x| (y, x)));
                windows.push(Vec::from_iter(tokens));
            }
        }
        windows.sort_by_key(Vec::len);
        let runs = windows.chunk_by(|a, b| a.len() == b.len());
        Self {
            runs: runs.map(|run| (run.len(), 4 * run[0].len())).collect(),
            tokens: windows.concat(),
        }
    }

    /// Each patch's row and column.
    fn patches(&self) -> impl Iterator<Item = [usize; 2]> {
        let corners = [[0, 0], [0, 1], [1, 0], [1, 1]];
        let of_token =
            move |&(y, x): &(usize, usize)| corners.map(|[dy, dx]| [2 * y + dy, 2 * x + dx]);
        self.tokens.iter().flat_map(of_token)
    }
}

pub(super) struct QwenVision {
    config: VisionConfig,
    /// It was trained on pairs of frames, and sees a picture twice. llama.cpp's files have a layer for
    /// each of the two.
    patch_embed: Vec<Linear>,
    blocks: Vec<Block>,
    ln_q: Norm,
    merger: [Linear; 2],
    graphs: GraphCache<Size>,
}

impl QwenVision {
    pub fn load(weights: &Component) -> Result<Self> {
        let json = weights
            .config
            .as_ref()
            .and_then(|config| config.get("vision_config"));
        let config = json.map(VisionConfig::deserialize).transpose();
        let config = config
            .map_err(|error| weights.error(error))?
            .unwrap_or_default();
        let params = weights.params();
        let dim = params.dim("merger.ln_q.weight", 0)?;
        if !dim.is_multiple_of(4 * config.num_heads) || config.window_size < TOKEN_PIXELS {
            return Err(weights.error("its image encoder's heads or windows are of no valid size"));
        }
        let names: &[&str] = if params.contains("patch_embed.proj.weight.1") {
            &["patch_embed.proj.weight", "patch_embed.proj.weight.1"]
        } else {
            &["patch_embed.proj.weight"]
        };
        let frames = 2 / names.len();
        let patch_embed = |name: &&str| {
            let kernel = params.get(name, &[dim, 3, frames, PATCH_SIZE, PATCH_SIZE])?;
            Ok(Linear {
                weight: kernel.reshaped(&[dim, frames * PATCH_VALUES]),
                bias: None,
            })
        };
        let depth = params.count("blocks", &["norm1.weight"]);
        let merger = params.at("merger.mlp");
        Ok(Self {
            config,
            patch_embed: names.iter().map(patch_embed).collect::<Result<_>>()?,
            blocks: params.list("blocks", depth, |params, _| Block::load(params, dim))?,
            ln_q: Norm::rms(&params.at("merger.ln_q"), dim, EPS)?,
            merger: [
                Linear::load(&merger.at(0), 4 * dim, 4 * dim)?,
                Linear::load(&merger.at(2), 4 * dim, merger.dim("2.weight", 0)?)?,
            ],
            graphs: GraphCache::default(),
        })
    }

    pub fn output_dim(&self) -> usize {
        self.merger[1].outputs()
    }

    /// The tokens along each side of a picture.
    pub fn grid(image: &RgbImage) -> Size {
        let size = Size::image(image.height() as usize, image.width() as usize);
        size.map_sides(|side| side / TOKEN_PIXELS)
    }

    /// `[1, tokens, width]`, in row-major order.
    pub fn encode(&self, runtime: &dyn Runtime, image: &RgbImage) -> Result<Array> {
        let grid = Self::grid(image);
        let windows = Windows::new(grid, self.config.window_size / TOKEN_PIXELS);
        let axis = RopeAxis {
            dim: self.ln_q.size / self.config.num_heads / 2,
            period: None,
        };
        let ids = Vec::from_iter(windows.patches().map(|id| id.map(|at| at as isize)));
        let rope = rope_table(&ids, &[axis; 2], 10_000.0);
        let graph = self
            .graphs
            .get_or_trace(grid, |_| self.trace(&windows, &rope))?;
        let patches = self.patches(image, &windows);
        let by_window = runtime.bind(&graph, vec![rope])?.call(0, &[&patches])?;

        let width = by_window.width();
        let mut tokens = Array::zeros(&by_window.dims)?;
        for (token, (y, x)) in by_window.data.chunks(width).zip(windows.tokens) {
            tokens.data[(y * grid.width + x) * width..][..width].copy_from_slice(token);
        }
        Ok(tokens)
    }

    /// Each is ordered by channel, frame, y and x.
    fn patches(&self, image: &RgbImage, windows: &Windows) -> Array {
        let width = self.patch_embed[0].inputs();
        let per_channel = width / 3;
        let mut values = Vec::new();
        for [row, column] in windows.patches() {
            for index in 0..width {
                let channel = index / per_channel;
                let y = row * PATCH_SIZE + index / PATCH_SIZE % PATCH_SIZE;
                let x = column * PATCH_SIZE + index % PATCH_SIZE;
                let level = f32::from(image[(x as u32, y as u32)][channel]) / 255.0;
                values.push((level - MEAN[channel]) / STD[channel]);
            }
        }
        Array::new(&[1, values.len() / width, width], values)
    }

    fn trace(&self, windows: &Windows, rope: &Array) -> Result<Graph> {
        let tracer = Tracer::new(Module::TEXT_ENCODER);
        tracer.set_min_dtype(DType::Bf16);
        let count = rope.dims[0];
        let rope = tracer.constant(&rope.dims).keep_f32();
        let patches = tracer.input(&[1, count, self.patch_embed[0].inputs()]);
        let mut x = patches.linear(&self.patch_embed[0])?.keep_f32();
        for layer in &self.patch_embed[1..] {
            x = patches.linear_add(layer, &x)?;
        }
        let whole = [(1, count)];
        for (index, block) in self.blocks.iter().enumerate() {
            let is_full = self.config.fullatt_block_indexes.contains(&index);
            let runs = if is_full { &whole[..] } else { &windows.runs };
            x = block.forward(&x, &rope, runs, AttentionConfig::new(self.config.num_heads))?;
        }
        let tokens = x
            .norm(&self.ln_q)?
            .reshape(&[1, count / 4, 4 * self.ln_q.size])?
            .linear_with(&self.merger[0], Epilogue::activation(Activation::Gelu))?
            .linear(&self.merger[1])?;
        tracer.end_entry_point(&[&tokens.keep_f32()]);
        tracer.finish()
    }
}

struct Block {
    norm1: Norm,
    q: Linear,
    k: Linear,
    v: Linear,
    proj: Linear,
    norm2: Norm,
    mlp: Mlp,
}

impl Block {
    fn load(params: &Params, dim: usize) -> Result<Self> {
        let projection = |name| Linear::load(&params.at("attn").at(name), dim, dim);
        let mlp = params.at("mlp");
        let mlp_dim = mlp.dim("gate_proj.weight", 0)?;
        Ok(Self {
            norm1: Norm::rms(&params.at("norm1"), dim, EPS)?,
            q: projection("q")?,
            k: projection("k")?,
            v: projection("v")?,
            proj: projection("proj")?,
            norm2: Norm::rms(&params.at("norm2"), dim, EPS)?,
            mlp: Mlp {
                mlp_in: MlpIn {
                    gate_proj: Linear::load(&mlp.at("gate_proj"), dim, mlp_dim)?,
                    up_proj: Some(Linear::load(&mlp.at("up_proj"), dim, mlp_dim)?),
                    activation: Activation::Silu,
                },
                down_proj: Linear::load(&mlp.at("down_proj"), mlp_dim, dim)?,
            },
        })
    }

    /// Windows of one size are a batch. `runs` are [`Windows::runs`].
    fn forward(
        &self,
        x: &Traced,
        rope: &Traced,
        runs: &[(usize, usize)],
        config: AttentionConfig,
    ) -> Result<Traced> {
        let dim = self.norm1.size;
        let h = x.norm(&self.norm1)?;
        let q = h.linear(&self.q)?.rope(rope, RopeLayout::HalfSplit)?;
        let k = h.linear(&self.k)?.rope(rope, RopeLayout::HalfSplit)?;
        let v = h.linear(&self.v)?;
        let mut parts = Vec::new();
        let mut start = 0;
        for &(count, len) in runs {
            let end = start + count * len;
            let batch = |x: &Traced| x.narrow(1, start..end)?.reshape(&[count, len, dim]);
            let attention = batch(&q)?.attention(&batch(&k)?, &batch(&v)?, None, config)?;
            parts.push(attention.reshape(&[1, count * len, dim])?);
            start = end;
        }
        let x = Traced::concat(&Vec::from_iter(&parts), 1)?.linear_add(&self.proj, x)?;
        self.mlp.forward(&x.norm(&self.norm2)?, &x)
    }
}
