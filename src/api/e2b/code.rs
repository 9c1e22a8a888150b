//! `run_code`, for a guest with no interpreter service of its own.
//!
//! The kernel is a detached process, so its state lasts as any other's does, and the daemon keeps none.

use std::{future::ready, io, sync::Arc};

use axum::{
    body::Body,
    extract::Request,
    http::{Method, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_util::{
    codec::{AnyDelimiterCodec, FramedRead},
    io::StreamReader,
};

use super::not_supported;
use crate::{
    api::{error::Reply, extract},
    guest::{
        Output,
        protocol::{DATA_BYTES, Env, Exec, Operation, ProcessAction, ProcessInfo, ProcessRequest, Start},
    },
    host::{
        error::{Code, Coded},
        id::Id,
    },
    sandbox::{Handle, Parting, Reading, SandboxInfo},
};

pub const PORT: u16 = 49999;
const KERNEL: &str = "python-";
const COMMAND: &str =
    r#"exec "$(command -v python3 || echo python)" -c 'import os; exec(os.environ.pop("TORPOR_KERNEL"))'"#;

#[derive(Serialize, Deserialize)]
struct Cell {
    code: String,
    language: Option<String>,
    context_id: Option<String>,
    env_vars: Option<Env>,
}

pub fn is_kernel(info: &ProcessInfo) -> bool {
    info.id.starts_with(KERNEL)
}

/// Adds the variables by which a program knows that it is in a sandbox, and in which.
pub fn introduce(view: &SandboxInfo, env: &mut Env) {
    for (name, value) in
        [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", view.id.as_str()), ("E2B_TEMPLATE_ID", &view.template)]
    {
        env.entry(name.into()).or_insert(value.into());
    }
}

/// Each has the number after the last, so requests that come together start only one.
async fn kernel(sandbox: &Handle) -> anyhow::Result<ProcessInfo> {
    let last = sandbox.processes().await?.into_iter().rfind(is_kernel);
    let number = match last {
        Some(info) if info.exit.is_none() => return Ok(info),
        last => last.and_then(|info| info.id[KERNEL.len()..].parse::<u32>().ok()).unwrap_or_default(),
    };
    let mut env = Env::from([("TORPOR_KERNEL".into(), include_str!("kernel.py").into())]);
    introduce(&sandbox.info(), &mut env);
    let exec = Exec { command: COMMAND.into(), env, stdin: true, ..Exec::default() };
    sandbox.start(Start { id: format!("{KERNEL}{}", number.wrapping_add(1)), exec, ..Start::default() }).await
}

pub async fn serve(sandbox: Arc<Handle>, request: Request) -> Reply<Response> {
    if (request.method(), request.uri().path()) != (&Method::POST, "/execute") {
        return Err(
            not_supported(format_args!("{:.200} of the code interpreter", request.uri().path())).into()
        );
    }
    let cell: Cell = extract::parse(&extract::collect(request.into_body(), 0).await?)?;
    if cell.context_id.is_some() || cell.language.as_ref().is_some_and(|language| language != "python") {
        return Err(not_supported("a code context, or a language other than Python,").into());
    }
    let (in_use, run, kernel) = (sandbox.hold(), Id::random(), kernel(&sandbox).await?);
    let reading =
        Reading { process: kernel.id.clone(), offset: kernel.output_end, follow: true, is_passive: false };
    let outputs = sandbox.read(reading, None).await?.1;
    let base64 = BASE64_STANDARD.encode(format!("{}\n", json!({ "cancel": run })));
    let cancel = ProcessAction::Input { token: format!("{run}.cancel"), base64, close: false };
    let mut parting =
        Parting::new(&sandbox, Operation::Process(ProcessRequest::Act(kernel.id.clone(), cancel)));
    // It starts a line afresh, in case an earlier request was cut short.
    let line = format!("\n{}\n", json!({ "run": run, "cell": cell, "sandbox": sandbox.id }));
    let sent = sandbox.send_input(&kernel.id, line.as_bytes(), false, run.as_str()).await;
    // If the kernel has ended, its output says how.
    if sent.as_ref().is_err_and(|error| Coded::from(error).code != Code::ProcessNotFound) {
        sent?;
    }

    let bytes =
        outputs.map(|output| match output.map_err(|error| io::Error::other(format!("{error:#}")))? {
            Output::Stdout(bytes) => Ok(bytes),
            Output::Exited(exit) => Err(io::Error::other(match (exit.exit_code, exit.explanation()) {
                (127, _) => "the sandbox has no Python; build its template with python3".into(),
                (code, why) => format!(
                    "Python ended with status {code}, and its state is lost. {}",
                    why.unwrap_or_default()
                ),
            })),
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
                (Bytes::from([piece, if *mark == b'+' { b"" } else { b"\n" }].concat()), is_over)
            }),
            Err(error) => {
                let error = json!({ "type": "error", "name": "KernelError", "value": error.to_string().trim(), "traceback": "" });
                Some((format!("{error}\n").into(), true))
            }
        })
    });
    let until_over = stream::unfold(Some(pieces.boxed()), |pieces| async move {
        let mut pieces = pieces?;
        let (piece, is_last) = pieces.next().await?;
        Some((io::Result::Ok(piece), (!is_last).then_some(pieces)))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(until_over)).into_response())
}
