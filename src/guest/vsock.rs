//! What opens a connection through a VMM's vsock socket: the host names a port, and the VMM says `OK`.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::protocol::VSOCK_PORT;

const LONGEST_ANSWER: u64 = 64;

pub async fn dial(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
    // The agent never speaks first, so this cannot swallow anything but the VMM's `OK <port>`.
    let (mut answer, mut line) = (stream.take(LONGEST_ANSWER), Vec::new());
    while !line.contains(&b'\n') && answer.read_buf(&mut line).await? > 0 {}
    let port = || str::from_utf8(&line).ok()?.strip_prefix("OK ")?.strip_suffix('\n')?.parse::<u32>().ok();
    port().map(drop).ok_or(io::ErrorKind::ConnectionRefused.into())
}
