//! What opens a connection through a VMM's vsock socket: the host names a port, and the VMM says `OK`.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use torpor_protocol::VSOCK_PORT;

const LONGEST_ANSWER: u64 = 64;

pub async fn dial(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
    // The agent never speaks first, so this cannot swallow anything but the VMM's `OK <port>`.
    let (mut answer, mut line) = (stream.take(LONGEST_ANSWER), Vec::new());
    while !line.contains(&b'\n') && answer.read_buf(&mut line).await? > 0 {}
    let port = || str::from_utf8(&line).ok()?.strip_prefix("OK ")?.strip_suffix('\n')?.parse::<u32>().ok();
    port().map(drop).ok_or(io::ErrorKind::ConnectionRefused.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use torpor_fuzz::{config, mutated, peer, run};

    use super::*;

    #[test]
    fn only_ok_and_a_port_opens_a_vsock_connection() {
        for answer in ["\n", "NO\n", "OK \n", "OK 1\nmore\n"] {
            assert!(run(dial(&mut peer(answer.as_bytes(), 0))).is_err(), "{answer:?}");
        }
    }

    proptest! {
    #![proptest_config(config())]

            #[test]
            fn fuzz_the_vsock_handshake(answer in mutated(&["OK 1073741824\n"]), cut in 0..16usize) {
                let mut vmm = peer(&answer, cut);
                let opened = run(dial(&mut vmm)).is_ok();
                let mut unread = Vec::new();
                run(vmm.read_to_end(&mut unread)).unwrap();
                let taken = String::from_utf8_lossy(&answer[..answer.len() - unread.len()]);
                let port = taken.strip_prefix("OK ").and_then(|rest| rest.strip_suffix('\n'));
                prop_assert_eq!(opened, port.is_some_and(|port| port.parse::<u32>().is_ok()), "{:?}", taken);
                prop_assert!(answer.len() - unread.len() <= 64);
            }
        }
}
