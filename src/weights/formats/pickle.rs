//! Python's pickle format, parsed as data.
//!
//! A pickle is a program that names functions to call. This parser only records the calls, so
//! nothing in a file can run. Objects refer to each other by index, so cycles and deep nesting need
//! no recursion.

use std::collections::HashMap;

use super::common::{ParseResult, TRUNCATED};

/// A checkpoint that includes its optimizer state has fewer than a million.
const MAX_INSTRUCTIONS: usize = 1 << 23;
const CORRUPT: &str = "the checkpoint's pickle is corrupt";

/// The opcodes that protocols 2 to 5 use, named as in Python's `pickle` module.
mod opcode {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const DICT: u8 = b'd';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8A;
    pub const SHORT_BINUNICODE: u8 = 0x8C;
    pub const BINUNICODE8: u8 = 0x8D;
    pub const BINBYTES8: u8 = 0x8E;
    pub const EMPTY_SET: u8 = 0x8F;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;
}

/// An index into [`Pickle::objects`].
pub(super) type ObjectId = usize;

#[derive(Debug)]
pub(super) enum Object<'a> {
    Int(i64),
    /// A `str`, `bytes` or `bytearray`.
    String(&'a [u8]),
    /// The name of a class or function, without its module.
    Global(&'a [u8]),
    /// A tuple, list or set, or a dictionary with its keys and values alternating.
    Items(Vec<ObjectId>),
    Call {
        function: ObjectId,
        arguments: ObjectId,
    },
    /// The persistent id of something stored outside the pickle.
    Persistent(ObjectId),
    /// A value that plays no part in describing a tensor.
    Other,
}

pub(super) struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    pub root: ObjectId,
}

impl<'a> Pickle<'a> {
    /// Parses one pickle, and advances `input` past it.
    pub fn read(input: &mut &'a [u8]) -> ParseResult<Self> {
        let mut parser = PickleParser {
            input,
            ..PickleParser::default()
        };
        for _ in 0..MAX_INSTRUCTIONS {
            let code = parser.read_bytes(1)?[0];
            if code == opcode::STOP {
                *input = parser.input;
                return Ok(Self {
                    root: parser.pop()?,
                    objects: parser.objects,
                });
            }
            parser.execute(code)?;
        }
        Err("the checkpoint's pickle is implausibly long".into())
    }

    pub fn as_items(&self, id: ObjectId) -> Option<&[ObjectId]> {
        match &self.objects[id] {
            Object::Items(items) => Some(items),
            _ => None,
        }
    }

    /// A string, or the name of a global.
    pub fn as_str(&self, id: ObjectId) -> Option<&'a str> {
        match self.objects[id] {
            Object::String(bytes) | Object::Global(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    pub fn as_usize(&self, id: ObjectId) -> Option<usize> {
        match self.objects[id] {
            Object::Int(value) => value.try_into().ok(),
            _ => None,
        }
    }
}

#[derive(Default)]
struct PickleParser<'a> {
    input: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<ObjectId>,
    /// The stack's length at each open `MARK`.
    marks: Vec<usize>,
    memo: HashMap<usize, ObjectId>,
}

impl<'a> PickleParser<'a> {
    fn execute(&mut self, code: u8) -> ParseResult<()> {
        use opcode::*;
        match code {
            PROTO => {
                self.read_bytes(1)?;
            }
            FRAME => {
                self.read_bytes(8)?;
            }
            // `BUILD` sets an object's state, which no tensor needs.
            POP | BUILD => {
                self.pop()?;
            }
            POP_MARK => {
                self.pop_to_mark()?;
            }
            MARK => self.marks.push(self.stack.len()),
            BINPUT | LONG_BINPUT => {
                let key = self.read_uint(if code == BINPUT { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            MEMOIZE => {
                self.memo.insert(self.memo.len(), self.top()?);
            }
            BINGET | LONG_BINGET => {
                let key = self.read_uint(if code == BINGET { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(CORRUPT)?);
            }
            APPEND | SETITEM | APPENDS | SETITEMS | ADDITEMS => {
                let new_items = match code {
                    APPEND => self.pop_many(1)?,
                    SETITEM => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                let container = self.top()?;
                if let Object::Items(items) = &mut self.objects[container] {
                    items.extend(new_items);
                }
            }
            _ => {
                let object = self.create_object(code)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Ok(())
    }

    /// Executes an instruction that creates an object.
    fn create_object(&mut self, code: u8) -> ParseResult<Object<'a>> {
        use opcode::*;
        Ok(match code {
            NONE | NEWTRUE | NEWFALSE => Object::Other,
            BINFLOAT => {
                self.read_bytes(8)?;
                Object::Other
            }
            BININT1 => Object::Int(self.read_uint(1)? as i64),
            BININT2 => Object::Int(self.read_uint(2)? as i64),
            BININT => Object::Int(i64::from(self.read_uint(4)? as i32)),
            LONG1 => match self.read_prefixed(1)? {
                // Only integers that are not negative and fit in 64 bits are kept.
                bytes @ [.., 0..0x80] if bytes.len() <= 8 => {
                    Object::Int(little_endian(bytes) as i64)
                }
                _ => Object::Other,
            },
            SHORT_BINSTRING | SHORT_BINBYTES | SHORT_BINUNICODE => {
                Object::String(self.read_prefixed(1)?)
            }
            BINSTRING | BINBYTES | BINUNICODE => Object::String(self.read_prefixed(4)?),
            BINUNICODE8 | BINBYTES8 | BYTEARRAY8 => Object::String(self.read_prefixed(8)?),
            EMPTY_TUPLE | EMPTY_LIST | EMPTY_DICT | EMPTY_SET => Object::Items(Vec::new()),
            TUPLE1 => Object::Items(self.pop_many(1)?),
            TUPLE2 => Object::Items(self.pop_many(2)?),
            TUPLE3 => Object::Items(self.pop_many(3)?),
            TUPLE | LIST | DICT | FROZENSET => Object::Items(self.pop_to_mark()?),
            GLOBAL => {
                let _module = self.read_line()?;
                Object::Global(self.read_line()?)
            }
            STACK_GLOBAL => {
                let name = self.pop()?;
                let _module = self.pop()?;
                match self.objects[name] {
                    Object::String(name) => Object::Global(name),
                    _ => Object::Other,
                }
            }
            BINPERSID => Object::Persistent(self.pop()?),
            REDUCE | NEWOBJ => {
                let arguments = self.pop()?;
                let function = self.pop()?;
                match self.objects[function] {
                    Object::Global(b"OrderedDict") => Object::Items(Vec::new()),
                    _ => Object::Call {
                        function,
                        arguments,
                    },
                }
            }
            _ => return Err(format!("{CORRUPT}: it has the unknown opcode {code:#04x}")),
        })
    }

    fn read_bytes(&mut self, count: usize) -> ParseResult<&'a [u8]> {
        Ok(self.input.split_off(..count).ok_or(TRUNCATED)?)
    }

    /// Reads a little-endian unsigned integer of `width` bytes.
    fn read_uint(&mut self, width: usize) -> ParseResult<usize> {
        Ok(little_endian(self.read_bytes(width)?) as usize)
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn read_prefixed(&mut self, width: usize) -> ParseResult<&'a [u8]> {
        let len = self.read_uint(width)?;
        self.read_bytes(len)
    }

    fn read_line(&mut self) -> ParseResult<&'a [u8]> {
        let newline = self.input.iter().position(|&byte| byte == b'\n');
        let len = newline.ok_or(TRUNCATED)?;
        Ok(&self.read_bytes(len + 1)?[..len])
    }

    fn top(&self) -> ParseResult<ObjectId> {
        Ok(*self.stack.last().ok_or(CORRUPT)?)
    }

    fn pop(&mut self) -> ParseResult<ObjectId> {
        Ok(self.stack.pop().ok_or(CORRUPT)?)
    }

    fn pop_many(&mut self, count: usize) -> ParseResult<Vec<ObjectId>> {
        let start = self.stack.len().checked_sub(count).ok_or(CORRUPT)?;
        Ok(self.stack.split_off(start))
    }

    fn pop_to_mark(&mut self) -> ParseResult<Vec<ObjectId>> {
        let mark = self.marks.pop().ok_or(CORRUPT)?;
        let count = self.stack.len().checked_sub(mark).ok_or(CORRUPT)?;
        self.pop_many(count)
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    let mut value = 0;
    for &byte in bytes.iter().rev() {
        value = value << 8 | u64::from(byte);
    }
    value
}
