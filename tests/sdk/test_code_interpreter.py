"""E2B's code interpreter SDK, with IPython and without it.

The stand-in runs the cells in this Python, which has IPython. Real guests run them in the stock template
code-interpreter-v1, which takes minutes to make, and so only if TORPOR_MODEL_INTERPRETER is set.
"""

import base64
import sys
import threading
from pathlib import Path

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

AWKWARD = "$(id) 'é\" \n;\\"
CHART = "import matplotlib.pyplot as plt\nplt.bar(['a'], [1]); plt.show(); plt.plot([1, 2]); plt.show()"


@pytest.fixture
def create(daemon, tmp_path):
    def create(has_ipython=True, **options):
        if daemon.is_real and not has_ipython:
            return Sandbox.create("default", **options)
        if daemon.is_real:
            if "code-interpreter-v1" not in daemon.cli("template", "ls"):
                daemon.cli("template", "build", "code-interpreter-v1")
            return Sandbox.create(**options)
        envs = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "MPLCONFIGDIR": str(tmp_path)}
        if not has_ipython:
            (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ipykernel'] = None")
            envs["PYTHONPATH"] = str(tmp_path)
        return Sandbox.create(envs=envs | options.pop("envs", {}), **options)

    return create


@pytest.fixture(params=[pytest.param("ipython", marks=pytest.mark.interpreter), "plain"])
def has_ipython(request):
    return request.param == "ipython"


def test_contexts_have_their_own_state_and_directory(create, has_ipython):
    sandbox = create(has_ipython, network={"allow_public_traffic": False})
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("x = 1; import os; os.getcwd()", context=context).text == "/tmp"
    assert sandbox.run_code("x").error.name == "NameError"
    assert (context.id, "python", "/tmp") in [(c.id, c.language, c.cwd) for c in sandbox.list_code_contexts()]

    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert "status 3" in sandbox.run_code("import os; os._exit(3)", context=context).error.value
    assert sandbox.run_code("import os; os.getcwd()", context=context).text == "/tmp"
    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="no Jupyter kernel for cobol"):
        sandbox.create_code_context(language="COBOL")
    with pytest.raises(SandboxException, match="not a directory"):
        sandbox.create_code_context(cwd="/nonesuch")
    assert {context.id for context in sandbox.list_code_contexts()} <= {"python", "javascript"}
    assert sandbox.commands.list() == []


def test_a_cell_that_times_out_is_interrupted_with_its_programs(create, has_ipython, short_timeout):
    sandbox = create(has_ipython)
    sandbox.run_code("import os, time; kept = 2")
    for code in ["for _ in range(3): os.system('sleep 300')", "time.sleep(300)"]:
        with pytest.raises(TimeoutException):
            sandbox.run_code(code, timeout=short_timeout / 2)
        assert sandbox.run_code("kept", timeout=100).text == "2"


def test_variables_are_the_sandboxs_unless_a_cell_has_its_own(create, has_ipython):
    sandbox = create(has_ipython, envs={"GIVEN": "first"})
    show = "import os; print(os.environ['GIVEN'], os.environ.get('ONCE'), end='')"
    own = sandbox.run_code(show, envs={"GIVEN": AWKWARD, "ONCE": "1"})
    assert "".join(own.logs.stdout) == f"{AWKWARD} 1"
    assert "".join(sandbox.run_code(show).logs.stdout) == "first None"
    assert sandbox.run_code("os.environ['E2B_SANDBOX_ID']").text == sandbox.sandbox_id


@pytest.mark.interpreter
def test_each_chart_is_a_png(daemon, create, has_ipython):
    if daemon.is_real and not has_ipython:
        pytest.skip("the small guest has no matplotlib")
    execution = create(has_ipython).run_code(CHART)
    assert execution.error is None
    assert [base64.b64decode(result.png)[:4] for result in execution.results] == [b"\x89PNG"] * 2


@pytest.mark.interpreter
def test_ipython_has_its_syntax_and_rich_results(create):
    sandbox = create()
    sandbox.files.write("zmq.py", "raise SystemExit('a file of the user was imported')")
    assert "".join(sandbox.run_code("!echo shell").logs.stdout).strip() == "shell"
    assert sandbox.run_code("import asyncio; await asyncio.sleep(0, 7)").text == "7"
    assert sandbox.run_code("{'a': [1, float('nan')]}").results[0].json == {"a": [1, None]}
    failed = sandbox.run_code("1 / 0")
    assert (failed.error.name, failed.execution_count) == ("ZeroDivisionError", 4)
    assert "\x1b" not in failed.error.traceback
    flood = sandbox.run_code("for n in range(1500): print(n, flush=True)")
    assert "".join(flood.logs.stdout).split() == [str(n) for n in range(1500)]


def test_a_cell_whose_sandbox_is_killed_raises(create):
    sandbox = create(has_ipython=False)
    kill = threading.Thread(target=sandbox.kill)
    with pytest.raises(TimeoutException, match="sandbox was killed"):
        sandbox.run_code(
            "import time; print(end='begun', flush=True); time.sleep(300)", on_stdout=lambda _: kill.start()
        )
    kill.join()


@pytest.mark.interpreter
def test_the_stock_template_has_data_languages_and_its_own_random_numbers(daemon, create):
    if not daemon.is_real:
        pytest.skip("the stand-in has no root of its own")
    sandbox = create()
    assert sandbox.run_code("import os; (os.getuid(), os.getcwd())").text == "(0, '/home/user')"
    assert sandbox.run_code("import pandas; pandas.DataFrame({'a': [1]})").results[0].data == {"a": [1]}
    assert sandbox.run_code(CHART).results[0].chart.type == "bar"
    for language, code in [("js", "console.log(process.env.ONCE)"), ("bash", 'echo "$ONCE"')]:
        execution = sandbox.run_code(code, language=language, envs={"ONCE": AWKWARD})
        assert "".join(execution.logs.stdout) == AWKWARD + "\n"

    fresh = [create().run_code("import random; random.random()").text for _ in range(2)]
    assert fresh[0] != fresh[1]
    copies = [Sandbox.connect(id) for id in daemon.cli("fork", "-n2", sandbox.sandbox_id).split()]
    for language, code in [
        ("python", "import numpy; print(numpy.random.random())"),
        ("js", "console.log(Math.random())"),
        ("bash", "echo $RANDOM $RANDOM"),
    ]:
        assert len({each.run_code(code, language=language).logs.stdout[0] for each in copies}) == 2, language
