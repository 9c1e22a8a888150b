//! The guest protocol and a node's handshake, against damaged input.

use std::fmt::Debug;

use bytes::BytesMut;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use proptest::{prelude::*, sample::select};
use serde::de::DeserializeOwned;
use tokio_util::codec::{Decoder, Encoder};
use torpor_fuzz::{config, damage, mutated, peer, run};
use torpor_protocol::{Codec, Exec, FileAction, FileRequest, Frame, Reply, Request, Secret};

use super::{Endpoint, Error, Flow, Output, Upload};

/// Each is a frame's kind and payload.
const REQUESTS: &[&[&str]] = &[
    &[
        r#"M{"version":1,"operation":{"hello":{"entropy":[0,1,2,3,4,5,6,7,8,9,0,1,2,3,4,5,6,7,8,9,0,1,2,3,4,5,6,7,8,9,0,1],
        "unix_time":{"secs":18446744073709551615,"nanos":999999999},"nonce":"n"}}}"#,
    ],
    &[
        r#"M{"version":1,"operation":{"exec":{"command":"c","env":{"A":"b"},"timeout":{"secs":1,"nanos":0},"stdin":true}}}"#,
        "1in",
        ".",
    ],
    &[
        r#"M{"version":1,"operation":{"file":{"action":{"write":{"mode":420}},"path":"p","user":"u"}}}"#,
        "1text",
        ".",
    ],
    &[r#"M{"version":1,"operation":{"forward":{"port":65535}}}"#, "1ping", "."],
];
const ENTRY: &str = r#"M{"entry":{"name":"n","path":"/n","kind":"file","size_bytes":4,"mode":420,"owner":"root",
    "group":"root","modified":1,"symlink_target":null}}"#;
const ALIVE: &str = r#"M"alive""#;
const DONE: &str = r#"M"done""#;
/// In the order of [`converse`]'s operations, and then a refusal.
const REPLIES: &[&[&str]] = &[
    &[r#"M{"welcome":{"version":1,"nonce":"n"}}"#],
    &[r#"M{"started":{"pid":7}}"#, "1out", ALIVE, "2err", r#"M{"exited":{"exit_code":0,"timed_out":false}}"#],
    &[ENTRY, "1text", DONE],
    &[ENTRY, ENTRY, DONE],
    &[ALIVE, ENTRY, DONE],
    &[r#"M"connected""#, "1pong", ALIVE, ".", DONE],
    &[r#"M{"refused":{"reason":"not_found","message":"there is no such file in the sandbox"}}"#],
];
const SECRET: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

fn wire<F: AsRef<[u8]>>(frames: &[F]) -> Vec<u8> {
    let framed = |frame: &[u8]| [&u32::try_from(frame.len()).unwrap().to_be_bytes(), frame].concat();
    frames.iter().flat_map(|frame| framed(frame.as_ref())).collect()
}

/// Damage to the wire seldom gets past a length, so frames are also damaged inside, and put out of order.
fn conversations(samples: &'static [&[&str]]) -> impl Strategy<Value = Vec<u8>> {
    let inside = select(samples).prop_flat_map(|frames| {
        let one = |frame: &&str| prop_oneof![Just(frame.as_bytes().to_vec()), mutated(&[frame])];
        frames.iter().map(one).collect::<Vec<_>>()
    });
    prop_oneof![
        1 => damage(select(samples).prop_map(wire)),
        2 => inside.prop_map(|frames| wire(&frames)),
        1 => prop::collection::vec(select(samples.concat()), 0..6).prop_map(|frames| wire(&frames)),
    ]
}

/// Gives the frames, and whether an error followed them.
fn decode<M: DeserializeOwned>(wire: &[u8], piece: usize) -> (Vec<Frame<M>>, bool) {
    let (mut codec, mut buffer, mut frames) = (Codec::default(), BytesMut::new(), Vec::new());
    for part in wire.chunks(piece) {
        buffer.extend_from_slice(part);
        while let Some(frame) = codec.decode(&mut buffer).transpose() {
            let Ok(frame) = frame else { return (frames, true) };
            frames.push(frame);
        }
    }
    (frames, false)
}

/// A stream that ends well ends with its one last item.
async fn drain<T: Debug>(
    items: impl Stream<Item = Result<T, Error>>,
    is_last: fn(&T) -> bool,
) -> Result<(), Error> {
    let items: Vec<_> = items.try_collect().await?;
    assert_eq!(items.iter().position(is_last), Some(items.len() - 1), "{items:?}");
    Ok(())
}

/// Has the daemon's client take `replies` as the answer to each operation.
fn converse(replies: Vec<u8>) -> [Result<(), Error>; 6] {
    let guest = Endpoint::recorded(replies.into());
    let file = |action| FileRequest { action, path: "p".into(), user: None, cwd: None, is_limited: false };
    let input = || -> Upload { stream::iter([Ok("in".into())]).boxed() };
    let exec = async {
        drain(guest.exec_on_connection(Exec::default(), Some(input())).await?, |last| {
            matches!(last, Output::Exited(_))
        })
        .await
    };
    let read = async { guest.read(file(FileAction::Read)).await?.1.try_collect::<Vec<_>>().await };
    let forward =
        async { drain(guest.forward(1, input()).await?, |last| matches!(last, Flow::Closed)).await };
    run(async {
        [
            guest.greet(Default::default()).await.map(drop),
            exec.await,
            read.await.map(drop),
            guest.file(file(FileAction::List), None).await.map(drop),
            guest.file(file(FileAction::Write { mode: None }), Some(input())).await.map(drop),
            forward.await,
        ]
    })
}

/// An error goes into the log, and into the backlog of events.
fn assert_errors_are_tame(replies: Vec<u8>) {
    for error in converse(replies).into_iter().filter_map(Result::err) {
        let message = format!("{:#}", anyhow::Error::from(error));
        assert!(message.len() < 16 << 10 && !message.contains(char::is_control), "{message:.300?}");
    }
}

fn secret() -> Secret {
    serde_json::from_value(SECRET.into()).unwrap()
}

#[test]
fn the_samples_are_well_formed() {
    for frames in REQUESTS {
        assert_eq!(decode::<Request>(&wire(frames), 1).0.len(), frames.len(), "{frames:?}");
    }
    for (operation, frames) in REPLIES.iter().enumerate() {
        let outcomes = converse(wire(frames));
        match outcomes.get(operation) {
            Some(outcome) => assert!(outcome.is_ok(), "{frames:?}: {outcome:?}"),
            None => assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Refused { .. })))),
        }
    }
}

#[test]
fn a_guests_words_reach_an_error_short_and_on_one_line() {
    for text in ["a\\nforged line\\u001b[2J".into(), "é".repeat(1 << 20)] {
        assert_errors_are_tame(wire(&[format!(
            r#"M{{"refused":{{"reason":"exists","message":"{text}"}}}}"#
        )]));
        assert_errors_are_tame(wire(&[format!(r#"M"{text}""#)]));
    }
}

proptest! {
    #![proptest_config(config())]

    /// They are only decoded: carrying out a damaged command or path could do anything.
    #[test]
    fn fuzz_requests(wire in conversations(REQUESTS), piece in 1..40usize) {
        let whole = decode::<Request>(&wire, usize::MAX);
        prop_assert_eq!(format!("{whole:?}"), format!("{:?}", decode::<Request>(&wire, piece)));
        let (expected, mut again) = (format!("{:?}", whole.0), BytesMut::new());
        whole.0.into_iter().for_each(|frame| Codec::<Request>::default().encode(frame, &mut again).unwrap());
        prop_assert_eq!(format!("{:?}", decode::<Request>(&again, usize::MAX).0), expected);
    }

    #[test]
    fn fuzz_replies(wire in conversations(REPLIES), piece in 1..40usize) {
        let [whole, pieces] = [usize::MAX, piece].map(|piece| format!("{:?}", decode::<Reply>(&wire, piece)));
        prop_assert_eq!(whole, pieces);
        assert_errors_are_tame(wire);
    }

    #[test]
    fn fuzz_the_secret_handshake(offer in mutated(&[SECRET]), answer in mutated(&["OK\n"]), cut in 0..70usize) {
        let (mut host, is_right) = (peer(&offer, cut), offer.starts_with(SECRET.as_bytes()));
        prop_assert_eq!(run(secret().demand(&mut host)).is_ok(), is_right);
        prop_assert_eq!(host.writer().is_empty(), !is_right);
        prop_assert_eq!(run(secret().present(&mut peer(&answer, cut))).is_ok(), answer.starts_with(b"OK\n"));
    }
}
