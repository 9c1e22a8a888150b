//! Users and groups, read from the root's own files. The C library's lookups would load that
//! root's plug-ins, which belong to another libc.

use std::{io, path::PathBuf};

use nix::{
    errno::Errno,
    unistd::{getegid, geteuid},
};

use super::{Server, invalid};

#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// It may not exist.
    pub home: PathBuf,
}

pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// Finds `USER[:GROUP]`, each a name or a number. Root, the default, is whoever runs the agent.
    pub fn find(&self, server: &Server, wanted: Option<&str>) -> io::Result<Account> {
        let own = geteuid().to_string();
        let wanted = wanted.unwrap_or_default();
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if ["", "root"].contains(&user) { &own } else { user };
        let group = Some(group).filter(|group| !group.is_empty());
        let row = find_row(&self.passwd, user);
        let column = |index: usize| row.as_ref().and_then(|row| row.get(index).copied());
        let uid = number(&self.passwd, user, "user")?;
        let gid = match group {
            Some(group) => number(&self.group, group, "group")?,
            None => column(3).and_then(|gid| gid.parse().ok()).unwrap_or(getegid().as_raw()),
        };
        let name = column(0).unwrap_or(user);
        // As under Docker, a group that is named is the only one.
        let joined =
            rows(&self.group).filter(|row| group.is_none() && row[3].split(',').any(|member| member == name));
        let groups = joined.filter_map(|row| row[2].parse().ok()).chain([gid]).collect();
        let own_home = column(5).filter(|home| !home.is_empty()).map(PathBuf::from);
        let home = server.platform.home().or(own_home).unwrap_or_else(|| "/".into());
        Ok(Account { name: name.to_owned(), uid, gid, groups, home })
    }

    pub fn user_name(&self, uid: u32) -> String {
        name(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name(&self.group, gid)
    }
}

impl Account {
    /// Where relative paths start.
    pub fn base(&self) -> PathBuf {
        if self.home.is_dir() { self.home.clone() } else { "/".into() }
    }

    /// Gives the calling thread, and those that it starts, this account's rights and no others. It cannot be undone.
    pub fn assume(&self) -> io::Result<()> {
        if self.is_current() {
            return Ok(());
        }
        // SAFETY: the list of groups outlives the call. The C library's wrappers would change every thread.
        unsafe {
            Errno::result(libc::syscall(libc::SYS_setgroups, self.groups.len(), self.groups.as_ptr()))?;
            Errno::result(libc::syscall(libc::SYS_setresgid, self.gid, self.gid, self.gid))?;
            Errno::result(libc::syscall(libc::SYS_setresuid, self.uid, self.uid, self.uid))?;
        }
        Ok(())
    }

    pub fn is_current(&self) -> bool {
        self.uid == geteuid().as_raw() && (self.gid == getegid().as_raw() || self.uid != 0)
    }
}

/// Both files start with a name, a password and a number, and have at least four columns.
fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split(':').collect::<Vec<_>>())
        .filter(|row| row.len() >= 4)
}

fn find_row<'a>(table: &'a str, key: &str) -> Option<Vec<&'a str>> {
    rows(table).find(|row| row[0] == key || row[2] == key)
}

fn number(table: &str, key: &str, what: &str) -> io::Result<u32> {
    let digits = find_row(table, key).map_or(key, |row| row[2]);
    digits.parse().map_err(|_| invalid(format!("the sandbox has no {what} {key:?}")))
}

fn name(table: &str, number: u32) -> String {
    let number = number.to_string();
    find_row(table, &number).map_or(number.clone(), |row| row[0].to_owned())
}
