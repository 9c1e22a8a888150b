//! A mock of Cube's shim: its name, arguments and socket, in a mount namespace of its own.
//!
//! It is this test program, passing connections on to a VMM and noting each request's first line.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{Helper, this_test};
use crate::{fixture::until, vmm::Vmm};

pub const ID: &str = "0123456789abcdef0123456789abcdef";
const BEHIND: &str = "TORPOR_TEST_SHIM_OF";

pub struct Shim {
    pub process: Helper,
    log: PathBuf,
}

impl Shim {
    pub fn before(vmm: &Vmm) -> Self {
        let script = r#"mount -t tmpfs none /run && exec -a /opt/bin/containerd-shim-cube-rs "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "bash", "-c", script, "bash"]).args(this_test());
        command.args(["--", "-namespace", "default", "-id", ID, "-address", "cubelet.sock"]);
        let process = Helper::spawn(command.env(BEHIND, &vmm.socket).stdout(Stdio::null()));
        let log = vmm.socket.with_extension("requests");
        until("the shim listens", || log.exists());
        Self { process, log }
    }

    /// Such as `GET /api/v1/vm.info`.
    pub fn requests(&self) -> Vec<String> {
        fs::read_to_string(&self.log).unwrap().lines().map(|line| line.replace(" HTTP/1.1", "")).collect()
    }
}

pub fn serve_if_asked() {
    let Some(vmm) = std::env::var_os(BEHIND).map(PathBuf::from) else { return };
    let dir = Path::new("/run/vc/vm").join(ID);
    fs::create_dir_all(&dir).unwrap();
    let listener = UnixListener::bind(dir.join("chapi")).unwrap();
    let mut log = fs::File::create(vmm.with_extension("requests")).unwrap();
    loop {
        let client = listener.accept().unwrap().0;
        let (mut request, mut line) = (BufReader::new(&client), String::new());
        if request.read_line(&mut line).unwrap() == 0 {
            continue;
        }
        let server = UnixStream::connect(&vmm).unwrap();
        log.write_all(line.as_bytes()).and_then(|()| (&server).write_all(line.as_bytes())).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &server, &mut &client));
            let _ = io::copy(&mut request, &mut &server);
            let _ = server.shutdown(Shutdown::Both);
        });
    }
}
