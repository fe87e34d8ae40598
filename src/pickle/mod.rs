//! Python pickles as inert data. Nothing is imported or called: an object is its class name and its state.

mod archive;
mod machine;

use std::path::Path;

use anyhow::Result;

pub use archive::Archive;

use crate::fault::fault;
use crate::files;

/// Index of a node. Pickles share and nest values freely, so they are kept in one flat list.
type Id = u32;

#[derive(Debug)]
enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Str(String),
    Bytes(Vec<u8>),
    /// A list, tuple or set.
    Sequence(Vec<Id>),
    Dict(Vec<(Id, Id)>),
    /// `module.name`
    Global(String),
    Object(Box<Object>),
    /// A reference to data outside the pickle.
    Persistent(Id),
}

#[derive(Debug)]
struct Object {
    class: Id,
    arguments: Id,
    state: Option<Id>,
    /// The entries of a dict subclass.
    entries: Vec<(Id, Id)>,
}

#[derive(Debug)]
pub struct Pickle {
    nodes: Vec<Node>,
    root: Id,
}

impl Pickle {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&files::read_bytes(path)?, path)
    }

    /// `path` names the source in errors.
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        machine::run(bytes).map_err(|why| fault!(Corrupt, "{} is not a readable pickle: {why}", path.display()))
    }

    pub fn root(&self) -> Value<'_> {
        Value { pickle: self, id: self.root }
    }
}

/// One value within a pickle.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pickle: &'a Pickle,
    id: Id,
}

impl<'a> Value<'a> {
    fn node(self) -> &'a Node {
        &self.pickle.nodes[self.id as usize]
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    fn object(self) -> Option<&'a Object> {
        if let Node::Object(object) = self.node() { Some(object) } else { None }
    }

    pub fn bool(self) -> Option<bool> {
        if let Node::Bool(value) = self.node() { Some(*value) } else { None }
    }

    /// A non-negative integer.
    pub fn count(self) -> Option<u64> {
        if let Node::Int(value) = self.node() { (*value).try_into().ok() } else { None }
    }

    pub fn float(self) -> Option<f64> {
        if let Node::Float(value) = self.node() { Some(*value) } else { None }
    }

    pub fn str(self) -> Option<&'a str> {
        if let Node::Str(text) = self.node() { Some(text) } else { None }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        if let Node::Bytes(bytes) = self.node() { Some(bytes) } else { None }
    }

    /// The `module.name` of a global, or of an object's class.
    pub fn class(self) -> Option<&'a str> {
        let named = self.object().map_or(self, |object| self.at(object.class));
        if let Node::Global(name) = named.node() { Some(name) } else { None }
    }

    /// What an object was made from.
    pub fn argument(self, index: usize) -> Option<Self> {
        self.at(self.object()?.arguments).items().nth(index)
    }

    pub fn persistent(self) -> Option<Self> {
        if let Node::Persistent(id) = self.node() { Some(self.at(*id)) } else { None }
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        let ids = if let Node::Sequence(ids) = self.node() { &ids[..] } else { &[] };
        ids.iter().map(move |&id| self.at(id))
    }

    /// A tuple of sizes, or a `torch.Size`.
    pub fn sizes(self) -> Option<Vec<usize>> {
        let tuple = self.argument(0).unwrap_or(self);
        matches!(tuple.node(), Node::Sequence(_))
            .then(|| tuple.items().map(|size| size.count()?.try_into().ok()).collect())?
    }

    /// The entries of a dict or a dict subclass, else an object's attributes.
    pub fn entries(self) -> impl Iterator<Item = (Self, Self)> {
        let pairs = match self.node() {
            Node::Object(object) if !object.entries.is_empty() => &object.entries[..],
            Node::Object(object) => object.state.map_or(&[][..], |state| self.at(state).pairs()),
            _ => self.pairs(),
        };
        pairs.iter().map(move |&(key, value)| (self.at(key), self.at(value)))
    }

    fn pairs(self) -> &'a [(Id, Id)] {
        if let Node::Dict(pairs) = self.node() { pairs } else { &[] }
    }

    pub fn get(self, key: &str) -> Option<Self> {
        self.entries().find(|(name, _)| name.str() == Some(key)).map(|(_, value)| value)
    }

    /// The state of an object that restores itself from something other than a dict.
    pub fn state(self) -> Option<Self> {
        Some(self.at(self.object()?.state?))
    }

    /// The value as JSON, for settings. Whatever JSON cannot hold, or is too large for a setting, is null.
    pub fn json(self) -> serde_json::Value {
        self.json_within(6, &mut (1 << 20))
    }

    /// A pickle can refer to one value any number of times, so the output has its own budget.
    fn json_within(self, depth: usize, budget: &mut usize) -> serde_json::Value {
        let cost = 1 + self.str().map_or(0, str::len);
        if depth == 0 || *budget < cost {
            *budget = budget.saturating_sub(1);
            return serde_json::Value::Null;
        }
        *budget -= cost;
        let mut inner = |value: Self| (*budget > 0).then(|| value.json_within(depth - 1, budget));
        match self.node() {
            Node::Bool(value) => (*value).into(),
            Node::Int(value) => (*value).into(),
            Node::Float(value) => (*value).into(),
            Node::Str(text) => text.as_str().into(),
            Node::Sequence(_) => self.items().map_while(inner).collect(),
            Node::Dict(_) | Node::Object(_) => self
                .entries()
                .map_while(|(key, value)| Some((inner(key)?, inner(value)?)))
                .filter_map(|(key, value)| Some((key.as_str()?.to_owned(), value)))
                .collect(),
            _ => serde_json::Value::Null,
        }
    }
}
