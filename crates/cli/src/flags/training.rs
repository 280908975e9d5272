//! The flags that choose an updater and a rule.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use clap::builder::PossibleValuesParser;
use ndwire_params::{RuleSpec, UpdaterSpec};
use serde::Serialize;
use serde_json::json;

use super::parse::{self, List};

const RULES: [&str; 10] =
    ["add", "mean", "set", "sgd", "adagrad", "rmsprop", "adadelta", "adam", "adamw", "ftrl"];

#[derive(clap::Args)]
#[command(next_help_heading = "Updater")]
pub struct UpdaterFlags {
    /// When a version is published [default: async]
    #[arg(long, value_enum)]
    updater: Option<UpdaterName>,
    /// sync, ssp: how many workers there are
    #[arg(long, value_name = "N", value_parser = parse::count)]
    workers: Option<NonZeroU32>,
    /// sync: this long after a pass's first push, leave the missing out until they push again
    #[arg(long, value_name = "SECONDS", value_parser = parse::duration)]
    patience: Option<Duration>,
    /// softsync: how many updates make a pass
    #[arg(long, value_name = "S", value_parser = parse::count)]
    updates: Option<NonZeroU32>,
    /// softsync: divide an update by the number of versions since its pusher's last pull
    #[arg(long)]
    scale_by_staleness: bool,
    /// timed: the interval, such as 250ms
    #[arg(long, value_name = "SECONDS", value_parser = parse::duration)]
    every: Option<Duration>,
    /// ssp: by how many pushes a reader may be ahead of the slowest worker
    #[arg(long, value_name = "S")]
    staleness: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum UpdaterName {
    /// After every update
    Async,
    /// When each worker has pushed
    Sync,
    /// After a number of updates from anyone
    Softsync,
    /// At intervals, if anything was pushed
    Timed,
    /// After every update, and no worker reads too far ahead
    Ssp,
}

impl UpdaterFlags {
    /// `None` without `--updater`.
    pub fn spec(&self) -> Result<Option<UpdaterSpec>> {
        use UpdaterName::*;
        let updater = self.updater.unwrap_or(Async);
        let flags: [(_, _, &[_]); 6] = [
            ("workers", self.workers.is_some(), &[Sync, Ssp]),
            ("patience", self.patience.is_some(), &[Sync]),
            ("updates", self.updates.is_some(), &[Softsync]),
            ("scale-by-staleness", self.scale_by_staleness, &[Softsync]),
            ("every", self.every.is_some(), &[Timed]),
            ("staleness", self.staleness.is_some(), &[Ssp]),
        ];
        let name = |it: &UpdaterName| {
            it.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
        };
        if let Some((flag, _, owners)) =
            flags.iter().find(|(_, is_given, owners)| *is_given && !owners.contains(&updater))
        {
            bail!(
                "--{flag} needs --updater {}",
                Vec::from_iter(owners.iter().map(name)).join(" or ")
            );
        }
        let lacking = |flag| move || format!("--updater {} needs --{flag}", name(&updater));
        let workers = || self.workers.with_context(lacking("workers"));
        let spec = match updater {
            Async => UpdaterSpec::Async,
            Sync => UpdaterSpec::Sync { workers: workers()?, patience: self.patience },
            Softsync => UpdaterSpec::SoftSync {
                updates: self.updates.with_context(lacking("updates"))?,
                scales_by_staleness: self.scale_by_staleness,
            },
            Timed => UpdaterSpec::Timed { every: self.every.with_context(lacking("every"))? },
            Ssp => UpdaterSpec::Ssp {
                workers: workers()?,
                staleness: self.staleness.with_context(lacking("staleness"))?,
            },
        };
        Ok(self.updater.and(Some(spec)))
    }
}

/// The fields have the names of the optimizers' settings.
#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Rule (settings have the names and defaults of torch.optim)")]
pub struct RuleFlags {
    /// How an update changes the values [default: add]
    #[arg(long, value_parser = PossibleValuesParser::new(RULES))]
    #[serde(skip)]
    rule: Option<String>,
    /// The learning rate
    #[arg(long, value_parser = finite)]
    lr: Option<f64>,
    /// All optimizers but ftrl
    #[arg(long, value_parser = finite)]
    weight_decay: Option<f64>,
    /// sgd, rmsprop
    #[arg(long, value_parser = finite)]
    momentum: Option<f64>,
    /// sgd
    #[arg(long)]
    nesterov: bool,
    /// adagrad, rmsprop, adadelta, adam, adamw
    #[arg(long, value_parser = finite)]
    eps: Option<f64>,
    /// adagrad
    #[arg(long, value_parser = finite)]
    lr_decay: Option<f64>,
    /// adagrad
    #[arg(long, value_name = "VALUE", value_parser = finite)]
    initial_accumulator_value: Option<f64>,
    /// rmsprop
    #[arg(long, value_parser = finite)]
    alpha: Option<f64>,
    /// rmsprop
    #[arg(long)]
    centered: bool,
    /// adadelta
    #[arg(long, value_parser = finite)]
    rho: Option<f64>,
    /// adam, adamw: such as 0.9,0.999
    #[arg(long, value_parser = pair)]
    betas: Option<[f64; 2]>,
    /// adam, adamw
    #[arg(long)]
    amsgrad: bool,
    /// ftrl
    #[arg(long, value_parser = finite)]
    beta: Option<f64>,
    /// ftrl
    #[arg(long, value_parser = finite)]
    l1: Option<f64>,
    /// ftrl
    #[arg(long, value_parser = finite)]
    l2: Option<f64>,
}

impl RuleFlags {
    /// `None` without `--rule`.
    pub fn spec(&self) -> Result<Option<RuleSpec>> {
        let name = self.rule.as_deref();
        let mut settings: serde_json::Map<_, _> =
            serde_json::from_value(serde_json::to_value(self)?)?;
        settings.retain(|_, value| !value.is_null() && *value != false);
        if let Some(stray) =
            settings.keys().find(|key| !name.is_some_and(|it| has_setting(it, key)))
        {
            let owners = Vec::from_iter(RULES.into_iter().filter(|rule| has_setting(rule, stray)));
            bail!("--{} needs --rule {}", stray.replace('_', "-"), owners.join(" or "));
        }
        Ok(name.map(|name| RuleSpec::named(name, settings)).transpose()?)
    }
}

fn has_setting(rule: &str, key: &str) -> bool {
    RuleSpec::named(rule, Default::default()).is_ok_and(|it| json!(it)[rule].get(key).is_some())
}

fn finite(text: &str) -> Result<f64> {
    Some(text.parse::<f64>()?).filter(|number| number.is_finite()).context("it must be finite")
}

fn pair(text: &str) -> Result<[f64; 2]> {
    let pair = <[f64; 2]>::try_from(text.parse::<List<f64>>()?.0).ok();
    pair.filter(|it| it.iter().all(|it| it.is_finite())).context("it must be two finite numbers")
}
