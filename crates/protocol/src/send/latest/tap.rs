//! Keeps a copy of the newest whole message of a log.

use std::sync::Arc;

use super::Snapshot;
use crate::Position;
use crate::send::LogReader;
use crate::wire::{DataFrame, DataHeader};

pub struct Tap {
    position: Position,
    term_len: usize,
    newest: Option<Arc<Snapshot>>,
    open: Option<Snapshot>,
    /// Earlier messages. Their memory is used again once no feed has them.
    retired: Vec<Arc<Snapshot>>,
}

impl Tap {
    pub fn new(position: Position, term_len: usize) -> Self {
        Self { position, term_len, newest: None, open: None, retired: Vec::new() }
    }

    pub fn newest(&self) -> Option<&Arc<Snapshot>> {
        self.newest.as_ref()
    }

    /// Reads all that is committed. Returns the number of the first whole message in it.
    pub fn read(&mut self, log: &impl LogReader) -> Option<u64> {
        let (mut first, mut uncopied) = (None, None);
        while let Ok(frame) =
            DataFrame::read(log.bytes_from(self.position), self.position.offset_in(self.term_len))
        {
            self.position += frame.header.span();
            let DataHeader { flags, reserved, .. } = frame.header;
            if frame.header.is_pad() {
                self.open = None;
            } else if flags & DataHeader::WHOLE == DataHeader::WHOLE {
                uncopied = Some(frame);
                first.get_or_insert(reserved);
            } else if self.add_fragment(&frame) {
                uncopied = None;
                first.get_or_insert(reserved);
            }
        }
        // Of a burst of short messages, only the last is copied.
        if let Some(frame) = uncopied {
            let mut bytes = self.spare_bytes();
            bytes.extend_from_slice(frame.payload());
            self.publish(Snapshot { bytes, number: frame.header.reserved });
        }
        first
    }

    /// Returns whether it completes a message. One that there is no memory for is skipped.
    fn add_fragment(&mut self, frame: &DataFrame<'_>) -> bool {
        let DataHeader { flags, reserved, .. } = frame.header;
        if flags & DataHeader::BEGIN != 0 {
            let mut bytes = self.spare_bytes();
            self.open = bytes
                .try_reserve_exact(reserved as usize)
                .ok()
                .map(|()| Snapshot { bytes, number: 0 });
        }
        self.open.iter_mut().for_each(|open| open.bytes.extend_from_slice(frame.payload()));
        let Some(whole) = self.open.take_if(|_| flags & DataHeader::END != 0) else { return false };
        self.publish(Snapshot { number: reserved, ..whole });
        true
    }

    fn spare_bytes(&mut self) -> Vec<u8> {
        let mut unused = self.retired.iter_mut().filter_map(Arc::get_mut);
        let spare = unused.find(|snapshot| snapshot.bytes.capacity() > 0);
        let mut bytes =
            spare.map(|snapshot| std::mem::take(&mut snapshot.bytes)).unwrap_or_default();
        bytes.clear();
        bytes
    }

    fn publish(&mut self, snapshot: Snapshot) {
        let unused = self.retired.iter().position(|retired| Arc::strong_count(retired) == 1);
        let mut shared = unused.map(|index| self.retired.swap_remove(index)).unwrap_or_default();
        *Arc::get_mut(&mut shared).expect("no feed has it") = snapshot;
        self.retired.extend(self.newest.replace(shared));
    }
}
