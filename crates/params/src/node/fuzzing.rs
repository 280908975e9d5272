//! Ways in for `tools/fuzz`, to parsers and state machines that are not public.

use std::cell::RefCell;
use std::num::NonZeroU32;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use ndwire_frame::DType;
use ndwire_transport::{Address, Bytes, SessionId, Source};

use super::replies::Asker;
use super::server::Server;
use super::storage::journal;
use crate::compact;
use crate::layout::{Layout, Member, NodeId};
use crate::protocol::{
    self, Ask, Description, ModelAsk, ModelId, Operation, REQUESTS, Request, RequestId,
};
use crate::{
    Adam, Executor, ModelSpec, NodeOptions, RefusalKind, RuleSpec, Tensor, TensorSpec, Training,
    UpdaterSpec,
};

thread_local! {
    static SERVER: RefCell<Server> = {
        let mut options = NodeOptions { max_models_len: 1 << 20, max_pending_len: 8 << 10, executor: Executor::off(), ..NodeOptions::default() };
        options.transport.max_message_len = 1 << 20;
        RefCell::new(Server::open(([127, 0, 0, 1], 0).into(), &options).expect("a node"))
    };
}

/// A connection, a request, and for each of its arrays a type and the bytes.
type Sent = (u8, Request, Vec<(u8, Vec<u8>)>);

/// Takes the kind of a model from the first byte, and then requests for as long as they decode.
pub fn requests(bytes: &[u8]) {
    let Some((&kind, mut rest)) = bytes.split_first() else { return };
    SERVER.with_borrow_mut(|server| {
        let id = RequestId { client: 0, serial: 0 };
        for ask in [
            Ask::Create("w".to_owned(), model(kind).into()),
            Ask::Model(ModelId(0), 0, ModelAsk::Confirm),
        ] {
            take(server, (0, Request { id, worker: None, ask }, Vec::new()));
        }
        while let Ok(((connection, mut request, arrays), after)) = compact::take::<Sent>(rest) {
            // Most bytes then reach the model.
            if let Ask::Model(id, member, ask) = &mut request.ask {
                (*id, *member, request.id.client) =
                    (ModelId(id.0 / 128), usize::from(kind & 1), request.id.client % 4);
                if let ModelAsk::Stage(Operation { edit: Some((ticket, _)), .. })
                | ModelAsk::Run(Operation { edit: Some((ticket, _)), .. }, _) = ask
                {
                    ticket.client %= 4;
                }
            }
            take(server, (connection, request, arrays));
            rest = after;
        }
        (0..4).for_each(|connection| server.forget(&source(connection)));
        for id in server.catalog.all_ids() {
            server.catalog.remove(
                id,
                RefusalKind::UnknownModel.because("the end"),
                &mut server.services,
            );
        }
        let budget = &server.services.budget;
        assert_eq!((budget.models_len, budget.pending_len(), budget.held_back()), (0, 0, 0));
    });
}

fn take(server: &mut Server, (connection, request, arrays): Sent) {
    let arrays = Vec::from_iter(arrays.into_iter().map(|(code, bytes)| {
        let dtype = DType::ALL[usize::from(code) % DType::ALL.len()];
        let count = bytes.len() / dtype.size();
        Tensor::own(dtype, vec![count], bytes[..count * dtype.size()].into())
    }));
    let mut meta = Vec::new();
    protocol::encode(&request, &mut meta);
    let message = protocol::with_frame(&meta, &arrays, |frame| Bytes::from_owner(frame.to_bytes()));
    drop(server.serve(
        &mut Asker { connection: source(connection), serial: 0 },
        message.expect("a frame"),
    ));
    match connection >> 6 {
        1 => server.forget(&source(connection)),
        2 => server.expire(Instant::now() + Duration::from_secs(1)),
        _ => server.grant(),
    }
}

fn source(connection: u8) -> Source {
    Source {
        address: Address::Process(0),
        stream: REQUESTS,
        session: SessionId(i32::from(connection % 4)),
    }
}

fn model(kind: u8) -> Description {
    let (two, moment) = (NonZeroU32::MIN.saturating_add(1), Duration::from_millis(500));
    let updater = match (kind >> 1) % 5 {
        0 => UpdaterSpec::Async,
        1 => UpdaterSpec::Sync { workers: two, patience: Some(moment) },
        2 => UpdaterSpec::SoftSync { updates: two, scales_by_staleness: true },
        3 => UpdaterSpec::Timed { every: moment },
        _ => UpdaterSpec::Ssp { workers: two, staleness: 1 },
    };
    let rule = [RuleSpec::Add, RuleSpec::Set, RuleSpec::Mean, RuleSpec::Adam(Adam::default())]
        [usize::from(kind >> 6)]
    .clone();
    let tensors = vec![
        TensorSpec::new("a", DType::F32, &[2, 2]).with_blocks(1, 1),
        TensorSpec::table("b", DType::F32, &[1]),
        TensorSpec::new("c", DType::I8, &[3, 1, 2]).with_blocks(2, 2),
        TensorSpec::new("d", DType::F16, &[2, 0]),
    ];
    let spec = ModelSpec { tensors, training: Training::new(updater, rule) };
    let nodes = if kind & 0x21 == 0 { 1 } else { 2 };
    let members = (0..nodes).map(|id| Member { id: NodeId(id), address: String::new() }).collect();
    Description {
        id: ModelId(0),
        member: usize::from(kind & 1),
        layout: Layout::plan(&spec, members),
        spec,
    }
}

/// A record's facts and message, and whether a sync follows it.
pub type Written<'a> = (&'a [u8], &'a [u8], bool);

/// Writes a journal, damages it, and checks that what is read is a start of what was written, with
/// every record that is known to have been synced.
pub fn journal(records: &[Written<'_>], cut_at: Option<u16>, overwrites: &[(u16, &[u8])]) {
    const OWNER: journal::Owner = journal::Owner { node: 1, model: 2 };
    let (mut bytes, mut synced, mut proofs) = (Vec::new(), 0, Vec::new());
    let records = Vec::from_iter(records.iter().filter(|(facts, ..)| !facts.is_empty()));
    for (number, (facts, message, is_synced)) in records.iter().enumerate() {
        let start = bytes.len() as u64;
        let end = journal::write(&mut bytes, OWNER, (start, synced), facts, message).expect("room");
        if *is_synced {
            synced = end;
            journal::write(&mut bytes, OWNER, (end, end), &[], &[]).expect("room");
            proofs.push((number, end, bytes[end as usize..].to_vec()));
        }
    }
    for &(at, new) in overwrites {
        bytes.iter_mut().skip(at.into()).zip(new).for_each(|(old, new)| *old = *new);
    }
    bytes.truncate(cut_at.map_or(usize::MAX, usize::from));
    let file = tempfile::tempfile().expect("a file");
    file.write_all_at(&bytes, 0).expect("room");

    let mut count = 0;
    let outcome = journal::read(&file, OWNER, |record| {
        assert!(record.facts == records[count].0 && *record.message == *records[count].1);
        count += 1;
        Ok(())
    });
    let is_intact = |(_, at, proof): &&(usize, u64, Vec<u8>)| {
        bytes.get(*at as usize..).is_some_and(|it| it.starts_with(proof))
    };
    match outcome {
        Ok(_) => assert!(proofs.iter().filter(is_intact).all(|&(number, ..)| number < count)),
        Err(_) => assert!(!overwrites.is_empty(), "a journal that was only cut short is torn"),
    }
}
