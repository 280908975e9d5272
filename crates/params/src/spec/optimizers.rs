//! The settings of the optimizers, with the names and defaults of `torch.optim`.

use serde::{Deserialize, Serialize};

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = $default:expr, $about:literal;)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(#[doc = concat!($about, " `", stringify!($default), "` by default.")] pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    )*};
}

settings! {
    /// Stochastic gradient descent.
    Sgd {
        lr: f64 = 1e-3, "The learning rate.";
        momentum: f64 = 0.0, "How much of the last step is kept.";
        nesterov: bool = false, "Looks ahead by the momentum.";
        weight_decay: f64 = 0.0, "Adds this much of the values to the gradient.";
    }

    /// Adagrad.
    Adagrad {
        lr: f64 = 1e-2, "The learning rate.";
        lr_decay: f64 = 0.0, "Divides the rate by one plus this for each step so far.";
        initial_accumulator_value: f64 = 0.0, "What the sum of squares starts at.";
        eps: f64 = 1e-10, "Is added to the divisor.";
        weight_decay: f64 = 0.0, "Adds this much of the values to the gradient.";
    }

    /// RMSprop.
    RmsProp {
        lr: f64 = 1e-2, "The learning rate.";
        alpha: f64 = 0.99, "How much of the mean square is kept.";
        eps: f64 = 1e-8, "Is added to the divisor.";
        momentum: f64 = 0.0, "How much of the last step is kept.";
        centered: bool = false, "Divides by the gradient's deviation instead.";
        weight_decay: f64 = 0.0, "Adds this much of the values to the gradient.";
    }

    /// Adadelta.
    Adadelta {
        lr: f64 = 1.0, "The learning rate.";
        rho: f64 = 0.9, "How much of the mean squares is kept.";
        eps: f64 = 1e-6, "Is added under the roots.";
        weight_decay: f64 = 0.0, "Adds this much of the values to the gradient.";
    }

    /// Adam.
    Adam {
        lr: f64 = 1e-3, "The learning rate.";
        betas: [f64; 2] = [0.9, 0.999], "How much of the mean and of the mean square is kept.";
        eps: f64 = 1e-8, "Is added to the divisor.";
        amsgrad: bool = false, "Divides by the largest mean square so far.";
        weight_decay: f64 = 0.0, "Adds this much of the values to the gradient.";
    }

    /// Adam with decoupled weight decay.
    AdamW {
        lr: f64 = 1e-3, "The learning rate.";
        betas: [f64; 2] = [0.9, 0.999], "How much of the mean and of the mean square is kept.";
        eps: f64 = 1e-8, "Is added to the divisor.";
        amsgrad: bool = false, "Divides by the largest mean square so far.";
        weight_decay: f64 = 1e-2, "Shrinks the values by this much of the rate.";
    }

    /// FTRL-Proximal (McMahan et al., 2013).
    Ftrl {
        lr: f64 = 0.1, "The paper's alpha.";
        beta: f64 = 1.0, "Damps the first steps.";
        l1: f64 = 0.0, "The L1 penalty, which makes values exactly zero.";
        l2: f64 = 0.0, "The L2 penalty.";
    }
}
