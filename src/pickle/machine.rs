//! The pickle stack machine, for protocols 2 to 5. Opcode names are those of Python's `pickletools`.

use std::collections::HashMap;

use super::{Id, Node, Object, Pickle};

/// Bounds memory: every opcode adds at most one value, stack slot or memo entry.
const MAX_OPCODES: usize = 8_000_000;

type Step<T> = Result<T, String>;

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

pub(super) fn run(bytes: &[u8]) -> Step<Pickle> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    for _ in 0..MAX_OPCODES {
        match machine.array::<1>()? {
            [b'.'] => return Ok(Pickle { root: machine.pop()?, nodes: machine.nodes }),
            [opcode] => machine.step(opcode)?,
        }
    }
    Err(format!("it has more than {MAX_OPCODES} opcodes"))
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Step<()> {
        let node = match opcode {
            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(opcode == 0x88), // NEWTRUE, NEWFALSE
            b'K' => Node::Int(self.unsigned(1)? as i64),
            b'M' => Node::Int(self.unsigned(2)? as i64),
            b'J' => Node::Int(i32::from_le_bytes(self.array()?).into()),
            0x8a => long(self.counted(1)?), // LONG1
            0x8b => long(self.counted(4)?), // LONG4
            b'G' => Node::Float(f64::from_be_bytes(self.array()?)),
            0x8c | b'U' => text(self.counted(1)?), // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?), // BINUNICODE8
            b'C' => Node::Bytes(self.counted(1)?.to_vec()),
            b'B' => Node::Bytes(self.counted(4)?.to_vec()),
            0x8e | 0x96 => Node::Bytes(self.counted(8)?.to_vec()), // BINBYTES8, BYTEARRAY8
            b']' | b')' | 0x8f => Node::Sequence(Vec::new()),      // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            b'}' => Node::Dict(Vec::new()),
            b't' | b'l' | 0x91 => Node::Sequence(self.pop_to_mark()?), // TUPLE, LIST, FROZENSET
            0x85..=0x87 => Node::Sequence(self.pop_many(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b'c' => Node::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => self.stack_global()?,
            b'R' | 0x81 => self.object(2)?, // REDUCE, NEWOBJ
            0x92 => self.object(3)?,        // NEWOBJ_EX
            b'Q' => Node::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.nodes.len() as Id);
        self.nodes.push(node);
        Ok(())
    }

    /// The opcodes that make no new value.
    fn rearrange(&mut self, opcode: u8) -> Step<()> {
        match opcode {
            0x80 => drop(self.take(1)?), // PROTO
            0x95 => drop(self.take(8)?), // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_to_mark()?),
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 { self.memo.len() } else { self.unsigned(width(opcode == b'q'))? };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(width(opcode == b'h'))?;
                self.stack.push(*self.memo.get(&key).ok_or("it refers to a value that it never stored")?);
            }
            b'a' | b'e' | 0x90 => {
                let items = if opcode == b'a' { self.pop_many(1)? } else { self.pop_to_mark()? };
                if let Node::Sequence(list) = self.top_node()? {
                    list.extend(items);
                }
            }
            b's' | b'u' => {
                let items = if opcode == b's' { self.pop_many(2)? } else { self.pop_to_mark()? };
                let pairs = items.as_chunks().0.iter().map(|&[key, value]| (key, value));
                match self.top_node()? {
                    Node::Dict(entries) => entries.extend(pairs),
                    Node::Object(object) => object.entries.extend(pairs),
                    _ => return Err("it sets an item on something that is not a dict".into()),
                }
            }
            b'b' => {
                let state = self.pop()?;
                if let Node::Object(object) = self.top_node()? {
                    object.state = Some(state);
                }
            }
            _ => return Err(format!("opcode {opcode:#04x} is not one of protocols 2 to 5")),
        }
        Ok(())
    }

    fn stack_global(&mut self) -> Step<Node> {
        let ids = self.pop_many(2)?;
        match (&self.nodes[ids[0] as usize], &self.nodes[ids[1] as usize]) {
            (Node::Str(module), Node::Str(name)) if module.len() + name.len() <= 512 => {
                Ok(Node::Global(format!("{module}.{name}")))
            }
            _ => Err("a class has no proper name".into()),
        }
    }

    fn object(&mut self, operands: usize) -> Step<Node> {
        let ids = self.pop_many(operands)?;
        Ok(Node::Object(Box::new(Object { class: ids[0], arguments: ids[1], state: None, entries: Vec::new() })))
    }

    fn take(&mut self, count: usize) -> Step<&'a [u8]> {
        let (taken, rest) = self.rest.split_at_checked(count).ok_or("it ends early")?;
        self.rest = rest;
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Step<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    fn unsigned(&mut self, width: usize) -> Step<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    /// Bytes preceded by their count, which is `width` bytes wide.
    fn counted(&mut self, width: usize) -> Step<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Step<String> {
        let end = self.rest.iter().position(|&byte| byte == b'\n').ok_or("it ends early")?;
        Ok(String::from_utf8_lossy(&self.take(end + 1)?[..end]).into_owned())
    }

    fn top(&self) -> Step<Id> {
        Ok(*self.stack.last().ok_or("its stack runs empty")?)
    }

    fn top_node(&mut self) -> Step<&mut Node> {
        let id = self.top()?;
        Ok(&mut self.nodes[id as usize])
    }

    fn pop(&mut self) -> Step<Id> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_many(&mut self, count: usize) -> Step<Vec<Id>> {
        let from = self.stack.len().checked_sub(count).ok_or("its stack runs empty")?;
        Ok(self.stack.split_off(from))
    }

    fn pop_to_mark(&mut self) -> Step<Vec<Id>> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len()).ok_or("a mark is missing")?;
        Ok(self.stack.split_off(mark))
    }
}

fn width(short: bool) -> usize {
    if short { 1 } else { 4 }
}

fn text(bytes: &[u8]) -> Node {
    Node::Str(String::from_utf8_lossy(bytes).into_owned())
}

/// A two's-complement integer. Wider ones, such as generator states, are of no use here.
fn long(bytes: &[u8]) -> Node {
    if bytes.len() > 8 {
        return Node::None;
    }
    let sign = -i64::from(bytes.last().is_some_and(|byte| byte & 0x80 != 0));
    Node::Int(bytes.iter().rev().fold(sign, |sum, &byte| sum << 8 | i64::from(byte)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::run;

    #[test]
    fn a_value_referenced_twice_is_whole_both_times() {
        // d = {"k": -2**40}; pickle.dumps([d, d], 2)
        let pickle =
            run(b"\x80\x02]q\x00(}q\x01X\x01\x00\x00\x00kq\x02\x8a\x06\x00\x00\x00\x00\x00\xffsh\x01e.").unwrap();
        assert_eq!(pickle.root().json(), serde_json::json!([{"k": -(1i64 << 40)}, {"k": -(1i64 << 40)}]));
    }

    #[test]
    fn a_call_is_kept_as_data() {
        let pickle = run(b"\x80\x02cos\nsystem\nX\x04\x00\x00\x00true\x85R.").unwrap();
        assert_eq!(pickle.root().class(), Some("os.system"));
        assert_eq!(pickle.root().argument(0).unwrap().str(), Some("true"));
    }

    #[test]
    fn a_list_that_holds_itself_many_times_gives_bounded_json() {
        let bytes = [&b"\x80\x02]q\x00("[..], &b"h\x00".repeat(1000), b"e."].concat();
        assert!(run(&bytes).unwrap().root().json().to_string().len() < 8 << 20);
    }

    proptest! {
        #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_opcodes_give_a_value_or_a_reason(
            mut bytes in prop::collection::vec(prop::sample::select(b"N(]})tuseabR012qhK\x00\x01\x85\x86\x93\x94\x8c\x8aQ".to_vec()), 0..24)
        ) {
            bytes.push(b'.');
            match run(&bytes) {
                Ok(pickle) => prop_assert!(!pickle.root().json().to_string().is_empty()),
                Err(why) => prop_assert!(!why.is_empty()),
            }
        }
    }
}
