//! Models over several nodes: their layout, their initial values and their lives.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Barrier;
use std::thread;

use ndwire_params::frame::ndarray::{Array1, Array2, array};
use ndwire_params::frame::{Address, DType, Part};
use ndwire_params::function::{CombineRows, Operator, Statistic};
use ndwire_params::{
    Client, ClientOptions, Init, ModelSpec, Node, NodeOptions, Progress, RefusalKind, TensorSpec,
    Training,
};

use crate::support::*;

#[test]
fn tensors_are_spread_evenly_and_a_small_model_stays_whole() {
    let f32s = |shape: &[usize]| TensorSpec::new("", DType::F32, shape);
    let many = (0..40).map(|number| TensorSpec::new(&number.to_string(), DType::F32, &[1000]));
    for (tensors, bytes, partitions) in [
        (vec![f32s(&[4000, 10])], vec![40_000; 4], 4),
        (vec![f32s(&[1, 40_000])], vec![40_000; 4], 4),
        (vec![f32s(&[5, 8000])], vec![40_000; 4], 4),
        (vec![f32s(&[8, 8]).with_blocks(2, 4)], vec![64; 4], 8),
        (many.collect(), vec![40_000; 4], 40),
        (vec![f32s(&[100, 10])], vec![4000], 1),
    ] {
        let cluster = Cluster::of(4);
        made(&cluster.client(None), tensors, Training::default());
        let models = cluster.models();
        assert_eq!(Vec::from_iter(models.iter().map(|it| it.bytes)), bytes);
        assert_eq!(models.iter().map(|it| it.partitions).sum::<usize>(), partitions);
        assert_eq!(models.iter().filter(|it| it.is_first).count(), 1);
    }
}

#[test]
fn clustered_ids_spread_evenly_and_reading_makes_no_rows() {
    let cluster = Cluster::of(4);
    let table = TensorSpec::table("", DType::I64, &[2]).with_init(Init::Constant(7.into()));
    let mut model = made(&cluster.client(None), vec![table], Training::default());
    let ids = Vec::from_iter((0..8000).map(|number| u64::MAX - (number << 32)));
    assert_eq!(model.pull_rows("", &[1, 2]).unwrap().as_slice::<i64>().unwrap(), [7; 4]);
    model.push_rows("", &ids, &Array2::<i64>::ones((8000, 2))).unwrap();
    let rows = Vec::from_iter(cluster.models().iter().map(|it| it.table_rows));
    assert!(
        rows.iter().sum::<usize>() == 8000 && rows.iter().all(|it| (1800..2200).contains(it)),
        "{rows:?}"
    );
    assert_eq!(level(&model.pull().unwrap()), (1, 8));
}

#[test]
fn a_list_in_another_order_gets_the_same_and_one_that_lacks_a_node_fails() {
    for len in [3, SPREAD_LEN] {
        let (cluster, spare) = (Cluster::of(3), node());
        let values = Array1::from_iter(0..len as i64);
        cluster.client(None).create("w", &[Part::new("", &values)], Training::default()).unwrap();
        let [a, b, c] = [0, 1, 2].map(|place| cluster.nodes[place].address());
        let open = |servers: String| Client::connect(&servers, &options(None)).unwrap().open("w");
        for servers in [format!("{c},udp://{a}, {b}"), format!("{},{b},{c},{a}", spare.address())] {
            let version = open(servers).unwrap().pull().unwrap();
            assert_eq!(
                version.single().unwrap().as_slice::<i64>().unwrap(),
                values.as_slice().unwrap()
            );
        }
        for (servers, words) in [
            (format!("{a},{b}"), format!("the list lacks {c}")),
            (format!("{c},{b}"), format!("the list lacks {a}")),
            (format!("{a},{b},{c},udp://{a}"), "the same node".to_owned()),
        ] {
            let refusal = refusal(open(servers));
            assert!(
                refusal.kind == RefusalKind::Nodes && refusal.message.contains(&words),
                "{refusal}"
            );
        }
        let short = Client::connect(&format!("{a},{b}"), &options(None)).unwrap();
        assert_eq!(refusal(short.drop_model("w")).kind, RefusalKind::Nodes);
    }
}

#[test]
fn a_bad_value_in_any_partition_changes_none_and_names_the_worker() {
    for cluster in Cluster::each() {
        let tensor = TensorSpec::new("t", DType::F32, &[300, 100]);
        let mut model = made(&cluster.client(Some(9)), vec![tensor], Training::default());
        for (row, bad) in [(0, f32::NAN), (150, f32::INFINITY), (299, f32::NEG_INFINITY)] {
            let mut update = Array2::<f32>::ones((300, 100));
            update[[row, 99]] = bad;
            let refusal = refusal(model.push(&[Part::new("", &update)]));
            assert_eq!(refusal.kind, RefusalKind::NotFinite);
            assert!(
                refusal.message.contains(r#"worker 9 sent NaN or infinity for the tensor "t""#),
                "{refusal}"
            );
        }
        assert_eq!(model.aggregate("", Statistic::Nnz).unwrap(), 0.into());
        assert!(cluster.models().iter().all(|it| (it.version, it.staged) == (0, 0)));
    }
}

#[test]
fn a_table_that_would_outgrow_one_node_grows_on_none() {
    let cluster =
        Cluster::with(3, &NodeOptions { max_models_len: 100_000, ..NodeOptions::default() });
    let mut model = made(
        &cluster.client(None),
        vec![TensorSpec::table("", DType::I64, &[10])],
        Training::default(),
    );
    let mut push = |ids: &[u64]| model.push_rows("", ids, &Array2::<i64>::ones((ids.len(), 10)));
    let (few, many) = (Vec::from_iter(0..2400), Vec::from_iter(0..3000));
    push(&few).unwrap();
    assert_eq!(refusal(push(&many)).kind, RefusalKind::Limit);
    push(&few).unwrap();
    assert_eq!(level(&model.pull().unwrap()), (2, 2));
}

#[test]
fn initial_values_have_their_distribution_and_are_the_same_on_any_nodes() {
    let (shape, seed) = ([200, 50, 4], 5);
    let (xavier, kaiming) = ((2.0f64 / (200.0 + 800.0)).sqrt(), (2.0f64 / 200.0).sqrt());
    let cases = [
        (Init::Constant(1.5.into()), 1.5, 0.0, true),
        (Init::Uniform { low: 1.0, high: 3.0, seed }, 2.0, 3f64.sqrt().recip(), true),
        (Init::Normal { mean: -1.0, std: 2.0, seed }, -1.0, 2.0, false),
        (Init::XavierUniform { seed }, 0.0, xavier, true),
        (Init::XavierNormal { seed }, 0.0, xavier, false),
        (Init::KaimingUniform { seed }, 0.0, kaiming, true),
        (Init::KaimingNormal { seed }, 0.0, kaiming, false),
    ];
    let tensors = Vec::from_iter(cases.iter().enumerate().map(|(number, case)| {
        TensorSpec::new(&number.to_string(), DType::F64, &shape).with_init(case.0)
    }));
    let blocks = Vec::from_iter(tensors.iter().map(|it| it.clone().with_blocks(7, 33)));
    let [whole, bands, grid] =
        [(1, &tensors), (3, &tensors), (4, &blocks)].map(|(nodes, tensors)| {
            let cluster = Cluster::of(nodes);
            made(&cluster.client(None), tensors.clone(), Training::default()).pull().unwrap()
        });
    assert!(whole.arrays().eq(bands.arrays()) && whole.arrays().eq(grid.arrays()));
    for (array, (init, mean, std, is_bounded)) in whole.arrays().zip(cases) {
        let values = array.view::<f64>().unwrap();
        let furthest = values.fold(0.0f64, |most, it| most.max((it - mean).abs()));
        assert!((values.mean().unwrap() - mean).abs() <= std * 0.02, "{init:?}");
        assert!((values.std(0.0) - std).abs() <= std * 0.02, "{init:?}");
        assert_eq!(furthest <= std * 1.7321, is_bounded, "{init:?}");
    }
}

#[test]
fn a_new_row_of_a_table_depends_on_its_id_and_the_seed_alone() {
    let rows = |nodes, seed, ids: &[u64], pushes: bool| {
        let (cluster, init) = (Cluster::of(nodes), Init::Normal { mean: 0.0, std: 1.0, seed });
        let mut model = made(
            &cluster.client(None),
            vec![TensorSpec::table("", DType::F32, &[3]).with_init(init)],
            Training::default(),
        );
        if pushes {
            model.push_rows("", &[1 << 60, 4, 9], &Array2::<f32>::zeros((3, 3))).unwrap();
        }
        model.pull_rows("", ids).unwrap().as_slice::<f32>().unwrap().to_vec()
    };
    let unwritten = rows(1, 1, &[9, 5, 1 << 60], false);
    assert_eq!(unwritten, rows(3, 1, &[9, 5, 1 << 60], true));
    assert_ne!(unwritten, rows(1, 2, &[9, 5, 1 << 60], false));
    assert_ne!(unwritten[..3], unwritten[3..6]);
}

#[test]
fn long_initial_values_arrive_in_portions() {
    let (cluster, ids) = (Cluster::of(2), Vec::from_iter((0..9000).map(|it| it * 3)));
    let dense = Array2::from_shape_fn((1001, 2503), |(row, column)| (row * 2503 + column) as i64);
    let rows = Array2::from_shape_fn((9000, 300), |(row, column)| (row * 300 + column) as i64);
    let transposed = dense.t();
    let parts =
        [Part::new("dense", &transposed), Part::new("table", &rows).at(Address::Rows(&ids))];
    let version =
        cluster.client(None).create("w", &parts, Training::default()).unwrap().pull().unwrap();
    assert!(version.get("dense").unwrap().view::<i64>().unwrap() == transposed.into_dyn());
    let table = version.get("table").unwrap();
    assert!(
        table.address() == Address::Rows(&ids) && table.view::<i64>().unwrap() == rows.into_dyn()
    );
}

#[test]
fn of_several_workers_that_create_at_once_one_wins() {
    let (cluster, gate) = (Cluster::of(3), Barrier::new(6));
    let outcomes = thread::scope(|scope| {
        let creators = Vec::from_iter((0..6).map(|worker| {
            let (cluster, gate) = (&cluster, &gate);
            scope.spawn(move || {
                let servers =
                    (0..3).map(|step| cluster.nodes[(worker + step) % 3].address().to_string());
                let client =
                    Client::connect(&Vec::from_iter(servers).join(","), &options(None)).unwrap();
                let own = Array1::from_elem(SPREAD_LEN, worker as i64);
                Vec::from_iter((0..10).map(|round| {
                    gate.wait();
                    let mut model = client
                        .create(&format!("w{round}"), &[Part::new("", &own)], Training::default())
                        .unwrap();
                    (model.is_new(), level(&model.pull().unwrap()))
                }))
            })
        }));
        Vec::from_iter(creators.into_iter().map(|it| it.join().unwrap()))
    });
    for round in 0..10 {
        let winners = Vec::from_iter((0..6).filter(|&worker| outcomes[worker][round].0));
        assert!(
            winners.len() == 1 && outcomes.iter().all(|it| it[round].1 == (0, winners[0] as i64)),
            "{outcomes:?}"
        );
    }
}

#[test]
fn a_dropped_model_fails_its_handles_and_gives_its_memory_back() {
    for cluster in
        Cluster::each_with(&NodeOptions { max_models_len: 100_000, ..NodeOptions::default() })
    {
        let (client, mut waiter) =
            (cluster.client(None), zeros(&cluster.client(Some(0)), SPREAD_LEN, sync(2)));
        let (mut old, mut follower) = (client.open("w").unwrap(), waiter.follow().unwrap());
        follower.next_version(PATIENCE).unwrap();
        add(&mut waiter, 1);
        thread::scope(|scope| {
            let waiting = scope.spawn(|| refusal(waiter.pull()));
            thread::sleep(MOMENT);
            client.drop_model("w").unwrap();
            assert!(waiting.join().unwrap().message.contains("dropped"));
        });
        assert_eq!(refusal(client.drop_model("w")).kind, RefusalKind::UnknownModel);

        let mut new = zeros(&client, SPREAD_LEN + 1, Training::default());
        assert_eq!(
            refusal(old.set(&[Part::new("", &filled(&old, 1))])).kind,
            RefusalKind::UnknownModel
        );
        assert_eq!(refusal(follower.next_version(PATIENCE)).kind, RefusalKind::UnknownModel);
        assert_eq!(level(&new.pull().unwrap()), (0, 0));
    }
}

#[test]
fn a_node_that_has_restarted_is_named_until_the_model_is_dropped() {
    let mut cluster = Cluster::of(2);
    zeros(&cluster.client(None), SPREAD_LEN, Training::default());
    let address = cluster.nodes.pop().unwrap().address();
    cluster.nodes.push(Node::start(address, &NodeOptions::default()).unwrap());
    let (client, start) = (cluster.client(None), Array1::<i64>::zeros(SPREAD_LEN));
    let refusal = refusal(client.create("w", &[Part::new("", &start)], Training::default()));
    assert!(refusal.message.contains(&format!("{address} has restarted")), "{refusal}");
    client.drop_model("w").unwrap();
    assert!(zeros(&client, 3, Training::default()).is_new());
}

#[test]
fn a_creation_that_one_node_refuses_leaves_nothing_on_the_others() {
    let mut cluster =
        Cluster::with(2, &NodeOptions { max_models_len: 100_000, ..NodeOptions::default() });
    cluster
        .nodes
        .push(node_with(&NodeOptions { max_models_len: 50_000, ..NodeOptions::default() }));
    let client = cluster.client(None);
    for name in ["a", "b", "c", "d"] {
        let spec = ModelSpec {
            tensors: vec![TensorSpec::new("", DType::U8, &[270_000])],
            training: Training::default(),
        };
        let refusal = refusal(client.create_with(name, &spec, &[]));
        assert!(refusal.message.contains("holds 0 of at most 50000"), "{refusal}");
    }
    client.create("a", &[Part::new("", &array![1u8])], Training::default()).unwrap();
}

#[test]
fn a_drop_during_a_creation_leaves_no_broken_model() {
    let cluster = Cluster::of(3);
    let (creator, dropper) = (cluster.client(None), cluster.client(None));
    for _ in 0..40 {
        thread::scope(|scope| {
            scope.spawn(|| while dropper.drop_model("w").is_err() {});
            zeros(&creator, SPREAD_LEN, Training::default());
        });
        assert_eq!(
            level(&zeros(&creator, SPREAD_LEN, Training::default()).pull().unwrap()),
            (0, 0)
        );
        creator.drop_model("w").unwrap();
    }
}

#[test]
fn a_creator_that_dies_while_loading_leaves_nothing() {
    let cluster = Cluster::of(3);
    let die = Progress::new(|_, _| panic::resume_unwind(Box::new(())));
    let doomed = cluster.client_with(&ClientOptions { progress: Some(die), ..options(None) });
    let create = AssertUnwindSafe(move || zeros(&doomed, SPREAD_LEN, Training::default()).is_new());
    assert!(panic::catch_unwind(create).is_err());
    let client = cluster.client(None);
    wait_until(|| client.status().unwrap().iter().all(|node| node.unfinished.is_empty()));
    assert!(zeros(&client, 1, Training::default()).is_new());
}

#[test]
fn combining_rows_of_different_nodes_overwrites_no_concurrent_push() {
    const PUSH_COUNT: i64 = 200;
    let (cluster, ones) = (Cluster::of(2), Array2::<i64>::ones((1, 3)));
    let tensors = vec![TensorSpec::new("", DType::I64, &[2, 3]).with_blocks(1, 3)];
    let mut combiner = made(&cluster.client(None), tensors, Training::default());
    let mut pusher = cluster.client(None).open("w").unwrap();
    std::thread::scope(|scope| {
        let pushes = scope
            .spawn(|| (0..PUSH_COUNT).for_each(|_| pusher.push_rows("", &[0], &ones).unwrap()));
        while !pushes.is_finished() {
            combiner
                .call("", &CombineRows { operator: Operator::Add, left: 1, right: 0, into: 0 })
                .unwrap();
        }
    });
    assert_eq!(combiner.pull_rows("", &[0]).unwrap().as_slice::<i64>().unwrap(), [PUSH_COUNT; 3]);
}
