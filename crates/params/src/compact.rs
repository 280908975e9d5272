//! Postcard's encoding, with errors that a user can read: its own are names such as `Pop`.

use postcard::{DecodeError, DeserializerError};
use serde::{Deserialize, Serialize};

/// For this crate's own types, which all have an encoding.
pub(crate) fn append(value: &impl Serialize, bytes: &mut Vec<u8>) {
    *bytes = postcard::serialize_with_flavor(value, std::mem::take(bytes))
        .expect("it has an encoding, and a Vec takes it");
}

/// The value at the start of `bytes`.
pub(crate) fn read<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, String> {
    take(bytes).map(|(value, _)| value)
}

/// The same, and what follows it.
pub(crate) fn take<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), String> {
    postcard::take_from_bytes(bytes).map_err(|error| match error {
        DeserializerError::Decode(DecodeError::Pop(_)) => "the bytes end too soon".to_owned(),
        DeserializerError::Custom(error) => error.message().unwrap_or_default().to_owned(),
        other => format!("the bytes do not fit the type ({other})"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_their_cause() {
        assert_eq!(read::<u32>(&[0x80]).unwrap_err(), "the bytes end too soon");
        assert_eq!(read::<bool>(&[2]).unwrap_err(), "the bytes do not fit the type (BadBool)");
        assert!(read::<Result<u8, u8>>(&[7]).unwrap_err().contains("`7`, expected `Ok`"));
    }
}
