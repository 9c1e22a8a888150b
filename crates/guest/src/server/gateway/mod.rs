//! The guest's end of the gateway. It accepts the connections that programs make to the outside, and passes them to the
//! host through the tunnel. Both ends of such a connection are in the guest, so it lives through a pause or a fork.

mod authority;
mod connection;
mod names;
mod requests;
mod steering;
mod trust;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use futures_util::SinkExt;
use tokio::{net::TcpSocket, sync::OnceCell};
use torpor_common::lock;
use torpor_protocol::{
    Env, Frame, Reply,
    gateway::{Attach, Setup, Stream, Tunnel},
};

use self::{authority::Authority, names::Names};
use super::{
    Incoming, Outgoing, Server,
    sockets::{Carried, Use},
};

/// The last refusals, for a client whose protocol had no way to tell it the reason.
const REFUSALS: &str = "/dev/torpor-refusals";
const MOST_REFUSALS_BYTES: u64 = 64 << 10;

pub struct Gateway {
    tunnel: Tunnel,
    session: Mutex<String>,
    /// Where it listens. A connection straight to this address is one to an HTTP proxy.
    address: SocketAddr,
    /// Unset if only programs that heed the proxy variables can reach it.
    names: Option<Arc<Names>>,
    /// With the variables that make programs trust it.
    authority: OnceCell<(Authority, Env)>,
    /// The clients that have a stream open.
    clients: Mutex<Vec<Weak<Client>>>,
    /// As in the last [`Setup`].
    closed: Mutex<Vec<(Ipv4Addr, u8)>>,
    owns_machine: bool,
}

struct Client {
    address: SocketAddr,
    purpose: Use,
    /// The stream of its call. One that has yet to read what has come is not waiting for the model.
    call: OnceLock<Arc<Stream>>,
}

impl Gateway {
    /// Makes the guest ready for the gateway. It does only what has not been done before.
    pub async fn prepare(server: Arc<Server>, setup: Setup) -> io::Result<()> {
        let gateway = server.gateway.get_or_try_init(|| Self::open(server.platform.owns_machine())).await?;
        if setup.opens_tls {
            let install = async || {
                let authority = Authority::new().map_err(io::Error::other)?;
                trust::install(&server, &authority.certificate()).await.map(|env| (authority, env))
            };
            gateway.authority.get_or_try_init(install).await?;
        }
        let old = std::mem::replace(&mut *lock(&gateway.closed), setup.closed.clone());
        // The host refuses them in any case.
        if gateway.names.is_some()
            && let Err(error) = steering::close(&old, &setup.closed).await
        {
            eprintln!("connections to forbidden addresses fail only after they are made: {error:#}");
        }
        Ok(())
    }

    pub fn is_prepared(&self, setup: &Setup) -> bool {
        (!setup.opens_tls || self.authority.initialized()) && *lock(&self.closed) == setup.closed
    }

    async fn open(owns_machine: bool) -> io::Result<Arc<Self>> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        // A connection has the port that was dialled. Without this, the guest's own servers could not have that port too.
        socket.set_reuseaddr(true)?;
        let listener = socket.listen(4096)?;
        let mut names = None;
        if owns_machine {
            match steering::steer(&listener).await {
                Ok(()) => names = Some(Names::serve()?),
                Err(error) => eprintln!("only programs that use a proxy can reach the gateway: {error:#}"),
            }
        }
        let gateway = Arc::new(Self {
            tunnel: Tunnel::default(),
            session: Mutex::default(),
            address: listener.local_addr()?,
            names,
            authority: OnceCell::new(),
            clients: Mutex::default(),
            closed: Mutex::default(),
            owns_machine,
        });
        let shared = gateway.clone();
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((socket, client)) => {
                        drop(tokio::spawn(connection::serve(shared.clone(), socket, client)))
                    }
                    // Out of descriptors or memory, which passes.
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        });
        Ok(gateway)
    }

    /// Carries the tunnel until the host hangs up, or attaches again.
    pub async fn attach(
        &self,
        attach: Attach,
        incoming: &mut Incoming,
        outgoing: &mut Outgoing,
    ) -> io::Result<()> {
        let is_new = std::mem::replace(&mut *lock(&self.session), attach.session.clone()) != attach.session;
        if is_new {
            self.tunnel.begin_again(attach.resends);
        }
        outgoing.send(Frame::Message(Reply::Attached { is_new })).await?;
        self.tunnel.carry::<_, Reply>(incoming, outgoing).await
    }

    /// The variables that every command gets.
    pub fn env(&self) -> Env {
        let mut env = self.authority.get().map(|(_, env)| env.clone()).unwrap_or_default();
        if self.names.is_none() {
            let proxy = format!("http://{}", self.address);
            for (name, value) in
                [("http_proxy", &*proxy), ("https_proxy", &proxy), ("no_proxy", "localhost,127.0.0.1,::1")]
            {
                env.extend([name.to_owned(), name.to_uppercase()].map(|name| (name, value.into())));
            }
        }
        env
    }

    /// What each client that has a stream open is doing, by its socket's own address.
    pub fn clients(&self) -> Carried {
        let mut clients =
            Vec::from_iter(lock(&self.clients).iter().filter_map(Weak::upgrade).map(|client| {
                let is_behind = client.call.get().is_some_and(|stream| stream.has_unread());
                (client.address, if is_behind { Use::Connected } else { client.purpose })
            }));
        // A connection that carries both a call and another request counts as the call's.
        clients.sort_by_key(|(_, purpose)| *purpose == Use::Calls);
        clients.into_iter().collect()
    }

    pub fn has_calls(&self) -> bool {
        self.clients().values().any(|purpose| *purpose == Use::Calls)
    }

    /// Whether a client has sent something that the host has not read. The host could not wake the guest for its reply.
    pub async fn is_sending(&self) -> bool {
        // The first turn makes the runtime look at its sockets, and the second lets it do all that follows from that.
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
        !self.tunnel.is_settled()
    }

    /// Lists a client in [`Self::clients`] until the result is dropped.
    fn note_client(&self, address: SocketAddr, purpose: Use) -> Arc<Client> {
        let (entry, mut all) =
            (Arc::new(Client { address, purpose, call: OnceLock::new() }), lock(&self.clients));
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&entry));
        entry
    }

    fn note_refusal(&self, why: &str) {
        let append = || {
            let mut file = std::fs::File::options().create(true).append(true).open(REFUSALS)?;
            if file.metadata()?.len() > MOST_REFUSALS_BYTES {
                file.set_len(0)?;
            }
            io::Write::write_all(&mut file, format!("{why}\n").as_bytes())
        };
        // A guest may have made a mess of /dev.
        let _ = self.owns_machine.then(append);
    }
}
