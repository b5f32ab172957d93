//! Keeping a network's recent graphs, so that a request of a known shape traces nothing.

use std::sync::{Arc, Mutex};

use super::graph::Graph;
use crate::error::Result;
use crate::progress::lock;

/// The graphs that a network keeps, beside those of the request that is running.
const CAPACITY: usize = 12;

/// `Key` holds all that a graph depends on, beside the network. When a graph is dropped, so are the
/// executables that were compiled from it.
pub(crate) struct GraphCache<Key> {
    /// The most recently used last.
    entries: Mutex<Vec<(Key, Arc<Graph>)>>,
}

impl<Key> Default for GraphCache<Key> {
    fn default() -> Self {
        Self {
            entries: Mutex::default(),
        }
    }
}

impl<Key: PartialEq> GraphCache<Key> {
    pub fn get_or_trace(
        &self,
        key: Key,
        trace: impl FnOnce(&Key) -> Result<Graph>,
    ) -> Result<Arc<Graph>> {
        let mut entries = lock(&self.entries);
        let graph = match entries.iter().position(|(known, _)| *known == key) {
            Some(index) => entries.remove(index).1,
            None => Arc::new(trace(&key)?),
        };
        entries.push((key, graph.clone()));
        let mut excess = entries.len().saturating_sub(CAPACITY);
        entries.retain(|(_, graph)| {
            let evict = excess > 0 && Arc::strong_count(graph) == 1;
            excess -= usize::from(evict);
            !evict
        });
        Ok(graph)
    }
}
