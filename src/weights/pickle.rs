//! Python's pickle format, read as data.
//!
//! A pickle is a program that names functions to call. Here a call is only written down, so nothing
//! in a file can run. Objects refer to each other by index, so cycles and deep nesting cost nothing.

use std::collections::HashMap;

use super::{CUT_SHORT, Parsed};

/// A checkpoint with its optimiser's state takes under a million.
const MOST_INSTRUCTIONS: usize = 1 << 23;
const DAMAGED: &str = "the checkpoint's pickle is damaged";

/// An index into [`Pickle::objects`].
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Object<'a> {
    Int(i64),
    Text(&'a [u8]),
    /// A class or function, without its module.
    Global(&'a [u8]),
    /// A tuple, list or set; or a dictionary, with keys and values in turn.
    Items(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
    },
    /// Something stored outside the pickle.
    Persistent(Id),
    /// A value that no tensor's description needs.
    Other,
}

pub(super) struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle off the front of `input`.
    pub fn read(input: &mut &'a [u8]) -> Parsed<Self> {
        let mut machine = Machine { input, ..Machine::default() };
        for _ in 0..MOST_INSTRUCTIONS {
            match machine.take(1)?[0] {
                b'.' => {
                    *input = machine.input;
                    return Ok(Self { root: machine.pop()?, objects: machine.objects });
                }
                code => machine.step(code)?,
            }
        }
        Err("the checkpoint's pickle is absurdly long".into())
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    /// A string, or a global's name.
    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) | Object::Global(text) = self.objects[id] { str::from_utf8(text).ok() } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(value) = self.objects[id] { value.try_into().ok() } else { None }
    }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    /// One instruction, of those that protocols 2 to 5 use.
    fn step(&mut self, code: u8) -> Parsed<()> {
        let object = match code {
            0x80 => return self.take(1).map(drop),      // PROTO
            0x95 => return self.take(8).map(drop),      // FRAME
            b'0' | b'b' => return self.pop().map(drop), // POP, BUILD
            b'1' => return self.pop_to_mark().map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 { self.memo.len() } else { self.number(if code == b'q' { 1 } else { 4 })? };
                self.memo.insert(key, *self.stack.last().ok_or(DAMAGED)?);
                return Ok(());
            }
            b'h' | b'j' => {
                let key = self.number(if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
                return Ok(());
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let new = match code {
                    b'a' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                if let Object::Items(items) = &mut self.objects[*self.stack.last().ok_or(DAMAGED)?] {
                    items.extend(new);
                }
                return Ok(());
            }
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int(i64::from(self.number(4)? as i32)),
            0x8A => match self.counted(1)? {
                digits @ [.., 0..0x80] if digits.len() <= 8 => Object::Int(little_endian(digits) as i64),
                _ => Object::Other,
            },
            b'U' | b'C' | 0x8C => Object::Text(self.counted(1)?),
            b'X' | b'T' | b'B' => Object::Text(self.counted(4)?),
            0x8D | 0x8E | 0x96 => Object::Text(self.counted(8)?),
            b')' | b']' | b'}' | 0x8F => Object::Items(Vec::new()),
            0x85..=0x87 => Object::Items(self.pop_many(usize::from(code - 0x84))?),
            b't' | b'l' | b'd' | 0x91 => Object::Items(self.pop_to_mark()?),
            b'c' => Object::Global(self.line().and_then(|_module| self.line())?),
            0x93 => match self.pop_many(2).map(|names| &self.objects[names[1]])? {
                Object::Text(name) => Object::Global(name),
                _ => Object::Other,
            },
            b'Q' => Object::Persistent(self.pop()?),
            b'R' | 0x81 => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match self.objects[function] {
                    Object::Global(b"OrderedDict") => Object::Items(Vec::new()),
                    _ => Object::Call { function, arguments },
                }
            }
            _ => return Err(format!("{DAMAGED}: it has the unknown instruction {code:#04x}")),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn take(&mut self, count: usize) -> Parsed<&'a [u8]> {
        Ok(self.input.split_off(..count).ok_or(CUT_SHORT)?)
    }

    fn number(&mut self, width: usize) -> Parsed<usize> {
        Ok(little_endian(self.take(width)?) as usize)
    }

    /// Bytes that follow their count, which is `width` bytes wide.
    fn counted(&mut self, width: usize) -> Parsed<&'a [u8]> {
        self.number(width).and_then(|count| self.take(count))
    }

    fn line(&mut self) -> Parsed<&'a [u8]> {
        let end = self.input.iter().position(|&byte| byte == b'\n').ok_or(CUT_SHORT)?;
        Ok(&self.take(end + 1)?[..end])
    }

    fn pop(&mut self) -> Parsed<Id> {
        Ok(self.stack.pop().ok_or(DAMAGED)?)
    }

    fn pop_many(&mut self, count: usize) -> Parsed<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(DAMAGED)?))
    }

    fn pop_to_mark(&mut self) -> Parsed<Vec<Id>> {
        let mark = self.marks.pop().ok_or(DAMAGED)?;
        self.pop_many(self.stack.len().checked_sub(mark).ok_or(DAMAGED)?)
    }
}

fn little_endian(digits: &[u8]) -> u64 {
    digits.iter().rev().fold(0, |value, &digit| value << 8 | u64::from(digit))
}
