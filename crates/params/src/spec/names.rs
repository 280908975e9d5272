//! How the name that a caller uses is matched to a tensor.

use std::borrow::Cow;

/// The attribute under which `torch.compile` keeps the module that it wraps.
const COMPILE_PREFIX: &str = "_orig_mod.";

/// `name` without the `_orig_mod.` components that `torch.compile` adds, which calls ignore.
pub fn strip_compile_prefix(name: &str) -> Cow<'_, str> {
    if !name.contains(COMPILE_PREFIX) {
        return name.into();
    }
    name.split_inclusive('.').filter(|component| *component != COMPILE_PREFIX).collect()
}
