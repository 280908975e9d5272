//! The values of flags, with their units.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ndwire_params::{Init, Scalar};

/// Seconds, or a time with a unit.
pub fn duration(text: &str) -> Result<Duration> {
    match text.parse::<f64>() {
        Ok(f64::INFINITY) => Ok(Duration::MAX),
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}

/// Bytes, or a size with a unit.
pub fn size(text: &str) -> Result<usize> {
    let size = text
        .parse::<bytesize::ByteSize>()
        .ok()
        .context("expected a size such as 32, 4KiB or 1MB")?;
    Ok(size.as_u64() as usize)
}

/// Events per second.
pub fn rate(text: &str) -> Result<f64> {
    let text = text.to_lowercase();
    let units = [("khz", 1e3), ("hz", 1.0)];
    let with_unit = units.iter().find_map(|(unit, it)| Some((text.strip_suffix(unit)?, *it)));
    let (number, factor) = with_unit.unwrap_or((&text, 1.0));
    let number = number.trim().parse::<f64>().ok();
    let rate = number.context("expected a rate such as 30, 30Hz or 2kHz")? * factor;
    ensure!(rate.is_finite() && rate >= 0.001, "a rate must be at least 0.001");
    Ok(rate)
}

/// A number of workers or updates.
pub fn count(text: &str) -> Result<NonZeroU32> {
    text.parse().ok().with_context(|| format!("expected a whole number from 1 to {}", u32::MAX))
}

/// A value for an element of any type, as Python prints it.
pub fn scalar(text: &str) -> Result<Scalar> {
    let text = text.trim_matches(['(', ')', ' ']);
    match text.to_lowercase().parse::<bool>() {
        Ok(truth) => Ok(truth.into()),
        Err(_) => text.parse().map_err(anyhow::Error::msg),
    }
}

/// Numbers with commas between them, or as Python and NumPy print them.
#[derive(Clone)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.replace(['(', ')', '[', ']'], " ");
        let mut numbers = Vec::new();
        for item in text.trim().split_terminator(',') {
            ensure!(!item.trim().is_empty(), "a number is missing before a comma");
            for word in item.split_whitespace() {
                numbers.push(word.parse().ok().with_context(|| {
                    format!("{word:?} is not a number that this list can have")
                })?);
            }
        }
        Ok(Self(numbers))
    }
}

pub const INIT_HELP: &str = "Initial values: zeros, constant:VALUE, uniform:LOW,HIGH, normal:MEAN,STD, \
    xavier-uniform, xavier-normal, kaiming-uniform or kaiming-normal";

/// Initial values, of which the random ones start from `seed`.
pub fn init(text: &str, seed: u64) -> Result<Init> {
    let (name, settings) = text.split_once(':').unwrap_or((text, ""));
    let numbers = settings.parse::<List<f64>>().ok();
    Ok(match (name, numbers.as_ref().map(|it| &it.0[..])) {
        ("zeros", Some([])) => Init::Zeros,
        ("constant", _) if !settings.is_empty() => Init::Constant(scalar(settings)?),
        ("uniform", Some([])) => Init::Uniform { low: 0.0, high: 1.0, seed },
        ("uniform", Some(&[low, high])) => Init::Uniform { low, high, seed },
        ("normal", Some([])) => Init::Normal { mean: 0.0, std: 1.0, seed },
        ("normal", Some(&[mean, std])) => Init::Normal { mean, std, seed },
        ("xavier" | "xavier-uniform", Some([])) => Init::XavierUniform { seed },
        ("xavier-normal", Some([])) => Init::XavierNormal { seed },
        ("kaiming" | "kaiming-uniform", Some([])) => Init::KaimingUniform { seed },
        ("kaiming-normal", Some([])) => Init::KaimingNormal { seed },
        _ => bail!("{text:?} is not understood. {INIT_HELP}"),
    })
}

/// A variant of a library's enum, by its name.
pub fn named<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    Ok(serde_json::from_value(text.into())?)
}
