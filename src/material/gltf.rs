//! A material on a quad, as one binary glTF 2.0 file.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde_json::{Value, json};

use super::export::MapKind;
use super::format::{Encoded, MapFormat};
use super::maps::Material;
use crate::picture::raster::Raster;
use crate::progress::Monitor;

const HEADER_LEN: usize = 12;
const CHUNK_HEADER_LEN: usize = 8;
/// Ours is far shorter, even with two prompts of the longest.
const MAX_JSON_LEN: u64 = 4 << 20;

const FLOAT: u32 = 5126;
const ARRAY_BUFFER: u32 = 34962;
const REPEAT: u32 = 10497;
const CLAMP_TO_EDGE: u32 = 33071;

/// The texture coordinates of two triangles. glTF's origin is the top left.
const UVS: [[f32; 2]; 6] = [
    [0.0, 0.0],
    [0.0, 1.0],
    [1.0, 1.0],
    [0.0, 0.0],
    [1.0, 1.0],
    [1.0, 0.0],
];

/// The file's binary buffer, and its buffer views.
#[derive(Default)]
struct Buffer {
    /// Each view's bytes, padded to four.
    pieces: Vec<Vec<u8>>,
    len: usize,
    views: Vec<Value>,
}

impl Buffer {
    /// Returns the index of the new view.
    fn add_view(&mut self, mut bytes: Vec<u8>) -> usize {
        let view = json!({"buffer": 0, "byteOffset": self.len, "byteLength": bytes.len()});
        self.views.push(view);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        self.len += bytes.len();
        self.pieces.push(bytes);
        self.views.len() - 1
    }

    /// Adds a vertex attribute, and returns its accessor.
    fn add_attribute<const N: usize>(&mut self, vertices: &[[f32; N]]) -> Value {
        let floats = vertices.as_flattened();
        let bytes: Vec<u8> = floats.iter().flat_map(|v| v.to_le_bytes()).collect();
        let view = self.add_view(bytes);
        self.views[view]["target"] = ARRAY_BUFFER.into();
        json!({
            "bufferView": view,
            "componentType": FLOAT,
            "count": vertices.len(),
            "type": format!("VEC{N}"),
        })
    }
}

/// The quad is one metre wide, and faces +Z.
pub(super) fn encode_glb(raster: Raster, material: &Material, extras: Value) -> Encoded {
    let mut buffer = Buffer::default();

    let top = 0.5 * material.albedo.height() as f32 / material.albedo.width() as f32;
    let mut position =
        buffer.add_attribute(&UVS.map(|[u, v]| [u - 0.5, top * (1.0 - 2.0 * v), 0.0]));
    position["min"] = json!([-0.5, -top, 0.0]);
    position["max"] = json!([0.5, top, 0.0]);
    let normal = buffer.add_attribute(&[[0.0, 0.0, 1.0]; UVS.len()]);
    let tangent = buffer.add_attribute(&[[1.0, 0.0, 0.0, 1.0]; UVS.len()]);
    let texcoord = buffer.add_attribute(&UVS);

    let mut images = Vec::new();
    let mut textures = Vec::new();
    for kind in [MapKind::Albedo, MapKind::Normal, MapKind::Orm] {
        let view = buffer.add_view(material.encode_map(raster, kind, MapFormat::Png)?);
        textures.push(json!({"source": images.len(), "sampler": 0}));
        images.push(json!({"bufferView": view, "mimeType": "image/png"}));
    }

    let document = json!({
        "asset": {"version": "2.0", "generator": concat!("rushlight ", env!("CARGO_PKG_VERSION"))},
        "extras": {"rushlight": extras},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{
            "primitives": [{
                "attributes": {"POSITION": 0, "NORMAL": 1, "TANGENT": 2, "TEXCOORD_0": 3},
                "material": 0,
            }],
        }],
        "materials": [{
            "name": material.name(),
            "pbrMetallicRoughness": {
                "baseColorTexture": {"index": 0},
                "metallicRoughnessTexture": {"index": 2},
            },
            "normalTexture": {"index": 1},
            "occlusionTexture": {"index": 2},
        }],
        "textures": textures,
        "images": images,
        "samplers": [{
            "wrapS": wrap_mode(material.circular.x),
            "wrapT": wrap_mode(material.circular.y),
        }],
        "accessors": [position, normal, tangent, texcoord],
        "bufferViews": buffer.views,
        "buffers": [{"byteLength": buffer.len}],
    });
    glb_container(&document, &buffer, raster.monitor)
}

/// What [`encode_glb`] was given as `extras`, or `None` for a file that it did not write.
pub(super) fn read_extras(path: &Path) -> io::Result<Option<Value>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start((HEADER_LEN + CHUNK_HEADER_LEN) as u64))?;
    let json = BufReader::new(file.take(MAX_JSON_LEN));
    let mut documents = serde_json::Deserializer::from_reader(json).into_iter::<Value>();
    let document = documents.next().and_then(Result::ok);
    Ok(document.and_then(|mut json| Some(json.pointer_mut("/extras/rushlight")?.take())))
}

fn wrap_mode(circular: bool) -> u32 {
    if circular { REPEAT } else { CLAMP_TO_EDGE }
}

/// The header, the JSON chunk and the binary chunk.
fn glb_container(document: &Value, buffer: &Buffer, monitor: &Monitor) -> Encoded {
    const VERSION: u32 = 2;
    let mut json = document.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(4), b' ');
    let file_len = HEADER_LEN + 2 * CHUNK_HEADER_LEN + json.len() + buffer.len;
    let mut bytes = Vec::with_capacity(file_len);
    bytes.extend(b"glTF");
    bytes.extend(VERSION.to_le_bytes());
    bytes.extend((file_len as u32).to_le_bytes());
    bytes.extend((json.len() as u32).to_le_bytes());
    bytes.extend(b"JSON");
    bytes.extend(json);
    bytes.extend((buffer.len as u32).to_le_bytes());
    bytes.extend(b"BIN\0");
    for piece in &buffer.pieces {
        monitor.append(&mut bytes, piece)?;
    }
    Ok(bytes)
}
