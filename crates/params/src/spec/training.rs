//! A model's updater and rule, as they are asked for.

use std::fmt;
use std::mem::discriminant;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Adadelta, Adagrad, Adam, AdamW, Ftrl, RmsProp, Sgd};
use crate::{Refusal, RefusalKind};

/// An updater or a rule that the nodes have among their [`Extensions`](crate::Extensions).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Custom {
    /// The name that it is registered under.
    pub name: String,
    /// Its settings, as JSON.
    pub settings: String,
}

impl Custom {
    /// The one called `name`.
    pub fn new(name: &str, settings: impl Into<Value>) -> Self {
        Self { name: name.to_owned(), settings: settings.into().to_string() }
    }
}

/// When a model publishes a version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum UpdaterSpec {
    /// After every update.
    #[default]
    Async,
    /// When each worker has pushed.
    Sync {
        /// How many there are.
        workers: NonZeroU32,
        /// This long after a pass's first push, the missing are left out until they push again.
        patience: Option<Duration>,
    },
    /// After a number of updates from anyone.
    SoftSync {
        /// That number.
        updates: NonZeroU32,
        /// Divides an update by the number of versions since its pusher's last pull.
        scales_by_staleness: bool,
    },
    /// At intervals, if anything was pushed.
    Timed {
        /// The interval.
        every: Duration,
    },
    /// After every update, but a worker's read waits while it is too far ahead of the slowest.
    Ssp {
        /// How many workers there are.
        workers: NonZeroU32,
        /// By how many pushes a reader may be ahead.
        staleness: u32,
    },
    /// The user's own.
    Custom(Custom),
}

impl UpdaterSpec {
    /// [`Sync`](Self::Sync), with endless patience.
    pub fn sync(workers: NonZeroU32) -> Self {
        Self::Sync { workers, patience: None }
    }
}

impl fmt::Display for UpdaterSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Async => write!(f, "async"),
            Self::Sync { workers, patience: None } => write!(f, "sync of {workers}"),
            Self::Sync { workers, patience: Some(patience) } => {
                write!(f, "sync of {workers} within {patience:?}")
            }
            Self::SoftSync { updates, scales_by_staleness } => {
                let scaled = if *scales_by_staleness { ", scaled by staleness" } else { "" };
                write!(f, "softsync of {updates}{scaled}")
            }
            Self::Timed { every } => write!(f, "timed every {every:?}"),
            Self::Ssp { workers, staleness } => write!(f, "ssp of {workers} within {staleness}"),
            Self::Custom(Custom { name, settings }) => write!(f, "{name:?} {settings}"),
        }
    }
}

/// How an update changes a model's values. An optimizer steps once a pass, on the mean gradient.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "each optimizer's settings say what it is")]
#[non_exhaustive]
pub enum RuleSpec {
    /// Adds the sum of the pass. Integers wrap, and for `bool` it is a logical or.
    #[default]
    Add,
    /// Adds the mean of the pass.
    Mean,
    /// Replaces the values. The last update of a pass wins.
    Set,
    Sgd(Sgd),
    Adagrad(Adagrad),
    RmsProp(RmsProp),
    Adadelta(Adadelta),
    Adam(Adam),
    AdamW(AdamW),
    Ftrl(Ftrl),
    /// The user's own.
    Custom(Custom),
}

impl RuleSpec {
    /// The built-in rule called `name`, such as `adamw`, with settings by their field names.
    pub fn named(name: &str, settings: serde_json::Map<String, Value>) -> Result<Self, Refusal> {
        let invalid = |cause: String| RefusalKind::Invalid.because(format!("rule {name}: {cause}"));
        let spec = match (serde_json::from_value(name.into()), settings.keys().next()) {
            (Ok(plain), None) => plain,
            (Ok(_), Some(key)) => return Err(invalid(format!("it has no setting `{key}`"))),
            (Err(_), _) => serde_json::from_value::<Self>(json!({name: settings}))
                .map_err(|error| invalid(error.to_string()))?,
        };
        spec.check().map(|()| spec)
    }

    /// Whether it can continue from the state that `other` has kept.
    pub(crate) fn shares_state_with(&self, other: &Self) -> bool {
        let get_state_count = |spec: &Self| spec.build().map(|rule| rule.state_count());
        match (self, other) {
            (Self::Custom(ours), Self::Custom(theirs)) => ours == theirs,
            (Self::RmsProp(ours), Self::RmsProp(theirs)) if ours.centered != theirs.centered => {
                false
            }
            _ => {
                discriminant(self) == discriminant(other)
                    && get_state_count(self) == get_state_count(other)
            }
        }
    }

    /// Refuses settings that are out of range.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let (name, settings) = self.settings();
        let invalid = |cause| Err(RefusalKind::Invalid.because(format!("rule {name}: {cause}")));
        for (key, value) in settings.iter().filter(|(_, value)| !value.is_boolean()) {
            let (limit, range) = match key.as_str() {
                "betas" => (1f64.next_down(), "at least 0 and below 1"),
                "alpha" | "rho" => (1.0, "from 0 to 1"),
                _ => (f64::from(f32::MAX), "finite and at least 0"),
            };
            let numbers = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            if !numbers.iter().all(|it| it.as_f64().is_some_and(|it| (0.0..=limit).contains(&it))) {
                return invalid(format!("{key} must be {range}"));
            }
        }
        match *self {
            Self::Sgd(Sgd { nesterov: true, momentum: 0.0, .. }) => {
                invalid("nesterov needs a momentum".to_owned())
            }
            Self::Ftrl(Ftrl { lr: 0.0, .. }) => invalid("lr must be above 0".to_owned()),
            _ => Ok(()),
        }
    }

    /// The name, and the settings of an optimizer.
    fn settings(&self) -> (String, serde_json::Map<String, Value>) {
        match (self, json!(self)) {
            (Self::Custom(Custom { name, settings }), _) => {
                (format!("{name:?} {settings}"), Default::default())
            }
            (_, Value::Object(variant)) => match variant.into_iter().next() {
                Some((name, Value::Object(settings))) => (name, settings),
                _ => Default::default(),
            },
            (_, name) => (name.as_str().unwrap_or_default().to_owned(), Default::default()),
        }
    }
}

impl fmt::Display for RuleSpec {
    /// Names the settings that are not at their defaults.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, settings) = self.settings();
        let usual = Self::named(&name, Default::default()).unwrap_or_default().settings().1;
        f.write_str(&name)?;
        let mut unusual = settings.iter().filter(|(key, value)| usual.get(*key) != Some(value));
        unusual.try_for_each(|(key, value)| write!(f, " {key}={value}"))
    }
}

/// How a model is updated. The default is `async` with `add`.
///
/// ```
/// use ndwire_params::{Adam, RuleSpec, Training, UpdaterSpec};
///
/// let rule = RuleSpec::Adam(Adam { lr: 0.01, ..Adam::default() });
/// let training = Training::new(UpdaterSpec::sync(4.try_into()?), rule);
/// assert_eq!(training.to_string(), "updater sync of 4, rule adam lr=0.01");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Training {
    /// When a version is published.
    pub updater: UpdaterSpec,
    /// How an update changes the values.
    pub rule: RuleSpec,
    /// Takes pushes with NaN or infinity, which are otherwise refused under any rule but `set`.
    pub allows_non_finite: bool,
}

impl Training {
    /// Training that refuses NaN and infinity.
    pub fn new(updater: UpdaterSpec, rule: RuleSpec) -> Self {
        Self { updater, rule, allows_non_finite: false }
    }

    /// The same with `rate`, if there is one and the rule is a built-in optimizer.
    pub(crate) fn with_learning_rate(&self, rate: Option<f64>) -> Self {
        let mut training = self.clone();
        if let RuleSpec::Sgd(Sgd { lr, .. })
        | RuleSpec::Adagrad(Adagrad { lr, .. })
        | RuleSpec::RmsProp(RmsProp { lr, .. })
        | RuleSpec::Adadelta(Adadelta { lr, .. })
        | RuleSpec::Adam(Adam { lr, .. })
        | RuleSpec::AdamW(AdamW { lr, .. })
        | RuleSpec::Ftrl(Ftrl { lr, .. }) = &mut training.rule
        {
            *lr = rate.unwrap_or(*lr);
        }
        training
    }
}

impl fmt::Display for Training {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lenient = if self.allows_non_finite { ", NaN and infinity allowed" } else { "" };
        write!(f, "updater {}, rule {}{lenient}", self.updater, self.rule)
    }
}
