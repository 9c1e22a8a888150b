use bytes::Bytes;
use futures_util::{SinkExt, future::join_all, stream};
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::io::{AsyncReadExt, copy, duplex, split};
use tokio_util::codec::{FramedRead, FramedWrite};

use super::{MOST_STREAMS, Piece, Stream, Tunnel, stream::packet};
use crate::{Codec, Frame};

fn run<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(test)
}

/// Joins two ends by a line that breaks once `bytes` have passed in either direction.
async fn join(guest: &Tunnel, host: &Tunnel, bytes: u64) {
    let end = async |tunnel: &Tunnel, line| {
        let (from, to) = split(line);
        let mut from = FramedRead::new(from, Codec::<()>::default());
        let _ = tunnel.carry::<(), ()>(&mut from, &mut FramedWrite::new(to, Codec::<()>::default())).await;
    };
    let ((near, left), (right, far)) = (duplex(5000), duplex(5000));
    let ((from_left, mut to_left), (from_right, mut to_right)) = (split(left), split(right));
    let (mut from_left, mut from_right) = (from_left.take(bytes), from_right.take(bytes));
    tokio::select! {
        () = end(guest, near) => panic!("the guest gave up"),
        () = end(host, far) => panic!("the host gave up"),
        _ = copy(&mut from_left, &mut to_right) => {}
        _ = copy(&mut from_right, &mut to_left) => {}
    }
}

async fn while_joined<T>(guest: &Tunnel, host: &Tunnel, cuts: &[u64], work: impl Future<Output = T>) -> T {
    let lines = async {
        for bytes in cuts.iter().chain([&u64::MAX]) {
            join(guest, host, *bytes).await;
        }
    };
    tokio::select! {
        value = work => value,
        () = lines => unreachable!(),
    }
}

async fn read_all(stream: &Stream) -> Vec<u8> {
    let mut all = Vec::new();
    stream.copy_to(&mut all).await.unwrap();
    all
}

fn contents(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at * 31 + length).to_le_bytes()[0]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn streams_are_exact_wherever_the_line_breaks(
        lengths in prop::collection::vec(0..600_000usize, 1..5),
        cuts in prop::collection::vec(prop_oneof![0..100u64, 0..400_000u64], 0..30),
    ) {
        let (guest, host) = (Tunnel::default(), Tunnel::host());
        let ask = async |length| {
            let (stream, sent) = (guest.open(false).await, contents(length));
            stream.copy_from(&sent[..], || {}).await.unwrap();
            read_all(&stream).await == sent
        };
        let echo = async |_| {
            let stream = host.accept().await;
            stream.copy_from(&read_all(&stream).await[..], || {}).await.unwrap();
            stream.closed().await;
        };
        let both = async { tokio::join!(join_all(lengths.iter().copied().map(ask)), join_all(lengths.iter().map(echo))) };
        prop_assert!(!run(while_joined(&guest, &host, &cuts, both)).0.contains(&false));
    }
}

#[test]
fn only_a_call_with_no_reply_is_sent_to_a_new_host_and_only_if_that_asks() {
    for (may_resend, is_answered, resends) in
        [(true, false, true), (true, true, true), (true, false, false), (false, false, true)]
    {
        run(async {
            let (guest, first, second, sent) =
                (Tunnel::default(), Tunnel::host(), Tunnel::host(), contents(900_000));
            let call = guest.open(may_resend).await;
            let hear = async {
                let stream = first.accept().await;
                assert_eq!(read_all(&stream).await, sent);
                if is_answered {
                    stream.send(Piece::End).await.unwrap();
                    call.receive().await.unwrap();
                }
                stream
            };
            let both = async { tokio::join!(call.copy_from(&sent[..], || {}), hear) };
            let _held = while_joined(&guest, &first, &[], both).await;
            guest.begin_again(resends);
            if may_resend && !is_answered && resends {
                let again = async { read_all(&second.accept().await).await };
                assert_eq!(while_joined(&guest, &second, &[], again).await, sent);
            } else {
                assert!(call.receive().await.is_err());
            }
        });
    }
}

#[test]
fn a_guest_cannot_make_the_host_keep_more_than_its_windows() {
    let flood = |packets: Vec<Bytes>| {
        let (host, frames) =
            (Tunnel::host(), packets.into_iter().map(|packet| Ok(Frame::<()>::Data(packet))));
        let mut nowhere = futures_util::sink::drain().sink_map_err(|never| match never {});
        run(host.carry::<(), ()>(&mut stream::iter(frames), &mut nowhere)).map(|()| host)
    };
    for length in [0, 60_000] {
        assert!(flood((0..5000).map(|number| packet(b'D', 1, number, &vec![0; length])).collect()).is_err());
    }
    let host = flood((1..1000).map(|id| packet(b'D', id, 0, b"x")).collect()).unwrap();
    let accepted =
        Vec::from_iter(std::iter::from_fn(|| futures_util::FutureExt::now_or_never(host.accept())));
    assert_eq!(accepted.len(), MOST_STREAMS);
}
