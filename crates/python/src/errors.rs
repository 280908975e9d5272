//! Which of the classes in `ndwire/errors.py` each Rust error becomes.

use std::error::Error as StdError;

use ndwire_frame::{ArrayError, DecodeError, EncodeError};
use ndwire_params::{Error as CallError, Refusal, RefusalKind};
use ndwire_transport::{KeyError, Loss, LossCause, OpenError, RecvError, SendError};
use pyo3::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Error,
    Timeout,
    Invalid,
    NotFound,
    Loss,
    KeyMismatch,
    Limit,
    Resource,
    Closed,
    Fork,
}

/// An exception that can be made without the GIL.
pub struct Failure {
    pub class: Class,
    message: String,
    /// Whether the update of a failed call counts. `None` if nobody knows.
    accepted: Option<bool>,
}

impl Class {
    pub fn because(self, message: impl ToString) -> Failure {
        Failure { class: self, message: message.to_string(), accepted: Some(false) }
    }

    fn of(self, error: &dyn StdError) -> Failure {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        self.because(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
    }

    fn name(self) -> String {
        if self == Self::Error { "Error".to_owned() } else { format!("{self:?}Error") }
    }
}

impl Failure {
    /// `other`, but with what is known of the update.
    pub fn overruled_by(self, other: Self) -> Self {
        Self { accepted: self.accepted, ..other }
    }
}

pub fn invalid(message: impl ToString) -> PyErr {
    Class::Invalid.because(message).into()
}

impl From<Failure> for PyErr {
    fn from(Failure { class, message, accepted }: Failure) -> Self {
        let raise = |py: Python<'_>| {
            let error = py.import("ndwire.errors")?.call_method1(class.name(), (message,))?;
            error.setattr("accepted", accepted).map(|()| Self::from_value(error))
        };
        Python::attach(raise).unwrap_or_else(|error| error)
    }
}

/// Turns a Rust error into an exception.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Failure>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| error.into().into())
    }
}

macro_rules! classes {
    ($($error:ty => $class:expr,)*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                let class: fn(&$error) -> Class = $class;
                class(&error).of(&error)
            }
        }
    )*};
}

classes! {
    ArrayError => |_| Class::Invalid,
    DecodeError => |_| Class::Invalid,
    EncodeError => |_| Class::Invalid,
    std::io::Error => |_| Class::Resource,
    OpenError => of_opening,
    RecvError => of_receiving,
    Refusal => of_refusal,
    KeyError => |error| match error {
        KeyError::NotAPath | KeyError::Malformed { .. } => Class::Invalid,
        _ => Class::Resource,
    },
    SendError => |error| match error {
        SendError::TimedOut(_) => Class::Timeout,
        SendError::TooLong(_) | SendError::NoMemory(_) => Class::Limit,
        SendError::Lost(loss) => of_loss(loss),
        _ => Class::Error,
    },
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        let accepted = match error {
            CallError::Accepted(_) => Some(true),
            CallError::Unconfirmed(_) => None,
            _ => Some(false),
        };
        Self { accepted, ..of_call(&error).of(&error) }
    }
}

fn of_call(error: &CallError) -> Class {
    match error {
        CallError::Accepted(cause) | CallError::Unconfirmed(cause) => of_call(cause),
        CallError::Refused(refusal) => of_refusal(refusal),
        CallError::Receive(error) => of_receiving(error),
        CallError::Open(error) => of_opening(error),
        CallError::TimedOut(_) => Class::Timeout,
        CallError::File { .. } => Class::Resource,
        CallError::Encode(_) => Class::Invalid,
        CallError::TooLong(_) => Class::Limit,
        CallError::Inherited(_) => Class::Fork,
        _ => Class::Error,
    }
}

fn of_refusal(refusal: &Refusal) -> Class {
    match refusal.kind {
        RefusalKind::UnknownModel => Class::NotFound,
        RefusalKind::Limit => Class::Limit,
        RefusalKind::Storage => Class::Resource,
        RefusalKind::WentBack => Class::Loss,
        RefusalKind::Failed => Class::Error,
        _ => Class::Invalid,
    }
}

fn of_opening(error: &OpenError) -> Class {
    use OpenError::*;
    match error {
        KeyOfPeer { .. } => Class::KeyMismatch,
        NoMemory(_) => Class::Limit,
        Resolve { .. } | Bind { .. } | Join { .. } | Taken(_) | System(_) => Class::Resource,
        _ => Class::Invalid,
    }
}

fn of_receiving(error: &RecvError) -> Class {
    match error {
        RecvError::TimedOut => Class::Timeout,
        RecvError::Lost(loss) => of_loss(loss),
        RecvError::HoldingTooMuch { .. } | RecvError::OutOfMemory(_) => Class::Limit,
        _ => Class::Error,
    }
}

fn of_loss(loss: &Loss) -> Class {
    if matches!(loss.cause, LossCause::Key(_)) { Class::KeyMismatch } else { Class::Loss }
}
