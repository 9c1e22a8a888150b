//! `torpor port-forward`.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    time::Duration,
};

use anyhow::{Context as _, bail};
use axum::{body::Body, serve::Listener};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::Method;
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tokio_util::io::ReaderStream;
use torpor_protocol::DATA_BYTES;
use torpor_system::{
    error::{Code, Coded},
    output,
};

use super::{Context, select::resolve};
use crate::{
    api::{self, Client, ForwardLine},
    sandbox::SandboxInfo,
};

/// Between looks at whether the sandbox still exists.
const WATCH: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(
    after_help = "The sandbox needs no network. A new connection wakes it, and an open one keeps it from \
    counting as idle. This runs until it is interrupted, or fails once the sandbox is gone."
)]
pub struct PortForward {
    id: String,
    /// Listen on port LOCAL of ADDRESS [default: 127.0.0.1], and connect to port GUEST on the guest's
    /// loopback. LOCAL 0 takes a free port. One number stands for both
    #[arg(required = true, value_name = "[ADDRESS:]LOCAL:GUEST", value_parser = mapping)]
    ports: Vec<Mapping>,
}

#[derive(Clone, Copy)]
struct Mapping {
    local: SocketAddr,
    guest: NonZeroU16,
}

fn mapping(text: &str) -> Result<Mapping, String> {
    let text = text.trim();
    let (rest, guest) = text.rsplit_once(':').unwrap_or((text, text));
    let (address, local) = rest.rsplit_once(':').unwrap_or(("localhost", rest));
    let guest = guest.parse().map_err(|_| "the guest's port must be a number from 1 to 65535")?;
    let local = if local.is_empty() { Ok(0) } else { local.parse() };
    let local = local.map_err(|_| "the local port must be a number from 0 to 65535")?;
    let address: IpAddr = match address.strip_prefix('[').and_then(|inside| inside.strip_suffix(']')) {
        None if address == "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
        None => address.parse().map(IpAddr::V4),
        Some(inside) => inside.parse().map(IpAddr::V6),
    }
    .map_err(|_| "the address must be one such as 127.0.0.1, 0.0.0.0 or [::1]")?;
    Ok(Mapping { local: SocketAddr::new(address, local), guest })
}

impl PortForward {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let id = resolve(client, &self.id).await?;
        let path = format!("/v1/sandboxes/{id}");
        api::check_forwards(client.get::<SandboxInfo>(&path).await?.backend)?;
        torpor_system::allow_many_files()?;

        // Nothing is announced unless every port can be had.
        let mut listeners = Vec::new();
        for Mapping { local, guest } in self.ports {
            let bound = TcpListener::bind(local).await;
            listeners.push((bound.with_context(|| format!("cannot listen on {local}"))?, guest));
        }
        for (listener, guest) in listeners {
            let local = listener.local_addr()?;
            match json {
                true => {
                    output::line(json!({ "address": local.ip(), "port": local.port(), "guest_port": guest }))
                }
                false => output::line(format_args!("{local} -> {guest}")),
            }?;
            tokio::spawn(accept(listener, client.clone(), format!("{path}/forward?port={guest}")));
        }
        loop {
            tokio::time::sleep(WATCH).await;
            // Any other error may pass: a sandbox outlives a restart of the daemon, and so does this.
            if let Err(error) = client.get::<SandboxInfo>(&path).await
                && Coded::from(&error).code == Code::SandboxNotFound
            {
                bail!("the sandbox {id} is gone");
            }
        }
    }
}

async fn accept(mut listener: TcpListener, client: Client, route: String) -> Infallible {
    loop {
        let (mut stream, peer) = Listener::accept(&mut listener).await;
        let (client, route) = (client.clone(), route.clone());
        tokio::spawn(async move {
            let Err(error) = carry(&mut stream, &client, &route).await else { return };
            // An orderly close would pass half of a reply off as the whole.
            let _ = stream.set_zero_linger();
            if !error.is::<PeerLeft>() {
                output::complain(&error.context(format!("dropped the connection from {peer}")));
            }
        });
    }
}

/// Browsers reset connections all the time, so this is not worth a message.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct PeerLeft(io::Error);

async fn carry(stream: &mut TcpStream, client: &Client, route: &str) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let (from, mut to) = stream.split();
    // The body ends only at `None`. If the sender is dropped sooner, the request is broken off.
    let (sender, pieces) = mpsc::channel::<Option<Bytes>>(1);
    let body = stream::try_unfold(pieces, async |mut pieces| {
        let piece = pieces.recv().await.ok_or(io::ErrorKind::ConnectionAborted)?;
        io::Result::Ok(piece.map(|piece| (piece, pieces)))
    });
    let up = async {
        let mut from = ReaderStream::with_capacity(from, DATA_BYTES);
        loop {
            let piece = match from.next().await.transpose() {
                Ok(piece) => piece,
                Err(cause) => return PeerLeft(cause),
            };
            let is_last = piece.is_none();
            if sender.send(piece).await.is_err() || is_last {
                // The reply says how it ends.
                return std::future::pending().await;
            }
        }
    };
    let down = async {
        let mut lines = client.send(Method::POST, route, Body::from_stream(body)).await?.lines();
        while let Some(line) = lines.try_next().await? {
            match line {
                ForwardLine::Data(base64) => to.write_all(&BASE64_STANDARD.decode(base64)?).await,
                ForwardLine::End {} => to.shutdown().await,
                ForwardLine::Closed {} => return Ok(()),
                ForwardLine::Error(error) => return Err(error.into()),
            }
            .map_err(PeerLeft)?;
        }
        bail!("the daemon has stopped")
    };
    tokio::select! {
        left = up => Err(left.into()),
        outcome = down => outcome,
    }
}
