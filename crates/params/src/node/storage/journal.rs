//! A journal file: records with checksums, each of which says how much before it was on disk.
//!
//! That tells a torn tail from damage. A bad record is damage if a later one says that it had been
//! synced, and an empty record is added after each sync to say so of the last.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};
use ndwire_frame::AlignedBytes;

const MAGIC: [u8; 4] = *b"NDWJ";
/// Records start at multiples of this.
const ALIGNMENT: usize = 8;
const REWRITE_CHUNK_LEN: usize = 1 << 20;

/// Whose journal it is. A model's parts on different nodes are not each other's either.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(in crate::node) struct Owner {
    pub node: u64,
    /// The id in the name of the model's folder, which stays when the model gets a new one.
    pub model: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    /// Of the fields that follow.
    checksum: u32,
    /// Where it lies, so that no copy of a header is taken for one.
    offset: u64,
    synced_len: u64,
    message_len: u64,
    facts_len: u32,
    body_checksum: u32,
    owner: Owner,
}

const HEADER_LEN: usize = size_of::<Header>();

impl Header {
    fn own_checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[8..])
    }

    fn is_sound(&self, offset: u64) -> bool {
        self.magic == MAGIC && self.offset == offset && self.checksum == self.own_checksum()
    }

    fn check_owner(&self, owner: Owner) -> io::Result<()> {
        let Owner { node, model } = self.owner;
        let whose = match (model == owner.model, node == owner.node) {
            (true, true) => return Ok(()),
            (true, false) => format!("this model's part on another node, whose id is {node}"),
            (false, _) => format!("another model, whose folder is model-{model:016x}"),
        };
        Err(io::Error::other(format!("it belongs to {whose}; put this model's own journal back")))
    }

    fn end(&self) -> u64 {
        let body_len = self.message_len.saturating_add(self.facts_len.into());
        self.offset.saturating_add(body_len).saturating_add((HEADER_LEN + ALIGNMENT - 1) as u64)
            & !(ALIGNMENT as u64 - 1)
    }
}

/// What one request has changed, and the request itself if its values are needed.
#[derive(Debug)]
pub(in crate::node) struct Record {
    pub facts: Vec<u8>,
    pub message: AlignedBytes,
}

/// Writes a record that starts at `offset`, and returns where it ends.
pub(in crate::node) fn write(
    out: &mut impl Write,
    owner: Owner,
    (offset, synced_len): (u64, u64),
    facts: &[u8],
    message: &[u8],
) -> io::Result<u64> {
    let mut header = Header {
        magic: MAGIC,
        checksum: 0,
        offset,
        synced_len,
        message_len: message.len() as u64,
        facts_len: facts.len().try_into().map_err(io::Error::other)?,
        body_checksum: checksum(facts, message),
        owner,
    };
    header.checksum = header.own_checksum();
    let padding = (header.end() - offset) as usize - HEADER_LEN - facts.len() - message.len();
    let pieces = [bytemuck::bytes_of(&header), message, facts, &[0; ALIGNMENT][..padding]];
    pieces.iter().try_for_each(|piece| out.write_all(piece)).map(|()| header.end())
}

/// Gives `take` each record that is not empty. Returns the records that no other says were synced,
/// as a range that ends at the length without a torn tail.
pub(in crate::node) fn read(
    file: &File,
    owner: Owner,
    mut take: impl FnMut(Record) -> io::Result<()>,
) -> io::Result<Range<u64>> {
    let (len, mut input, mut offset) = (file.metadata()?.len(), BufReader::new(file), 0);
    let mut synced_len = 0;
    let search_from = loop {
        let Some(header) = read_header(&mut input, offset, len)? else { break offset };
        header.check_owner(owner)?;
        // Within a record, a user's values could pass for a header.
        let Some(record) = read_body(&mut input, &header, len)? else { break header.end() };
        if !record.facts.is_empty() {
            take(record)?;
        }
        synced_len = synced_len.max(header.synced_len.min(offset));
        offset = header.end();
    };
    if search_from < len && was_synced(&mut input, offset, search_from)? {
        return Err(io::Error::other(format!("it is damaged at byte {offset}")));
    }
    Ok(synced_len..offset)
}

/// Cuts off what follows `unsynced`, and makes the rest durable.
///
/// After a sync has failed, Linux keeps the pages in its cache and marks them clean. A later sync
/// succeeds without writing them, so they are written again first.
pub(super) fn repair_tail(file: &File, unsynced: Range<u64>) -> io::Result<()> {
    file.set_len(unsynced.end)?;
    let mut buffer = vec![0; REWRITE_CHUNK_LEN.min((unsynced.end - unsynced.start) as usize)];
    for offset in unsynced.clone().step_by(REWRITE_CHUNK_LEN) {
        let chunk = &mut buffer[..REWRITE_CHUNK_LEN.min((unsynced.end - offset) as usize)];
        file.read_exact_at(chunk, offset)?;
        file.write_all_at(chunk, offset)?;
    }
    file.sync_all()?;
    // The cache may have dropped those pages since they were replayed.
    let mut input = BufReader::new(file);
    let mut offset = input.seek(SeekFrom::Start(unsynced.start))?;
    while offset < unsynced.end {
        match read_header(&mut input, offset, unsynced.end)? {
            Some(header) if read_body(&mut input, &header, unsynced.end)?.is_some() => {
                offset = header.end()
            }
            _ => {
                let cause = format!("byte {offset} changed during recovery; start the node again");
                return Err(io::Error::other(cause));
            }
        }
    }
    Ok(())
}

fn read_header(input: &mut impl Read, offset: u64, file_len: u64) -> io::Result<Option<Header>> {
    let mut header = Header::zeroed();
    if file_len - offset >= HEADER_LEN as u64 {
        input.read_exact(bytemuck::bytes_of_mut(&mut header))?;
    }
    Ok(header.is_sound(offset).then_some(header))
}

fn read_body(input: &mut impl Read, header: &Header, file_len: u64) -> io::Result<Option<Record>> {
    if header.end() > file_len {
        return Ok(None);
    }
    let mut message =
        AlignedBytes::try_zeroed(header.message_len as usize).ok_or(io::ErrorKind::OutOfMemory)?;
    let mut facts = vec![0; (header.end() - header.offset) as usize - HEADER_LEN - message.len()];
    input.read_exact(&mut message).and_then(|()| input.read_exact(&mut facts))?;
    facts.truncate(header.facts_len as usize);
    Ok((checksum(&facts, &message) == header.body_checksum).then_some(Record { facts, message }))
}

/// Whether any header from `start` on says that the bytes at `bad` were on disk.
fn was_synced(input: &mut (impl Read + Seek), bad: u64, start: u64) -> io::Result<bool> {
    let (mut window, mut end) = ([0; HEADER_LEN], input.seek(SeekFrom::Start(start))?);
    loop {
        window.copy_within(ALIGNMENT.., 0);
        match input.read_exact(&mut window[HEADER_LEN - ALIGNMENT..]) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
            outcome => outcome?,
        }
        end += ALIGNMENT as u64;
        let header: Header = bytemuck::pod_read_unaligned(&window);
        if header.is_sound(end.wrapping_sub(HEADER_LEN as u64)) && header.synced_len > bad {
            return Ok(true);
        }
    }
}

fn checksum(facts: &[u8], message: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(message);
    hasher.update(facts);
    hasher.finalize()
}
