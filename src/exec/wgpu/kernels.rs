//! The embedded WGSL, and how a kernel's source is put together from it.

use super::Abilities;
use crate::exec::gpu::Precision;

macro_rules! wgsl {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../../../kernels/wgsl/", $file, ".wgsl"))),*) };
}

/// One variant of one entry point. Sizes are parameters, so a model needs only a few dozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub entry: &'static str,
    pub precision: Precision,
    /// Whether the rows of the result, and of x, are whole fours. The other operands' rows are as long as the result's.
    pub wide: [bool; 2],
    /// The weight's, as `Encoding::number`.
    pub encoding: usize,
    pub conv: bool,
    /// The side of a product's tiles, or attention's chunks.
    pub size: usize,
}

impl Kernel {
    pub fn new(entry: &'static str, precision: Precision, width: usize) -> Self {
        Self { entry, precision, wide: [width.is_multiple_of(4); 2], encoding: 1, conv: false, size: 64 }
    }

    pub fn source(&self, abilities: &Abilities) -> String {
        let Self { entry, precision, wide, encoding, conv, size } = *self;
        let cooperates = abilities.cooperative && entry == "product" && precision == Precision::F16 && size == 128;
        let sum = if abilities.subgroups { wgsl!("sum_subgroups") } else { wgsl!("sum_shared") };
        let write = if wide[0] { wgsl!("write_wide") } else { wgsl!("write_narrow") };
        let body: &[&str] = match entry {
            "product" if cooperates => &[write, wgsl!("finish", "encodings", "product", "product_cooperative")],
            "product" | "reduce" => &[write, wgsl!("finish", "encodings", "product", "product_tiles")],
            "prepare" => &[wgsl!("encodings", "prepare")],
            "attention" => &[write, wgsl!("attention")],
            "norm" => &[write, sum, wgsl!("norm")],
            "group_moments" | "group_affine" | "group_apply" => &[write, sum, wgsl!("group_norm")],
            "elementwise" => &[write, wgsl!("finish", "elementwise")],
            "rope" => &[write, wgsl!("rope")],
            "copy" => &[write, wgsl!("copy")],
            "from_pixels" => &[write, wgsl!("from_pixels")],
            _ => &[wgsl!("to_pixels")],
        };
        let read = |(name, slot, wide): (&str, &str, bool)| {
            if wide { wgsl!("read_wide") } else { wgsl!("read_narrow") }.replace("NAME", name).replace("SLOT", slot)
        };
        let enables =
            [(precision == Precision::F16, "enable f16;\n"), (cooperates, "enable wgpu_cooperative_matrix;\n")];
        format!(
            "{}alias T = {precision};\nconst ENCODING = {encoding}u;\nconst CONV = {conv};\nconst SIDE = {size}u;\nconst CHUNKS = {size}u;\n{}{}{}",
            String::from_iter(enables.iter().filter(|enable| enable.0).map(|enable| enable.1)),
            wgsl!("common"),
            [("x", "1", wide[1]), ("u", "2", wide[0]), ("v", "3", wide[0])].map(read).concat(),
            body.concat(),
        )
    }
}

#[cfg(test)]
mod tests {
    use wgpu::naga::front::wgsl;
    use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;

    /// No software adapter can run this variant, so the compiler's word is all that there is.
    #[test]
    fn the_cooperative_product_is_valid() {
        let abilities = Abilities { cooperative: true, ..Abilities::usual(Default::default()) };
        let source = Kernel { size: 128, conv: true, ..Kernel::new("product", Precision::F16, 4) }.source(&abilities);
        assert!(source.contains("coopMultiplyAdd"));
        let module = wgsl::parse_str(&source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
        Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    }
}
