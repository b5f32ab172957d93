//! Which part of a tensor some units of an op touch. Only that part has to fit in a binding.

use std::ops::Range;

use crate::ops::{Conv, ConvAxis, Size};
use crate::plan::View;

/// Elements, counted from a view's first.
pub(super) struct Region {
    pub elements: Range<isize>,
    /// The image that they are in, if they may pass its ends and wrap around.
    pub ring: Option<Range<isize>>,
}

impl Region {
    pub fn elements(elements: Range<usize>) -> Self {
        Self {
            elements: elements.start as isize..elements.end as isize,
            ring: None,
        }
    }

    pub fn rows(matrix: &View, rows: Range<usize>) -> Self {
        let stride = matrix.row_stride();
        Self::elements(rows.start * stride..(rows.end - 1) * stride + matrix.width())
    }
}

/// The smallest box that holds a range of flat indices, as a range for each of `lens`, which are
/// innermost first.
pub(super) fn bounding_box(indices: &Range<usize>, lens: &[usize]) -> Vec<Range<usize>> {
    let mut first = indices.start;
    let mut last = indices.end - 1;
    let mut ranges = Vec::new();
    for &len in lens {
        if first / len == last / len {
            ranges.push(first % len..last % len + 1);
        } else {
            ranges.push(0..len);
        }
        first /= len;
        last /= len;
    }
    ranges
}

/// The offsets from a box's first corner to its last.
pub(super) fn strided_span(ranges: &[Range<usize>], strides: &[usize]) -> Range<usize> {
    let mut span = 0..1;
    for (range, stride) in ranges.iter().zip(strides) {
        span.start += range.start * stride;
        span.end += (range.end - 1) * stride;
    }
    span
}

/// The input indices under some outputs of an axis, which may be out of range.
fn receptive_field(axis: &ConvAxis, outputs: &Range<usize>) -> Range<isize> {
    let first = axis.unpadded(outputs.start * axis.stride);
    let last = axis.unpadded((outputs.end - 1) * axis.stride + axis.kernel - 1);
    first..last + 1
}

fn inputs_read(axis: &ConvAxis, outputs: &Range<usize>, len: usize) -> Range<usize> {
    if axis.circular {
        return 0..len;
    }
    let field = receptive_field(axis, outputs);
    field.start.max(0) as usize..len.min(field.end as usize)
}

/// What some rows of a convolution's result read of `x`. An unrolled one takes one image at a time,
/// and gives `None` for more.
pub(super) fn conv_input(
    x: &View,
    conv: &Conv,
    is_unrolled: bool,
    rows: &Range<usize>,
) -> Option<Region> {
    let input = Size::of(&x.dims);
    let output = conv.output_size(input);
    let input_frames = input.frames.unwrap_or(1);
    let lens = [
        output.width,
        output.height,
        output.frames.unwrap_or(1),
        x.dims[0],
    ];
    let outputs = bounding_box(rows, &lens);
    let frames = inputs_read(&conv.time, &outputs[2], input_frames);
    let images = strided_span(&[frames, outputs[3].clone()], &[1, input_frames]);
    if !is_unrolled {
        let lines = inputs_read(&conv.y, &outputs[1], input.height);
        let lines = strided_span(&[lines, images], &[1, input.height]);
        return Some(Region::rows(
            x,
            lines.start * input.width..lines.end * input.width,
        ));
    }
    if images.len() > 1 {
        return None;
    }
    let line_len = (input.width * x.row_stride()) as isize;
    let image_len = input.height as isize * line_len;
    let start = images.start as isize * image_len;
    let lines = receptive_field(&conv.y, &outputs[1]);
    Some(Region {
        elements: start + lines.start * line_len..start + lines.end * line_len,
        ring: Some(start..start + image_len),
    })
}
