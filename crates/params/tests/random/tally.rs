//! Which kinds of thing have happened, so that no check passes for lack of cases.

use std::collections::BTreeSet;
use std::fmt::Debug;

use crate::cluster::Transport;

const SELECTIONS: &str = "Whole Along Rows Columns Elements Span";
const OPERATORS: &str = "Add Sub Mul Div Min Max Set";
const REQUIRED: &[(&str, &str)] = &[
    ("nodes", "1 2 3 4"),
    ("type", "I64 I8 F32 F64 F16 BF16"),
    ("rank", "0 1 2 3 4"),
    ("partitioning", "Even Blocks Hashed"),
    ("tensor", "empty long_row above_64_kib above_a_block"),
    ("model", "spread created_again dropped"),
    ("updater", "Async Sync SoftSync Ssp Timed"),
    ("rule", "Add Mean Set Sgd Adagrad RmsProp Adadelta Adam AdamW Ftrl"),
    ("push", "Whole Along Rows repeated_rows some_tensors mixed_kinds early stale"),
    ("push", "anonymous relayed with_pull for_next_pass for_taken_pass at_new_rate"),
    ("encoding", "Bf16 F16 Threshold"),
    ("worker", "leaves leaves_while_ahead leave_closes_pass joins spare_joins reconnects"),
    ("pull", "all one_tensor relayed"),
    ("read", SELECTIONS),
    ("aggregate", SELECTIONS),
    ("statistic", "Sum Asum Min Max Amin Amax Nnz Nrm2"),
    ("rows", "dot equal unequal"),
    ("combine", OPERATORS),
    ("combine at", SELECTIONS),
    ("combine parts", OPERATORS),
    ("combine rows", OPERATORS),
    ("map", "Fill Scale Abs Sign Clip Round Floor Ceil Sqrt Exp Log Pow SoftThreshold"),
    ("map at", SELECTIONS),
    ("function", "eye diag axpy copy initialise relayed in_open_pass"),
    ("refused", "Shape Type Row NotFinite integers pusher later_pass rate"),
    ("follower", "whole delta crossing relayed dropped"),
];

#[derive(Default)]
pub struct Tally(BTreeSet<(&'static str, String)>);

impl Tally {
    /// Of `kind`, only the first word counts: the name of a variant, without its fields.
    pub fn note(&mut self, group: &'static str, kind: impl Debug) {
        self.0.insert((group, first_word(kind)));
    }

    pub fn note_if(&mut self, has_happened: bool, group: &'static str, kind: impl Debug) {
        if has_happened {
            self.note(group, kind);
        }
    }

    pub fn assert_complete(&self, transport: Transport) {
        let faults = ("datagram", "dropped duplicated reordered");
        let required = REQUIRED.iter().chain((transport == Transport::LossyUdp).then_some(&faults));
        let missing = required
            .flat_map(|&(group, kinds)| kinds.split(' ').map(move |kind| (group, kind.to_owned())))
            .filter(|kind| !self.0.contains(kind));
        assert_eq!(Vec::from_iter(missing), [], "these never happened");
    }
}

fn first_word(kind: impl Debug) -> String {
    let text = format!("{kind:?}");
    text.trim_matches('"').split(['(', ' ']).next().unwrap().to_owned()
}
