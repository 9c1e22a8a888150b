//! The daemon's side of the guest protocol. The guest is hostile: every wait for something that it
//! owes has a deadline, and everything kept in memory has a bound.

mod flush;
mod mounts;
mod process;
mod stored;

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use futures_util::{SinkExt, Stream, StreamExt, stream};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_util::{
    codec::{FramedRead, FramedWrite},
    task::AbortOnDropHandle,
};
use torpor_common::random;
use torpor_protocol::{
    Codec, DATA_BYTES, Env, FileEntry, FileRequest, Frame, Hello, Operation, Reply, Request, Secret, VERSION,
    gateway::{Attach, Setup, Tunnel},
};
use torpor_system::{id::Id, output::tame};
use torpor_vmm::{Channel, Vmm};

pub use self::{flush::Flushed, process::Position};
use super::{Error, Flow, Greeting, Listing, Upload};

const CLOCK_ERROR: Duration = Duration::from_millis(250);
/// The most that a directory listing may hold in memory.
const LISTING_BYTES: usize = 32 << 20;
/// Of each end of a refusal's message. Its subject comes first, and its cause last.
const QUOTED_BYTES: usize = 1000;

/// What a handshake tells a guest, besides the time and fresh entropy. [`Hello`] describes the fields.
#[derive(Clone, Copy, Default)]
pub struct Introduction<'a> {
    pub nonce: &'a str,
    pub network: bool,
    pub sandbox: Option<&'a Id>,
    pub ends_tethers: bool,
    pub spares_callers: bool,
    pub slept: Duration,
    pub gateway: Option<&'a Setup>,
}

/// The way to one guest agent.
#[derive(Clone, Debug)]
pub struct Endpoint {
    route: Route,
    patience: Duration,
}

#[derive(Clone, Debug)]
enum Route {
    Vmm(Arc<Vmm>),
    Tcp(String, Secret),
    /// An agent that says this, whatever it is asked.
    #[cfg(test)]
    Recorded(Bytes),
}

type Reader = Box<dyn AsyncRead + Send + Sync + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Sync + Unpin>;

struct Replies {
    frames: FramedRead<Reader, Codec<Reply>>,
    patience: Duration,
}

type Requests = FramedWrite<Writer, Codec<Reply>>;

impl Endpoint {
    pub fn new(vmm: Arc<Vmm>, patience: Duration) -> Self {
        Self { route: Route::Vmm(vmm), patience }
    }

    /// For an agent on another machine. `address` is `HOST:PORT`.
    pub fn tcp(address: String, secret: Secret, patience: Duration) -> Self {
        Self { route: Route::Tcp(address, secret), patience }
    }

    #[cfg(test)]
    pub(super) fn recorded(replies: Bytes) -> Self {
        Self { route: Route::Recorded(replies), patience: torpor_system::LONGEST_WAIT }
    }

    /// Reseeds the guest, sets its clock and leaves a nonce with it.
    pub async fn handshake(&self, introduction: Introduction<'_>) -> Result<Greeting, Error> {
        let mut start = Instant::now();
        let greeting = self.persist(|| self.greet(introduction)).await?;
        // The clock is behind by as long as the guest took, and it is slowest just after a restore.
        for _ in 0..2 {
            if std::mem::replace(&mut start, Instant::now()).elapsed() < CLOCK_ERROR {
                break;
            }
            self.persist(|| self.greet(introduction)).await?;
        }
        Ok(greeting)
    }

    /// One try at a handshake. The caller sets the deadline.
    pub async fn greet(&self, introduction: Introduction<'_>) -> Result<Greeting, Error> {
        let (mut requests, mut replies) = self.connect().await?;
        let unix_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let Introduction { nonce, network, sandbox, ends_tethers, spares_callers, slept, gateway } =
            introduction;
        let sandbox = sandbox.map(Id::to_string);
        let hello = Hello {
            entropy: random(),
            unix_time,
            nonce: nonce.into(),
            network,
            sandbox,
            ends_tethers,
            spares_callers,
            slept,
            gateway: gateway.cloned(),
        };
        send(&mut requests, request(Operation::Hello(hello)), self.patience).await?;
        match replies.next().await? {
            Frame::Message(Reply::Welcome { version, .. }) if version > VERSION => Err(Error::Newer(version)),
            Frame::Message(Reply::Welcome { nonce, abilities, savings, .. }) => {
                Ok(Greeting { nonce, abilities, savings })
            }
            _ => Err(Error::Confused),
        }
    }

    pub async fn set_image_env(&self, env: Env) -> Result<(), Error> {
        match self.ask(Operation::SetImageEnv(env), Duration::ZERO).await? {
            Reply::Done => Ok(()),
            _ => Err(Error::Confused),
        }
    }

    /// Carries the gateway's tunnel until the connection breaks.
    pub async fn carry(&self, tunnel: &Tunnel, attach: Attach) -> Result<(), Error> {
        let (mut requests, mut replies) = self.open(Operation::Attach(attach)).await?;
        let Frame::Message(Reply::Attached { is_new }) = replies.next_promptly().await? else {
            return Err(Error::Confused);
        };
        if is_new {
            tunnel.begin_again(false);
        }
        Ok(tunnel.carry::<_, Request>(&mut replies.frames, &mut requests).await?)
    }

    /// Connects to a port on the guest's loopback, and sends `input` there. The stream ends after
    /// [`Flow::Closed`] or an error, and dropping it sooner resets the connection.
    pub async fn forward(
        &self,
        port: u16,
        input: Upload,
    ) -> Result<impl Stream<Item = Result<Flow, Error>> + use<>, Error> {
        let (mut requests, mut replies) = self.open(Operation::Forward { port }).await?;
        let Frame::Message(Reply::Connected) = replies.next_promptly().await? else {
            return Err(Error::Confused);
        };
        let feeder = AbortOnDropHandle::new(tokio::spawn(async move {
            // Closing this half reads as hanging up, which is right only if the input broke off.
            if upload(&mut requests, input, None).await.is_ok() {
                std::future::pending::<()>().await;
            }
        }));
        Ok(stream::try_unfold(Some((replies, feeder, false)), |open| async move {
            let Some((mut replies, feeder, has_ended)) = open else { return Ok(None) };
            Ok(Some(match (replies.next_news().await?, has_ended) {
                (Frame::Data(bytes), false) => (Flow::Data(bytes), Some((replies, feeder, false))),
                (Frame::End, false) => (Flow::End, Some((replies, feeder, true))),
                (Frame::Message(Reply::Done), true) => (Flow::Closed, None),
                _ => return Err(Error::Confused),
            }))
        }))
    }

    /// Carries out a read, and gives the file's entry and contents.
    pub async fn read(
        &self,
        request: FileRequest,
    ) -> Result<(FileEntry, impl Stream<Item = Result<Bytes, Error>> + use<>), Error> {
        let (requests, mut replies) = self.open(Operation::File(request)).await?;
        let Frame::Message(Reply::Entry(entry)) = replies.next_promptly().await? else {
            return Err(Error::Confused);
        };
        let contents = stream::try_unfold((requests, replies), |(requests, mut replies)| async move {
            match replies.next_promptly().await? {
                Frame::Data(bytes) => Ok(Some((bytes, (requests, replies)))),
                Frame::Message(Reply::Done) => Ok(None),
                _ => Err(Error::Confused),
            }
        });
        Ok((entry, contents))
    }

    /// Carries out any other file action, and gives the entries that it reports.
    pub async fn file(&self, request: FileRequest, contents: Option<Upload>) -> Result<Listing, Error> {
        let (mut requests, mut replies) = self.open(Operation::File(request)).await?;
        if let Some(contents) = contents {
            let Frame::Message(Reply::Alive) = replies.next_promptly().await? else {
                return Err(Error::Confused);
            };
            upload(&mut requests, contents, Some(self.patience)).await?;
        }
        let (mut listing, mut bytes) = (Listing::default(), 0);
        while bytes <= LISTING_BYTES {
            match replies.next_promptly().await? {
                Frame::Message(Reply::Entry(entry)) => {
                    let texts = [&entry.name, &entry.path, &entry.owner, &entry.group].into_iter();
                    let size = size_of::<FileEntry>()
                        + entry
                            .name_bytes
                            .iter()
                            .chain(&entry.symlink_target_bytes)
                            .map(Vec::len)
                            .sum::<usize>()
                        + entry
                            .metadata
                            .iter()
                            .map(|(name, value)| 64 + name.len() + value.len())
                            .sum::<usize>()
                        + texts
                            .chain(entry.resolved.iter().map(|resolved| &resolved.path))
                            .chain(&entry.symlink_target)
                            .map(String::len)
                            .sum::<usize>();
                    if !listing.allowance.grow(size).await {
                        return Err(Error::Crowded);
                    }
                    bytes += size;
                    listing.entries.push(entry);
                }
                Frame::Message(Reply::Done) => return Ok(listing),
                _ => return Err(Error::Confused),
            }
        }
        Err(Error::TooMany)
    }

    async fn open(&self, operation: Operation) -> Result<(Requests, Replies), Error> {
        let (mut requests, replies) = self.persist(|| self.connect()).await?;
        send(&mut requests, request(operation), self.patience).await?;
        Ok((requests, replies))
    }

    /// Repeats a harmless exchange while its connection breaks. A new VMM numbers its ports from
    /// the start again, so one can collide with a connection that the guest remembers.
    async fn persist<T, F: Future<Output = Result<T, Error>>>(
        &self,
        exchange: impl Fn() -> F,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let tries = async {
            loop {
                match exchange().await {
                    Err(Error::Lost(_)) => tokio::time::sleep(start.elapsed() / 32).await,
                    other => return other,
                }
            }
        };
        let exited = async {
            match &self.route {
                Route::Vmm(vmm) => vmm.exited().await,
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            outcome = timeout(self.patience, tries) => outcome.map_err(|_| Error::Silent(self.patience))?,
            how = exited => Err(io::Error::other(how).into()),
        }
    }

    async fn connect(&self) -> Result<(Requests, Replies), Error> {
        let (from, to): Channel = match &self.route {
            Route::Vmm(vmm) => vmm.connect_to_agent().await?,
            Route::Tcp(address, secret) => {
                let mut stream = TcpStream::connect(address.as_str()).await?;
                stream.set_nodelay(true)?;
                secret.present(&mut stream).await?;
                let (from, to) = stream.into_split();
                (Box::new(from), Box::new(to))
            }
            #[cfg(test)]
            Route::Recorded(replies) => {
                (Box::new(io::Cursor::new(replies.clone())), Box::new(tokio::io::sink()))
            }
        };
        let replies = Replies { frames: FramedRead::new(from, Codec::default()), patience: self.patience };
        Ok((FramedWrite::new(to, Codec::default()), replies))
    }
}

impl Replies {
    async fn next(&mut self) -> Result<Frame<Reply>, Error> {
        // One read can bring thousands of frames, and a flood of them must not keep the thread.
        tokio::task::coop::consume_budget().await;
        match self.frames.next().await.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into())) {
            Ok(Frame::Message(Reply::Refused { reason, message, errno })) => Err(Error::Refused {
                reason,
                message: quote(&message),
                errno: errno.filter(|errno| (1..256).contains(errno)),
            }),
            // The parser's own message would repeat the guest's text, at any length.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Err(Error::Confused),
            frame => Ok(frame?),
        }
    }

    async fn next_promptly(&mut self) -> Result<Frame<Reply>, Error> {
        let patience = self.patience;
        timeout(patience, self.next()).await.map_err(|_| Error::Silent(patience))?
    }

    /// The next frame that is not a heartbeat.
    async fn next_news(&mut self) -> Result<Frame<Reply>, Error> {
        loop {
            match self.next().await? {
                Frame::Message(Reply::Alive) => {}
                frame => return Ok(frame),
            }
        }
    }
}

/// Makes a guest's words fit for the log and for the backlog of events: short, and on one line.
fn quote(message: &str) -> String {
    let head = message.floor_char_boundary(QUOTED_BYTES);
    let tail = message.ceil_char_boundary(message.len().saturating_sub(QUOTED_BYTES));
    if head < tail { tame(&format!("{}...{}", &message[..head], &message[tail..])) } else { tame(message) }
}

async fn send(requests: &mut Requests, frame: Frame<Request>, patience: Duration) -> Result<(), Error> {
    Ok(timeout(patience, requests.send(frame)).await.map_err(|_| Error::Silent(patience))??)
}

fn request(operation: Operation) -> Frame<Request> {
    Frame::Message(Request { version: VERSION, operation })
}

/// `patience` is for the guest to take each piece. A command or a server may leave its input for any time.
async fn upload(
    requests: &mut Requests,
    mut contents: Upload,
    patience: Option<Duration>,
) -> Result<(), Error> {
    let patience = patience.unwrap_or(Duration::MAX);
    while let Some(bytes) = contents.next().await {
        let bytes = bytes.map_err(Error::Upload)?;
        for piece in bytes.chunks(DATA_BYTES) {
            send(requests, Frame::Data(bytes.slice_ref(piece)), patience).await?;
        }
    }
    send(requests, Frame::End, patience).await
}
