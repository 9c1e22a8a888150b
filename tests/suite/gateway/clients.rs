//! The programs that agents use, with no setting of their own.

use super::{KEY, has, world::in_world};
use crate::fixture::{Host, Tier, stdout};

tiers!(qemu, real: [tools_trust_the_gateway_and_websockets_pass, a_container_in_the_guest_reaches_the_model]);

/// It uses the host's secret through each library, through a CONNECT proxy of its own, and on a WebSocket.
const PYTHON: &str = r#"python3 - <<'END'
import http.client, os, socket, ssl, threading
from pip._vendor import requests
headers = {"Authorization": os.environ["TOKEN"]}
print(requests.get("https://git.example.com/requests", headers=headers).status_code)

# As in Python 3.13 and later.
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT

def proxy(listener):
    near = listener.accept()[0]
    host, port = near.recv(999).split()[1].split(b":")
    far = socket.create_connection((host, int(port)))
    near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    def copy(source, sink):
        while data := source.recv(9999):
            sink.sendall(data)
    threading.Thread(target=copy, args=(near, far), daemon=True).start()
    copy(far, near)

listener = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=proxy, args=(listener,), daemon=True).start()
client = http.client.HTTPSConnection(*listener.getsockname(), context=strict)
client.set_tunnel("git.example.com", 443)
client.request("GET", "/proxied", headers=headers)
print(client.getresponse().status)

peer = strict.wrap_socket(socket.create_connection(("git.example.com", 443)), server_hostname="git.example.com")
lines = ["GET /socket HTTP/1.1", "Host: git.example.com", "Connection: Upgrade", "Upgrade: websocket"]
peer.sendall("\r\n".join([*lines, "Authorization: " + os.environ["TOKEN"], "", ""]).encode())
print(peer.recv(999).split()[1].decode())
peer.sendall(b"frame")
print(peer.recv(99).decode())
END"#;

fn tools_trust_the_gateway_and_websockets_pass(tier: Tier) {
    in_world(|world| {
        let host = world.host(tier, "");
        let publish = "git init -q source; git -C source -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m first
            git clone -q --bare source repo; git -C repo update-server-info
            mkdir m-1.dist-info; printf 'Metadata-Version: 2.1\nName: m\nVersion: 1\n' >m-1.dist-info/METADATA
            echo 'Wheel-Version: 1.0' >m-1.dist-info/WHEEL; python3 -m zipfile -c m-1-py3-none-any.whl m-1.dist-info
            head -c 3000000 /dev/urandom >large; cksum <large";
        let sandbox = host.create();
        let sum = sandbox.run(&format!("set -e; mkdir /files; cd /files; {publish}"));
        stdout(host.cli(&["cp", &format!("{}:/files/.", sandbox.id), world.dir.path().to_str().unwrap()]));
        host.add_with_key(&["secret", "add", "TOKEN", "--host", "git.example.com"], KEY);

        // The guest has no Java, so this only shows what `keytool` is asked to do.
        sandbox.run("printf '#!/bin/sh\necho \"$@\" >/keytool.log\n' >/usr/local/bin/keytool; chmod +x /usr/local/bin/keytool");
        stdout(host.cli(&["update", &sandbox.id, "--allow", "*.example.com", "--secret", "TOKEN"]));
        has(&sandbox.run("cat /keytool.log"), "-importcert -noprompt -cacerts");
        assert_eq!(
            sandbox.run("cmp $NODE_EXTRA_CA_CERTS $(awk '{ print $NF }' /keytool.log); echo $SSL_CERT_FILE"),
            "/etc/ssl/certs/ca-certificates.crt"
        );

        assert_eq!(sandbox.run(PYTHON), "200\n200\n101\nframe");
        assert_eq!(
            Vec::from_iter(world.requests().iter().map(|request| request["authorization"].clone())),
            [KEY; 3]
        );
        let files = "https://git.example.com/files";
        assert_eq!(sandbox.run(&format!("git clone -q {files}/repo; git -C repo log --format=%s")), "first");
        sandbox.run(&format!(
            "pip download -q --no-deps --no-index --disable-pip-version-check {files}/m-1-py3-none-any.whl"
        ));
        // sudo drops the variables, and a certificate is valid whatever the guest's clock says.
        let both = format!(
            "date -s 2001-01-01 >/dev/null; sudo curl -sS {files}/large | cksum; curl -sSk https://b.example.com/files/large | cksum"
        );
        assert_eq!(sandbox.run(&both), [sum.trim(); 2].join("\n"));
    });
}

fn a_container_in_the_guest_reaches_the_model(tier: Tier) {
    in_world(|world| {
        let host = world.trusted_by(Host::with_workbench(tier));
        let sandbox = host.create_with_gpt("https://api.example.com/v1", &[]);
        // It needs no certificate, which a container would not have.
        let said = sandbox.run(
            "ip netns add box; ip link add outer type veth peer name inner netns box
            ip address add 172.17.0.1/16 dev outer; ip link set outer up
            ip netns exec box sh -ec 'ip address add 172.17.0.2/16 dev inner; ip link set inner up
                ip route add default via 172.17.0.1; busybox httpd -p 80 -h /etc
                python3 -c \"import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).status)\" $OPENAI_BASE_URL/models'
            busybox wget -qO- 172.17.0.2/hostname",
        );
        assert_eq!(
            (said.as_str(), &world.requests()[0]["authorization"]),
            ("200\nsandbox", &format!("Bearer {KEY}").into())
        );
    });
}
