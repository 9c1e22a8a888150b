"""e2b's `Template`, and sandboxes in other sizes."""

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, TemplateException, wait_for_file


@pytest.fixture
def real(daemon):
    if not daemon.is_real:
        pytest.skip("the stand-in would run a build's steps on the host")
    yield daemon
    daemon.cli("template", "prune")


def test_a_template_is_built_tagged_and_removed(real, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/$main.py").write_text("print('hello')")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"WORD": 'a "b"', "PATH": "/opt/bin:$PATH"})
        .copy("src", "app", mode=0o750)
        .run_cmd("echo $WORD $(whoami) | tee said; sudo touch /rooted")
        .set_start_cmd("sleep 1; touch /tmp/ready; exec sleep infinity", wait_for_file("/tmp/ready"))
    )
    assert not Template.exists("task")
    logs = []
    built = Template.build(template, "task:v1", tags=["default"], on_build_logs=logs.append)
    assert 'a "b" user' in [entry.message for entry in logs]
    assert Template.exists("task")
    assert {tag.tag: tag.build_id for tag in Template.get_tags("task")} == dict.fromkeys(
        ["default", "v1"], built.build_id
    )

    sandbox = Sandbox.create(f"task:{built.build_id}")
    said = sandbox.commands.run(
        "python3 app/*.py; cat said; stat -c '%U %a' app/*; ls /tmp/ready; pgrep -c sleep"
    )
    assert said.stdout.splitlines() == ["hello", 'a "b" user', "user 750", "/tmp/ready", "1"]

    assert Template.assign_tags("task:v1", ["stable"]).build_id == built.build_id
    with pytest.raises(Exception, match="has a colon"):
        Template.assign_tags("task:v1", "task:")
    Template.remove_tags("task", ["v1"])
    assert [tag.tag for tag in Template.get_tags("task")] == ["default", "stable"]
    logs.clear()
    with pytest.raises(BuildException, match="RUN exit 7 failed: it exited with status 7"):
        broken = (
            Template(file_context_path=tmp_path)
            .from_base_image()
            .copy("src", "app", mode=0o750)
            .run_cmd("exit 7")
        )
        Template.build(broken, "broken", on_build_logs=logs.append)
    assert "Skipping upload of 'src', already cached" in [entry.message for entry in logs]
    assert not Template.exists("broken")
    assert Sandbox.delete_snapshot("task") and not Template.exists("task")


def test_the_key_cannot_replace_or_remove_an_operators_template(daemon):
    with pytest.raises(BuildException, match="an operator built"):
        Template.build(Template().from_base_image(), "default")
    with pytest.raises(TemplateException, match="not supported"):
        Template.remove_tags("default", ["default"])
    with pytest.raises(SandboxException, match="memory must"):
        Sandbox.create(memory_mb=1)


def test_a_sandbox_has_the_size_that_is_asked_for(daemon):
    info = Sandbox.create(cpu_count=2, memory_mb=192).get_info()
    assert (info.cpu_count, info.memory_mb) == (2, 192)
