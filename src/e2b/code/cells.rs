//! Running one cell, and passing its events on to the client.

use std::{future::ready, io, sync::Arc};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_util::{
    codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead},
    io::StreamReader,
};
use torpor_protocol::{DATA_BYTES, Env, Exec, Operation, ProcessAction, ProcessRequest};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
};

use super::contexts::{Contexts, language};
use crate::{
    api::error::Reply,
    e2b::caller::Sdk,
    guest::Output,
    sandbox::{Handle, Parting, Reading},
};

#[derive(Serialize, Deserialize)]
pub struct Cell {
    code: String,
    language: Option<String>,
    context_id: Option<String>,
    env_vars: Option<Env>,
}

pub async fn run(sandbox: &Arc<Handle>, cell: Cell, sdk: Sdk) -> Reply<Response> {
    if cell.context_id.is_some() && cell.language.is_some() {
        return Err(Code::BadRequest.with("give a context or a language, not both").into());
    }
    let (run, contexts) = (Id::random(), Contexts(sandbox));
    let (context, kernel) =
        contexts.running(cell.context_id.as_deref(), &language(cell.language.as_deref())?).await?;
    let Exec { env, cwd, .. } = contexts.setting(&context);
    let reading =
        Reading { process: kernel.id.clone(), offset: kernel.output_end, follow: true, is_passive: false };
    let (outputs, in_use) = (sandbox.read(reading, None).await?.1, sandbox.attend());
    let base64 = BASE64_STANDARD.encode(format!("{}\n", json!({ "cancel": run })));
    let cancel = ProcessAction::Input { token: format!("{run}.cancel"), base64, close: false };
    let mut parting =
        Parting::new(sandbox, Operation::Process(ProcessRequest::Act(kernel.id.clone(), cancel)));
    // It starts a line afresh, in case an earlier request was cut short.
    let line = format!("\n{}\n", json!({ "run": run, "cell": cell, "env": env, "cwd": cwd }));
    let sent = sandbox.send_input(&kernel.id, line.as_bytes(), false, run.as_str()).await;
    // If the kernel has ended, its output says how.
    if sent.as_ref().is_err_and(|error| Coded::from(error).code != Code::ProcessNotFound) {
        sent?;
    }

    let unreachable = |error| io::Error::new(io::ErrorKind::ConnectionAborted, format!("{error:#}"));
    let bytes = outputs.map(move |output| match output.map_err(unreachable)? {
        Output::Stdout(bytes) => Ok(bytes),
        Output::Exited(exit) => Err(io::Error::other(format!(
            "The kernel ended with status {}, and its state is lost. {}",
            exit.exit_code,
            exit.explanation().unwrap_or_default()
        ))),
        Output::Dropped(_) => Err(io::Error::other("some output was lost")),
        Output::Started { .. } | Output::Stderr(_) => Ok(Bytes::new()),
    });
    let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), DATA_BYTES);
    let pieces = FramedRead::new(StreamReader::new(bytes), codec).filter_map(move |line| {
        let _held = &in_use;
        ready(match line {
            Ok(line) => line.strip_prefix(run.as_str().as_bytes()).and_then(<[u8]>::split_first).map(|(mark, piece)| {
                let is_over = *mark == b'.';
                if is_over {
                    parting.cancel();
                }
                (Ok(Bytes::from([piece, if *mark == b'+' { b"" } else { b"\n" }].concat())), is_over)
            }),
            // e2b takes a broken connection for a sign that the sandbox has gone, and raises its own error for that.
            Err(AnyDelimiterCodecError::Io(error)) if sdk == Sdk::E2b && error.kind() == io::ErrorKind::ConnectionAborted => {
                Some((Err(error), true))
            }
            Err(error) => {
                let error = json!({ "type": "error", "name": "KernelError", "value": error.to_string().trim(), "traceback": "" });
                Some((Ok(format!("{error}\n").into()), true))
            }
        })
    });
    let until_over = stream::unfold(Some(pieces.boxed()), |pieces| async move {
        let mut pieces = pieces?;
        let (piece, is_last) = pieces.next().await?;
        Some((piece, (!is_last).then_some(pieces)))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(until_over)).into_response())
}
