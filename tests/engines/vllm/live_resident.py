"""vLLM and verl stay for a whole run, and go with it. Only `make test-vllm` runs these."""

import subprocess
from contextlib import suppress

import httpx2
import psutil

from etude.config.components import SamplerSettings
from etude.engines.vllm.engine import VllmEngine
from etude.schema.files import read_jsonl
from etude.schema.sampling import Decoding
from etude.schema.tables import CALLS
from etude.schema.version import Version
from tests.engines.vllm import live_loop, live_servers
from tests.support.processes import is_gone, wait_until
from tests.support.projects import REPOSITORY
from tests.support.reference import stock_model

VERSIONS = {f"v{number}": {"from": f"v{number - 1}"} for number in range(1, 6)}


def processes_of(project):
    """All that the run has started, whoever their parent is now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RUN_OF") == str(project.root) and not is_gone(process.pid):
                found.append(process)
    return found


def repro(project, log):
    # vLLM writes its processes' titles over their environments otherwise.
    environment = project.environment(RUN_OF=str(project.root), SPT_NOENV="1")
    with log.open("w") as output:
        options = {"cwd": project.root, "stdout": output, "stderr": subprocess.STDOUT}
        return subprocess.Popen(["dvc", "repro"], env=environment, **options)


def starts_in(log):
    return [log.read_text().count(f"Starting {engine}") for engine in ("vLLM", "verl")]


def set_up(project, root, vllm, lora):
    verl = REPOSITORY / ".venv-verl" / "bin" / "python"
    project.set(
        model={"path": str(root / "base"), "max_model_len": 512, "lora": lora},
        sampler={"preset": "vllm", "python": vllm},
        trainer={"preset": "verl", "python": str(verl), "save_seconds": 0},
        train={"lr": 0.002},
        tracking={"monitors": []},
        versions=VERSIONS,
    )
    del project.params["sampler"]["cache_mb"]
    project.set()
    project.commit()


def check_versions(project, root):
    """Each version was sampled with its parent's weights, and trained on from them."""
    files = project.files
    for version, line in VERSIONS.items():
        calls = list(CALLS.read(files.rollouts(version) / "calls.parquet"))
        own, others = (
            live_loop.worst_gap(stock_model(root / "base", files.checkpoint(name)), calls)
            for name in (line["from"], version)
        )
        steps = read_jsonl(files.rounds(version) / "steps.jsonl")
        print(f"{version}: within {own:.1e} of its parent, and up to {others:.2f} from itself.")
        assert own < 1e-3 < 0.02 < others
        assert steps[0]["logprob_gap"] < 1e-3
        parent = Version.read(files.checkpoint(line["from"]))
        assert [step["step"] - parent.step for step in steps] == [*range(1, len(steps) + 1)]


def test_five_versions_start_each_engine_once(project, root, real_vllm, tmp_path):
    set_up(project, root, real_vllm, {"rank": 4})
    with repro(project, log := tmp_path / "dvc.log") as dvc:
        assert dvc.wait(3600) == 0, log.read_text()
    assert wait_until(lambda: not processes_of(project))
    assert starts_in(log) == [1, 1]
    check_versions(project, root)


def test_a_killed_run_leaves_nothing_and_resumes(project, root, real_vllm, tmp_path):
    set_up(project, root, real_vllm, None)
    saves = "train@v3/*/saves/0*"
    with repro(project, first := tmp_path / "first.log") as dvc:
        try:
            wait_until(lambda: any(project.files.work.glob(saves)) or dvc.poll() is not None, 3600)
            running = processes_of(project)
            lines = " ".join(word for process in running for word in process.cmdline())
        finally:
            dvc.kill()
    assert "vllm.entrypoints" in lines and "verl.worker" in lines, first.read_text()
    assert wait_until(lambda: not processes_of(project))
    assert not project.files.checkpoint("v3").exists()
    print(f"The kill ended {len(running)} processes.")
    with repro(project, second := tmp_path / "second.log") as dvc:
        assert dvc.wait(3600) == 0, second.read_text()
    assert wait_until(lambda: not processes_of(project))
    assert starts_in(first) == starts_in(second) == [1, 1]
    assert "Running stage 'collect@v3'" not in second.read_text()
    check_versions(project, root)


def test_weights_change_in_place_and_only_for_the_keys_holder(real_vllm, model, root):
    settings = SamplerSettings.of(name="vllm", python=real_vllm)
    # Longer than a block of vLLM's, so that a stale prefix would show.
    prompts = [[2 + number % 7 for number in range(300)]]
    with VllmEngine(model, settings, root, persistent=True) as engine:
        for checkpoint in (None, root / "runs" / "full", None):
            _, sampler = engine.load(checkpoint)
            completions = [sampler.submit(prompts[0], Decoding(1, 1, 16)).result()]
            plain = stock_model(root / "base", checkpoint)
            assert live_servers.worst_gap(plain, prompts, completions) < 1e-3
        assert engine._reloads
        top = engine._servers[0].base_url.removesuffix("v1")
        for route in ("sleep", "collective_rpc"):
            assert httpx2.post(top + route, trust_env=False).status_code == 401
