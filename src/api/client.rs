//! The API from the outside, for the command line.

use std::{io, path::PathBuf};

use anyhow::Context;
use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::{Method, Request, Response, body::Incoming};
use hyper_util::{client::legacy, rt::TokioExecutor};
use hyperlocal::UnixConnector;
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::wire::ErrorReply;

/// An error that the daemon reported has a [`torpor_system::error::Coded`] in it.
#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
    http: legacy::Client<UnixConnector, Body>,
}

/// A reply that reports success.
pub struct Answer(Response<Incoming>);

impl Client {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, http: legacy::Client::builder(TokioExecutor::new()).build(UnixConnector) }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.send(Method::GET, path, Body::empty()).await?.json().await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> anyhow::Result<T> {
        self.send(Method::POST, path, serde_json::to_vec(body)?.into()).await?.json().await
    }

    pub async fn put<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> anyhow::Result<T> {
        self.send(Method::PUT, path, serde_json::to_vec(body)?.into()).await?.json().await
    }

    pub async fn delete(&self, path: &str) -> anyhow::Result<()> {
        self.send(Method::DELETE, path, Body::empty()).await.map(drop)
    }

    pub async fn send(&self, method: Method, path: &str, body: Body) -> anyhow::Result<Answer> {
        let uri = hyperlocal::Uri::new(&self.socket, path);
        let request = Request::builder().method(method).uri(uri).header("host", "torpor").body(body)?;
        let answer = Answer(self.http.request(request).await.map_err(|error| self.explain(error))?);
        if answer.0.status().is_success() {
            return Ok(answer);
        }
        Err(answer.json::<ErrorReply>().await?.error.into())
    }

    fn explain(&self, error: legacy::Error) -> anyhow::Error {
        let (socket, connected) = (self.socket.display(), !error.is_connect());
        let error = anyhow::Error::from(error);
        let cause = error.root_cause();
        match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
            _ if connected => anyhow::anyhow!("lost the daemon at {socket}: {cause}"),
            Some(io::ErrorKind::PermissionDenied) => {
                anyhow::anyhow!("cannot reach the daemon at {socket}: {cause}; join the socket's group")
            }
            _ => anyhow::anyhow!(
                "cannot reach the daemon at {socket}: {cause}; start `torpor serve`, or name its socket with --socket \
                 or TORPOR_SOCKET"
            ),
        }
    }
}

impl Answer {
    pub async fn json<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        let status = self.0.status();
        let body = self.0.into_body().collect().await.context("lost the daemon")?.to_bytes();
        serde_json::from_slice(&body).with_context(|| format!("cannot read the daemon's reply ({status})"))
    }

    pub fn bytes(self) -> impl Stream<Item = io::Result<Bytes>> + Unpin {
        self.0.into_body().into_data_stream().map_err(io::Error::other)
    }

    pub fn lines<T: DeserializeOwned>(self) -> impl Stream<Item = anyhow::Result<T>> + Unpin {
        let lines = FramedRead::new(StreamReader::new(self.bytes()), LinesCodec::new());
        lines.map(|line| Ok(serde_json::from_str(&line.context("lost the daemon")?)?))
    }
}
