//! A message's metadata, which can be any bytes, in a file's metadata, which maps text to text.

use anyhow::{Context, Result};
use ndwire_params::safetensors::Meta;
use serde_json::{Map, Value};

/// Has the message's metadata verbatim, unless the other keys are exactly its fields.
pub(super) const TEXT_KEY: &str = "ndwire.meta";
/// Replaces [`TEXT_KEY`] for metadata that is not UTF-8.
const HEX_KEY: &str = "ndwire.meta_hex";
/// Is present if the file's only array had no name in its message.
pub(super) const UNNAMED_KEY: &str = "ndwire.unnamed";

/// Each field of a JSON object gets a key, as text or as its JSON, for other programs to read.
pub(super) fn encode(message_meta: &[u8], is_unnamed: bool) -> Option<Meta> {
    if message_meta.is_empty() {
        return None;
    }
    let fields = serde_json::from_slice::<Map<_, _>>(message_meta);
    let (mut is_exact, mut meta) = (fields.is_ok(), Meta::new());
    for (name, value) in fields.unwrap_or_default() {
        let is_reserved = [TEXT_KEY, HEX_KEY, UNNAMED_KEY].contains(&name.as_str());
        is_exact &= value.is_string() && !is_reserved;
        match value {
            _ if is_reserved => None,
            Value::String(text) => meta.insert(name, text),
            other => meta.insert(name, other.to_string()),
        };
    }
    if !is_exact {
        let (key, value) = match str::from_utf8(message_meta) {
            Ok(text) => (TEXT_KEY, text.to_owned()),
            Err(_) => (HEX_KEY, hex::encode(message_meta)),
        };
        meta.insert(key.to_owned(), value);
    }
    if is_unnamed {
        meta.insert(UNNAMED_KEY.to_owned(), "true".to_owned());
    }
    Some(meta)
}

/// The inverse of [`encode`]. The metadata of any other file becomes a JSON object.
pub(super) fn decode(meta: &Meta) -> Result<Vec<u8>> {
    if let Some(text) = meta.get(TEXT_KEY) {
        return Ok(text.clone().into_bytes());
    }
    if let Some(digits) = meta.get(HEX_KEY) {
        return hex::decode(digits).with_context(|| format!("its metadata {HEX_KEY} is damaged"));
    }
    let fields = meta.iter().filter(|(name, _)| *name != UNNAMED_KEY);
    let fields = fields.map(|(name, text)| (name.clone(), text.as_str().into()));
    Ok(serde_json::to_vec(&Map::from_iter(fields))?)
}

pub(super) fn is_marked_unnamed(meta: &Meta) -> bool {
    meta.contains_key(UNNAMED_KEY)
}
