//! Reading the JSON that `fit` and `bench` print. A missing key fails the test.

use std::fmt;

use serde_json::Value;

pub const GIB: f64 = (1u64 << 30) as f64;

/// Its methods take a path of keys joined by dots, such as `peak_bytes.cuda0`.
pub struct JsonReport(Value);

impl JsonReport {
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        match text.parse() {
            Ok(value) => Self(value),
            Err(error) => panic!("{error}: {text:?}"),
        }
    }

    fn find(&self, path: &str) -> Option<&Value> {
        self.0.pointer(&format!("/{}", path.replace('.', "/")))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> &Value {
        match self.find(path) {
            Some(value) if !value.is_null() => value,
            _ => panic!("{path} is missing from {self}"),
        }
    }

    /// Only the last key of `path` may be missing.
    #[track_caller]
    pub fn assert_absent(&self, path: &str) {
        if let Some((parent, _)) = path.rsplit_once('.') {
            assert!(self.get(parent).is_object(), "{parent} in {self}");
        }
        assert!(self.find(path).is_none(), "{path} is in {self}");
    }

    #[track_caller]
    pub fn u64(&self, path: &str) -> u64 {
        self.get(path).as_u64().unwrap()
    }

    /// A number of bytes, in GiB.
    #[track_caller]
    pub fn gib(&self, path: &str) -> f64 {
        self.u64(path) as f64 / GIB
    }

    /// A list of command-line arguments, joined by spaces.
    #[track_caller]
    pub fn args(&self, path: &str) -> String {
        let args: Vec<String> = serde_json::from_value(self.get(path).clone()).unwrap();
        args.join(" ")
    }

    /// The sum of `key` over a module's rows in a `fit` report, in GiB.
    #[track_caller]
    pub fn module_gib(&self, module: &str, key: &str) -> f64 {
        let mut sizes = Vec::new();
        for index in 0..self.get("modules").as_array().unwrap().len() {
            if self.get(&format!("modules.{index}.module")) == module {
                sizes.push(self.gib(&format!("modules.{index}.{key}")));
            }
        }
        assert!(!sizes.is_empty(), "{module} is missing from {self}");
        sizes.iter().sum()
    }
}

impl fmt::Display for JsonReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
