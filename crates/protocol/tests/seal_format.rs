//! The format in `docs/formats.md`, spoken by an end that takes Noise's primitives from another library.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use ndwire_protocol::Time;
use ndwire_protocol::seal::{Gate, GateConfig, Opened, Path, Secret};

const KEY: [u8; 32] = [7; 32];
const ID: [u8; 4] = [1, 2, 3, 4];

fn hmac(key: &[u8], bytes: &[u8]) -> [u8; 32] {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), bytes).as_ref().try_into().unwrap()
}

fn header(kind: u8, generation: u8, number: &[u8]) -> Vec<u8> {
    [&ID, &[0xE1, kind, generation, 0], number].concat()
}

fn signed(parts: &[&[u8]]) -> Vec<u8> {
    let message = parts.concat();
    [&message, &hmac(&hmac(&KEY, b"ndwire 1 handshake tag"), &message)[..16]].concat()
}

fn sealed(chain: [u8; 32], generation: u8, counter: u64, plain: &[u8]) -> Vec<u8> {
    let chain = (0..generation).fold(chain, |chain, _| hmac(&chain, b"next"));
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &hmac(&chain, b"drawn")).unwrap());
    let (counter, mut body) = (counter.to_le_bytes(), plain.to_vec());
    let nonce = Nonce::try_assume_unique_for_key(&[&ID[..], &counter].concat()).unwrap();
    key.seal_in_place_append_tag(nonce, Aad::empty(), &mut body).unwrap();
    [header(0, generation, &counter), body].concat()
}

#[test]
fn an_end_written_from_the_documented_format_is_understood() {
    let [remote, local] = [([127, 0, 0, 1], 1), ([127, 0, 0, 2], 2)].map(Into::into);
    let (from, now) = (Path { remote, local }, Time(5));
    let mut gate = Gate::new(&Secret::new(&KEY), Secret::new(&[1; 32]), GateConfig::default(), now);
    let mut ask = |datagram: &[u8]| {
        let mut reply = Vec::<u8>::new();
        gate.open(datagram, from, &mut [], now, &mut |it| reply.extend(it));
        reply
    };
    let address = |last: u8| [&[0; 10][..], &[255, 255, 127, 0, 0, last, last, 0]].concat();
    let path = [&ID[..], &[0; 8], &address(1), &address(2)].concat();
    let path_tag = hmac(&hmac(&KEY, b"ndwire 1 path tag"), &path);
    let [challenge, detour] =
        [&path_tag[..16], &[0; 16]].map(|tag| ask(&signed(&[&header(1, 0, &[0; 8]), tag])));
    assert_eq!([challenge[6], detour[6]], [0, 1]);
    let prologue = [&header(3, 0, &challenge[8..16]), &challenge[16..32]].concat();
    let psk = hmac(&KEY, b"ndwire 1 noise");
    let builder = snow::Builder::new("Noise_NNpsk0_25519_AESGCM_SHA256".parse().unwrap());
    let builder = builder.psk(0, &psk).unwrap().prologue(&prologue).unwrap();
    let (mut noise, mut first) = (builder.build_initiator().unwrap(), [0; 48]);
    noise.write_message(&[], &mut first).unwrap();
    let welcome = ask(&signed(&[&prologue, &first]));
    noise.read_message(&welcome[32..80], &mut []).unwrap();
    let (out, back) = noise.dangerously_get_raw_split();

    for generation in 0..3 {
        let (datagram, room) = (sealed(out, generation, generation.into(), b"ping"), &mut [0; 4]);
        assert_eq!(gate.open(&datagram, from, room, now, &mut |_| {}), Opened::Datagram(b"ping"));
    }
    let mut reply = Vec::<u8>::new();
    gate.send(from, b"pong", now, &mut |it| reply.extend(it));
    assert_eq!(reply, sealed(back, 0, 0, b"pong"));
}
