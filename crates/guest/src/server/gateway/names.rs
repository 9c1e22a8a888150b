//! The guest's DNS server. It gives each name an address that only stands for that name, and asks nobody.
//!
//! So no query leaves the guest, and the host learns which name a connection is for.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE, rdata::RData};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use torpor_common::{files, lock};

/// RFC 2544 reserves these addresses, so no real host has one.
pub const NETWORK: Ipv4Addr = torpor_protocol::gateway::NAMES;
pub const MASK: Ipv4Addr = Ipv4Addr::new(255, 255, 0, 0);
/// It is not a loopback address, so containers in the guest can use it too.
const SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 53);
const FIRST: u32 = NETWORK.to_bits() + 256;
const COUNT: u32 = 65_000;
const RESOLVER_FILE: &str = "/etc/resolv.conf";

#[derive(Default)]
pub struct Names(Mutex<Table>);

/// Once every address has been given out, the oldest is used again.
#[derive(Default)]
struct Table {
    addresses: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    next: u32,
}

impl Names {
    pub fn serve() -> io::Result<Arc<Self>> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
        socket.set_ip_transparent_v4(true)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((SERVER, 53)).into())?;
        let (socket, names) = (UdpSocket::from_std(socket.into())?, Arc::<Self>::default());
        files::remove(RESOLVER_FILE.as_ref())?;
        fs_err::write(RESOLVER_FILE, format!("nameserver {SERVER}\n"))?;
        let shared = names.clone();
        tokio::spawn(async move {
            let mut query = [0; 1500];
            loop {
                if let Ok((length, client)) = socket.recv_from(&mut query).await
                    && let Ok(reply) = shared.answer(&query[..length])
                {
                    let _ = socket.send_to(&reply, client).await;
                }
            }
        });
        Ok(names)
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        lock(&self.0).names.get(&address).cloned()
    }

    fn address_of(&self, name: String) -> Ipv4Addr {
        let table = &mut *lock(&self.0);
        if let Some(address) = table.addresses.get(&name) {
            return *address;
        }
        let address = Ipv4Addr::from(FIRST + table.next);
        table.next = (table.next + 1) % COUNT;
        table.names.insert(address, name.clone()).iter().for_each(|old| _ = table.addresses.remove(old));
        table.addresses.insert(name, address);
        address
    }

    fn answer(&self, query: &[u8]) -> simple_dns::Result<Vec<u8>> {
        let query = Packet::parse(query)?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        if let Some(question) = query.questions.into_iter().next() {
            let name = question.qname.to_string().to_ascii_lowercase();
            // Programs try such names to find out whether they are in a cluster, or what an address is called.
            if !name.contains('.') || name.ends_with(".arpa") {
                *reply.rcode_mut() = RCODE::NameError;
            } else if question.qtype == QTYPE::TYPE(TYPE::A) {
                let address = RData::A(self.address_of(name).into());
                reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, 60, address));
            }
            reply.questions.push(question);
        }
        reply.build_bytes_vec_compressed()
    }
}
