"""The SDKs' outbound rules become a policy for the gateway. Nothing here is allowed to leave the guest."""

import cubesandbox
import e2b
import pytest
from e2b.sandbox.network import ALL_TRAFFIC

# torpor's own tests send what the policies allow, in a network namespace. Here `curl` is only ever refused.
REFUSED = "curl -sS http://{} || :"


def policy(daemon, sandbox):
    return daemon.sandboxes()[sandbox.sandbox_id]["gateway"]


def test_e2bs_lists_and_header_rules(daemon):
    def headers(value):
        return [{"transform": {"headers": {"Authorization": value}}}]

    rules = {"*.example.com": headers("wide-secret"), "api.example.com": headers("narrow-secret")}
    sandbox = e2b.Sandbox.create(
        network={"allow_out": ["api.example.com"], "deny_out": [ALL_TRAFFIC], "rules": rules}
    )
    got = policy(daemon, sandbox)
    assert (got["allow"], got["deny"]) == (["api.example.com"], [])
    assert [(rule["host"], rule["scheme"], rule["headers"]) for rule in got["rules"]] == [
        ("api.example.com", "https", {"Authorization": None}),
        ("*.example.com", "https", {"Authorization": None}),
    ]
    # A rule grants no access.
    assert "not on the sandbox's allow list" in sandbox.commands.run(REFUSED.format("b.example.com")).stdout

    # An allowed address wins over a denied range, and what is left out is cleared.
    update = {"allow_internet_access": True, "allow_out": ["203.0.113.3"], "deny_out": ["203.0.113.0/30"]}
    sandbox.update_network(update)
    got = policy(daemon, sandbox)
    assert (got["allow"], got["deny"], got["rules"]) == (["*"], ["203.0.113.0/31", "203.0.113.2"], [])
    assert "deny list" in sandbox.commands.run(REFUSED.format("203.0.113.2")).stdout
    sandbox.update_network({})
    assert (policy(daemon, sandbox)["allow"], policy(daemon, sandbox)["deny"]) == ([], ["*"])
    with pytest.raises(e2b.SandboxException, match='there is no secret "NONESUCH"'):
        sandbox.update_network({"rules": {"api.example.com": headers("Bearer ${e2b.secrets.NONESUCH}")}})


def test_cubes_rules_grant_their_hosts_and_deny_what_they_do_not_match(daemon):
    inject = [{"header": "Authorization", "secret": "cube-secret", "format": "Bearer ${SECRET}"}]
    match = {"host": "api.example.com", "method": ["GET"], "path": "/v1/*"}
    rule = {"name": "read", "match": match, "action": {"allow": True, "inject": inject}}
    sandbox = cubesandbox.Sandbox.create(allow_internet_access=False, network={"rules": [rule]})
    got = policy(daemon, sandbox)
    assert got["allow"] == ["api.example.com:80", "api.example.com:443"]
    assert got["rules"][1] == {
        "host": "api.example.com:443",
        "scheme": "https",
        "methods": ["GET"],
        "path": "/v1/*",
        "deny": False,
        "headers": {"Authorization": None},
    }
    assert "denies GET" in sandbox.commands.run(REFUSED.format("api.example.com/v2/x")).stdout
    sandbox.update_network({"allow_internet_access": False, "allow_out": ["*.example.org"]})
    assert (policy(daemon, sandbox)["allow"], policy(daemon, sandbox)["rules"]) == (["*.example.org"], [])


def test_cubes_connect_to_a_forbidden_address_fails(daemon):
    def connects():
        # No packet leaves the guest for a datagram socket's connect, which only looks for a route.
        connect = "socket.socket(type=2).connect_ex((to, 9)) == 0"
        program = f"import socket, sys; print(*({connect} for to in sys.argv[1:]))"
        return sandbox.commands.run(
            f"python3 -c '{program}' 203.0.113.1 203.0.113.2 10.0.0.1 198.18.1.0"
        ).stdout

    sandbox = cubesandbox.Sandbox.create(allow_internet_access=False, network={"allow_out": ["203.0.113.1"]})
    assert policy(daemon, sandbox)["fails_early"]
    if daemon.is_real:
        assert connects() == "True False False True\n"
        sandbox.update_network({"allow_internet_access": True, "deny_out": ["203.0.113.1"]})
        assert connects() == "False True True True\n"
