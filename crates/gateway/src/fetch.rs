//! Downloading a file for a build, under the rules that its steps have.

use std::{io, sync::Arc};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::{Request, Uri, header};
use http_body_util::BodyExt;
use torpor_protocol::gateway::Destination;

use crate::{
    Gateway, Policy,
    terms::Terms,
    upstream::{Body, Dialler, Quota},
};

const MOST_REDIRECTS: usize = 10;

impl Gateway {
    /// The policy has no models and no secrets. Each redirect is judged as the first request is.
    pub async fn fetch(
        self: &Arc<Self>,
        policy: Policy,
        url: &str,
    ) -> anyhow::Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let terms = Terms { policy: policy.into(), vault: self.vault.get(), is_outbound: false };
        let client =
            Dialler { quota: Quota::new(self.clone()), guard: Some(terms.clone()) }.into_client(false);
        let mut uri: Uri = url.parse().context("it is not a URL")?;
        for _ in 0..=MOST_REDIRECTS {
            let (scheme, authority) = uri.scheme().zip(uri.authority()).context("the URL has no host")?;
            let port = uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
            terms.passage(&Destination { host: authority.host().to_lowercase(), port })?;
            let request = Request::get(&uri).header(header::USER_AGENT, "torpor").body(Body::default())?;
            let reply = client.request(request).await?;
            let next = reply.headers().get(header::LOCATION).filter(|_| reply.status().is_redirection());
            let Some(next) = next.map(|next| next.to_str()).transpose()? else {
                ensure!(reply.status().is_success(), "{authority} answered {}", reply.status());
                return Ok(reply.into_body().into_data_stream().map_err(io::Error::other));
            };
            let dir = uri.path().rsplit_once('/').unwrap_or_default().0;
            uri = match next {
                _ if next.starts_with("http://") || next.starts_with("https://") => next.parse()?,
                _ if next.starts_with("//") => format!("{scheme}:{next}").parse()?,
                _ if next.starts_with('/') => format!("{scheme}://{authority}{next}").parse()?,
                _ => format!("{scheme}://{authority}{dir}/{next}").parse()?,
            };
        }
        bail!("it redirects more than {MOST_REDIRECTS} times")
    }
}
