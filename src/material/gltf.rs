//! A material on a square, as one binary glTF 2.0 file.

use serde_json::json;

use super::{Material, png};

const FLOAT: u32 = 5126;
const ARRAY_BUFFER: u32 = 34962;
const REPEAT: u32 = 10497;
const CLAMP: u32 = 33071;

pub(super) fn binary(material: &Material) -> image::ImageResult<Vec<u8>> {
    // Two triangles, one metre wide, that face +Z. glTF's pictures begin at the top left.
    let corners = [[0.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.0], [1.0, 1.0], [1.0, 0.0]];
    let top = 0.5 * material.albedo.height() as f32 / material.albedo.width() as f32;
    let floats =
        |of: &dyn Fn([f32; 2]) -> Vec<f32>| corners.into_iter().flat_map(of).flat_map(f32::to_le_bytes).collect();
    let parts: [Vec<u8>; 7] = [
        floats(&|[u, v]| vec![u - 0.5, top * (1.0 - 2.0 * v), 0.0]),
        floats(&|_| vec![0.0, 0.0, 1.0]),
        floats(&|_| vec![1.0, 0.0, 0.0, 1.0]),
        floats(&|corner| corner.into()),
        png(material.albedo.clone())?,
        png(material.normal.clone())?,
        png(material.orm())?,
    ];
    let (mut data, mut views) = (Vec::new(), Vec::new());
    for (index, part) in parts.iter().enumerate() {
        views.push(json!({"buffer": 0, "byteOffset": data.len(), "byteLength": part.len()}));
        if index < 4 {
            views[index]["target"] = ARRAY_BUFFER.into();
        }
        data.extend(part);
        data.resize(data.len().next_multiple_of(4), 0);
    }
    let mut accessors = [(0, "VEC3"), (1, "VEC3"), (2, "VEC4"), (3, "VEC2")]
        .map(|(view, kind)| json!({"bufferView": view, "componentType": FLOAT, "count": 6, "type": kind}));
    (accessors[0]["min"], accessors[0]["max"]) = (json!([-0.5, -top, 0.0]), json!([0.5, top, 0.0]));
    let [down, across] = material.wraps.map(|wraps| if wraps { REPEAT } else { CLAMP });
    let (images, textures): (Vec<_>, Vec<_>) = (0..3)
        .map(|map| (json!({"bufferView": 4 + map, "mimeType": "image/png"}), json!({"source": map, "sampler": 0})))
        .unzip();
    let document = json!({
        "asset": {"version": "2.0", "generator": concat!("rushlight ", env!("CARGO_PKG_VERSION"))},
        "scene": 0, "scenes": [{"nodes": [0]}], "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0, "NORMAL": 1, "TANGENT": 2, "TEXCOORD_0": 3}, "material": 0}]}],
        "materials": [{
            "name": "material",
            "pbrMetallicRoughness": {"baseColorTexture": {"index": 0}, "metallicRoughnessTexture": {"index": 2}},
            "normalTexture": {"index": 1}, "occlusionTexture": {"index": 2},
        }],
        "textures": textures, "images": images, "samplers": [{"wrapS": across, "wrapT": down}],
        "accessors": accessors, "bufferViews": views, "buffers": [{"byteLength": data.len()}],
    });
    let mut text = document.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(4), b' ');
    let [version, whole, text_len, data_len] =
        [2, 28 + text.len() + data.len(), text.len(), data.len()].map(|number| (number as u32).to_le_bytes());
    Ok([&b"glTF"[..], &version, &whole, &text_len, b"JSON", &text, &data_len, b"BIN\0", &data].concat())
}
