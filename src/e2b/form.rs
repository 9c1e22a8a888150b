//! Reading a multipart form in bounded memory.
//!
//! The parser keeps all that it has read and not yet given out, and reads whatever has arrived each
//! time that it is asked for anything. So it is fed only once it has run dry, and only so much.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Poll, ready},
};

use axum::{
    body::Body,
    extract::{FromRequest, Multipart, Request, multipart::Field},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use torpor_system::error::{Code, Coded};

/// Of what comes before a part's contents.
const LARGEST_HEAD: usize = 1 << 20;

pub struct Form {
    parts: Multipart,
    /// Bytes read since the parser last gave something out, plus one once it has asked for more.
    intake: Arc<AtomicUsize>,
}

pub struct Part<'a> {
    field: Field<'a>,
    intake: &'a AtomicUsize,
}

impl Form {
    pub async fn open(request: Request) -> Result<Self, Coded> {
        // It starts dry. At the first boundary it would read on, and not look at what it had read.
        let intake = Arc::new(AtomicUsize::new(1));
        let request = request.map(|body| ration(body, intake.clone()));
        let parts = Multipart::from_request(request, &()).await;
        Ok(Self { parts: parts.map_err(|cause| unreadable(&cause.body_text()))?, intake })
    }

    pub async fn next(&mut self) -> Result<Option<Part<'_>>, Coded> {
        let field = self.parts.next_field().await;
        let is_past_limit = self.intake.swap(0, Relaxed) > LARGEST_HEAD;
        match field {
            Ok(field) => Ok(field.map(|field| Part { field, intake: &self.intake })),
            Err(_) if is_past_limit => {
                Err(Code::TooLarge.with("a part's headers are larger than the limit of 1 MiB"))
            }
            Err(cause) => Err(unreadable(&cause.body_text())),
        }
    }
}

impl Part<'_> {
    pub fn file_name(&self) -> Option<&str> {
        self.field.file_name()
    }

    pub async fn next(&mut self) -> Option<io::Result<Bytes>> {
        let chunk = self.field.next().await;
        self.intake.store(0, Relaxed);
        Some(chunk?.map_err(|cause| io::Error::other(cause.body_text())))
    }
}

fn ration(body: Body, intake: Arc<AtomicUsize>) -> Body {
    let mut chunks = body.into_data_stream();
    Body::from_stream(stream::poll_fn(move |context| match intake.load(Relaxed) {
        0 => {
            intake.store(1, Relaxed);
            context.waker().wake_by_ref();
            Poll::Pending
        }
        1..=LARGEST_HEAD => {
            let chunk = ready!(chunks.poll_next_unpin(context));
            intake.fetch_add(chunk.iter().flatten().map(Bytes::len).sum(), Relaxed);
            Poll::Ready(chunk)
        }
        _ => Poll::Ready(Some(Err(axum::Error::new("too much came with no part in it")))),
    }))
}

fn unreadable(cause: &str) -> Coded {
    Code::BadRequest.with(format!("cannot read the form: {cause}"))
}
