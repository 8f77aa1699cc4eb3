"""Training on several replicas is training on one, whatever happens to a rank."""

import json
import shutil
import signal

import pytest

from einloom._training.run_folder import RunFolder
from tests.support import commands
from tests.support.models import tiny_folder
from tests.support.ranks import command, launch, script, succeed
from tests.support.replicated_runs import RECORDS, check_against_one_process
from tests.support.training import assert_trained_alike, contents


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return path


@pytest.mark.parametrize(
    ("ranks", "shards", "name"), [(3, 1, "lora"), pytest.param(4, 2, "full", marks=pytest.mark.slow)]
)
def test_replicas_train_as_one_process(tmp_path, ranks, shards, name):
    """tests/hardening has the other methods."""
    check_against_one_process(tmp_path, ranks, shards, [name])


@pytest.mark.slow
def test_a_run_survives_a_killed_rank_and_a_signal_and_resumes_on_any_number_of_replicas(tmp_path, data):
    def arguments(out):
        options = "--steps", 20, "--batch-size", 5, "--save-every", 4, "--lora-dropout", 0.1, "--lr", 3e-3, "--resume"
        return "finetune", tiny_folder(), "--data", data, "--out", tmp_path / out, *options

    def faulty(step, fault):
        """The command, with a fault in the middle of that step."""
        return script(f"""
            from einloom._cli.main import main
            from einloom._training.run import Run

            def next_examples(run, real=Run._next_examples):
                if run.step == {step}:
                    os.kill(os.getpid(), {int(fault)})
                return real(run)

            Run._next_examples, sys.argv[1:] = next_examples, {list(map(str, arguments("broken")))}
            main()
        """)

    sound, broken = command(*arguments("broken")), RunFolder(tmp_path / "broken")
    killed = launch(sound, faulty(6, signal.SIGKILL), timeout=100)
    assert killed.returncode != 0 and "rank 1 was killed" in killed.stderr and broken.saved().step == 4
    stopped = launch(sound, faulty(9, signal.SIGTERM), timeout=100)
    assert stopped.returncode == 130 and stopped.stderr.count("Stopped and saved at step 10") == 1

    shutil.copytree(broken.path, tmp_path / "fewer")
    commands.succeed(*arguments("fewer"))
    both = f"""
        from einloom._cli.main import einloom

        for arguments in {[list(map(str, arguments(out))) for out in ("broken", "unbroken")]}:
            einloom.main(arguments, standalone_mode=False)
    """
    succeed(script(both), script(both))
    assert contents(broken.path) == contents(tmp_path / "unbroken")
    assert_trained_alike(tmp_path / "fewer", broken.path)


def test_a_file_that_one_rank_lacks_ends_the_job_with_its_name(tmp_path, data):
    programs = [
        command("finetune", tiny_folder(), "--data", path, "--out", tmp_path / "out") for path in (data, "gone")
    ]
    done = launch(*programs, timeout=60)
    assert done.returncode == 2 and "gone: No such file" in done.stderr
