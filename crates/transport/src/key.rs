//! The key that both ends hold, and its file.

use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind::{InvalidInput, PermissionDenied};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use ndwire_protocol::seal::Secret;
use zeroize::Zeroizing;

use crate::{KeyError, sys};

const DIGITS: usize = Secret::LEN * 2;
/// Leaves room for any amount of white space that an editor adds.
const MAX_FILE_LEN: usize = 4096;
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// 256 random bits that let their holder in. It never prints them, and its last clone zeroes them.
///
/// ```
/// use ndwire_transport::{Key, Options, Publication, Subscription};
/// # let timeout = std::time::Duration::from_secs(5);
///
/// let options = Options { key: Some(Key::generate()?), ..Options::default() };
/// let mut subscription = Subscription::open_with(&"udp://127.0.0.1:0".parse()?, 1, &options)?;
/// let mut publication = Publication::open_with(subscription.channel(), 1, &options)?;
/// publication.send(b"sealed", timeout)?;
/// assert_eq!(&subscription.recv(timeout)?[..], b"sealed");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(pub(crate) Arc<Secret>);

impl Key {
    /// The environment variable that names a key file.
    pub const FILE_VARIABLE: &str = "NDWIRE_KEY_FILE";

    /// A new key, from the kernel's generator.
    pub fn generate() -> io::Result<Self> {
        Ok(Self(Arc::new(sys::random_secret()?)))
    }

    /// The key with these bytes, which must be random. A password is no key.
    pub fn from_bytes(bytes: &[u8; Secret::LEN]) -> Self {
        Self(Arc::new(Secret::new(bytes)))
    }

    /// Reads a file of 64 hexadecimal digits. White space is ignored.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let unreadable = |source| match Self::parse(path.as_os_str().as_encoded_bytes()) {
            Ok(_) => KeyError::NotAPath,
            Err(_) => KeyError::Read { path: path.into(), source },
        };
        let file = File::open(path).map_err(unreadable)?;
        // With room to spare it never grows, which would leave a copy behind.
        let mut text = Zeroizing::new(Vec::with_capacity(MAX_FILE_LEN * 2));
        (&file).take(MAX_FILE_LEN as u64 + 1).read_to_end(&mut text).map_err(unreadable)?;
        let key = Self::parse(&text);
        let key = key.map_err(|reason| KeyError::Malformed { path: path.into(), reason })?;
        if file.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o004 != 0) {
            tracing::warn!("every user can read the key in {}; chmod 600 it", path.display());
        }
        Ok(key)
    }

    /// Reads the file that `NDWIRE_KEY_FILE` names, if that is set.
    ///
    /// An empty value is an error, so that a slip in a script does not switch the key off.
    pub fn from_env() -> Result<Option<Self>, KeyError> {
        std::env::var_os(Self::FILE_VARIABLE).map(Self::read).transpose()
    }

    /// Writes it to a new file that only its owner can read. It never replaces a file, and the
    /// file is durable once this has returned.
    pub fn write_new(&self, path: impl AsRef<Path>) -> Result<(), KeyError> {
        let path = path.as_ref();
        let unwritable = |source: io::Error| match source.kind() {
            io::ErrorKind::AlreadyExists => KeyError::Exists(path.into()),
            _ => KeyError::Write { path: path.into(), source },
        };
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
        let mut file = file.map_err(unwritable)?;
        let mut text = Zeroizing::new(Vec::with_capacity(DIGITS + 1));
        let written = (self.0.expose().iter().try_for_each(|byte| write!(text, "{byte:02x}")))
            .and_then(|()| writeln!(text))
            .and_then(|()| file.write_all(&text))
            .and_then(|()| file.sync_all())
            .and_then(|()| sync_directory_entry(path));
        written.inspect_err(|_| drop(fs::remove_file(path))).map_err(unwritable)
    }

    /// The reason for a refusal quotes nothing of `text`.
    fn parse(text: &[u8]) -> Result<Self, String> {
        if text.len() > MAX_FILE_LEN {
            return Err("it is far too long".to_owned());
        }
        let (mut bytes, mut count) = (Zeroizing::new([0; Secret::LEN]), 0);
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        for &symbol in text.iter().filter(|symbol| !symbol.is_ascii_whitespace()) {
            let digit = char::from(symbol).to_digit(16).ok_or("it has other characters")?;
            bytes.get_mut(count / 2).into_iter().for_each(|it| *it = *it << 4 | digit as u8);
            count += 1;
        }
        match count {
            DIGITS => Ok(Self::from_bytes(&bytes)),
            0 => Err("it is empty".to_owned()),
            _ => Err(format!("it has {count} digits")),
        }
    }
}

fn sync_directory_entry(file: &Path) -> io::Result<()> {
    match File::open(file.with_file_name(".")).and_then(|directory| directory.sync_all()) {
        // Its file system has no such call, or the directory is write-only.
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied) => Ok(()),
        outcome => outcome,
    }
}
