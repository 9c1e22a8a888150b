// The published JavaScript SDK, unchanged. test_e2b_processes.py points it at a daemon.

const assert = require("node:assert/strict");
const { test } = require("node:test");
const { Sandbox, CommandExitError, InvalidArgumentError, NotFoundError } = require("e2b");

const keepsMemory = JSON.parse(process.env.KEEPS_MEMORY);

function withSandbox(name, check) {
  test(name, async () => {
    const sandbox = await Sandbox.create({ metadata: { name } });
    await check(sandbox);
    assert.equal(await sandbox.kill(), true);
  });
}

withSandbox("errors have their classes", async ({ files, commands }) => {
  assert.equal(await files.exists("nothing"), false);
  await assert.rejects(files.read("nothing"), NotFoundError);
  await assert.rejects(commands.connect(999999), NotFoundError);
  await assert.rejects(commands.run("true", { cwd: "/nowhere" }), InvalidArgumentError);
  await assert.rejects(commands.run("exit 3"), CommandExitError);
  assert.deepEqual([await files.makeDir("made"), await files.makeDir("made")], [true, false]);
  assert.equal(await commands.kill(999999), false);
});

withSandbox("a command, a pty and a watcher carry on across a pause", async (sandbox) => {
  const { files, commands, pty } = sandbox;
  let shown = "";
  let saw;
  const seen = new Promise((resolve) => (saw = resolve));
  const command = await commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  const terminal = await pty.create({ rows: 30, cols: 90, timeoutMs: 0, onData: (data) => (shown += Buffer.from(data)) });
  const watcher = await files.watchDir(".", (event) => event.name === "note" && saw(), { timeoutMs: 0 });
  if (keepsMemory) await sandbox.pause();

  await commands.sendStdin(command.pid, "é");
  await commands.closeStdin(command.pid);
  assert.equal((await command.wait()).stdout, "é");
  await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(shown, /30 90/);
  await files.write("note", "hello", { gzip: true });
  await seen;
  await watcher.stop();
  assert.equal(await (await fetch(await sandbox.downloadUrl("note"))).text(), "hello");
});
