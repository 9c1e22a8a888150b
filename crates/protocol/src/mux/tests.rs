//! Two ends, with the line between them cut, stalled or forged.

use bytes::BytesMut;
use futures_util::FutureExt;
use proptest::{prelude::*, sample::Index};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use torpor_common::lock;
use torpor_fuzz::{config, mutated};

use super::{
    Mux, Stream,
    frame::{self, Frame},
    state::WINDOW,
};

fn queued(end: &Mux) -> Vec<u8> {
    lock(&end.0).outgoing.split().to_vec()
}

fn deliver(bytes: &[u8], to: &Mux) {
    lock(&to.0).receive(bytes).unwrap();
}

fn exchange(host: &Mux, guest: &Mux) {
    deliver(&queued(host), guest);
    deliver(&queued(guest), host);
}

fn write(stream: &mut Stream, bytes: &[u8]) -> usize {
    stream.write(bytes).now_or_never().map_or(0, Result::unwrap)
}

/// What has come, and whether the stream has ended.
fn read(stream: &mut Stream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let has_ended = stream.read_to_end(&mut bytes).now_or_never().is_some();
    (bytes, has_ended)
}

fn connect(host: &Mux, guest: &Mux) -> (Stream, Stream) {
    let near = host.open().unwrap();
    exchange(host, guest);
    (near, guest.accept().now_or_never().unwrap())
}

#[test]
fn a_stream_that_is_not_read_holds_up_no_other_and_loses_nothing() {
    let (host, guest) = (Mux::host(), Mux::guest());
    let [(mut stalled, mut flood), (mut near, mut far)] = [(); 2].map(|()| connect(&host, &guest));
    let (bytes, mut sent): (Vec<u8>, _) = ((0..=250).cycle().take(3 * WINDOW).collect(), 0);
    for _ in 0..16 {
        sent += write(&mut flood, &bytes[sent..]);
        exchange(&host, &guest);
    }
    assert_eq!(sent, WINDOW);
    write(&mut far, b"still here");
    drop(far);
    exchange(&host, &guest);
    assert_eq!(read(&mut near), (b"still here".into(), true));

    let mut received = Vec::new();
    for _ in 0..32 {
        received.extend(read(&mut stalled).0);
        sent += write(&mut flood, &bytes[sent..]);
        exchange(&host, &guest);
    }
    assert!(received == bytes);
}

#[test]
fn a_guest_that_ignores_its_window_ends_the_session() {
    let (host, guest) = (Mux::host(), Mux::guest());
    let (_near, _far) = connect(&host, &guest);
    let mut wire = BytesMut::new();
    frame::put_data(&mut wire, 1, &vec![7; WINDOW + 1]);
    assert!(lock(&host.0).receive(&wire).is_err());
}

/// A stored guest speaks these bytes, so they never change.
#[test]
fn the_wire_is_as_guests_know_it() {
    let frames = [Frame::Hello([b't'; 16]), Frame::Open(1), Frame::Data(1, "hi".into())];
    let mut wire = BytesMut::new();
    frames.iter().chain(&[Frame::Credit(1, 258), Frame::Close(1)]).for_each(|frame| frame.encode(&mut wire));
    let expected = b"H\0\0\0\0\0\x10tttttttttttttttt\nO\0\0\0\x01\0\0\nD\0\0\0\x01\0\x02hi\n\
                     C\0\0\0\x01\0\x04\0\0\x01\x02\nX\0\0\0\x01\0\0\n";
    assert_eq!(wire[..], expected[..]);
}

fn forgeries() -> Vec<BytesMut> {
    let frames = [Frame::Open(2), Frame::Data(1, "data".into()), Frame::Credit(1, 9), Frame::Close(1)];
    let mut wire = BytesMut::new();
    frames.iter().for_each(|frame| frame.encode(&mut wire));
    vec![wire]
}

proptest! {
    #![proptest_config(config())]

    /// The payloads look like frames, so a decoder that lost its place would act on them.
    #[test]
    fn a_cut_anywhere_never_confuses_the_next_session(cuts: [Index; 2], repeats in 1..400usize) {
        let (old, guest) = (Mux::host(), Mux::guest());
        let (mut near, mut far) = connect(&old, &guest);
        let payload = forgeries()[0].repeat(repeats);
        write(&mut near, &payload);
        write(&mut far, &payload);
        let [down, up] = [queued(&old), queued(&guest)];
        deliver(&down[..cuts[0].index(down.len())], &guest);
        prop_assert!(payload.starts_with(&read(&mut far).0));

        let host = Mux::host();
        let mut request = host.open().unwrap();
        write(&mut request, b"request");
        deliver(&up[cuts[1].index(up.len())..], &host);
        exchange(&host, &guest);
        let mut reply = guest.accept().now_or_never().unwrap();
        prop_assert!(guest.accept().now_or_never().is_none());
        prop_assert_eq!(read(&mut far), (Vec::new(), true));
        drop(far);
        prop_assert_eq!(read(&mut reply), (b"request".into(), false));
        write(&mut reply, b"reply");
        exchange(&host, &guest);
        prop_assert_eq!(read(&mut request), (b"reply".into(), false));
    }

    #[test]
    fn fuzz_the_serial_line(wire in mutated(&forgeries()), piece in 1..40usize) {
        let outcomes = [usize::MAX, piece].map(|piece| {
            let (host, guest) = (Mux::host(), Mux::guest());
            let (mut near, _far) = connect(&host, &guest);
            wire.chunks(piece).for_each(|bytes| deliver(bytes, &host));
            (read(&mut near), host.accept().now_or_never().is_some())
        });
        prop_assert_eq!(&outcomes[0], &outcomes[1]);
        prop_assert!(!outcomes[0].1, "a guest opened a stream");
    }
}
