//! The headers against the layout that was measured from NVIDIA's, in `tests/data/nvigi`.
//!
//! Each test generates a program that asserts every struct, default, id and constant that its
//! header declares. rushlight's own structs are compared between the two headers.

use std::fs::File;
use std::process::Command;

use flate2::read::GzDecoder;
use serde_json::{Map, Value};

use crate::c_hosts::compile;
use crate::support::{Sandbox, assert_success, data};

const PRELUDE: &str = r#"
#include <assert.h>
#include <stdio.h>
#include <string.h>

static inline int uid_is(NvigiUID uid, const char* expected) {
    const uint8_t* tail = uid.data4;
    char text[40];
    sprintf(text, "{%08X-%04X-%04X-%02X%02X-%02X%02X%02X%02X%02X%02X}",
            uid.data1, uid.data2, uid.data3,
            tail[0], tail[1], tail[2], tail[3], tail[4], tail[5], tail[6], tail[7]);
    return strcmp(text, expected) == 0;
}
"#;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Language {
    C,
    Cpp,
}

/// A header, and how its language spells the layout's names.
struct Header {
    language: Language,
    text: &'static str,
}

impl Header {
    fn has(&self, text: &str) -> bool {
        self.text.contains(text)
    }

    /// `None` if the header lacks the struct.
    fn struct_type(&self, name: &str) -> Option<String> {
        match self.language {
            Language::C if self.has(&format!("}} Nvigi{name};")) => Some(format!("Nvigi{name}")),
            Language::Cpp if self.has(&format!("struct {name} {{")) => {
                Some(format!("nvigi::{name}"))
            }
            _ => None,
        }
    }

    /// An expression for the struct with its defaults, if the header has a way to make one.
    fn default_value(&self, name: &str) -> Option<String> {
        match self.language {
            Language::Cpp => Some(format!("nvigi::{name}()")),
            Language::C if self.has(&format!("NVIGI_NEW_{name} ")) => {
                Some(format!("((Nvigi{name})NVIGI_NEW_{name})"))
            }
            Language::C if self.has(&format!("NVIGI_TYPE_{name} ")) => {
                Some(format!("((Nvigi{name})NVIGI_NEW({name}))"))
            }
            Language::C => None,
        }
    }

    /// `None` if the header lacks the member. A member that starts with `k` is a plain constant.
    fn enum_member(&self, name: &str, member: &str) -> Option<String> {
        match (self.language, member.strip_prefix('k')) {
            (Language::C, Some(constant)) => {
                let constant = format!("Nvigi{constant}");
                self.has(&constant).then_some(constant)
            }
            (Language::C, None) if name == "InferenceBackendLocations" && member == "eCloud" => {
                None
            }
            (Language::C, None) => {
                let is_declared = self.has(&format!("Nvigi{name}_"));
                is_declared.then(|| format!("Nvigi{name}_{member}"))
            }
            (Language::Cpp, Some(_)) if name == "SchedulingMode" => {
                Some(format!("nvigi::{name}::{member}"))
            }
            (Language::Cpp, Some(_)) => {
                // A macro declares the results.
                let is_declared = name == "Result" || self.has(&format!("{member} ="));
                is_declared.then(|| format!("nvigi::{member}"))
            }
            (Language::Cpp, None) => {
                let is_declared = self.has(&format!("enum class {name} "));
                is_declared.then(|| format!("nvigi::{name}::{member}"))
            }
        }
    }
}

/// The conditions that a generated program asserts.
struct Checks {
    header: Header,
    conditions: Vec<String>,
    coverage: Coverage,
}

/// How much was checked. Names are found by searching the header's text, so a search that stops
/// matching would otherwise go unnoticed.
#[derive(Debug, Default, PartialEq, Eq)]
struct Coverage {
    structs: usize,
    defaults: usize,
    enum_members: usize,
    plugin_ids: usize,
    slot_keys: usize,
}

fn object(value: &Value) -> &Map<String, Value> {
    value.as_object().unwrap()
}

impl Checks {
    fn new(header: Header) -> Self {
        let file = File::open(data("nvigi/layout.json.gz")).unwrap();
        let layout: Value = serde_json::from_reader(GzDecoder::new(file)).unwrap();
        let mut checks = Self {
            header,
            conditions: Vec::new(),
            coverage: Coverage::default(),
        };
        for (name, expected) in object(&layout["structs"]) {
            checks.add_struct(name, expected);
        }
        for (name, expected) in object(&layout["enums"]) {
            checks.add_enum(name, expected);
        }
        match checks.header.language {
            Language::C => checks.add_plugin_ids(&layout["plugin_ids"]),
            Language::Cpp => checks.add_slot_keys(&layout["slots"]),
        }
        checks.add_equal("NVIGI_SDK_VERSION", &layout["constants"]["kSDKVersion"]);
        checks
    }

    fn add(&mut self, condition: String) {
        self.conditions.push(condition);
    }

    fn add_equal(&mut self, expression: &str, expected: &Value) {
        assert!(expected.is_number(), "{expression} has no expected value");
        self.add(format!("{expression} == {expected}"));
    }

    fn add_struct(&mut self, name: &str, expected: &Value) {
        let Some(c_type) = self.header.struct_type(name) else {
            return;
        };
        self.coverage.structs += 1;
        self.add_equal(&format!("sizeof({c_type})"), &expected["size"]);
        self.add_equal(&format!("__alignof__({c_type})"), &expected["align"]);
        let fields = expected["fields"].as_array().unwrap();
        for field in fields {
            let member = field["name"].as_str().unwrap();
            self.add_equal(&format!("offsetof({c_type}, {member})"), &field["offset"]);
            self.add_equal(&format!("sizeof((({c_type}*)0)->{member})"), &field["size"]);
        }

        let Some(value) = self.header.default_value(name) else {
            return;
        };
        if expected["uid"].is_string() {
            self.add(format!("uid_is({value}.base.type, {})", expected["uid"]));
            self.add_equal(&format!("{value}.base.version"), &expected["version"]);
        }
        // Only the library makes descriptors, so the C header has no defaults for them.
        if self.header.language == Language::C && name == "InferenceDataDescriptor" {
            return;
        }
        for field in fields {
            if let Some(default) = field.get("default") {
                let member = field["name"].as_str().unwrap();
                self.add_default(&format!("{value}.{member}"), default);
            }
        }
    }

    fn add_default(&mut self, field: &str, expected: &Value) {
        self.coverage.defaults += 1;
        if expected.is_null() {
            self.add(format!("!{field}"));
        } else if expected.is_u64() {
            self.add(format!("(float){field} == (float){expected}ull"));
        } else {
            self.add(format!("(float){field} == (float){expected}"));
        }
    }

    fn add_enum(&mut self, name: &str, expected: &Value) {
        for (member, value) in object(&expected["values"]) {
            if let Some(member) = self.header.enum_member(name, member) {
                self.coverage.enum_members += 1;
                self.add_equal(&format!("(int64_t){member}"), value);
            }
        }
    }

    fn add_plugin_ids(&mut self, plugins: &Value) {
        for (name, expected) in object(plugins) {
            if name.contains(".sd.") {
                self.coverage.plugin_ids += 1;
                let initializer = name.to_uppercase().replace('.', "_");
                let id = format!("((NvigiPluginID){initializer})");
                self.add(format!("uid_is({id}.id, {})", expected["uid"]));
                self.add_equal(&format!("{id}.crc24"), &expected["crc24"]);
            }
        }
    }

    fn add_slot_keys(&mut self, slots: &Value) {
        for (name, expected) in object(slots) {
            self.coverage.slot_keys += 1;
            self.add(format!("strcmp(nvigi::{name}, {}) == 0", expected["key"]));
        }
    }
}

/// Compiles and runs a program that asserts the conditions, as `file_name`.
fn assert_all(conditions: &[String], file_name: &str, include: &str) {
    let mut source = format!("#include \"{include}\"\n{PRELUDE}\nint main(void) {{\n");
    for condition in conditions {
        source += &format!("    assert({condition});\n");
    }
    source += "}\n";
    let sandbox = Sandbox::new();
    let program = compile(sandbox.write(file_name, source), &[]);
    assert_success(Command::new(program).output().unwrap());
}

#[test]
fn the_c_header_has_nvidias_layout() {
    let checks = Checks::new(Header {
        language: Language::C,
        text: concat!(
            include_str!("../../include/rushlight.h"),
            include_str!("../nvigi/plugin_structs.h")
        ),
    });
    assert_all(&checks.conditions, "layout.c", "plugin_structs.h");
    let expected = Coverage {
        structs: 33,
        defaults: 106,
        enum_members: 95,
        plugin_ids: 4,
        slot_keys: 0,
    };
    assert_eq!(checks.coverage, expected);
}

#[test]
fn the_cpp_header_has_nvidias_layout() {
    let checks = Checks::new(Header {
        language: Language::Cpp,
        text: concat!(
            include_str!("../../include/nvigi.hpp"),
            include_str!("../../include/nvigi_sd.h")
        ),
    });
    assert_all(&checks.conditions, "layout.cpp", "sd.hpp");
    let expected = Coverage {
        structs: 24,
        defaults: 117,
        enum_members: 120,
        plugin_ids: 0,
        slot_keys: 6,
    };
    assert_eq!(checks.coverage, expected);
}

/// The name that a line of a C++ struct declares, as in `float strength = 0.9f;` or `bool fast{};`.
fn member_name(line: &str) -> Option<&str> {
    let declaration = line.strip_suffix(';')?.split(['{', '=']).next()?;
    declaration.split_whitespace().last()
}

#[test]
fn rushlights_own_structs_are_alike_in_c_and_cpp() {
    let header = include_str!("../../include/nvigi_sd.h");
    let mut conditions = Vec::new();
    for declaration in header.split("\nstruct Rushlight").skip(1) {
        let (name, rest) = declaration.split_once(" {").unwrap();
        let (body, _) = rest.split_once("\n};").unwrap();
        let c = format!("NvigiRushlight{name}");
        let cpp = format!("nvigi::Rushlight{name}");
        conditions.push(format!("sizeof({c}) == sizeof({cpp})"));
        for member in body.lines().filter_map(member_name) {
            conditions.push(format!(
                "offsetof({c}, {member}) == offsetof({cpp}, {member})"
            ));
            conditions.push(format!("sizeof({c}::{member}) == sizeof({cpp}::{member})"));
        }
    }
    // Six structs, with 41 members between them.
    assert_eq!(conditions.len(), 6 + 2 * 41);
    assert_all(&conditions, "own_layout.cpp", "nvigi_sd.h");
}
