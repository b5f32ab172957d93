//! The headers against the layout that was measured from NVIDIA's, in `tests/data/nvigi`.

use std::fmt::Write;
use std::process::Command;

use serde_json::Value;

use crate::c_hosts::compile;
use crate::support::{Sandbox, data, succeeded};

/// A program that checks each struct, default, id and number that `header` has. `prefix` begins its names.
fn checks(header: &str, prefix: &str) -> String {
    let file = flate2::read::GzDecoder::new(std::fs::File::open(data("nvigi/layout.json.gz")).unwrap());
    let (layout, is_c): (Value, _) = (serde_json::from_reader(file).unwrap(), prefix == "Nvigi");
    let (mut program, mut structs) = (String::new(), 0);
    let mut check = |claim: String| writeln!(program, "assert({claim});").unwrap();
    let entries = |name: &str| layout[name].as_object().unwrap().iter();
    let is_uid = |uid: String, text: &Value| format!("!strcmp(text_of({uid}), {text})");
    for (name, facts) in entries("structs") {
        if !header.contains(&if is_c { format!("}} Nvigi{name};") } else { format!("struct {name} {{") }) {
            continue;
        }
        let kind = format!("{prefix}{name}");
        let new = match is_c {
            true if header.contains(&format!("NVIGI_NEW_{name} ")) => format!("(({kind})NVIGI_NEW_{name})"),
            true if header.contains(&format!("NVIGI_TYPE_{name} ")) => format!("(({kind})NVIGI_NEW({name}))"),
            true => String::new(),
            false => format!("{kind}()"),
        };
        check(format!("sizeof({kind}) == {} && __alignof__({kind}) == {}", facts["size"], facts["align"]));
        if facts["uid"].is_string() && !new.is_empty() {
            check(format!(
                "{} && {new}.base.version == {}",
                is_uid(format!("{new}.base.type"), &facts["uid"]),
                facts["version"]
            ));
        }
        for field in facts["fields"].as_array().unwrap() {
            let (member, size) = (field["name"].as_str().unwrap(), &field["size"]);
            check(format!(
                "offsetof({kind}, {member}) == {} && sizeof((({kind}*)0)->{member}) == {size}",
                field["offset"]
            ));
            // Only the library makes descriptors.
            let default =
                field.get("default").filter(|_| !(new.is_empty() || is_c && name == "InferenceDataDescriptor"));
            match default {
                Some(Value::Null) => check(format!("!{new}.{member}")),
                Some(value) => {
                    check(format!("(float){new}.{member} == (float){value}{}", if value.is_u64() { "ull" } else { "" }))
                }
                None => {}
            }
        }
        structs += 1;
    }
    for (name, facts) in entries("enums") {
        for (member, value) in facts["values"].as_object().unwrap() {
            let (spelt, present) = match (member.strip_prefix('k'), is_c) {
                (Some(rest), true) => (format!("Nvigi{rest}"), header.contains(&format!("Nvigi{rest}"))),
                (Some(_), false) => {
                    (format!("nvigi::{member}"), name == "Result" || header.contains(&format!("{member} =")))
                }
                (None, true) => (format!("Nvigi{name}_{member}"), header.contains(&format!("Nvigi{name}_"))),
                (None, false) => (format!("nvigi::{name}::{member}"), header.contains(&format!("enum class {name} "))),
            };
            if present && !(is_c && name == "InferenceBackendLocations" && member == "eCloud") {
                check(format!("(int64_t){spelt} == {value}"));
            }
        }
    }
    for (name, facts) in entries("plugin_ids").filter(|(name, _)| is_c && name.contains(".sd.")) {
        let id = format!("((NvigiPluginID){})", name.to_uppercase().replace('.', "_"));
        check(format!("{} && {id}.crc24 == {}", is_uid(format!("{id}.id"), &facts["uid"]), facts["crc24"]));
    }
    for (name, facts) in entries("slots").filter(|_| !is_c) {
        check(format!("!strcmp(nvigi::{name}, {})", facts["key"]));
    }
    check(format!("NVIGI_SDK_VERSION == {}", layout["constants"]["kSDKVersion"]));
    assert!(structs >= 23, "only {structs} structs were found");
    let helper = r#"
        static const char* text_of(NvigiUID uid) {
            static char text[40];
            sprintf(text, "{%08X-%04X-%04X-", uid.data1, uid.data2, uid.data3);
            for (int i = 0; i < 8; i++) sprintf(text + strlen(text), i == 1 ? "%02X-" : i == 7 ? "%02X}" : "%02X", uid.data4[i]);
            return text;
        }"#;
    let included = if is_c { "plugin_structs.h" } else { "sd.hpp" };
    let includes = ["assert.h", "stdio.h", "string.h", included].map(|name| format!("#include \"{name}\"\n")).concat();
    format!("{includes}{helper}\nint main(void) {{\n{program}}}\n")
}

#[test]
fn both_headers_have_nvidias_layout() {
    let c = concat!(include_str!("../../include/rushlight.h"), include_str!("../nvigi/plugin_structs.h"));
    let (cpp, sandbox) = (include_str!("../../include/nvigi.hpp"), Sandbox::new());
    for (name, program) in [("layout.c", checks(c, "Nvigi")), ("layout.cpp", checks(cpp, "nvigi::"))] {
        succeeded(Command::new(compile(sandbox.write(name, program), &[])).output().unwrap());
    }
}
